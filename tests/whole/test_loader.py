"""`distribute(loader)` against the plain loader, in the same process and from the same seed."""

import dataclasses
import fcntl
import itertools
import os
import random
import threading
import traceback
import warnings
from collections import UserDict, namedtuple
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

import shoal
from shoal.base.nests import children
from shoal.whole.split.tensor import SplitTensor
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.whole import mlp, seed

LENGTH, BATCH = 24, 11  # The last batch has fewer rows than most jobs here have replicas.
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Example:
    x: np.ndarray
    name: str


class Encoding(UserDict):
    """Like a tokenizer's result."""


class Rows(data.Dataset):
    """It counts its loads in a file, since a counter in memory would be state."""

    def __init__(self, make_row, length=LENGTH):
        self.make_row, self.length = make_row, length
        self.loads = os.memfd_create("loads")
        fcntl.fcntl(self.loads, fcntl.F_SETFL, os.O_APPEND)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        os.write(self.loads, b".")
        return self.make_row(int(index))


class Centred(Rows):
    def __getitems__(self, indices):
        return [self[index] - sum(indices) for index in indices]


class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.randn(2) for _ in range(LENGTH))


class Buckets:
    """A batch sampler that draws as it goes, and also when it is started."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        sizes = np.random.randint(1, 9, 4) + self.epoch
        return (torch.randint(LENGTH, (size,)).tolist() for size in sizes)


def small(i):
    return torch.arange(6.0).add(i).sin(), i % 4


def large(i):
    return {"image": torch.arange(4096.0).add(i).sin(), "label": i % 4, "names": [f"{i}", b"raw"]}


def ragged(i):
    return torch.arange(1.0 + i % 7)


def unusual(i):
    numbers = np.float64(i), np.int8(i), np.str_(i), float("inf"), 1j, 2**70, {i}, None
    return Pair(Example(np.full((i % 3, 2), i), "é"), Encoding(ids=[1] * i, numbers=numbers))


def mixup(samples):
    x, y = default_collate(samples)
    return x.lerp(x[torch.randperm(len(x))], np.random.beta(1, 1) * random.random()), y


def loader_of(make_row, **options):
    return lambda: DataLoader(Rows(make_row), **{"batch_size": BATCH, "shuffle": True} | options)


class Case(NamedTuple):
    build: Callable
    warning: str | None = None
    spare_loads: int = 0  # A replica loads a share again to learn the classes in it.


CASES = {
    "small": Case(loader_of(small)),
    "large": Case(loader_of(large)),
    "in order": Case(loader_of(small, shuffle=False, drop_last=True)),
    "a row a batch": Case(loader_of(small, batch_size=1)),
    "generator": Case(lambda: loader_of(small, generator=torch.Generator().manual_seed(3))()),
    "weighted": Case(
        loader_of(small, shuffle=False, sampler=data.WeightedRandomSampler(range(LENGTH), 30))
    ),
    "batch sampler": Case(lambda: DataLoader(Rows(small), batch_sampler=Buckets())),
    "subset": Case(lambda: DataLoader(data.random_split(Rows(small), [20, 4])[0], 6, True)),
    "padding": Case(loader_of(ragged, collate_fn=pad_sequence)),
    "mixup": Case(loader_of(small, collate_fn=mixup)),
    "dropping": Case(loader_of(ragged, collate_fn=lambda rows: [r for r in rows if len(r) > 3])),
    "named tuples": Case(
        loader_of(lambda i: Pair(Encoding(a=np.ones(2) * i), i / 3)), spare_loads=2
    ),
    "unusual": Case(loader_of(unusual, collate_fn=list)),
    "objects": Case(loader_of(Fraction, collate_fn=list), "`Fraction`"),
    "one object": Case(loader_of(lambda i: i if i else Fraction(), collate_fn=list), "`Fraction`"),
    "mixed dtypes": Case(loader_of(lambda i: i if i < 8 else i + 0.1, shuffle=False), "dtypes"),
    "rows together": Case(lambda: DataLoader(Centred(ragged), 5, collate_fn=list), "__getitems__"),
    "unbatched": Case(loader_of(ragged, batch_size=None), "no indices"),
    "stream": Case(lambda: DataLoader(Stream(), BATCH), "no indices"),
    "list": Case(lambda: [torch.randn(3, 2), "text"], "no indices"),
}
WITH_WORKERS = {
    "workers": Case(lambda: DataLoader(Rows(large), batch_sampler=Buckets(), num_workers=1)),
    "persistent": Case(
        loader_of(unusual, collate_fn=list, num_workers=2, persistent_workers=True), spare_loads=6
    ),
    "objects": Case(loader_of(Fraction, collate_fn=list, num_workers=1), "`Fraction`"),
}


def exactly(value):
    """All values, types and dtypes, in a form that `==` can compare."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return isinstance(value, torch.Tensor), value.dtype, value.shape, value.tolist()
    if (items := children(value)) is None:
        return type(value).__name__, value
    keys = list(value) if hasattr(value, "keys") else None
    return type(value).__name__, keys, [exactly(item) for item in items]


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def read(loader, epochs=2):
    """The batches, with the loop's own draws between them."""
    seen = []
    for epoch in range(epochs):
        if isinstance(getattr(loader, "batch_sampler", None), Buckets):
            loader.batch_sampler.set_epoch(epoch)
        seen += [(exactly(batch), draws()) for batch in loader]
    return seen, draws()


