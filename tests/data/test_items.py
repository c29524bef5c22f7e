"""Replicas whose datasets hold other items at the same indices are told, and no others."""

import os
import random
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import shoal
from tests.support.harness import run

LENGTH = 100


class Items(Dataset):
    def __init__(self, load, files=None):
        self.load, self.files = load, files

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.load(self.files[index] if self.files else index)


class Opaque:
    def __repr__(self):
        return f"<at {id(self) + os.getpid():#x}>"


def image(number):
    return torch.arange(12.0).add(number).sin()


def entropy():
    return np.random.default_rng().random()


def unreadable(_):
    raise OSError("not on this host")


def within_classes(rank):
    """The files of each class of ten in another order, so that the labels agree."""
    return [i // 10 * 10 + (i + rank) % 10 for i in range(LENGTH)]


def augmented(generator):
    def load(i):
        draws = torch.rand(()) + np.random.rand() + random.random() + generator.random()
        return image(i) + draws

    return load


DIFFERENT = {
    "order": lambda r: TensorDataset(torch.arange(LENGTH).roll(r)),
    "other items": lambda r: TensorDataset(torch.full((LENGTH, 2), float(r))),
    "other labels": lambda r: [(image(i), (i + r) % 3) for i in range(LENGTH)],
    "no table": lambda r: Items(lambda i: (image(i + r), i // 10)),
    "texts": lambda r: Items(lambda i: f"sentence {i + r}"),
    "augmented": lambda r: Items(lambda i: image(i + r) + torch.randn(12)),
    "only the files show it": lambda r: Items(
        lambda i: (image(i) + entropy(), i // 10), within_classes(r)
    ),
    "unreadable": lambda r: Items(unreadable, [f"{i}.jpg" for i in within_classes(r)]),
}
SAME = {
    "streams": lambda r: Items(augmented(np.random.default_rng())),
    "entropy": lambda r: Items(lambda i: (image(i) + entropy(), i)),
    "a coin": lambda r: Items(lambda i: image(i).flip(0) if entropy() < 0.5 else image(i)),
    "the clock": lambda r: Items(lambda i: (image(i), time.time_ns())),
    "a seed by replica": lambda r: Items(
        lambda i: (image(i) + np.random.default_rng([r, i]).random(), i), within_classes(0)
    ),
    "paths": lambda r: Items(str, [Path(f"/host{r}/{i}.jpg") for i in range(LENGTH)]),
    "names": lambda r: [(image(i), f"{i} on host {r}", r) for i in range(LENGTH)],
    "addresses": lambda r: Items(lambda i: (i, Opaque(), repr(Opaque()))),
    "rounding": lambda r: [image(i) * (1 + r * 1e-6) for i in range(LENGTH)],
    "unreadable": lambda r: Items(unreadable),
    "unreadable on one": lambda r: Items(unreadable if r else image),
}


def is_told(distribute, dataset, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            distribute(DataLoader(dataset, 4, **options))
        except shoal.MismatchError as error:
            return "read by the same indices" in str(error)
    return any("read by the same indices" in str(each.message) for each in caught)


@pytest.mark.parametrize("method", ["distribute_dataset", "distribute"])
def test_only_other_items_are_told(method):
    def job(strategy):
        distribute, rank = getattr(strategy, method), strategy.replica_id
        missed = [name for name, make in DIFFERENT.items() if not is_told(distribute, make(rank))]
        return missed, [name for name, make in SAME.items() if is_told(distribute, make(rank))]

    assert run(2, job)[0] == ([], [])


def test_other_items_are_refused_unless_they_are_meant():
    def job(strategy):
        loader = DataLoader([strategy.replica_id, 2], 2)
        with pytest.raises(shoal.MismatchError, match="different_items"):
            strategy.distribute_dataset(loader)
        shoal.allow("different_items")
        return [x.tolist() for x in strategy.distribute_dataset(loader)]

    assert run(2, job) == [[[0]], [[2]]]


def test_a_loader_with_workers_is_read_in_one():
    def job(strategy):
        def load(index):
            readers.append(os.getpid())
            return index + strategy.replica_id

        readers = []
        return is_told(strategy.distribute_dataset, Items(load), num_workers=1), readers

    assert run(2, job) == [(True, [])] * 2


def test_the_dataset_and_the_streams_are_left_as_they_were():
    class Stateful(Items):
        def __init__(self):
            self.reads, self.seen, self.generator = 0, [], random.Random(3)

        def __getitem__(self, index):
            self.reads += 1
            self.seen.append(index)
            self.file = "open"
            return augmented(self.generator)(index)

    class Cursor(Items):
        def __init__(self):
            self.rest = iter(range(LENGTH))

        def __getitem__(self, _):
            return next(self.rest)

    def job(strategy):
        def draws(action):
            torch.manual_seed(0), np.random.seed(0), random.seed(0)
            action(DataLoader(dataset := Stateful(), 4))
            state = {name: value for name, value in vars(dataset).items() if name != "generator"}
            return state, augmented(dataset.generator)(0).tolist()

        assert draws(strategy.distribute_dataset) == draws(id)
        strategy.distribute_dataset(DataLoader(cursor := Cursor(), 4))
        assert cursor[0] == 0

    run(2, job)


def test_items_that_are_added_later_are_compared_too():
    def job(strategy):
        for distribute, told in (
            (strategy.distribute_dataset, partial(pytest.raises, shoal.MismatchError)),
            (strategy.distribute, partial(pytest.warns, shoal.ShoalWarning)),
        ):
            batches = distribute(DataLoader(rows := [0, 1], 4))
            rows += [2, 3][:: 1 - 2 * strategy.replica_id]
            with told(match="read by the same indices"):
                next(iter(batches))

    run(2, job)
