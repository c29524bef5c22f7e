"""Batches whose rows have unlike sizes: sequences, bags, graphs, packed documents and lists."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from shoal.whole.divisions.batch import RowRange, shares_by_work
from shoal.whole.divisions.guessing import guess_divisions, measure, of_bags, of_lead
from shoal.whole.divisions.sequences import Packed
from tests.support.ragged import Ragged, check_all, documents, graphs, lengths

# ---- Packed sequences ----


def of_sequences(model, step, is_sorted=False, states=0):
    sizes = sorted(lengths(), reverse=True) if is_sorted else lengths()
    steps = [torch.randn(size, 6, requires_grad=True) for size in sizes]
    state = [torch.randn(4, len(sizes), 8, requires_grad=True) for _ in range(states)]
    packed = rnn.pack_sequence(steps, enforce_sorted=is_sorted)
    output, last = model(packed, state if states > 1 else next(iter(state), None))
    assert (output.sorted_indices is None) == is_sorted
    return rnn.pad_packed_sequence(output)[0], last, steps, state


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.read = nn.Embedding(20, 6), nn.GRU(6, 16), nn.Linear(16, 2)

    def forward(self, tokens, sizes):
        packed = rnn.pack_padded_sequence(self.embed(tokens), sizes, True, enforce_sorted=False)
        return self.read(rnn.pad_packed_sequence(self.gru(packed)[0], True)[0])


def of_padded(model, step):
    sizes = torch.tensor(lengths())
    return model(torch.randint(20, (len(sizes), int(sizes.max()))), sizes)


# ---- Bags ----


def bags(sizes, has_last=False):
    ends = torch.tensor([0, *sizes]).cumsum(0)
    return torch.randint(1, 30, (sum(sizes),)), ends if has_last else ends[:-1]


def of_bags_(model, step):
    sizes = lengths()
    sizes[1], sizes[-1] = 0, sizes[-1] * (step % 2)  # An empty last bag looks like a last offset.
    ids, offsets = bags(sizes, model.include_last_offset)
    weights = torch.rand(len(ids), requires_grad=True) if model.mode == "sum" else None
    return model(ids, offsets, per_sample_weights=weights), weights


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(30, 4, mode="sum") for _ in range(3))
        self.bottom = nn.Linear(5, 4)
        self.top = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 1))

    def forward(self, dense, offsets, ids):
        pooled = [table(ids[k], offsets[k]) for k, table in enumerate(self.tables)]
        features = torch.cat([self.bottom(dense), *pooled], 1).view(len(dense), -1, 4)
        return self.top((features @ features.mT).flatten(1))


def of_clicks(model, step, is_stacked=False):
    # At first every bag has one id, so nothing shows which offsets are for which ids.
    sizes = [lengths(40) if step else [1] * 40 for _ in range(3)]
    ids, offsets = zip(*map(bags, sizes), strict=True)
    return model(torch.randn(40, 5), torch.stack(offsets) if is_stacked else [*offsets], [*ids])


class Crossed(Recommender):
    def forward(self, dense, offsets, ids):
        return super().forward(dense, offsets[::-1], ids)


def of_like_totals(model, step):
    sizes = lengths(40) if step else [2] * 40
    ids, offsets = zip(*(bags(random.sample(sizes, 40)) for _ in range(3)), strict=True)
    return model(torch.randn(40, 5), [*offsets], [*ids])


# ---- Graphs ----


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, edges):
        source, target = edges
        messages = F.dropout(self.message(x[source]), 0.2)
        index = target[:, None].expand_as(messages)
        degrees = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target)))
        return self.update(x.scatter_add(0, index, messages) / degrees[:, None])


class Network(nn.Module):
    def __init__(self, twist=lambda x, edges, graph: x):
        super().__init__()
        self.layers, self.norm = nn.ModuleList([Convolution(), Convolution()]), nn.BatchNorm1d(6)
        self.head, self.twist = nn.Linear(6, 2), twist

    def forward(self, x, edges, graph, count=None):
        for layer in self.layers:
            x = F.dropout(self.norm(layer(x, edges)).tanh(), 0.1)
        x, count = self.twist(x, edges, graph), count or int(graph.max()) + 1
        return self.head(F.dropout(x.new_zeros(count, 6).index_add(0, graph, x), 0.1))


def of_graphs(model, step, has_count=False, crosses=False):
    x, edges, graph = graphs(lengths())
    if crosses and step > 1:
        edges[:, 0] = torch.tensor([0, len(x) - 1])
    return model(x, edges, graph, *[int(graph[-1]) + 1] * has_count), x


class OfObject(Network):
    def forward(self, data):
        return super().forward(data.x, data.edges, data.graph)


def of_an_object(model, step):
    x, edges, graph = graphs(lengths())
    return model(SimpleNamespace(x=x, edges=edges, graph=graph)), x


class OnEdges(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(14, 3)

    def forward(self, x, source, target, features, graph):
        return self.score(torch.cat([x[source], x.index_select(0, target), features], 1))


def of_edges(model, step):
    x, edges, graph = graphs(lengths(), edges_a_node=1)  # So `features` could be the nodes'.
    edges = edges[:, edges[0].argsort()] if step == 0 else edges
    features = torch.randn(len(x), 2, requires_grad=True)
    return model(x, edges[0].clone(), edges[1].clone(), features, graph), features


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x, edges, graph):
        source, target = torch.cat([edges, torch.arange(len(x)).repeat(2, 1)], 1)
        scale = target.bincount(minlength=len(x)).double().rsqrt()
        messages = self.layer(x)[source] * (scale[source] * scale[target])[:, None]
        return torch.zeros_like(x).index_add_(0, target, messages)


# Each is multiplied by 0 at first, so that no comparison of results could find it.
class Gated(Network):
    def __init__(self, term):
        super().__init__()
        self.gate, self.term = nn.Parameter(torch.zeros(())), term

    def forward(self, x, edges, graph):
        return super().forward(x + self.gate * self.term(x, edges, graph), edges, graph)


TWISTS = {
    "the wrong level": lambda x, edges, graph: x[graph],
    "the graph's number": lambda x, edges, graph: graph[:, None],
    "a neighbour": lambda x, edges, graph: x.index_add(0, edges[0], x[edges[1] - 1]),
    "all graphs": lambda x, edges, graph: x.mean(0),
    "many graphs": lambda x, edges, graph: x * 2 if int(graph.max()) > 7 else x,
    "many nodes": lambda x, edges, graph: x * 2 if len(x) > 40 else x,
}


# ---- Packed documents ----


class Block(nn.Module):
    def __init__(self, leak=None):
        super().__init__()
        self.qkv, self.out, self.leak = nn.Linear(8, 24), nn.Linear(8, 8), leak
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x, mask):
        query, key, value = self.qkv(x).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.1)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1)
        return x + self.gate * self.leak(x) if self.leak else x


class Reader(nn.Module):
    def __init__(self, leak=None, call=lambda block, *args: block(*args), is_masked=True):
        super().__init__()
        self.embed, self.place = nn.Embedding(20, 8), nn.Embedding(40, 8)
        self.blocks, self.head = nn.ModuleList([Block(leak), Block(leak)]), nn.Linear(8, 20)
        self.call, self.is_masked = call, is_masked

    def forward(self, tokens, positions):
        document, order = (positions == 0).cumsum(1), torch.arange(tokens.shape[1])
        mask = (document[:, :, None] == document[:, None]) & (order[:, None] >= order)
        x = self.embed(tokens) + self.place(positions)
        for block in self.blocks:
            x = self.call(block, x, mask[:, None] if self.is_masked else None)
        return self.head(x)


def of_documents(model, step):
    return model(*documents(lengths()))


def of_masks(model, step):
    """The same shapes every time. One token sees another document in the third call."""
    sizes = random.sample([3, 4, 5, 6, 3, 4, 5, 6, 2, 2], 10)
    mask = torch.block_diag(*(torch.ones(n, n).tril() for n in sizes)).bool()
    mask[-2, 0] = step == 2
    return model(x := torch.randn(1, len(mask), 8, requires_grad=True), mask), x


LEAKS = {
    "the last token": lambda x: x.roll(1, 1),
    "a convolution": lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "unmasked attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "a place in the row": lambda x: torch.arange(x.shape[1])[:, None],
}


# ---- Lists ----


class Pictures(nn.Module):
    def __init__(self, each=lambda x, index, xs: x):
        super().__init__()
        self.look, self.read, self.each = nn.Conv2d(2, 4, 2), nn.Linear(4, 3), each

    def forward(self, pictures):
        maps = [self.look(self.each(x, i, pictures)).tanh() for i, x in enumerate(pictures)]
        pooled = torch.stack([each.mean((1, 2)) for each in maps])
        return self.read(F.dropout(pooled, 0.2)), [each * 2 for each in maps]


def of_pictures(model, step):
    pictures = [torch.randn(2, 1 + size, 3 + size % 2, requires_grad=True) for size in lengths()]
    return model(pictures), pictures


LOOPS = {
    "its place": lambda x, index, xs: x * 2 if index > 7 else x,
    "the longest": lambda x, index, xs: F.pad(
        x, (0, 0, 0, max(y.shape[1] for y in xs) - x.shape[1])
    ),
    "the first": lambda x, index, xs: x + 0 * xs[0].mean(),
    "draws": lambda x, index, xs: x + torch.randn(x.shape),
    "a rare branch": lambda x, index, xs: F.dropout(x) if x.shape[1] == 5 else x,
}

_lstm = partial(nn.LSTM, 6, 8, 2, dropout=0.3, bidirectional=True)
_gru = partial(nn.GRU, 6, 8, 4, dropout=0.3)
_checkpointed = partial(checkpoint, use_reentrant=False)

DIVIDED = {
    "an LSTM": Ragged(_lstm, partial(of_sequences, states=2), "sequences"),
    "a sorted GRU": Ragged(_gru, partial(of_sequences, is_sorted=True, states=1), "sequences"),
    "a tagger": Ragged(Tagger, of_padded, "sequences"),
    "bags": Ragged(partial(nn.EmbeddingBag, 30, 4, mode="sum"), of_bags_, "offsets"),
    "sparse gradients": Ragged(partial(nn.EmbeddingBag, 30, 4, sparse=True), of_bags_, "offsets"),
    "a last offset": Ragged(
        partial(nn.EmbeddingBag, 30, 4, mode="max", include_last_offset=True), of_bags_, "offsets"
    ),
    "tables": Ragged(Recommender, of_clicks, "offsets"),
    "stacked offsets": Ragged(Recommender, partial(of_clicks, is_stacked=True), "offsets"),
    "graphs": Ragged(Network, of_graphs, "graphs"),
    "counted graphs": Ragged(Network, partial(of_graphs, has_count=True), "graphs"),
    "an object": Ragged(OfObject, of_an_object, "graphs"),
    "edges": Ragged(OnEdges, of_edges, "graphs"),
    "loops": Ragged(Looped, of_graphs, "graphs"),
    "documents": Ragged(Reader, of_documents, "documents"),
    "checkpoints": Ragged(partial(Reader, call=_checkpointed), of_documents, "documents"),
    "pictures": Ragged(Pictures, of_pictures, "the tensors of a list"),
}
MISLEADING = {
    "crossed offsets": Ragged(Crossed, of_like_totals),
    "an edge between graphs": Ragged(Network, partial(of_graphs, crosses=True)),
    "a mask that changes": Ragged(Block, of_masks),
    "no mask": Ragged(partial(Reader, is_masked=False), of_documents),
    **{name: Ragged(partial(Gated, term), of_graphs) for name, term in TWISTS.items()},
    **{name: Ragged(partial(Reader, leak), of_documents) for name, leak in LEAKS.items()},
    **{name: Ragged(partial(Pictures, each), of_pictures) for name, each in LOOPS.items()},
}


def some(cases, *names):
    return {name: cases[name] for name in names}


ONE_OF_EACH = some(DIVIDED, "an LSTM", "tables", "graphs", "documents", "pictures")


@pytest.mark.slow
def test_ragged_batches_are_divided_and_a_wrong_guess_changes_no_result():
    check_all(2, ONE_OF_EACH | some(MISLEADING, "an edge between graphs", "a mask that changes"))


@pytest.mark.extra
@pytest.mark.parametrize("replicas", [2, 5])
def test_all_that_should_be_divided(replicas):
    check_all(replicas, DIVIDED)


@pytest.mark.extra
def test_all_that_could_mislead():
    check_all(2, MISLEADING)


@pytest.mark.extra
def test_more_replicas_than_rows():
    check_all(3, {name: case._replace(between=None) for name, case in ONE_OF_EACH.items()}, rows=2)


@pytest.mark.extra
def test_sharded_models():
    opened = {"pictures": DIVIDED["pictures"]._replace(between=None)}
    check_all(2, ONE_OF_EACH | opened, shard=True)


@pytest.mark.extra
def test_compiled_models():
    def compiled():
        (model := Looped()).compile(backend="eager")
        return model

    check_all(2, {"loops": Ragged(compiled, of_graphs, "graphs")})


@pytest.mark.parametrize("seed", range(5))
def test_any_range_of_rows_is_a_batch_of_those_rows(seed):
    torch.manual_seed(seed), random.seed(seed)
    sizes = lengths()
    start, stop = sorted(random.sample(range(len(sizes) + 1), 2))

    def taken(divisions, leaves):
        part = RowRange(measure(divisions, leaves), range(start, stop))
        return [each.take(leaf, part) for each, leaf in zip(divisions, leaves, strict=True)]

    steps = [torch.randn(size, 2) for size in sizes]
    (own,) = taken([Packed(1)], [rnn.pack_sequence(steps, enforce_sorted=False)])
    torch.testing.assert_close(rnn.unpack_sequence(own), steps[start:stop])

    whole, table = bags(sizes), nn.EmbeddingBag(30, 2)
    own = taken(next(guess_divisions(of_bags, whole)), whole)
    torch.testing.assert_close(table(*own), table(*whole)[start:stop])

    def pooled(x, edges, graph):
        return torch.zeros(int(graph[-1]) + 1, 6).index_add(0, graph[edges[1]], x[edges[0]])

    whole = graphs(sizes)
    own = taken(next(guess_divisions(of_lead, whole)), whole)
    torch.testing.assert_close(pooled(*own), pooled(*whole)[start:stop])


def test_shares_go_by_work():
    whole = documents([30, 3, 4, 5, 6, 7, 5])
    batch = measure(next(guess_divisions(of_lead, whole)), whole)
    assert shares_by_work(batch, 2, least=1) == (1, 6)
    assert shares_by_work(batch, 2, least=2) == (2, 5)
    assert np.min(shares_by_work(batch, 7, least=1)) == 1
