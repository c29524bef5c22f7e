"""A sharded model trains as one process does, in both loops, in float64."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.compat.sharding import is_shard, rows_of
from shoal.sharding.blocks import find_blocks
from tests.support.harness import assert_all_raised, attempt, case, run
from tests.support.models import Plain

WORDS, WIDTH = 13, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)  # Some shards are empty.

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its head is tied, one block is frozen, one layer is unused, and one weight is a scalar."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[1].requires_grad_(False)
        self.blocks[0].unused = nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.encode(tokens)) * self.scale

    def encode(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.through(block, x)
        return x

    def through(self, block, x):
        return block(x)


class TiedAcrossBlocks(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks.append(self.blocks[0])


class Checkpointed(Net):
    def through(self, block, x):
        return checkpoint(block, x, use_reentrant=block is self.blocks[2] and x.requires_grad)


class Routed(Net):
    """Only rows that start with word 0 use the expert, so some replicas have no gradient for it."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(WIDTH, WIDTH)

    def encode(self, tokens):
        x, chosen = super().encode(tokens), tokens[:, 0] == 0
        return x.index_put([chosen], self.expert(x[chosen])) if chosen.any() else x


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 1), nn.Linear(1, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def with_lora():
    model = Net().requires_grad_(False)
    for block in model.blocks:
        block.up = Adapted(block.up)
    return model


def layers():
    """The in-place activation writes to a unit's result, which is a view."""
    hidden = [nn.Linear(WIDTH, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Linear(4, WORDS)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *hidden)


def batches():
    """Of 7, 7 and 2 rows."""
    tokens = torch.randint(WORDS, (16, 5), generator=torch.Generator().manual_seed(3))
    tokens[[0, 7], 0] = 0
    return DataLoader(TensorDataset(tokens[:, :4], tokens[:, 1:]), 7)


def build(strategy, loop, make=Net, shard=True):
    torch.manual_seed(0)
    model = make().double()
    if isinstance(strategy, Plain):
        return strategy.prepare(model), batches()
    if loop == "whole":
        return strategy.distribute(model, shard=shard), batches()
    return strategy.prepare(model, shard=shard), strategy.distribute_dataset(batches())


def loss_of(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def train(strategy, loop, make=Net, shard=True, call=nn.Module.__call__, accumulate=1, **options):
    model, data = build(strategy, loop, make, shard)
    optimizer, norms = optim.AdamW(model.parameters(), 0.01, eps=1e-3, **options), []
    for index, (x, y) in enumerate([*batches()] * 2 if loop == "whole" else chain_twice(data), 1):
        loss_of(call(model, x), y).backward()
        if index % accumulate == 0:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(x)
        model.train()
    is_plain = isinstance(strategy, Plain)
    state = model.state_dict() if is_plain else strategy.full_state_dict(model)
    return state, [norm.item() for norm in norms] if strategy.is_chief else None


def chain_twice(data):
    yield from data
    yield from data


CASES = {
    "plain": {},
    "accumulating, with a fused optimizer": {"accumulate": 2, "fused": True},
    "named classes, nested": {"shard": (Block, nn.LayerNorm), "foreach": True},
    "one unit": {"shard": ()},
    "tied across blocks": {"make": TiedAcrossBlocks},
    "checkpointed": {"make": Checkpointed},
    "routed": {"make": Routed},
    "LoRA": {"make": with_lora},
    "layers": {"make": layers},
    "an embedding as a block": {"make": layers, "shard": nn.Embedding},
    "called in parts": {"call": lambda model, x: model.head(model.encode(x))},
    "called twice": {"call": lambda model, x: model(x) + model(x.flip(1))},
}


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "names"), [(2, ["plain"]), (3, [*CASES]), (4, ["plain"])])
def test_training_equals_one_process(replicas, names):
    cases = {
        (name, loop): partial(train, loop=loop, **CASES[name])
        for name in names
        for loop in ("whole", "per replica")
    }

    def job(strategy):
        warnings.filterwarnings("ignore", "Only .* of the work is divided")
        results = {}
        for name, loop in cases.items():
            with case(name):
                results[name] = loop(strategy)
        assert not torch.distributed.is_initialized()
        return results

    chiefs, *others = run(replicas, job)
    for name, loop in cases.items():
        with case(name):
            expected = loop(oracle := Plain())
            oracle.assert_weights_moved()
            torch.testing.assert_close(chiefs[name], expected, rtol=1e-9, atol=1e-9)
            assert all(other[name][0] == {} for other in others)


@pytest.mark.slow
def test_a_layer_that_outweighs_the_blocks_is_one_itself():
    with torch.device("meta"):
        model = Net()
        model.embedding = nn.Embedding(1 << 20, WIDTH)
    assert find_blocks(model, None) == {model.embedding, *model.blocks}


@pytest.mark.slow
def test_across_hosts_too():
    env = lambda rank: {"SHOAL_HOST": f"host-{rank // 2}"}  # noqa: E731
    results = run(3, train, "per replica", env=env)
    torch.testing.assert_close(results[0], train(Plain(), "whole"), rtol=1e-9, atol=1e-9)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64
        self.weights = nn.ParameterList(
            torch.arange(3 * rows).view(rows, 3).to(dtype) for rows, dtype in enumerate(dtypes, 1)
        )

    def forward(self, scale):
        return [weight * scale for weight in self.weights]


def test_a_unit_of_several_dtypes_crosses_hosts_and_float16_does_not_overflow():
    def job(strategy):
        model, expected = strategy.prepare(Mixed(), shard=True), Mixed()(1)
        torch.testing.assert_close(model(1), expected, rtol=0, atol=0)
        sum(each.real.double().sum() for each in model(1 << 15)).backward()
        for weight in model.weights:
            assert weight.grad.full_tensor().eq(1 << 15).all()

    run(3, job, env=lambda rank: {"SHOAL_HOST": f"host-{rank // 2}"})


def test_a_replica_holds_only_its_rows_and_the_work_is_divided():
    def job(strategy):
        model, data = build(strategy, "whole")
        optimizer = optim.Adam(model.parameters())
        x, y = next(iter(data))
        loss_of(model(x), y).backward()
        optimizer.step()
        weight = model.blocks[0].down.weight
        tensors = weight, weight.grad, optimizer.state[weight]["exp_avg"]
        assert all(map(is_shard, tensors))
        whole = weight.grad.full_tensor()
        assert weight.grad.norm().item() == pytest.approx(whole.norm().item())
        assert float(weight.grad.max()) == float(whole.max())
        assert torch.equal(weight, weight.clone())
        assert type(model.blocks[0]) is Block
        assert int(strategy.explain(model).partition("%")[0]) > 90
        optimizer.zero_grad()
        assert copy.deepcopy(model).head.weight.to_local().equal(model.head.weight.to_local())
        strategy.check_replicas(model)
        return rows_of(weight), {len(tensor.to_local()) for tensor in tensors}

    assert run(3, job) == [(slice(0, 4), {4}), (slice(4, 8), {4}), (slice(8, 10), {2})]


@pytest.mark.slow
def test_edits_penalties_and_errors_that_are_caught_leave_one_processs_answer():
    def job(strategy):
        model, data = build(strategy, "whole")
        whole = lambda p: p.full_tensor() if is_shard(p) else p  # noqa: E731
        optimizer = optim.SGD(model.parameters(), 0.1)
        for x, y in data:
            with pytest.raises(IndexError):
                model(x + WORDS)
            with model.blocks[0].register_full_backward_hook(lambda *_: 1 / 0):
                broken = model(x)
            with pytest.raises(ZeroDivisionError):
                broken.sum().backward()
            optimizer.zero_grad()
            (loss_of(model(x), y) + whole(model.head.weight).square().mean()).backward()
            optimizer.step()
            with torch.no_grad():
                model.blocks[2].down.weight.mul_(0.9)
            model.blocks[0].up.weight.data.mul_(0.8)
            model.to("cpu").load_state_dict(copy.deepcopy(model.state_dict()))
        return {name: whole(p).detach() for name, p in model.named_parameters()}

    torch.testing.assert_close(run(2, job)[1], job(Plain()), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_a_replica_that_skips_a_block_gets_a_mismatch():
    def job(strategy):
        model, data = build(strategy, "per replica")
        if strategy.replica_id == 1:
            model.through = lambda block, x: x if block is model.blocks[1] else block(x)
        model(next(iter(data))[0])

    assert_all_raised(
        attempt(3, job), shoal.MismatchError, "`blocks.1`", "`blocks.2`", "same blocks"
    )


@pytest.mark.slow
def test_what_cannot_be_sharded_is_refused_in_words():
    def sharded(strategy, then, **options):
        then(strategy.prepare(Net(), **{"shard": True} | options), torch.ones(4, 2).long())

    def job(strategy):
        def alone(model, x):
            with strategy.alone():
                model(x)

        refusals = {
            "Under PairAveraging": partial(
                sharded, strategy, None, algorithm=shoal.PairAveraging()
            ),
            "no such module": partial(sharded, strategy, None, shard=nn.GRU),
            "classes of the blocks": partial(sharded, strategy, None, shard="Block"),
            "Inside `strategy.alone": partial(sharded, strategy, alone),
            "already sharded": lambda: strategy.distribute(
                nn.Sequential(strategy.distribute(Net(), shard=True))
            ),
            "differentiated again": partial(
                sharded, strategy, lambda model, x: model(x).sum().backward(create_graph=True)
            ),
        }
        for words, action in refusals.items():
            with case(words), pytest.raises((shoal.ShoalError, ValueError, TypeError), match=words):
                action()

    run(2, job)
    threads = shoal.MirroredStrategy(["cpu:0", "cpu:1"])
    with threads, pytest.raises(ValueError, match="one replica in each process"):
        threads.prepare(Net(), shard=True)
