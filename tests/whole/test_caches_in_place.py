"""Caches that are written to in place, and models that prepare `generate`'s inputs themselves."""

import random
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from shoal.compat.generation import _only_hands_on
from tests.support import cuda
from tests.support.harness import case, run
from tests.support.searches import (
    ENDLESS,
    WORDS,
    is_apart,
    prompts,
    random_searches,
    twins,
)
from tests.support.whole import Multiplications, seed


class Recurrent(nn.Linear):
    """It makes its state at the first call. After that, `write` is given it."""

    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write

    def forward(self, x, state):
        y = nn.functional.dropout(super().forward(x), 0.2)
        if state.rows is None:
            state.rows = y.mT.clone()
            torch._dynamo.mark_static_address(state.rows)
        else:
            self.write(y.mT, state)
        return y + state.rows.mT + state.count + state.peek


def replaced(y, state):
    state.rows = state.rows.add_(y) * 2


def mixed_and_replaced(y, state):
    state.rows.add_(y.mean(0))
    state.rows = y * 2


WITHIN_ROWS = {
    "all of it": lambda y, state: state.rows.copy_(state.rows / 2 + y),
    "a slot": lambda y, state: state.rows.index_copy_(2, state.count.add_(1) % 3, y[..., :1]),
    "a view": lambda y, state: state.rows[:, 1:].mul_(y[:, :1]),
    "replaced": replaced,
}
ACROSS_ROWS = {
    "their mean": lambda y, state: state.rows.add_(y.mean(0)),
    "the first": lambda y, state: state.rows[0].zero_(),
    "the first few": lambda y, state: state.rows[:5].add_(1),
    "their number": lambda y, state: state.count.add_(len(y)),
    "a count of their values": lambda y, state: state.count.add_((y > 0).sum()),
    "mixed and replaced": mixed_and_replaced,
    "another shape": lambda y, state: state.rows.transpose_(1, 2),
}


def decoded(model, rows, between=lambda state: None, device="cpu"):
    """The results, and all that the script can see of the state, even by an old reference."""
    seed(1)
    count = torch.zeros(1, dtype=torch.long, device=device)
    state, seen = SimpleNamespace(rows=None, count=count, peek=0), []
    with Multiplications() as work:
        for _ in range(4):
            seen += model(torch.randn(rows, 4, 4).to(device), state), state.rows
            between(state)
    return (seen, state.count, count), work.count


def both(strategy, write):
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    plain, model = [(seed(0), Recurrent(write))[1] for _ in range(2)]
    return plain, strategy.distribute(model)


@pytest.mark.extra_for(first=1)
@pytest.mark.parametrize("first", [0, 1])
def test_a_write_stays_divided_only_if_it_keeps_rows_apart(first):
    @torch.no_grad()
    def job(strategy):
        for name, write in [*(WITHIN_ROWS | ACROSS_ROWS).items()][first::2]:
            with case(name):
                plain, model = both(strategy, write)
                (expected, all_work), (result, own_work) = decoded(plain, 8), decoded(model, 8)
                report = strategy.explain(model)
                torch.testing.assert_close(result, expected)
                assert ("opened" in report) == (name in ACROSS_ROWS), report
                if name in WITHIN_ROWS:
                    assert own_work <= 0.6 * all_work
                    assert "Nothing large was gathered" in report

    run(2, job)


def _reorder(state):
    state.rows = state.rows[torch.randperm(len(state.rows))]


BETWEEN_CALLS = (
    lambda state: None,
    _reorder,
    lambda state: state.rows.mul_(2),
    lambda state: setattr(state, "peek", state.rows[0]),  # All rows see what the first is given.
    lambda state: setattr(state, "rows", torch.tensor(state.rows.tolist())),
)


@pytest.mark.extra_for(replicas=5)
@pytest.mark.parametrize("replicas", [3, 5])
def test_random_uses_of_a_state_between_calls(replicas):
    def job(strategy):
        chance = random.Random(replicas)
        for between in BETWEEN_CALLS * (replicas - 2):
            name, rows = chance.choice([*WITHIN_ROWS]), chance.randint(2, 9)
            mode = chance.choice([torch.no_grad, torch.inference_mode])
            models = both(strategy, WITHIN_ROWS[name])
            with case((name, rows, mode, BETWEEN_CALLS.index(between))), mode():
                torch.testing.assert_close(*[decoded(each, rows, between)[0] for each in models])

    run(replicas, job)


