"""Checkpoints of the whole-batch loop, in each format, resume as they did in their release."""

import json
import shutil

import pytest
import xxhash

from tests.release.whole_batch import FORMATS, STOP, folder_of, one_process, train


def assert_as_released(result, version):
    released = json.loads((folder_of(version) / "resumed.json").read_text())
    assert result["resumed at"] == STOP
    assert released["start"] != pytest.approx(released["end"], abs=1e-2)
    for moment in ("start", "end"):
        assert result[moment] == pytest.approx(released[moment], rel=1e-11, abs=1e-12), moment


@pytest.mark.parametrize("version", FORMATS)
def test_the_checkpoint_is_whole_and_its_recorded_weights_are_one_process_s(version):
    files = (folder_of(version) / f"step-{STOP:09d}").iterdir()
    stored = {file.name: file.read_bytes() for file in files}
    assert json.loads(stored.pop("manifest.json")) == {
        "format": version,
        "files": {
            name: {"bytes": len(data), "xxh128": xxhash.xxh3_128_hexdigest(data)}
            for name, data in stored.items()
        },
    }
    assert_as_released(one_process(), version)


@pytest.mark.parametrize(("version", "replicas"), [(1, 2), (2, 2), (2, 1)])
def test_it_resumes_as_it_did(version, replicas, tmp_path):
    folder = shutil.copytree(folder_of(version), tmp_path / "run")
    # With another seed, a generator that the checkpoint fails to reach changes the result.
    assert_as_released(train(version, folder, replicas=replicas, seed=1), version)
