import dataclasses
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

import shoal
from shoal import MismatchError, ShoalError
from shoal.data.splitting import share_of, share_sizes, take_rows
from tests.support.harness import assert_all_raised, attempt, case, outcomes, run
from tests.support.models import (
    Plain,
    assert_same_as_one_process,
    counting,
    everything,
    own,
    scalar,
    step,
    values,
)


def joined(by_replica):
    """The global batches, from each replica's list of shares."""
    return [list(itertools.chain(*shares)) for shares in zip(*by_replica, strict=True)]


def read(strategy, loader, epochs=1):
    batches = strategy.distribute_dataset(loader)
    return [batch.tolist() for _ in range(epochs) for batch in batches]


class Stream(data.IterableDataset):
    def __init__(self, ids=range(12), shuffle=False):
        self.ids, self.shuffle = list(ids), shuffle

    def __iter__(self):
        info = data.get_worker_info()
        mine = self.ids[info.id :: info.num_workers] if info else self.ids
        return iter(random.sample(mine, len(mine)) if self.shuffle else mine)


@given(st.integers(0, 200), st.integers(1, 20))
def test_shares_are_consecutive_and_differ_by_at_most_one(rows, replicas):
    batch = {"x": torch.arange(rows)[:, None].repeat(1, 2), "names": [str(i) for i in range(rows)]}
    shares = [take_rows(batch, share_of(rows, replicas, r)) for r in range(replicas)]
    for share, expected in zip(shares, batch["x"].tensor_split(replicas), strict=True):
        assert torch.equal(share["x"], expected)
        assert share["names"] == [str(i) for i in expected[:, 0].tolist()]
    assert share_sizes(rows, replicas) == tuple(len(share["x"]) for share in shares)


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_workers_with_their_own_data_may_run_out_early(first_is_empty):
    def train(strategy):
        model, optimizer = scalar(strategy)
        everyone = [[]] * first_is_empty + [[1, 2, 3], [5, 6]]
        batches = strategy.distribute_datasets_from_function(
            lambda context: DataLoader(values(*everyone[context.input_pipeline_id]))
        )
        gradients = []
        for x in batches:
            step(optimizer, model(x).mean())
            gradients.append(model.w.grad.item())
        return len(batches), gradients, model.w.item()

    assert run(2 + first_is_empty, train) == [(3, [3, 4, 3], -10)] * (2 + first_is_empty)


def test_a_generator_from_an_input_function_is_built_again_each_pass():
    def train(strategy):
        batches = strategy.distribute_datasets_from_function(
            lambda _: (values(i) for i in range(2))
        )
        return [[x.item() for x in batches] for _ in range(2)]

    assert run(2, train) == [[[0, 1], [0, 1]]] * 2


@pytest.mark.parametrize("n", [2, 3])
def test_evaluation_counts_every_row_once(n):
    def evaluate(strategy):
        x = torch.cat(list(counting(strategy, 5, 4)))
        ids = [strategy.gather(ids) for ids in strategy.distribute_dataset(DataLoader(range(8), 7))]
        return (
            strategy.reduce("sum", len(x)),
            strategy.reduce("mean", x, axis=0),
            torch.cat(ids).tolist(),
        )

    assert run(n, evaluate) == [(5, 3, list(range(8)))] * n


SHUFFLED = [
    lambda: DataLoader(range(12), 12, shuffle=True),
    lambda: DataLoader(range(12), 12, shuffle=True, generator=torch.Generator().manual_seed(3)),
    lambda: DataLoader(range(12), 12, shuffle=True, num_workers=1, persistent_workers=True),
    lambda: DataLoader(range(12), 12, sampler=data.SubsetRandomSampler(range(12))),
    lambda: DataLoader(range(12), 12, sampler=data.WeightedRandomSampler([1] * 12, 12, False)),
    lambda: DataLoader(range(12), 12, sampler=Stream(shuffle=True)),
    lambda: DataLoader(Stream(shuffle=True), 12),
    lambda: DataLoader(Stream(shuffle=True), 12, num_workers=1),
]


def test_epochs_shuffle_by_themselves_and_alike_at_any_size():
    def orders(strategy):
        torch.manual_seed(strategy.replica_id)  # Only the chief's seed counts.
        return [read(strategy, make(), epochs=3) for make in SHUFFLED]

    by_size = [map(joined, zip(*run(n, orders), strict=True)) for n in (1, 2, 3)]
    for number, (alone, two, three) in enumerate(zip(*by_size, strict=True)):
        with case(number):
            assert alone == two == three
            assert [sorted(order) for order in alone] == [list(range(12))] * 3
            assert len(set(map(tuple, alone))) == 3


