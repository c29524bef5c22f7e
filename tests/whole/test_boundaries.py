"""What crosses a module's edges besides plain tensors, and classes that the user vouches for."""

import io
import logging
import threading
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from shoal import ShoalError
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.whole import ROWS, Case, batch, check_all, mlp, plain_loss, seed, verdict


class Masked(nn.Linear):
    def forward(self, x):
        out = super().forward(x) * getattr(x, "sizes", 1) * getattr(x, "keep", 1)
        out.source = "masked"
        return out


def with_attributes(name, make):
    def loss(model, step):
        x, y = batch()
        setattr(x, name, make(step))
        out = model(x)
        assert out.source == "masked"
        return F.cross_entropy(out, y)

    return Case(lambda: Masked(6, 4), loss)


def with_an_old_hook():
    model = mlp(nn.Sequential(nn.Linear(16, 16)))
    model[1].register_backward_hook(lambda _, into, out: (into[0], -into[1], into[2]))
    return model


def quietly(model, step):
    with warnings.catch_warnings(action="ignore"):
        return plain_loss(model)


class Standardised(nn.Module):
    def forward(self, weight):
        return weight / weight.std(1, keepdim=True) / 3


def parametrized():
    model = mlp()
    parametrize.register_parametrization(model[0], "weight", Standardised())
    return model


def with_cached_weights(model, step):
    with parametrize.cached():
        return plain_loss(model) + plain_loss(model)


def scripted(make):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(make())


class Filling(nn.Linear):
    def forward(self, x, cache):
        cache.layers.append(SimpleNamespace(keys=(keys := super().forward(x)), is_filled=True))
        return keys.tanh()


class Cached(nn.ModuleList):
    def __init__(self):
        super().__init__([Filling(6, 16), Filling(16, 4)])

    def forward(self, x):
        self.cache = cache = SimpleNamespace(layers=[])
        return self[1](self[0](x, cache), cache)


def with_the_cache(model, step):
    return plain_loss(model) + model.cache.layers[0].keys.var(0).sum()


CASES = {
    "a constant on the input": with_attributes("sizes", lambda step: 1 + step),
    "a mask on the input": with_attributes("keep", lambda _: torch.rand(ROWS, 1)),
    "an old backward hook": Case(with_an_old_hook, quietly, share=None),
    "cached parametrizations": Case(parametrized, with_cached_weights),
    "TorchScript": Case(lambda: scripted(mlp), plain_loss, share=1.4),
    "TorchScript inside": Case(lambda: mlp(scripted(lambda: nn.Linear(16, 16))), plain_loss),
    "a cache that is filled": Case(Cached, with_the_cache),
}


def test_the_result_is_one_process_s():
    check_all(3, CASES)


def test_layers_that_fill_a_cache_are_row_wise_and_its_gradients_are_not_wrong_in_silence():
    def job(strategy):
        model = strategy.distribute(Cached())
        loss = plain_loss(model)
        assert strategy.explain(model).count("(Filling): divided along axis 0") == 2
        model.cache.layers[0].keys.retain_grad()
        loss.backward()

    assert_all_raised(attempt(2, job), ShoalError, "such as a cache")


class Keeping(nn.Linear):
    def forward(self, x):
        self.latest = [super().forward(x).detach()]
        return super().forward(x)


def test_the_chief_pickles_a_model_that_keeps_a_large_output():
    def job(strategy):
        model, x, file = strategy.distribute(Keeping(6, 4000)), batch()[0], io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            model(x)
        if strategy.is_chief:
            torch.save(model.latest, file)
            (saved,) = torch.load(io.BytesIO(file.getvalue()))
            torch.testing.assert_close(saved, F.linear(x, model.weight, model.bias))
        strategy.barrier()

    run(2, job)


class Talking(nn.Linear):
    def forward(self, x, says_rows):
        LOG.warning("%s rows", len(x) if says_rows else "some")
        return super().forward(x)


LOG = logging.getLogger("talking")


def test_a_trial_logs_nothing_and_only_a_message_about_the_rows_opens_a_module():
    def job(strategy):
        LOG.addHandler(logging.StreamHandler(text := io.StringIO()))
        found = [verdict(strategy, Talking(6, 4), batch()[0], says) for says in (False, True)]
        return [each.split()[0] for each in found], text.getvalue()

    assert run(2, job)[0] == (["divided", "opened,"], f"some rows\n{ROWS} rows\n")


# ---- Vouching ----


class Locked(nn.Linear):
    """A trial cannot copy its lock."""

    def __init__(self, *sizes, returns=lambda out: out):
        super().__init__(*sizes)
        self.lock, self.returns, self.rows = threading.Lock(), returns, []

    def forward(self, x):
        with self.lock:
            self.rows.append(len(x))
            return self.returns(super().forward(x))


def two_ways(reads, out):
    assert not reads or out.isfinite().all()  # No trial gets past this.
    return {"flat": out.flatten(), "axis": out.T}


@pytest.mark.parametrize(("rows", "reads"), [(ROWS, True), (12, True), (12, False)])
def test_a_class_that_the_user_vouches_for_is_divided(rows, reads):
    def job(strategy):
        found = []
        for distribute in (lambda model, **_: model), strategy.distribute:
            seed(0)
            flattening = Locked(16, 4, returns=partial(two_ways, reads))
            model = distribute(mlp(outputs=16).append(flattening).double(), row_wise=Locked)
            out = model(batch(rows)[0].double())
            (out["flat"].cumsum(0).sin().sum() + out["axis"].cumsum(1).sin().sum()).backward()
            found.append([parameter.grad for parameter in model.parameters()])
        torch.testing.assert_close(*found)
        assert "(Locked): divided along axis 0, as `row_wise` says" in strategy.explain(model)
        return flattening.rows

    assert run(2, job) == [[6], [rows - 6]]


@pytest.mark.parametrize(
    ("misuse", "kind", "repair"),
    [
        (lambda s: s.distribute(Locked(6, 4), row_wise=[Locked(6, 4)]), TypeError, "classes"),
        (lambda s: s.distribute(mlp(), row_wise=(Locked,)), ValueError, "no such module"),
        (lambda s: s.distribute([batch()], row_wise=Locked), ValueError, "a model's options"),
        (
            lambda s: s.distribute(Locked(6, 4, returns=torch.sum), row_wise=Locked)(batch()[0]),
            ShoalError,
            "Leave its class out",
        ),
    ],
)
def test_a_claim_that_cannot_be_right_is_refused(misuse, kind, repair):
    assert_all_raised(attempt(2, misuse), kind, repair)
