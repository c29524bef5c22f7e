"""Models that are row-wise in their first calls, and act otherwise on later lengths or values."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.harness import case, run
from tests.support.ragged import Ragged, check_all, graphs, lengths
from tests.support.splits import check
from tests.support.whole import seed, trial


class Using(nn.Linear):
    def __init__(self, use):
        super().__init__(6, 6)
        self.use = use

    def forward(self, *args):
        return self.use(super().forward, *args)


# ---- Caches ----


def growing(finish, layer, x, cache):
    cache.keys = torch.cat([cache.keys, layer(x)[:, None]], 1)
    return finish(cache.keys, cache.keys.shape[1]).sum(1)


def keeping(layer, x, cache):
    cache.last, cache.keys = x.contiguous(), cache.keys.contiguous()
    return layer(x) + cache.keys.sum(1)


CACHES = {
    "beyond a bound": partial(growing, lambda keys, n: F.dropout(keys) if n > 9 else keys),
    "now and then": partial(growing, lambda keys, n: keys / keys.std() if n % 8 == 0 else keys),
    "an excess": partial(growing, lambda keys, n: keys - keys.mean() if n - 9 > 0 else keys),
    "a copy only of what has gaps": keeping,
}


def test_a_cache_may_reach_a_length_at_which_the_code_does_something_else():
    @torch.no_grad()
    def job(strategy):
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("ignore")
        for name, use in CACHES.items():
            found = []
            for prepare in strategy.distribute, lambda model: model:
                seed(0)
                model = prepare(Using(use))
                cache = SimpleNamespace(keys=torch.randn(7, 6, 12)[..., ::2])
                found.append([model(x, cache) for x in torch.randn(7, 5, 6).unbind(1)])
            with case(name):
                torch.testing.assert_close(*found)

    run(2, job)


def viewing(layer, x, cache):
    cache.first = (y := layer(x))[:, :2]
    return y


def squeezing(layer, x, skipped):
    return layer(x)[:, skipped:].squeeze(1).softmax(-2)


def test_a_stored_view_follows_its_result_and_a_count_may_squeeze_an_axis():
    @torch.no_grad()
    def results(prepare):
        seed(0)
        cache, model = SimpleNamespace(), prepare(Using(squeezing))
        prepare(Using(viewing))(torch.randn(7, 6), cache).mul_(2)
        return [cache.first + 0, *(model(torch.randn(7, 6, 6), skipped) for skipped in range(2, 6))]

    def job(strategy):
        warnings.simplefilter("ignore")
        torch.testing.assert_close(results(strategy.distribute), results(lambda model: model))

    run(2, job)


def test_a_triangle_goes_along_rows_even_where_it_leaves_a_few_as_they_are():
    assert "along its rows" in trial(Using(lambda layer, x: layer(x).triu(-6)), torch.randn(9, 6))


def strides_picked(rows, x):
    return torch.tensor(x.permute(0, 3, 1, 2)[rows].stride())


def test_picked_rows_lie_in_memory_as_they_would_in_one_process():
    images = torch.randn(5, 2, 4, 3).double()
    for rows in [4, 0, 3, 1, 2], [1, 0, 4, 4, 3, 2], [0, 2, 3], [True, False, True, True, True]:
        with torch.no_grad():
            pick = partial(strides_picked, torch.tensor(rows))
            check(pick, [images], [(0, (3, 2))], order=0)


# ---- Ragged batches ----


def attending(allowed, layer, x, edges, graph):
    scores = layer(x) @ x.T
    is_seen = (graph[:, None] == graph) & allowed(scores, torch.arange(len(x)))
    return scores.masked_fill(~is_seen, -1e9).softmax(-1) @ x


def by_parity(layer, x, edges, graph):
    count = int(graph.max()) + 1
    return x.new_zeros(count, 6).index_add(0, graph, layer(x)) * (1 + count % 2)


def of_graphs(model, step):
    """From the second call on, one graph has a single node."""
    return model(*graphs([*lengths(), 1] if step else lengths()))


def of_lists(model, step):
    return model([torch.randn(size - bool(step), 6) for size in lengths()])


# A node that may attend to nothing attends to all of the batch.
MASKS = {
    "all but itself": lambda scores, order: order[:, None] != order,
    "only earlier ones": lambda scores, order: order[:, None] > order,
    "only like ones": lambda scores, order: scores > -1,
}


@pytest.mark.extra
def test_a_ragged_batch_may_have_rows_unlike_those_of_its_trial():
    uses = {name: partial(attending, mask) for name, mask in MASKS.items()} | {"odd": by_parity}
    cases = {name: Ragged(partial(Using, use), of_graphs) for name, use in uses.items()}
    causal = partial(attending, lambda scores, order: order[:, None] >= order)
    cases["itself too"] = Ragged(partial(Using, causal), of_graphs, "graphs")
    squeezing = partial(Using, lambda layer, xs: [layer(x).squeeze() for x in xs])
    check_all(2, cases | {"squeezed": Ragged(squeezing, of_lists, "the tensors of a list")})


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Using(lambda layer, x: layer(x).tanh()) for _ in range(2))

    def forward(self, clips):
        return torch.stack([self.blocks[1](self.blocks[0](each)).mean(0) for each in clips])


@pytest.mark.extra
def test_sharded_blocks_may_run_once_for_each_tensor_of_a_list():
    check_all(2, {"clips": Ragged(Looping, of_lists)}, rows=7, shard=[Using])