def loads_of(loader):
    return os.fstat(getattr(loader.dataset, "dataset", loader.dataset).loads).st_size


def check(strategy, case):
    seed(0)
    expected = read(plain := case.build())
    seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", shoal.ShoalWarning)
        loader = strategy.distribute(case.build())
        compared = loads_of(loader) if case.warning is None else 0
        result = read(loader)
    assert result == expected
    assert loader.epoch == 2

    said, size = (
        [w.message for w in caught if w.category is shoal.ShoalWarning],
        strategy.num_replicas,
    )
    assert len(said) == (case.warning is not None and size > 1), said
    assert all(case.warning in str(message) for message in said), said
    if case.warning is None:
        own = loads_of(loader) - compared
        loads = strategy.all_reduce(torch.tensor(own), "sum").item()
        assert compared <= 8
        assert 0 <= loads - loads_of(plain) <= case.spare_loads * size
        assert own <= loads_of(plain) / size + len(result[0]) + case.spare_loads


def check_all(strategy, cases):
    torch.set_default_dtype(torch.float64)
    for name, case in cases.items():
        try:
            check(strategy, case)
        except Exception:
            pytest.fail(f"{name}: {traceback.format_exc()}")


@pytest.mark.parametrize("replicas", [3, 1, 2, 5])
@pytest.mark.extra_for(replicas=2)
@pytest.mark.extra_for(replicas=5)
def test_the_batches_and_draws_are_the_plain_loaders_and_each_row_is_loaded_once(replicas):
    run(replicas, check_all, CASES)


@pytest.mark.parametrize("replicas", [2, 1])
def test_workers_change_neither_the_batches_nor_the_draws(replicas):
    run(replicas, check_all, WITH_WORKERS)


def test_large_columns_stay_split_and_train_to_the_plain_weights():
    def train(distribute):
        seed(0)
        model = distribute(nn.Sequential(nn.Linear(4096, 6), mlp()))
        optimizer, kinds = torch.optim.SGD(model.parameters(), 0.01), []
        for batch in distribute(loader_of(large)()):
            kinds.append((type(batch["image"]), type(batch["label"])))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"].to("cpu")), batch["label"]).backward()
            optimizer.step()
        assert model[0].weight.grad.abs().max() > 1e-3
        return model.state_dict(), kinds

    def job(strategy):
        torch.set_default_dtype(torch.float64)
        (weights, kinds), (expected, _) = train(strategy.distribute), train(lambda thing: thing)
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)
        assert kinds[0] == (SplitTensor, torch.Tensor)
        assert not strategy._local.whole.communicator.gathered

    run(3, job)


SCRIPTS_GENERATOR = np.random.RandomState(0)


