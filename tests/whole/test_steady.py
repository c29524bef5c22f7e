"""A call that is like the last is short, and is checked as well as any other."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shoal import MismatchError
from tests.support.harness import case, run
from tests.support.whole import Case, batch, check, mlp, plain_loss

WARM = 4  # Calls 5 to 7 are neither measured nor compared in full.


def warmed(strategy, model, x):
    model = strategy.distribute(model)
    for _ in range(WARM):
        model(x)
    return model


def test_it_makes_two_exchanges_and_few_python_calls():
    def job(strategy):
        plain, (x, _), group, files = mlp(), batch(), strategy._replica.group, []
        model = warmed(strategy, copy.deepcopy(plain), x)
        before = group.rounds()
        sys.setprofile(lambda at, event, _: event == "call" and files.append(at.f_code.co_filename))
        result = model(x)
        sys.setprofile(None)
        exchanges = group.rounds() - before
        torch.testing.assert_close(result.mul_(2), plain(x) * 2)
        return exchanges, sum("/shoal/whole/" in name for name in files)

    for exchanges, calls in run(3, job):
        assert exchanges == 2  # To compare, and to gather the result.
        assert calls <= 60


def test_training_is_one_process_s_whatever_interrupts_it():
    def job(strategy):
        def changed_on_one(model, step):
            model.note = strategy.is_chief and step >= 5
            return plain_loss(model)

        def in_a_checkpoint(model, step):
            model.note = strategy.is_chief and step >= 5
            x, y = batch()
            return F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)

        def with_a_new_weight(model, step):
            if step == 5:
                model[0].bias = nn.Parameter(torch.ones(16))
            return plain_loss(model)

        def with_saliency(model, step):
            x = batch()[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            return slope.square().mean()

        def in_turns(model, step):
            return plain_loss(model, rows=(11, 11, 4)[step % 3])

        for loss in changed_on_one, in_a_checkpoint, with_a_new_weight, with_saliency, in_turns:
            with case(loss.__name__):
                check(strategy, Case(mlp, loss, share=None, steps=12))
        for layer in nn.Dropout, lambda: nn.BatchNorm1d(16):
            check(strategy, Case(lambda layer=layer: mlp(layer()), changed_on_one, steps=7))

    run(2, job)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) / self.calls.add_(1)


class CountingAnew(Counting):
    def forward(self, x):
        self.calls = self.calls + 1
        return F.linear(x, self.weight, self.bias) / self.calls


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))


@pytest.mark.parametrize("layer", [Counting, CountingAnew, spectral])
def test_a_module_that_updates_its_buffers_runs_once_a_call(layer):
    def job(strategy):
        def changed_on_one(model, step):
            model.note = strategy.is_chief and step >= 5
            return plain_loss(model)

        check(strategy, Case(lambda: mlp(layer()), changed_on_one, steps=7))

    run(2, job)


def test_a_difference_is_found_before_a_result_or_an_error_of_the_module_s():
    def job(strategy):
        rows, own = torch.arange(4), strategy.replica_id
        table = warmed(strategy, nn.Embedding(5, 2), rows)
        for other in rows + own, rows + 9 * own:
            with pytest.raises(MismatchError, match="different batches"):
                table(other)
        table.weight.data[0] += own
        with pytest.raises(MismatchError, match="`weight` differs"):
            table(rows)
        with pytest.raises(IndexError):
            warmed(strategy, nn.Embedding(5, 2), rows)(rows + 9)

    run(2, job)