@pytest.mark.extra
def test_gradients_flow_through_a_write():
    def job(strategy):
        models = both(strategy, WITHIN_ROWS["all of it"])
        for model in models:
            decoded(model, 6)[0][0][-2].square().sum().backward()
        torch.testing.assert_close(*[each.weight.grad for each in models])

    run(2, job)


@pytest.mark.extra
def test_on_gpus():
    @torch.no_grad()
    def job(strategy):
        plain, model = (each.cuda() for each in twins(strategy, "MambaForCausalLM"))
        batch = {key: each.cuda() for key, each in prompts(4).items()}
        assert [is_apart(plain, model, **batch, **ENDLESS) for _ in "ab"] == [False, True]

    cuda.run(2, job)


@pytest.mark.extra
@pytest.mark.parametrize(("replicas", "rows"), [(2, 4), (3, 7)])
def test_a_recurrent_model_decodes_apart(replicas, rows):
    run(replicas, lambda strategy: random_searches(strategy, "MambaForCausalLM", rows, 2))


@pytest.mark.extra
@pytest.mark.parametrize("name", ["JambaForCausalLM", "Lfm2ForCausalLM"])
def test_hybrid_models(name):
    def job(strategy):
        plain, model = twins(strategy, name)
        tokens, batch = torch.randint(3, WORDS, (4, 5)), prompts(4)
        assert [is_apart(plain, model, tokens, **ENDLESS) for _ in "ab"] == [False, True]
        for beams in 1, 1, 3:
            is_apart(plain, model, **batch, **ENDLESS, num_beams=beams)
        assert "Nothing large was gathered" in strategy.explain(model)

    run(2, job)


@pytest.mark.extra
def test_a_recurrent_state_stays_divided_while_sampling():
    def job(strategy):
        counts, (plain, model) = [], twins(strategy, "MambaForCausalLM")
        options = prompts(8) | ENDLESS | {"do_sample": True}
        assert not is_apart(plain, model, **options)
        for each in plain, model:
            with Multiplications() as work:
                each.generate(**options)
            counts.append(work.count)
        assert counts[1] <= 0.6 * counts[0]
        assert "opened" not in strategy.explain(model)

    run(2, job)


@pytest.mark.extra
def test_texts_that_end_early_are_decoded_apart_until_one_grows():
    def job(strategy):
        plain, model = twins(strategy)
        tokens = torch.randint(3, WORDS, (4, 5))
        search = partial(is_apart, plain, model, tokens, eos_token_id=[*range(12, WORDS)])
        found = [search(min_new_tokens=n, max_new_tokens=90) for n in (3, 3, 3, 1, 40, 50, 50, 50)]
        assert found == [False, False, True, True, False, False, False, True]

    run(2, job)


class Preparing:
    def drops(self, ids, mask=None, is_first=False, **kwargs):
        inputs = super().prepare_inputs_for_generation(ids, mask=mask, **kwargs)
        if self.config.is_recurrent and not is_first and kwargs.get("cache") is not None:
            inputs["mask"] = None
        return inputs

    def reads(self, ids, mask):
        return {"ids": ids, "mask": None if mask.all() else mask}

    def picks(self, ids):
        return {"ids": ids, "lead": ids[0]}

    def unpacks(self, ids):
        first, _ = ids
        return {"ids": ids, "lead": first}

    def compares(self, ids, **kwargs):
        return {"ids": ids, "has_ended": 0 in ids}

    def keeps(self, ids):
        self.ids = ids

    def adds(self, ids):
        return {"ids": ids, "prefix": self.prefix}

    def calls(self, ids):
        return self.update(ids)

    @torch.no_grad()
    def is_wrapped(self, ids):
        return {"ids": ids}


def test_only_an_override_that_computes_nothing_is_harmless():
    methods = {name: each for name, each in vars(Preparing).items() if callable(each)}
    methods["has_no_source"] = eval("lambda self, ids: ids")
    assert [name for name, each in methods.items() if _only_hands_on(each)] == ["drops"]