def test_replicas_and_epochs_draw_differently_and_reruns_alike():
    class Noisy(data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return values(torch.rand(()).item(), np.random.rand(), random.random())

    def draws(strategy, workers):
        torch.manual_seed(0)
        batches = strategy.distribute_dataset(DataLoader(Noisy(), 2, num_workers=workers))
        found = []
        for x in itertools.chain(batches, batches):
            mask = F.dropout(torch.ones(64)).nonzero().flatten().tolist()
            found += [*x.flatten().tolist(), tuple(mask), np.random.rand(), random.random()]
        return found

    first = run(2, draws, 0)
    assert len(set(first[0] + first[1])) == 2 * 4 * 6
    assert first == run(2, draws, 0) == run(2, draws, 2)


@pytest.mark.parametrize("leave", ["finish", "break", "raise", "zip"])
def test_replicas_share_one_stream_outside_the_loop(leave):
    def splits(strategy):
        def draw():
            split = data.random_split(range(50), [25, 25])[0].indices
            return split, np.random.rand(), random.random()

        scalar(strategy)
        before, batches = draw(), counting(strategy, 6, 2)
        try:
            for _ in (
                zip(batches, counting(strategy, 6, 2), strict=False) if leave == "zip" else batches
            ):
                torch.rand(strategy.replica_id + 1)
                if leave == "break":
                    break
                assert leave != "raise"
        except AssertionError:
            pass
        return before, draw()

    def unseeded():
        torch.seed(), np.random.seed(), random.seed()
        return splits(shoal.auto_strategy())

    one, other = outcomes(2, unseeded)
    assert one == other
    assert one[0] != one[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_gives_what_one_process_would_see(workers):
    loader = DataLoader(Stream(), 5, num_workers=workers)
    assert joined(run(3, read, loader)) == [batch.tolist() for batch in loader]


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DataLoader(Stream(range(rank, 12 + rank)), 4),
        lambda rank: DataLoader(Stream(range(8 + 4 * rank)), 4),
        lambda rank: DataLoader(range(12), 2, sampler=range(rank, 12, 2)),
        lambda rank: [values(rank, 1)],
    ],
)
def test_data_that_differs_between_replicas_is_an_error(make):
    results = attempt(2, lambda strategy: read(strategy, make(strategy.replica_id)))
    assert_all_raised(results, MismatchError, "different data", "distribute_datasets_from_function")


def test_a_loader_from_ddp_is_refused_or_keeps_its_batch():
    def job(strategy):
        sampler = data.DistributedSampler(range(12), 2, strategy.replica_id)
        loader = DataLoader(range(12), 3, sampler=sampler)
        for each in loader, DataLoader(range(12), batch_sampler=loader.batch_sampler):
            with pytest.raises(ValueError, match=r"`DistributedSampler`.*from_function"):
                strategy.distribute_dataset(each)
        batches = strategy.distribute_datasets_from_function(lambda context: loader)
        passes = [[x.tolist() for x in batches] for _ in range(2)]
        for epoch, found in enumerate(passes):
            sampler.set_epoch(epoch)
            assert found == [x.tolist() for x in loader]

    run(2, job)


def test_batches_that_would_be_cut_along_time_are_refused():
    def job(strategy, is_meant):
        model = strategy.prepare(nn.GRU(2, 2))
        if is_meant:
            shoal.allow("time_first")
        return [len(model(x)[0]) for x in strategy.distribute_dataset([torch.ones(8, 3, 2)])]

    assert_all_raised(attempt(2, job, False), ShoalError, "batch_first=False", '"time_first"')
    assert run(2, job, True) == [[4], [4]]


def test_each_replica_loads_only_its_own_rows():
    def loaded(strategy):
        class Logged(list):
            def __getitem__(self, index):
                seen.append(index)
                return index

        seen = []
        batches = strategy.distribute_dataset(DataLoader(Logged(range(7)), 4))
        seen.clear()  # Of the few items that replicas compare.
        list(batches)
        return seen

    assert run(2, loaded) == [[0, 1, 4, 5], [2, 3, 6]]


