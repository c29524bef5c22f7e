"""What a sharded step spares itself."""

from unittest import mock

import torch
from torch import nn

from shoal.sharding import tensor
from shoal.step import sharded_update
from tests.support.harness import run


def test_a_step_gives_memory_back_only_for_a_large_model():
    def count_trims(strategy):
        model = strategy.distribute(nn.Linear(8, 8, bias=False), shard=True)
        optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
        for least_bytes in model.weight.nbytes + 1, model.weight.nbytes:
            release = mock.Mock()
            with mock.patch.multiple(
                sharded_update, TRIM_BYTES=least_bytes, release_freed_memory=release
            ):
                model(torch.ones(4, 8)).sum().backward()
                optimizer.step()
            counts.append(release.call_count)
        return counts

    assert run(2, count_trims) == [[0, 1]] * 2


def test_describing_a_shard_does_not_prepare_to_gather_it():
    def describe(strategy):
        weight = strategy.distribute(nn.Linear(8, 6), shard=True).weight
        with mock.patch.object(tensor, "_what_stops", side_effect=AssertionError):
            weight.grad = None
            return weight.shape, weight.numel(), weight.requires_grad, weight.grad

    assert run(2, describe) == [((6, 8), 48, True, None)] * 2
