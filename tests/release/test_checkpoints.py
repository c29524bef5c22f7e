"""Checkpoints that release 0.1.0 wrote resume to the weights that it resumed them to."""

import json
import shutil

import pytest
import xxhash

import shoal
from tests.release.resuming import ALGORITHMS, FOLDER, STOP, train

RELEASED = json.loads((FOLDER / "resumed.json").read_text())

# No result depends on these algorithms' own state. The optimizer's and the replicas' still count.
STATELESS = {"synchronous-sgd", "synchronous-averaging", "parameter-server"}


def assert_resumes_as_it_did(name, folder):
    for end, released in zip(train(name, folder), RELEASED[name], strict=True):
        assert end["resumed at"] == STOP
        assert end == pytest.approx(released, rel=1e-11, abs=1e-12), "another result"


def drop_algorithm_state(checkpoint):
    """Empty the algorithm's list of states, and leave the checkpoint whole otherwise."""
    state = json.loads((checkpoint / "shoal-state.json").read_text())
    for replica in state["replicas"]:
        for _, outline in replica.get("model-algorithm", {"dict": []})["dict"]:
            outline["list"][1] = {"list": []}
    data = json.dumps(state).encode()
    (checkpoint / "shoal-state.json").write_bytes(data)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    digest = xxhash.xxh3_128_hexdigest(data)
    manifest["files"]["shoal-state.json"] = {"bytes": len(data), "xxh128": digest}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_released_checkpoint_resumes_as_it_did(name, tmp_path):
    assert_resumes_as_it_did(name, shutil.copytree(FOLDER / name, tmp_path / name))


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name not in STATELESS])
def test_dropped_algorithm_state_would_be_noticed(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    drop_algorithm_state(folder / f"step-{STOP:09d}")
    with pytest.raises((AssertionError, shoal.CheckpointError), match=r"another result|algorithm"):
        assert_resumes_as_it_did(name, folder)
