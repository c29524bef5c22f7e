"""These need GPUs, and skip without them."""

import pytest
import torch

from shoal.base.nests import map_tensors
from tests.support.harness import run
from tests.support.models import Plain, assert_same_as_one_process, fit, loader, network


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


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs 3 GPUs")
def test_nccl_within_hosts_and_then_across():
    def work(strategy):
        rows = torch.eye(3, device=strategy.device)[strategy.replica_id].to_sparse()
        assert strategy.all_reduce(rows).to_dense().tolist() == [1, 1, 1]
        return train(strategy)

    def environment(rank):
        return {"CUDA_VISIBLE_DEVICES": "0,1,2", "LOCAL_RANK": str(rank), "SHOAL_HOST": "aab"[rank]}

    assert_same_as_one_process(run(3, work, env=environment), train(Plain()))
