"""Torch's elementwise optimizers step a replica's rows as plain tensors."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim

from shoal.compat.sharding import is_shard
from shoal.sharding import rules
from tests.support.harness import run

OPTIMIZERS = [
    *(optim.SGD, optim.ASGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
    partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    partial(optim.SGD, momentum=0.9, fused=True),
    partial(optim.AdamW, amsgrad=True, fused=True),
]


def train(model, make):
    optimizer = make([{"params": layer.parameters()} for layer in model], lr=0.05)
    for step, x in enumerate(torch.linspace(-1, 1, 60).double().view(3, 5, 4)):
        model[1].requires_grad_(step > 0)  # Its state appears late.

        def closure(x=x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        if step % 2:
            optimizer.step(closure)
        else:
            closure()
            with mock.patch.object(rules, "dispatch", side_effect=AssertionError):
                optimizer.step()
    return optimizer


@pytest.mark.extra_for(replicas=5)
@pytest.mark.parametrize("replicas", [3, 5])
def test_no_operator_sees_a_shard_and_weights_and_state_are_one_processs(replicas):
    def whole(tensor):
        assert is_shard(tensor) == (tensor.ndim > 0)
        return tensor.full_tensor() if tensor.ndim else tensor

    def job(strategy):
        torch.manual_seed(0)
        start = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 2)).double()  # Some shards are empty.
        for make in OPTIMIZERS:
            plain, model = copy.deepcopy(start), copy.deepcopy(start)
            expected = train(plain, make).state_dict()["state"]
            found = train(strategy.distribute(model, shard=True), make).state_dict()["state"]
            assert not plain[1].weight.equal(start[1].weight)
            torch.testing.assert_close([*map(whole, model.parameters())], [*plain.parameters()])
            found = {i: {name: whole(v) for name, v in each.items()} for i, each in found.items()}
            torch.testing.assert_close(found, expected)

    run(replicas, job)


def test_a_backward_notices_that_a_step_has_changed_its_weights():
    def job(strategy):
        model = strategy.distribute(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), shard=True)
        (loss := model(torch.ones(2, 4)).sum()).backward(retain_graph=True)
        optim.SGD(model.parameters(), 0.1).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    run(2, job)
