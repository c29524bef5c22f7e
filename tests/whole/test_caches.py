"""Decoding loops, whose cache stays divided among replicas from one call to the next."""

import random
import re
import warnings
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shoal.whole import sampling
from shoal.whole.planning import rows as by_rows
from shoal.whole.row_wise import RowWiseCall
from shoal.whole.split.communicator import Communicator
from shoal.whole.split.tensor import SplitTensor
from tests.support.harness import case, run
from tests.support.whole import Multiplications, seed

WORDS, WIDTH, WINDOW = 6000, 8, 5  # Enough words for six rows of logits to stay split.


class Cache:
    """It has tuples, a counter, a table without rows, and a sliding window."""

    def __init__(self):
        self.layers, self.seen, self.scale = {}, 0, torch.linspace(1, 2, WIDTH)

    def extend(self, layer, *new):
        if layer in self.layers:
            new = [torch.cat(pair, 1) for pair in zip(self.layers[layer], new, strict=True)]
        self.layers[layer] = tuple(each[:, -WINDOW:] if layer else each for each in new)
        return new

    def reorder(self, rows):
        self.layers = {n: (k.index_select(0, rows), v[rows]) for n, (k, v) in self.layers.items()}


class Block(nn.Linear):
    def __init__(self, number):
        super().__init__(WIDTH, 3 * WIDTH)
        self.number = number

    def forward(self, x, cache):
        query, key, value = F.dropout(super().forward(x), 0.1, self.training).chunk(3, -1)
        keys, values = cache.extend(self.number, key * cache.scale, value)
        return x + (query @ keys.mT * query.shape[-1] ** -0.5).softmax(-1) @ values


class Decoder(nn.Module):
    def __init__(self, is_opened=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.is_opened = nn.ModuleList(map(Block, range(2))), is_opened

    def forward(self, tokens, cache, start):
        if self.is_opened:
            assert tokens.min() >= 0
        positions = torch.arange(tokens.shape[1], device=tokens.device) + start + cache.seen
        x = self.embedding(tokens) + positions.sin()[:, None]
        cache.seen += tokens.shape[1]
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x[:, -1]), cache


def greedy(logits, cache):
    return logits.argmax(-1, keepdim=True)


def sampled(logits, cache):
    return logits.softmax(-1).multinomial(1)


def by_beams(beams, logits, cache):
    best = logits.log_softmax(-1).view(-1, beams * WORDS).topk(beams).indices
    cache.reorder((best // WORDS + beams * torch.arange(len(best))[:, None]).flatten())
    return best.view(-1, 1) % WORDS


def decode(model, choose, rows, steps):
    seed(1)
    new, cache, text = torch.randint(WORDS, (rows, 3)), Cache(), []
    with Multiplications() as work:
        for step in range(steps):
            logits, returned = model(new, cache, step)
            assert returned is cache
            text.append(new := choose(logits, cache))
    return (torch.cat(text, 1), cache.layers, cache.seen, torch.rand(())), work.count


def pair(strategy, build):
    torch.set_default_dtype(torch.float64)
    plain, model = [(seed(0), build())[1] for _ in range(2)]
    return plain, strategy.distribute(model)


def gathered(strategy, model):
    return set(re.findall(r"^  (.+): [\d.]+ .iB$", strategy.explain(model), re.MULTILINE))


@pytest.mark.slow
@pytest.mark.extra_for(is_opened=True)
@pytest.mark.parametrize("is_opened", [False, True])
def test_only_the_choices_travel_and_a_growing_cache_needs_few_trials(is_opened):
    @torch.no_grad()
    def job(strategy):
        plain, model = pair(strategy, partial(Decoder, is_opened))
        outcomes, judge = [], mock.Mock(wraps=by_rows.judge)
        for choose in greedy, sampled, partial(by_beams, 3):
            with mock.patch.object(by_rows, "judge", judge):
                expected, all_work = decode(plain, choose, 12, 20)
                result, own_work = decode(model, choose, 12, 20)
            outcomes.append((result, expected))
            assert own_work <= 0.6 * all_work, strategy.explain(model)
            assert type(result[0]) is torch.Tensor
            assert type(result[1][0][0]) is SplitTensor
        assert judge.call_count <= 12 * (1 + 2 * is_opened)  # For each module, in 60 calls.
        assert gathered(strategy, model) == {"aten.argmax", "aten.multinomial", "aten.topk"}
        assert strategy.explain(model).count("opened") == is_opened, strategy.explain(model)
        for result, expected in outcomes:
            torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-9)

    run(2, job)


@pytest.mark.slow
@pytest.mark.extra_for(replicas=5)
@pytest.mark.parametrize("replicas", [3, 5])
def test_random_loops_give_one_process_s_tokens(replicas):
    """Shares cut through a prompt's beams, and some batches have fewer rows than replicas."""

    def job(strategy):
        warnings.simplefilter("ignore")
        chance = random.Random(replicas)
        plain, model = pair(strategy, Decoder)
        for _ in range(8):
            beams, prompts = chance.randint(1, 4), chance.randint(1, 5)
            choose = chance.choice([greedy, sampled, partial(by_beams, beams)])
            mode = chance.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])
            with case((beams, prompts, choose, mode)), mode():
                found = [decode(each, choose, beams * prompts, 4)[0] for each in (model, plain)]
                torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)

    run(replicas, job)


