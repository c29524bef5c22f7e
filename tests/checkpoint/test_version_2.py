"""Three replicas of `sharded_resumable.Run` wrote this checkpoint at step 2. Never edit it."""

import json
import shutil

import pytest
import xxhash
from torch.testing import assert_close

from tests.support.harness import ROOT, run
from tests.support.sharded_resumable import Run, weights_in

VERSION_2 = ROOT / "tests/checkpoints/version-2"
STEP = VERSION_2 / "step-000000002"


def test_the_manifest_lists_every_file():
    stored = {each.name: each.read_bytes() for each in STEP.iterdir()}
    assert json.loads(stored.pop("manifest.json")) == {
        "format": 2,
        "files": {
            name: {"bytes": len(data), "xxh128": xxhash.xxh3_128_hexdigest(data)}
            for name, data in stored.items()
        },
    }


@pytest.mark.parametrize("size", [1, 2])
def test_it_opens_and_resumes_whole_or_sharded(size, tmp_path):
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)

    def job(strategy):
        resumed = Run(strategy, tmp_path, seed=1).restore()
        assert resumed.step == 2
        return resumed.weights(), resumed.train(4).weights()

    restored, trained = run(size, job)[0]
    assert_close(restored, weights_in(STEP), rtol=0, atol=0)
    expected = json.loads((VERSION_2 / "unbroken.json").read_text())
    assert trained.keys() == expected.keys()
    for key, weight in trained.items():
        assert weight.flatten().tolist() == pytest.approx(expected[key], rel=1e-9)
