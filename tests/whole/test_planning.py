"""What the ways of dividing a call share: one memory of verdicts, and one way to run."""

import random
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from shoal import ShoalError
from shoal.compat.tracing import OnlookingMode
from shoal.whole.plan import Plan
from shoal.whole.planning.verdicts import Verdicts
from shoal.whole.trial.refusals import Inconclusive, MixesRows
from tests.support.harness import run
from tests.support.ragged import graphs
from tests.support.texts import compare, padded
from tests.support.whole import seed, verdict


def settle(verdicts, key, trial, length=None, is_replay=False):
    verdicts.calls += not is_replay
    extent = length and (lambda: ([length], [length]))
    return verdicts.settle(key, verdicts.recall(key), trial, is_replay, extent).plan


@pytest.mark.parametrize("number", range(3))
def test_a_plan_that_goes_by_shape_is_used_only_between_lengths_that_were_tried(number):
    verdicts, tried, draw = Verdicts("it", None, None), [], random.Random(number)

    def trial(length):
        if draw.random() < 0.3:
            raise Inconclusive("ran out of memory")
        tried.append(length)
        return Plan(goes_by_shape=True)

    for call in range(1, 400):
        length = draw.randint(1, call)
        plan = settle(verdicts, ("rows",), partial(trial, length), length, draw.random() < 0.2)
        assert plan.reason or min(tried) <= length <= max(tried)
    assert 1 < len(tried) <= 16 + 400 // 32


def test_one_way_cannot_spend_the_trials_of_another():
    verdicts = Verdicts("it", None, None)
    plans = [settle(verdicts, ("ragged", guess), Plan) for guess in range(20)]
    assert "change too often" in plans[-1].reason
    assert not settle(verdicts, ("rows",), Plan).reason


def test_a_later_trial_that_finds_rows_mixed_stops_the_job_but_none_is_held_in_a_replay():
    verdicts, trial = (
        Verdicts("it", None, None),
        mock.Mock(side_effect=[Plan(), MixesRows("mixes")]),
    )
    for is_replay in [False] * 16 + [True]:
        settle(verdicts, ("padded",), trial, is_replay=is_replay)
    with pytest.raises(ShoalError, match="now finds that it mixes"):
        settle(verdicts, ("padded",), trial)


class Centred(nn.Linear):
    def forward(self, x, edges, graph):
        x = super().forward(x).index_add(0, edges[1], x[edges[0]])
        return x - x.mean(0)


class Words(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.table = nn.Embedding(4096, 64, padding_idx=0)

    def forward(self, input_ids, attention_mask):
        return super().forward(self.table(input_ids)).tanh() * self.table.weight[5]


class Operators(OnlookingMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def of_words(model, step, has_penalty=False):
    inputs = padded(width=200)
    shown = (inputs.pop("labels") >= 0)[..., None]
    loss = (model(**inputs) * shown).square().mean()
    if has_penalty:
        (slope,) = torch.autograd.grad(loss, model.table.weight, create_graph=True)
        loss = loss + slope.square().sum()
    return loss


def test_explain_has_a_ragged_refusal_and_pieces_share_a_table_s_gradient():
    def job(strategy):
        seed(0)
        said = verdict(strategy, Centred(6, 6), *graphs([3, 4, 5, 2]))
        assert ", and when divided between graphs it " in said, said

        assert "divided by tokens" in compare(strategy, Words, of_words)[1]
        compare(strategy, Words, partial(of_words, has_penalty=True), steps=2)
        model, group = strategy.distribute(Words(), skip_padding=True), strategy._replica.group
        mask = (torch.arange(120) < torch.tensor([100, 5, 5, 100, 5, 5])[:, None]).long()
        for _ in range(5):
            before, result = group.rounds(), model(mask * 3, mask)
        assert group.rounds() - before == 1  # To compare the batches. The result stays split.
        with Operators() as operators:
            (result * mask[..., None]).sum().backward()
        assert (
            operators.counts["tanh_backward"],
            operators.counts["embedding_dense_backward"],
        ) == (2, 0)
        assert not model.table.weight.grad.is_sparse

    run(2, job)
