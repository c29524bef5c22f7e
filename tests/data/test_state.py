"""A dataset that keeps state gives the plain loader's batches, and any other stays divided."""

import array
import collections
import dataclasses
import enum
import functools
import io
import itertools
import logging
import multiprocessing
import os
import queue
import random
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import shoal
from shoal.data.collating import Collator
from shoal.data.copies import is_from_library
from shoal.data.probe import probe
from tests.support.harness import case, run

LENGTH, BATCH = 20, 6
RARE = 8  # A row of the second batch that is not among those tried beforehand.
LARGE = 100_000
SERVED = 0


class Items(Dataset):
    """`load` is given the dataset, for it to keep things in."""

    def __init__(self, load, **attributes):
        self.load = load
        vars(self).update(attributes)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return float(self.load(self, index))


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

    def __call__(self, *_):
        self.count += 1
        return self.count


def keep(holder, name, value):
    setattr(holder, name, value)
    return value


def add(table, key):
    table[key] += 1
    return table[key]


def count(rows, _):
    return keep(rows, "n", getattr(rows, "n", 0) + 1)


def once(rows, name, make):
    return getattr(rows, name) if hasattr(rows, name) else keep(rows, name, make())


def in_a_closure():
    served = 0

    def load(*_):
        nonlocal served
        return (served := served + 1)

    return Items(load)


def in_a_class():
    class Counted(Items):
        n = 0

    return Counted(lambda rows, i: count(Counted, i))


def in_a_global():
    def load(*_):
        global SERVED
        return (SERVED := SERVED + 1)

    globals()["SERVED"] = 0
    return Items(load)


def in_table(table, write=lambda table, i: add(table, i % 3)):
    return Items(lambda rows, i: write(rows.table, i), table=table)


def previous(rows, index, wrap=int, unwrap=int):
    last, rows.last = rows.last, wrap(index)
    return -1 if last is None else unwrap(last)


def lines():
    return io.BytesIO(b"".join(b"%3d\n" % i for i in range(99)))


def rarely(rows, index):
    rows.n += index in (RARE, RARE + 2)
    return rows.n


def in_queue():
    numbers = queue.Queue()
    numbers.queue.extend(range(99))
    return in_table(numbers, lambda table, _: table.get())