class Augment:
    def __init__(self):
        self.own = [np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)]

    def __call__(self, index):
        numpy, python, generator = self.own
        own = numpy.random(), python.random(), torch.rand((), generator=generator).item()
        return torch.tensor([*draws(), *own, SCRIPTS_GENERATOR.rand()], dtype=torch.float64)


def test_each_row_has_its_own_draws_whatever_the_number_of_replicas_and_workers():
    def job(strategy, workers):
        seed(0)
        loader = strategy.distribute(loader_of(Augment(), num_workers=workers)())
        augmented, after = torch.cat([*loader, *loader]), draws()
        seed(0)
        plain = loader_of(small)()
        _ = [*plain, *plain]
        assert after == draws()
        return augmented.tolist()

    first, *others = run(1, job, 0) + run(3, job, 0) + run(2, job, 1)
    assert len(set(itertools.chain(*first))) == 2 * LENGTH * 7
    assert all(other == first for other in others)


def test_a_row_that_raises_stops_every_replica_at_that_batch_and_they_can_go_on():
    def fragile(index):
        if index == 9:
            raise OSError("9.jpg is truncated")
        return index

    def job(strategy):
        for workers in (0, 1):
            batches = iter(strategy.distribute(DataLoader(Rows(fragile), 6, num_workers=workers)))
            next(batches)
            with pytest.raises(OSError, match=r"9\.jpg is truncated"):
                next(batches)
            assert torch.cat(list(batches)).tolist() == list(range(12, LENGTH))

    run(2, job)


def test_a_row_that_fails_on_one_replica_only_is_reported_by_the_others():
    def job(strategy):
        replica = strategy.replica_id

        def fragile(index):
            if (index, replica) == (9, 1):
                raise OSError("no such disk")
            return index

        kind = OSError if strategy.replica_id == 1 else shoal.ShoalError
        with pytest.raises(kind, match="no such disk"):
            list(strategy.distribute(DataLoader(Rows(fragile), 6)))

    run(2, job)


def test_one_replica_can_read_it_alone_and_leaves_the_others_order_as_it_was():
    def job(strategy):
        build = CASES["generator"].build
        loader, expected = strategy.distribute(build()), [*map(exactly, build())]
        if strategy.is_chief:
            with strategy.alone():
                assert [*map(exactly, loader)] == expected
        assert loader.epoch == 0
        batches = iter(loader)
        with strategy.alone():
            first = next(batches)
        assert [*map(exactly, [first, *batches])] == expected
        with pytest.raises(shoal.MismatchError, match=r"strategy\.alone\(\)"):
            next(iter(loader)) if strategy.is_chief else strategy.barrier()

    run(2, job)


def read_ahead(loader, first_here):
    """A thread takes the next batch, and reads its values, while the loop has this one."""
    values = (exactly(batch) for each in [loader] for batch in each)  # It begins at `next`.
    if first_here:
        yield next(values)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, values, None)
        while batch := coming.result():
            coming = thread.submit(next, values, None)
            yield batch


def test_another_thread_gets_the_plain_loaders_batches_while_the_loop_exchanges():
    def loop(strategy, loader, first_here):
        seed(0)
        steps = read_ahead(loader, first_here)
        return [(batch, strategy.reduce("sum", 1), draws()) for batch in steps], draws()

    def job(strategy):
        for workers, first_here in itertools.product((0, 1), (False, True)):
            build = loader_of(large, num_workers=workers, persistent_workers=bool(workers))
            loader = strategy.distribute(build())
            with pytest.warns(shoal.ShoalWarning, match="another thread"):
                assert loop(strategy, loader, first_here) == loop(strategy, build(), first_here)
            assert isinstance(next(iter(loader))["image"], SplitTensor)

    run(2, job)