def test_a_worker_init_function_sees_the_users_dataset():
    class Offset(data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index + self.offset

    def start(worker):
        data.get_worker_info().dataset.offset = 10

    assert run(2, read, DataLoader(Offset(), 2, num_workers=1, worker_init_fn=start)) == [
        [[10]],
        [[11]],
    ]


def test_a_replica_with_no_rows_adds_nothing():
    def train(strategy):
        model, optimizer = scalar(strategy)
        for x in counting(strategy, 7, 6):
            step(optimizer, loss := model(x).mean())
        return len(x), model.w.grad.item(), strategy.mean(loss).item()

    assert run(3, train) == [(1, 7, -24.5), (0, 7, -24.5), (0, 7, -24.5)]


@pytest.mark.parametrize(("rows", "norm"), [(7, nn.Identity), (8, nn.BatchNorm1d)])
def test_a_model_that_cannot_take_an_empty_batch(rows, norm):
    class Flattening(nn.Sequential):
        def forward(self, x):
            return {"out": super().forward(x.view(len(x), -1))}

    def train(strategy):
        torch.manual_seed(0)
        model = Flattening(nn.Linear(1, 4), nn.Tanh(), norm(4), nn.Linear(4, 1)).double()
        model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
        for x in counting(strategy, rows, 6):
            output = model(x=x / 8)["out"]
            assert output.shape == (len(x), 1)
            step(optimizer, F.mse_loss(output[:, 0], x))
        return everything(model, optimizer)

    assert_same_as_one_process(run(3, train), train(Plain()))


class Pair(NamedTuple):
    x: torch.Tensor
    name: str


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    note: str = "constant"


def encoding(rows):
    from transformers import BatchEncoding

    return BatchEncoding({"x": torch.tensor(rows)})


@pytest.mark.parametrize(
    ("collate", "rows_of"),
    [
        (
            lambda r: data.default_collate([{"a": {"x": i}, "b": str(i)} for i in r]),
            lambda b: b["a"]["x"],
        ),
        (lambda r: data.default_collate([{"b": str(i)} for i in r]), lambda b: map(int, b["b"])),
        (lambda r: data.default_collate([Pair(i, str(i)) for i in r]), lambda b: map(int, b.name)),
        (lambda r: Record(torch.tensor(r)), lambda b: b.x),
        (encoding, lambda b: b.x),
        (lambda r: [str(i) for i in r], lambda b: map(int, b)),
        (lambda r: [torch.full((3, 2), i) for i in r], lambda b: [image[0, 0] for image in b]),
        (lambda r: pad_sequence([torch.full((i + 1,), i) for i in r], True), lambda b: b[:, 0]),
        (lambda r: pad_sequence([torch.full((i + 1,), i) for i in r]), lambda b: b[0]),
        (np.array, lambda b: b),
    ],
)
def test_batches_keep_their_structure(collate, rows_of):
    def rows(strategy):
        batches = list(strategy.distribute_dataset(DataLoader(range(5), 4, collate_fn=collate)))
        assert all(type(batch) is type(collate([0])) for batch in batches)
        return [[int(row) for row in rows_of(batch)] for batch in batches]

    assert run(2, rows) == [[[0, 1], [4]], [[2, 3], []]]


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(range(9), batch_sampler=[[8, 0, 3], [1], [2, 4, 5, 6, 7]]),
        DataLoader(range(9), 4, drop_last=True),
        DataLoader(Stream(), 5, drop_last=True),
        DataLoader([torch.arange(3), torch.arange(1)], batch_size=None),
        [torch.arange(3), torch.arange(1)],
    ],
)
def test_batches_are_those_of_the_loader(loader):
    assert joined(run(2, read, loader)) == [batch.tolist() for batch in loader]


def one_ahead(batches):
    previous = None
    for batch in batches:
        if previous is not None:
            yield previous
        previous = batch
    yield previous


@pytest.mark.parametrize("fetch", [iter, list, one_ahead, lambda batches: reversed(list(batches))])
@pytest.mark.parametrize("change", [lambda x: x, lambda x: x[:, None], torch.clone])
@pytest.mark.parametrize("weigh", [False, True])
def test_fetching_ahead_never_gives_a_wrong_weight(fetch, change, weigh):
    def train(strategy):
        model, optimizer = scalar(strategy)
        means = []
        for x in fetch(counting(strategy, 11, 4)):
            if weigh:
                strategy.weigh(len(x))
            step(optimizer, model(change(x)).mean())
            means.append((model.w.grad.item(), strategy.mean(x.mean()).item()))
        return sorted(means)

    results = attempt(2, train)
    if change is torch.clone and fetch is not iter and not weigh:
        assert_all_raised(results, ShoalError, "strategy.weigh")
    else:
        assert results == [[pytest.approx((mean, mean)) for mean in (2.5, 6.5, 10)]] * 2


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("change", [lambda x: x, torch.clone])
@pytest.mark.parametrize("weigh", [False, True])
def test_validation_between_a_fetch_and_its_backward(grad_mode, change, weigh):
    def train(strategy):
        model, optimizer = scalar(strategy)
        validation, found = counting(strategy, 5, 5), []
        for x in counting(strategy, 7, 4):
            loss = model(change(x)).mean()
            if weigh:
                strategy.weigh(1)
            with torch.set_grad_enabled(grad_mode):
                for v in validation:
                    model(change(v))
                    if weigh:
                        strategy.weigh(len(v))
                    found.append(strategy.mean(v.mean()).item())
            step(optimizer, loss)
            found.append(model.w.grad.item())
        return found

    assert run(2, train) == [pytest.approx([3, 2.5, 3, 6.25 if weigh else 6])] * 2


