"""A kernel that takes a head's weight runs on each replica's own tokens."""

import pytest
import torch
from torch import nn

from shoal import compat
from shoal.whole.fused_head import on_own_tokens
from shoal.whole.model import DistributedModel
from tests.support.whole import ROWS, Case, check_all

WORDS = 50


def build():
    body = nn.Sequential(nn.Embedding(WORDS, 8), nn.Dropout(0.1), nn.Linear(8, 32))
    return nn.ModuleDict({"body": body, "head": nn.Linear(32, WORDS)})


def kernel(hidden, weight, bias, labels, scale):
    assert type(hidden) is torch.Tensor
    logits = scale * nn.functional.linear(hidden, weight, bias)
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses, None, logits.argmax(1) == labels


def loss_of(length, choose):
    def loss(model, step):
        tokens, head = torch.randint(WORDS, (ROWS, length)), model["head"]
        mask = choose(torch.rand(ROWS, length))
        given = {"hidden": model["body"](tokens)[mask], "weight": head.weight, "bias": head.bias}
        given |= {"labels": tokens[mask], "scale": 0.7}
        if distributed := compat.hooks.attached(model, DistributedModel):
            losses, _, are_right = on_own_tokens(distributed, head, kernel, given)
        else:
            losses, _, are_right = kernel(**given)
        if distributed and step:
            assert not distributed.report.communicator.gathered
        return (losses * (1 + are_right)).sum() / mask.numel()

    return loss


def at_random(chances):
    return chances < torch.rand(()).clamp(min=0.3)


def in_the_first_row(chances):
    return (chances < 0.5) & (torch.arange(len(chances)) == 0)[:, None]


CASES = {
    "a small output, which is gathered": Case(build, loss_of(9, at_random)),
    "a split one": Case(build, loss_of(200, at_random), share=1.1),
    "tokens on one replica": Case(build, loss_of(200, in_the_first_row), share=None),
    "one token": Case(build, loss_of(9, lambda x: x == x.max()), share=None),
}


@pytest.mark.extra_for(replicas=5)
@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_it_gives_one_process_results_with_the_work_divided(replicas):
    check_all(replicas, CASES)
