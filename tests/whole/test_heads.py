"""Losses that take the head's weight and split hidden states, and never make all the logits."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.splits import check, on_threads, random_sizes, split
from tests.support.whole import ROWS, Case, Multiplications, check_all

WIDTH, WORDS, CHUNK = 4, 80, 12
IGNORED = -100
HAS_FUSED = hasattr(F, "linear_cross_entropy")


def summed_loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight), labels, reduction="sum")


def in_chunks(hidden, weight, labels, loss=summed_loss):
    pairs = zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True)
    return sum(loss(chunk, weight, targets) for chunk, targets in pairs) / len(labels)


def labelled_first(hidden, weight, labels):
    order = (labels != IGNORED).int().argsort(descending=True, stable=True)
    hidden, labels, count = hidden[order], labels[order], int((labels != IGNORED).sum())
    chunks = [slice(start, start + CHUNK) for start in range(0, count, CHUNK)]
    recomputed = partial(checkpoint, summed_loss, use_reentrant=False)
    return sum(recomputed(hidden[each], weight, labels[each]) for each in chunks) / count


def only_labelled(hidden, weight, labels):
    return in_chunks(hidden[labels != IGNORED], weight, labels[labels != IGNORED])


class GradientsAtOnce(torch.autograd.Function):
    """As in Liger, the forward computes each chunk's gradients while it has its logits."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, writes):
        of_hidden, of_weight = torch.zeros_like(hidden), torch.zeros_like(weight)
        losses = torch.zeros(len(hidden), dtype=hidden.dtype)
        for start in range(0, len(hidden), CHUNK):
            rows = slice(start, start + CHUNK)
            log_probs = (hidden[rows] @ weight.T).log_softmax(1)
            losses[rows] = F.nll_loss(log_probs, labels[rows], reduction="none")
            slopes = log_probs.exp_()
            slopes[torch.arange(len(slopes)), labels[rows].clamp(min=0)] -= 1
            slopes *= (labels[rows] != IGNORED)[:, None]
            if writes:
                torch.mm(slopes, weight, out=of_hidden[rows])
                of_weight.addmm_(slopes.T, hidden[rows])
            else:
                of_hidden[rows] = slopes @ weight
                of_weight += slopes.T @ hidden[rows]
        ctx.save_for_backward(of_hidden / len(hidden), of_weight / len(hidden))
        return losses.mean()

    @staticmethod
    def backward(ctx, grad):
        return *(each * grad for each in ctx.saved_tensors), None, None


def fused(hidden, weight, labels, /, **settings):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK)
    return F.linear_cross_entropy(hidden, weight, labels, options=options, **settings)


LOSSES = {
    "in chunks": in_chunks,
    "recomputed": partial(in_chunks, loss=partial(checkpoint, summed_loss, use_reentrant=False)),
    "labelled first": labelled_first,
    "only labelled": only_labelled,
    "a function": lambda *args: GradientsAtOnce.apply(*args, False),
    "a function that writes": lambda *args: GradientsAtOnce.apply(*args, True),
}
if HAS_FUSED:
    LOSSES |= {"torch's": F.linear_cross_entropy, "torch's in chunks": fused}


def operands(tokens=4 * CHUNK):
    hidden, weight = torch.randn(tokens, WIDTH).double(), torch.randn(WORDS, WIDTH).double()
    labels = torch.randint(WORDS, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, IGNORED)
    return hidden.requires_grad_(), weight.requires_grad_(), labels


@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_they_are_right_for_any_shares_and_gather_no_logits(replicas):
    rng = random.Random(replicas)
    torch.manual_seed(replicas)
    for name, loss in LOSSES.items():
        inputs, division = operands(), (0, random_sizes(rng, 4 * CHUNK, replicas))
        gathered = check(loss, inputs, [division, None, rng.choice([division, None])], order=1)
        assert gathered.total() < 8 * inputs[0].nbytes, (name, gathered)


@pytest.mark.parametrize("name", ["in chunks", "a function"])
def test_replicas_share_each_chunk_and_so_do_not_take_turns(name):
    hidden, weight, labels = operands()

    def work(hidden):
        with Multiplications() as done:
            LOSSES[name](hidden[:CHUNK], weight.detach(), labels[:CHUNK])
        return done.count

    shares = on_threads(2, lambda c: work(split(hidden, c, (2 * CHUNK, 2 * CHUNK))))
    assert shares == [work(hidden.detach()) / 2] * 2


@pytest.mark.skipif(not HAS_FUSED, reason="torch is too old")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_torchs_own_takes_a_bias_weights_and_labels_that_are_all_ignored(reduction):
    def loss(hidden, weight, labels, bias):
        settings = {"linear_bias": bias, "weight": torch.linspace(1, 2, WORDS).double()}
        return fused(hidden, weight, labels, reduction=reduction, **settings)

    hidden, weight, labels = operands(9)
    bias, division = torch.randn(WORDS).double().requires_grad_(), (0, (5, 0, 4))
    for ignored in 0, 5, 9:
        labels[:ignored] = IGNORED
        check(loss, [hidden, weight, labels, bias], [division, None, division, None], order=1)


class LanguageModel(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH))
        self.head, self.loss = nn.Linear(WIDTH, WORDS, bias=False), loss

    def forward(self, words):
        hidden, labels = self.body(words)[:, :-1], words[:, 1:].flatten()
        return self.loss(hidden.flatten(0, 1), self.head.weight, labels.where(labels > 9, IGNORED))


def test_a_model_that_never_calls_its_head_trains_as_in_one_process():
    def loss(model, step):
        return model(torch.randint(WORDS, (ROWS, 5)))

    reentrant = partial(in_chunks, loss=partial(checkpoint, summed_loss, use_reentrant=True))
    losses = LOSSES | {"reentrant": reentrant}
    cases = {
        name: Case(partial(LanguageModel, losses[name]), loss, 1.1, steps=2) for name in losses
    }
    check_all(2, cases)
