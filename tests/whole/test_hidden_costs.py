"""Costs that change no result, and so would go unnoticed."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shoal
from shoal.step.host.memory import Allocation
from tests.support.harness import run


def test_weights_exist_once_a_host_though_trials_have_left_garbage():
    def job(strategy):
        gc.disable()  # Whether the collector runs between a trial and the first step is chance.
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64)).double()
        model, x = strategy.distribute(copy.deepcopy(plain)), torch.randn(6, 64).double()
        before = plain[0].weight.detach().clone()
        for each in plain, model:
            torch.manual_seed(1)
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert not torch.equal(plain[0].weight, before)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        return [Allocation.of(layer.weight) is not None for layer in (model[0], model[2])]

    assert run(2, job) == [[True, True]] * 2


@pytest.mark.parametrize(("rows", "width", "is_wasteful"), [(1024, 64, False), (8, 1 << 14, True)])
def test_comparing_all_pairs_of_rows_warns_only_if_it_divides_little(rows, width, is_wasteful):
    def job(strategy):
        torch.manual_seed(0)
        model, x = strategy.distribute(nn.Linear(2, width)), torch.randn(rows, 2)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(4):
                codes = model(x)
                F.cross_entropy(codes @ codes.T, torch.arange(rows)).backward()
        return any(each.category is shoal.ShoalWarning for each in caught)

    assert run(2, job)[0] == is_wasteful