def test_gradients_flow_through_a_cache_from_call_to_call():
    def job(strategy):
        found = []
        for model in pair(strategy, Decoder):
            seed(1)
            cache, text = Cache(), torch.randint(WORDS, (7, 4))
            logits = [model(text[:, step : step + 1], cache, 0)[0] for step in range(3)]
            F.cross_entropy(torch.stack(logits, 2), text[:, 1:]).backward()
            found.append([each.grad for each in model.parameters()])
        torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)

    run(2, job)


class Using(nn.Linear):
    def __init__(self, use):
        super().__init__(4, 4)
        self.use = use

    def forward(self, x, state):
        return self.use(super().forward(x), state)


def written_in_place(y, state):
    return y + state.rows.add_(y)


def mixed_when_stored(y, state):
    state.rows = state.rows + y.mean(0)
    return y


USES = {
    "a count as an axis": lambda y, state: y.cumsum(state.count % 3),
    "a count as a switch": lambda y, state: y - y.mean(0) if state.count > 4 else y,
    "a count as a key": lambda y, state: y * dict.fromkeys(range(9), 2)[state.count],
    "a count of rows": lambda y, state: y + y[-state.count - 3 :].sum(0),
    "the number of held rows": lambda y, state: y / len(state.rows),
    "written in place": written_in_place,
    "mixed when stored": mixed_when_stored,
}


def test_what_mixes_rows_by_way_of_an_object_is_seen():
    @torch.no_grad()
    def job(strategy):
        warnings.simplefilter("ignore")
        for name, use in USES.items():
            found = []
            for model in pair(strategy, partial(Using, use)):
                seed(1)
                state, results = SimpleNamespace(rows=(first := torch.randn(9, 3, 4))), []
                for state.count in 1, 2, 4, 5, 6, 3:
                    results.append(model(torch.randn(9, 3, 4), state))
                found.append((results, state.rows, first))
            torch.testing.assert_close(*found, msg=name)

    run(2, job)


def test_a_call_that_raises_leaves_the_whole_batch_in_the_cache():
    @torch.no_grad()
    def job(strategy):
        _, model = pair(strategy, Decoder)
        tokens, cache = torch.ones(6, 1, dtype=torch.long), Cache()
        for _ in range(5):
            model(tokens, cache, 0)
        with pytest.raises(IndexError):
            model(tokens * WORDS, cache, 0)
        assert cache.layers[0][0].shape == (6, 5, WIDTH)

    run(2, job)


def test_a_layer_s_old_keys_are_freed_before_the_call_ends():
    @torch.no_grad()
    def job(strategy):
        _, model = pair(strategy, Decoder)
        tokens, cache, alive = torch.ones(6, 1, dtype=torch.long), Cache(), []
        for _ in range(4):
            model(tokens, cache, 0)
        old, run_forward = weakref.ref(cache.layers[0][0].own_rows()), RowWiseCall._run

        def spy(*args):
            return run_forward(*args), alive.append(old() is not None)

        with mock.patch.object(RowWiseCall, "_run", lambda *args: spy(*args)[0]):
            model(tokens, cache, 0)
        assert alive == [False]

    run(2, job)


def test_samples_are_one_process_s_and_so_are_their_errors():
    def job(strategy):
        communicator, sizes = Communicator(strategy._replica.group), (3, 1, 2)

        def split(whole):
            return SplitTensor(communicator.own(whole, 0, sizes), 0, sizes, communicator)

        for skips in sampling._racing_is_right(torch.float32), False:
            for count, replaces, generator in (1, 0, None), (4, 0, torch.Generator()), (4, 1, None):
                found = []
                for prepare in torch.clone, split:
                    torch.manual_seed(0), generator and generator.manual_seed(1)
                    chances = prepare(torch.rand(6, 700))
                    with mock.patch.object(sampling, "_racing_is_right", return_value=skips):
                        tokens = chances.multinomial(count, bool(replaces), generator=generator)
                    found.append((tokens, torch.rand(3, generator=generator)))
                torch.testing.assert_close(*found)
        assert communicator.gathered.total() == 2 * 6 * (1 + 4 + 4) * 8
        state = torch.get_rng_state()
        with pytest.raises(RuntimeError, match="probability tensor"):
            split(torch.arange(-1.0, 11).view(6, 2)).multinomial(1)
        assert torch.equal(torch.get_rng_state(), state)

    run(3, job)
    assert sampling._racing_is_right(torch.float32) or not sampling.draws.HAS_KERNEL
