"""Training ends with the weights that it ended with in release 0.1.0."""

import json
from pathlib import Path

import pytest
import torch

from tests.release.cases import CASES, WIDTH, summarise, train
from tests.release.training import network

RELEASED = json.loads(Path(__file__).with_name("results.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_training_ends_as_it_did(case):
    first, *others = train(case)
    for key, start in summarise(network(WIDTH).state_dict()).items():
        assert abs(RELEASED[case][key] - start) > 1e-6, f"{key} never moved"
    assert summarise(first) == pytest.approx(RELEASED[case], rel=1e-12, abs=1e-12)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