def test_loading_in_another_thread_leaves_the_loops_draws_alone():
    def job(strategy):
        def slow(index):
            if threading.current_thread() is not threading.main_thread():
                turns.wait(), turns.wait()
            return index

        turns = threading.Barrier(2, timeout=10)
        batches = iter(strategy.distribute(DataLoader(Rows(slow), 1)))
        seed(0)
        expected = draws(), draws()
        seed(0)
        with ThreadPoolExecutor(1) as thread, warnings.catch_warnings(action="ignore"):
            coming = thread.submit(next, batches)
            _, meanwhile, _ = turns.wait(), draws(), turns.wait()
            assert coming.result().tolist() == [0]
        assert (meanwhile, draws()) == expected

    run(2, job)


def test_rows_have_the_same_draws_in_another_thread_while_the_loop_draws():
    def job(strategy):
        seed(0)
        expected = [*map(exactly, strategy.distribute(loader_of(Augment())()))]
        for first_here in (False, True):
            seed(0)
            loader = strategy.distribute(loader_of(Augment())())
            with pytest.warns(shoal.ShoalWarning, match="another thread"):
                assert [batch for batch in read_ahead(loader, first_here) if draws()] == expected

    run(2, job)


def test_it_has_the_plain_loaders_attributes_and_counts_whole_passes():
    def job(strategy):
        plain = loader_of(small)()
        loader = shoal.distribute(plain)
        assert (len(loader), len(iter(loader)), loader.batch_size) == (3, 3, BATCH)
        assert (loader.dataset, loader.sampler) == (plain.dataset, plain.sampler)
        loader.collate_fn = len
        assert (next(iter(loader)), loader.epoch) == (BATCH, 0)
        assert (list(itertools.islice(loader, 3)), loader.epoch) == ([BATCH, BATCH, 2], 1)
        with pytest.raises(ValueError, match="not a distributed loader's state"):
            loader.load_state_dict({"epoch": 1})

    run(2, job)


def test_replicas_with_different_data_are_told_so():
    def job(strategy):
        own = strategy.replica_id
        with pytest.raises(shoal.MismatchError, match="number of rows is 24 on replica 0 and 25"):
            strategy.distribute(DataLoader(Rows(small, LENGTH + own), BATCH))
        shuffled = loader_of(small, generator=torch.Generator().manual_seed(own))()
        with pytest.raises(shoal.MismatchError, match="different rows for batch 0"):
            next(iter(strategy.distribute(shuffled)))
        model, part = strategy.distribute(mlp()), data.Subset(Rows(small), [own, 5, 6, 7])
        with pytest.warns(shoal.ShoalWarning, match="different rows"):
            loader = strategy.distribute(DataLoader(part, 4))
        model(next(iter(loader))[0])

    assert_all_raised(attempt(2, job), shoal.MismatchError, "different batches")


def test_what_is_no_plain_loader_is_refused_with_the_repair():
    rows, model = data.TensorDataset(torch.ones(4)), mlp()
    plain, optimizer = DataLoader(rows, 2), torch.optim.SGD(model.parameters())
    with shoal.OneDeviceStrategy("cpu") as strategy:
        for thing in (rows, optimizer, [model, optimizer], torch.ones(4), {}, "text", None):
            with pytest.raises(TypeError, match=r"is neither\. Call `model = distribute"):
                strategy.distribute(thing)
        for thing in (strategy.distribute(plain), strategy.distribute_dataset(plain)):
            with pytest.raises(ValueError, match="already distributed"):
                strategy.distribute(thing)
        with pytest.raises(ValueError, match="already distributed"):
            strategy.distribute_dataset(strategy.distribute(plain))
        for option in ({"batch_dim": 0}, {"algorithm": shoal.SynchronousSGD()}):
            with pytest.raises(ValueError, match="a model's options"):
                strategy.distribute(plain, **option)
        sampler = data.DistributedSampler(rows, 2, 0)
        for options in (
            {"sampler": sampler},
            {"batch_sampler": data.BatchSampler(sampler, 2, False)},
        ):
            with pytest.raises(ValueError, match="`DistributedSampler`"):
                strategy.distribute(DataLoader(rows, **options))
    with pytest.raises(ValueError, match="one replica in each process"):
        shoal.MirroredStrategy(["cpu:0", "cpu:1"]).distribute(plain)
