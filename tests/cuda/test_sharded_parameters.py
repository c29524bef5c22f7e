"""On GPUs too, a sharded parameter acts as the whole tensor, and a call's arguments are its own."""

import copy

import pytest
import torch
from torch import nn

from tests.support import cuda

pytestmark = pytest.mark.slow


class Noting(nn.Linear):
    def forward(self, x, lengths, notes):
        notes.append(lengths.device.type)
        return super().forward(x)


def test_draws_and_writes_between_calls_are_one_process_s():
    def train(model):
        torch.manual_seed(1)
        nn.init.normal_(model[0].weight)
        for x in torch.randn(3, 4, 5, device="cuda"):
            model.zero_grad()
            model(x).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad + 0.01 * torch.randn_like(parameter)
                model[1].weight[0] = 0
        return [(each.cpu(), each.detach().norm().item()) for each in model.parameters()]

    def job(strategy):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 3))
        sharded = strategy.distribute(copy.deepcopy(plain), shard=True)
        torch.testing.assert_close(train(sharded), train(plain.cuda()), rtol=1e-5, atol=1e-5)

    cuda.run(2, job, gpus=cuda.at_most(2))


def test_arguments_are_neither_moved_nor_rebuilt():
    def job(strategy):
        model, notes = strategy.prepare(Noting(5, 3), shard=True), []
        model(torch.ones(4, 5, device="cuda"), torch.ones(4), notes).sum().backward()
        return notes

    assert cuda.run(2, job, gpus=cuda.at_most(2)) == [["cpu"], ["cpu"]]