STATEFUL = {
    "attribute": lambda: Items(count),
    "slowly": lambda: Items(lambda rows, i: count(rows, i) // 30),
    "slots": lambda: Items(Slotted()),
    "bound method": lambda: Items(Slotted().__call__),
    "partial": lambda: Items(functools.partial(lambda table, *_: add(table, 0), [0])),
    "closure": in_a_closure,
    "class": in_a_class,
    "global": in_a_global,
    "wrapped": lambda: Subset(ConcatDataset([Items(count)]), range(LENGTH)),
    "decorated": lambda: Items(torch.no_grad()(in_a_closure().load)),
    "array": lambda: in_table(np.zeros(3)),
    "large array": lambda: in_table(np.zeros(LARGE)),
    "large array as a tensor": lambda: in_table(
        np.zeros(LARGE), lambda table, _: torch.from_numpy(table[:1]).add_(1)
    ),
    "tensor": lambda: in_table(torch.zeros(3)),
    "large tensor": lambda: in_table(torch.zeros(LARGE)),
    "large tensor as an array": lambda: in_table(
        torch.zeros(LARGE), lambda t, _: add(t.numpy(), 0)
    ),
    "long list": lambda: in_table([0] * 99),
    "long list of dicts": lambda: in_table(
        [{"n": 0} for _ in range(99)], lambda table, i: add(table[i % 3], "n")
    ),
    "Counter": lambda: in_table(collections.Counter()),
    "array.array": lambda: in_table(array.array("i", [0] * 3)),
    "set": lambda: in_table(set(), lambda table, i: table.add(i) or len(table) // 15),
    "count": lambda: in_table(itertools.count(), lambda table, _: next(table)),
    "count's method": lambda: in_table(itertools.count().__next__, lambda take, _: take()),
    "generator": lambda: in_table((i for i in range(99)), lambda table, _: next(table)),
    "another loader": lambda: in_table(iter(DataLoader(range(99))), lambda t, _: next(t)),
    "log": lambda: in_table(io.StringIO(), lambda log, _: log.write(".") * len(log.getvalue())),
    "queue": in_queue,
    "unnamed random stream": lambda: in_table(random.Random(0).random, lambda draw, _: draw()),
    "shared memory": lambda: in_table(
        multiprocessing.Value("i"), lambda shared, _: keep(shared, "value", shared.value + 1)
    ),
    "file": lambda: in_table(lines(), lambda file, _: file.readline()),
    "late file": lambda: Items(lambda rows, _: once(rows, "file", lines).readline()),
    "late list": lambda: Items(lambda rows, _: add(once(rows, "box", lambda: [0]), 0)),
    "late iterator": lambda: Items(lambda rows, _: next(once(rows, "it", itertools.count))),
    "first item": lambda: Items(lambda rows, i: i - once(rows, "first", lambda: i)),
    "first time": lambda: Items(lambda rows, i: hasattr(rows, "on") + 0 * keep(rows, "on", 1)),
    "last item": lambda: Items(previous, last=None),
    "last image": lambda: Items(
        functools.partial(
            previous, wrap=lambda i: Image.new("L", (i, 1)), unwrap=lambda x: x.width
        ),
        last=None,
    ),
}
FOUND_LATER = {
    "rare rows": lambda: Items(rarely, n=0),
    "a rare flag": lambda: Items(lambda rows, i: keep(rows, "on", rows.on or i == RARE), on=False),
    "a rare write": lambda: in_table(torch.zeros(1), lambda t, i: add(t, 0) if i == RARE else t[0]),
}


class Split(enum.Enum):
    TRAIN = 1


class Closing(Items):
    def __del__(self):
        self.file.close()


def read_line(file, index):
    file.seek(4 * index)
    return file.readline()


def locked(rows, index):
    with rows.lock:
        rows.log.debug("reading")
        return len(str(rows.path / f"{index}")) + Split.TRAIN.value


STATELESS = {
    "opens files": lambda: Items(lambda _, i: Path(__file__).read_bytes()[i]),
    "seeks": lambda: Closing(
        lambda rows, i: read_line(rows.file, i)[0],
        file=Path(__file__).open("rb"),  # noqa: SIM115
    ),
    "late file": lambda: Items(lambda rows, i: read_line(once(rows, "file", lines), i)),
    "a file a shard": lambda: in_table({}, lambda t, i: read_line(t.setdefault(i % 3, lines()), i)),
    "late map": lambda: Items(
        lambda r, i: once(r, "map", lambda: np.memmap(__file__, mode="r"))[i]
    ),
    "late table": lambda: Items(lambda rows, i: once(rows, "table", lambda: np.arange(LARGE))[i]),
    "its process": lambda: Items(lambda rows, i: i + 0 * once(rows, "pid", os.getpid)),
    "large tables": lambda: Items(
        lambda r, i: r.rows[i]["n"] + r.names[i] + r.x[i].clone().add_(1) + r.y[i].sum(),
        rows=[{"n": 1}] * LARGE,
        names=dict.fromkeys(range(99), 2),
        x=torch.arange(LARGE),
        y=np.ones((LARGE, 2)),
    ),
    "handles": lambda: Items(locked, lock=threading.Lock(), log=logging.root, path=Path("a")),
    "memoised": lambda: in_table(functools.cache(lambda i: np.ones(i)), lambda f, i: f(i).sum()),
    "module": lambda: in_table(torch.nn.Threshold(3, 0), lambda f, i: f(torch.tensor(1.0 * i))),
}


def passes(loader):
    return [batch.tolist() for _ in range(2) for batch in loader]


def compare(strategy, cases, warning, **options):
    for name, make in cases.items():
        expected = passes(DataLoader(make(), BATCH, **options))
        with case(name), warnings.catch_warnings(record=True, action="always") as caught:
            assert passes(strategy.distribute(DataLoader(make(), BATCH, **options))) == expected
            said = [str(each.message) for each in caught if each.category is shoal.ShoalWarning]
            assert [warning in each for each in said] == [True] * bool(warning), said


@pytest.mark.slow
def test_state_gives_the_plain_loaders_batches_and_no_state_stays_divided():
    def job(strategy):
        compare(strategy, STATEFUL, "keeps state, in")
        compare(strategy, FOUND_LATER, "changed while batch 1 was loaded")
        compare(strategy, STATELESS, "")

    run(3, job)


def test_each_loader_worker_has_the_state_that_it_has_in_the_plain_loader():
    def job(strategy):
        compare(strategy, {"attribute": STATEFUL["attribute"]}, "in `n`", num_workers=2)
        options = {"num_workers": 2, "persistent_workers": True}
        compare(strategy, {"rare rows": FOUND_LATER["rare rows"]}, "changed while", **options)

    run(2, job)


def test_state_that_is_switched_on_between_passes_is_found_before_it_matters():
    def train(distribute):
        loader = distribute(DataLoader(rows := Items(lambda _, i: i), BATCH))
        before, rows.load = passes(loader), count
        return before, passes(loader)

    def job(strategy):
        with pytest.warns(shoal.ShoalWarning, match="keeps state, in `n`"):
            assert train(strategy.distribute) == train(lambda plain: plain)

    run(2, job)


def test_state_beside_an_unseeded_generator_is_refused_unless_meant():
    def job(strategy):
        rows = Items(lambda rows, i: count(rows, i) + np.random.default_rng().random())
        with pytest.raises(shoal.ShoalError, match="Seed every generator"):
            strategy.distribute(DataLoader(rows, BATCH))
        shoal.allow("different_items")
        assert strategy.consensus(passes(strategy.distribute(DataLoader(rows, BATCH))))

    run(2, job)


def test_trying_a_collate_function_leaves_it_as_it_was():
    class TimeFirst(Slotted):
        def __call__(self, samples):
            Slotted.__call__(self)
            return torch.stack(samples, 1)

    collate = TimeFirst()
    _, found = Collator(collate, 2).collate_share(lambda _: [torch.ones(5)] * 2, 0, 4)
    assert (found.rows, collate.count) == (2, 1)


def test_a_library_is_what_a_distribution_lists_wherever_its_files_lie(tmp_path, monkeypatch):
    source = """
class Scratch:
    def __call__(self, rows, index):
        self.parameters = {"angle": index}
        return index

class Counts:
    n = 0
    def __call__(self, rows, index):
        self.n += 1
        return 0
"""
    folder = tmp_path / "site-packages"
    (folder / "listed-1.dist-info").mkdir(parents=True)
    (folder / "listed-1.dist-info/RECORD").write_text("listed.py,,\n")
    monkeypatch.syspath_prepend(folder)
    for name, states in ("listed", [None, "`load.n`"]), ("own", ["`load.parameters`", "`load.n`"]):
        (folder / f"{name}.py").write_text(source)
        module = __import__(name)
        monkeypatch.setitem(sys.modules, name, sys.modules.pop(name))  # Until the test ends.
        assert is_from_library(module) == (name == "listed")
        datasets = Items(module.Scratch()), Items(module.Counts())
        assert [probe(each, range(3), 1, float)[1].state for each in datasets] == states
