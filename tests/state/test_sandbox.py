"""Wherever code keeps state, a sandbox leaves the original alone and a watch sees it change."""

import array
import collections
import contextvars
import dataclasses
import functools
import io
import itertools
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from shoal.state.sandbox import Sandbox
from shoal.state.tripwire import Tripped
from shoal.state.watch import Watch
from shoal.whole.trial.trust import access

COUNT, COUNTS = 0, [0]


class Counter:
    count = 0

    def __call__(self):
        self.count += 1
        return self.count


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0
    __call__ = Counter.__call__


class Secretive(dict):
    """Shoal must call none of these."""

    get = items = values = keys = __iter__ = __len__ = __reduce_ex__ = __getattr__ = None


class Local(threading.local):
    count = 0


def in_a_class():
    class Shared(Counter):
        count = 0

        def __init_subclass__(cls, required):
            raise AssertionError

        @classmethod
        def add(cls):
            cls.count += 1
            return cls.count

    return Shared().add


def in_a_closure():
    count = 0

    @torch.no_grad()
    def add():
        nonlocal count
        count += 1
        return count

    return add


def in_a_global():
    global COUNT
    COUNT += 1
    return COUNT


def in_another_module():
    import this_test_s_module

    this_test_s_module.count += 1
    return this_test_s_module.count


def in_a_default(counts=[0]):  # noqa: B006
    return first(counts)


def first(counts):
    counts[0] += 1
    return counts[0]


def in_a_context_variable(variable):
    variable.set(variable.get(0) + 1)
    return variable.get()


def behind_a_weak_reference():
    counter = Counter()
    return functools.partial(lambda reference, _: reference()(), weakref.ref(counter), counter)


@functools.cache
def the_counter():
    return Counter()


def of(fn, make):
    return lambda: functools.partial(fn, make())


COUNTERS = {
    "attribute": Counter,
    "bound method": lambda: Counter().__call__,
    "slots": Slotted,
    "class": in_a_class,
    "closure": in_a_closure,
    "global": lambda: in_a_global,
    "global list": lambda: lambda: first(COUNTS),
    "another module": lambda: in_another_module,
    "default": lambda: in_a_default,
    "array": of(first, lambda: np.zeros(1)),
    "deque": of(first, lambda: collections.deque([0], 1)),
    "defaultdict": of(first, lambda: collections.defaultdict(int)),
    "ordered dict": of(first, lambda: collections.OrderedDict({0: 0})),
    "dict with methods": of(first, lambda: Secretive({0: 0})),
    "namespace": of(Counter.__call__, lambda: types.SimpleNamespace(count=0)),
    "layer": of(lambda m: first(m[0].counts), lambda: nn.Sequential(with_counts(nn.ReLU()))),
    "parameter": of(lambda p: first(p.counts), lambda: with_counts(nn.Parameter(torch.ones(1)))),
    "context variable": of(in_a_context_variable, lambda: contextvars.ContextVar("count")),
    "weak reference": behind_a_weak_reference,
    "memoised": lambda: lambda: the_counter()(),
}


def with_counts(thing):
    thing.counts = [0]
    return thing


def sandbox():
    return Sandbox(access, torch.Tensor.detach)


@pytest.fixture(autouse=True)
def another_module(monkeypatch):
    module = types.ModuleType("this_test_s_module")
    module.count = 0
    monkeypatch.setitem(sys.modules, module.__name__, module)


def test_the_copy_counts_on_from_the_original_which_stays_as_it_was():
    for place, make in COUNTERS.items():
        count, box = make(), sandbox()
        start, twin = count(), box.copy(count)
        assert not box.changes(), place
        assert [twin(), twin()] == [start + 1, start + 2], place
        assert box.changes(), place
        watch = Watch(access, [count, *box.memoised], [*box.variables.values()])
        key = watch.key
        assert not watch.refresh(), place
        assert count() == start + 1, place
        assert watch.refresh(), place
        assert watch.key != key, place


def test_what_cannot_be_seen_into_stops_the_code_that_uses_it(capsys):
    numbers, text, values = itertools.count(), io.StringIO(), array.array("i")
    generator = np.random.default_rng(0)
    uses = [
        *(lambda: next(numbers), numbers.__next__, lambda: text.write("x")),
        *(lambda: values.append(1), generator.random, threading.Lock().acquire),
        *(lambda: print("x"), lambda: sys.stdout.write("x"), lambda: np.random.rand()),
    ]
    for use in uses:
        twin = sandbox().copy(use)
        with pytest.raises(Tripped):
            twin()
    assert (next(numbers), text.getvalue(), len(values)) == (0, "", 0)
    assert generator.random() == np.random.default_rng(0).random()
    assert not capsys.readouterr().out


def test_a_key_comes_back_when_the_objects_do():
    model = nn.Sequential(with_counts(nn.Dropout()))
    watch, keys = Watch(access, [model]), []
    for change in model.eval, model.train, model[0].counts.pop, lambda: model[0].counts.append(0):
        keys.append(watch.key)
        change(), watch.refresh()
    assert [key == watch.key for key in keys] == [True, False, True, False]
