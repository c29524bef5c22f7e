"""Ragged batches on GPUs: their bounds are read once for a call, and not in each layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from shoal.base.nests import map_tensors, tensors_in
from tests.support import cuda
from tests.support.ragged import graphs, lengths

pytestmark = [pytest.mark.slow, pytest.mark.extra]


class Attending(nn.Linear):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(super().forward(x), x, x, mask)


class Passing(nn.Linear):
    def forward(self, x, edges):
        return x.index_add(0, edges[1], super().forward(x)[edges[0]].float()).tanh()


class Layers(nn.ModuleList):
    def forward(self, x, *marks):
        for layer in self:
            x = layer(x, *marks)
        return x.square().mean()  # This opens it.


class Listing(nn.Linear):
    def forward(self, items):
        return [*map(super().forward, items)]


def cases(layers):
    sizes = lengths()
    mask = torch.block_diag(*(torch.ones(n, n) for n in sizes)).bool()
    steps, offsets = [torch.randn(n, 6) for n in sizes], torch.tensor([0, *sizes[:-1]]).cumsum(0)
    yield Layers(Attending(6, 6) for _ in range(layers)), (torch.randn(1, len(mask), 6), mask)
    yield Layers(Passing(6, 6) for _ in range(layers)), graphs(sizes)[:2]
    yield nn.EmbeddingBag(9, 6), (torch.randint(9, (sum(sizes),)), offsets)
    yield nn.RNN(6, 6), (rnn.pack_sequence(steps, enforce_sorted=False).cuda(),)
    yield Listing(6, 6), (steps,)


def compare(strategy, plain, args, tolerance):
    """Returns what was counted in the last call."""
    if not isinstance(args[0], rnn.PackedSequence):
        args = map_tensors(lambda tensor: tensor.detach().cuda(), args)
    model, found = strategy.distribute(copy.deepcopy(plain.cuda()).cuda()), []
    for each in plain, model, model, model:
        each.zero_grad()
        with cuda.counted() as counts, torch.autocast("cuda", torch.bfloat16, tolerance > 1e-3):
            results = [x for x in tensors_in(each(*args)) if x.is_floating_point()]
        sum(x.float().square().mean() for x in results).backward()
        found.append(torch.cat([p.grad.flatten() for p in each.parameters()]))
    assert (found[0] - found[-1]).norm() < tolerance * found[0].norm()
    assert "divided between" in strategy.explain(model), strategy.explain(model)
    return counts


def test_they_are_divided_with_no_wait_in_each_layer():
    def job(strategy):
        few = [compare(strategy, *case, tolerance=1e-4) for case in cases(layers=2)]
        many = [compare(strategy, *case, tolerance=0.05) for case in cases(layers=4)]
        if not cuda.REAL_GPUS:
            assert [len(each.syncs) for each in few] == [len(each.syncs) for each in many], many

    cuda.run(2, job, gpus=cuda.at_most(2))