def test_two_loaders_at_once():
    def train(strategy, size, together):
        model, _ = scalar(strategy)
        for a, b in zip(counting(strategy, 4, 4), counting(strategy, size, size), strict=False):
            losses = [model(a).mean(), model(b).mean()]
            for loss in [sum(losses)] if together else losses:
                loss.backward()
        return model.w.grad.item()

    assert run(2, train, 6, True) == [2.5 + 3.5] * 2
    assert run(2, train, 3, False) == pytest.approx([2.5 + 2] * 2)
    assert_all_raised(attempt(2, train, 3, True), ShoalError, "strategy.weigh")


def test_batches_that_are_slices_of_one_tensor_keep_their_own_weights():
    def train(strategy):
        model, _ = scalar(strategy)
        parts = own(strategy, [1, 2, 3, 4], [10, 20, 30, 40]).split(own(strategy, (3, 1), (1, 3)))
        for x in list(strategy.distribute_datasets_from_function(lambda _: parts)):
            model(x).mean().backward()
        return model.w.grad.item()

    assert run(2, train) == pytest.approx([4 + 23.5] * 2)


def test_datasets_of_different_lengths_are_an_error():
    results = attempt(2, lambda s: s.distribute_dataset(DataLoader(range(100 - s.replica_id), 10)))
    assert_all_raised(results, MismatchError, "100 on replica 0", "99 on replica 1")


def test_samplers_of_different_lengths_are_an_error():
    def job(strategy):
        strategy.distribute_dataset(DataLoader(range(9), 2, sampler=range(9 - strategy.replica_id)))

    assert_all_raised(attempt(2, job), MismatchError, "number of batches")


def test_a_restored_dataset_yields_the_remainder():
    cases = list(itertools.product([range(10), Stream(range(10), shuffle=True)], [1, 3]))

    def make(strategy, dataset):
        return strategy.distribute_dataset(
            DataLoader(dataset, 4, shuffle=isinstance(dataset, range))
        )

    def unbroken(strategy, dataset, stop):
        batches, later = make(strategy, dataset), []
        for index, x in enumerate(batches, 1):
            later += [x.tolist()] * (index > stop)
            if index == stop:
                state = batches.state_dict()
        return state, later + [x.tolist() for x in batches]

    def resumed(strategy, dataset, state):
        batches = make(strategy, dataset)
        batches.load_state_dict(state)
        return [x.tolist() for _ in range(batches.epoch, 2) for x in batches]

    chiefs, others = run(2, lambda strategy: [unbroken(strategy, *each) for each in cases])
    saved = [(dataset, state) for (dataset, _), (state, _) in zip(cases, chiefs, strict=True)]
    found = run(3, lambda strategy: [resumed(strategy, *each) for each in saved])
    for (state, first), (other_state, second), *shares in zip(chiefs, others, *found, strict=True):
        assert state == other_state
        assert joined(shares) == joined([first, second])


def test_an_epoch_ends_only_when_every_batch_has_been_handed_out():
    batches = shoal.auto_strategy().distribute_dataset(DataLoader(range(6), 2, shuffle=True))
    first = next(iter(batches))
    assert batches.epoch == 0
    again = list(itertools.islice(batches, 3))
    assert torch.equal(again[0], first)
    assert (batches.epoch, len(batches)) == (1, 3)


def test_reused_batches_that_cannot_be_recognised_are_an_error():
    def train(strategy):
        model, optimizer = scalar(strategy)
        for x in itertools.islice(itertools.cycle(counting(strategy, 3, 3)), 2):
            step(optimizer, model(x / 2).mean())

    assert_all_raised(attempt(2, train), MismatchError, "strategy.weigh")


def test_weighing_in_evaluation_ends_with_its_batch():
    def train(strategy):
        model, _ = scalar(strategy)
        means = []
        with torch.no_grad():
            for x in counting(strategy, 2, 2):
                strategy.weigh(1 + 2 * strategy.replica_id)
                means += [strategy.mean(model(x).mean() + x.mean()).item() for _ in range(2)]
        for x in counting(strategy, 3, 3):
            model(x).mean().backward()
        return [*means, model.w.grad.item()]

    assert run(2, train) == [pytest.approx([1.75, 1.75, 2])] * 2


def test_a_split_made_before_the_strategy_must_agree():
    def train(strategy):
        strategy.distribute_dataset(DataLoader(data.Subset(range(9), [strategy.replica_id, 5])))

    assert_all_raised(attempt(2, train), MismatchError, "before any random split")
