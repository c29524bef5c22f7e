"""These need GPUs, and skip without them."""

import pytest
import torch
from harness import run
from models import Plain, assert_same_as_one_process, fit, loader, network

from shoal.base.nests import map_tensors


def train(strategy):
    model = network()
    model, optimizer = strategy.prepare(model, torch.optim.AdamW(model.parameters()))
    return map_tensors(
        torch.Tensor.cpu, fit(model, optimizer, strategy.distribute_dataset(loader()))
    )


@pytest.mark.parametrize("n", [1, 2])
def test_a_gpu_a_process_equals_one_process(n):
    if torch.cuda.device_count() < n:
        pytest.skip(f"needs {n} GPUs")
    gpus = {"CUDA_VISIBLE_DEVICES": "0,1"}
    results = run(n, train, env=lambda rank: gpus | {"LOCAL_RANK": str(rank)})
    assert_same_as_one_process(results, train(Plain()))
