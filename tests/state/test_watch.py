"""A watch's guard saves it the look at every object, and hides no change from it."""

import random
import types
from collections import OrderedDict, deque

import numpy as np
import pytest
from torch import nn

from shoal.state import watch
from shoal.state.watch import Watch
from shoal.whole.trial.trust import access

pytest.importorskip("shoal.state._addresses")


class Unguarded(Watch):
    def _guard(self):
        return object()


class Slotted:
    __slots__ = ("flag",)


def scene():
    """A module, a variable, and ways to change them. Each way is given one of a few values."""
    module, shown, scope = nn.Sequential(nn.Linear(1, 1)), {"a": 0}, {}
    module.lists, module.table, module.ordered = [[0], [1]], {"a": 0}, OrderedDict(a=0, b=0)
    module.slotted, module.array, module.queue = Slotted(), np.zeros(2), deque([0])
    module.members, module.proxy = {0}, types.MappingProxyType(shown)

    def rename(mapping, value):
        mapping["ab"[value]] = mapping.popitem()[1]

    changes = [
        lambda value: module.train(bool(value)),
        lambda value: module.lists.__setitem__(0, [value]),
        lambda value: module.lists[0].__setitem__(slice(1), [value]),
        lambda value: module.lists[1].insert(0, module.lists[0].pop()) if module.lists[0] else 0,
        lambda value: rename(module.table, value),
        lambda value: rename(shown, value),
        lambda value: module.ordered.move_to_end("ab"[value]),
        lambda value: setattr(module.slotted, "flag", value),
        lambda value: setattr(module[0].weight, "note", value),
        lambda value: module.array.fill(value),
        lambda value: module.queue.__setitem__(0, value),
        lambda value: module.members.symmetric_difference_update({value}),
        lambda value: scope.update(rate=value),
    ]
    return module, [(scope, "rate")], changes


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_what_a_look_at_every_object_finds(seed):
    (module, variables, changes), order = scene(), random.Random(seed)
    guarded, plain = Watch(access, [module], variables), Unguarded(access, [module], variables)
    for _ in range(400):
        for change in order.sample(changes, order.choice([0, 1, 1, 2])):
            change(order.randrange(2))
        assert (guarded.refresh(), guarded.key) == (plain.refresh(), plain.key)


def test_a_new_holder_is_not_taken_for_the_one_that_it_replaced():
    module = nn.Identity()
    module.flags = [True]
    watched = Watch(access, [module])
    module.flags = [False]
    assert watched.refresh()
    module.flags[0] = True
    assert watched.refresh()


def test_objects_that_are_left_alone_are_not_looked_at(monkeypatch):
    module, variables, _ = scene()
    watched = Watch(access, [module], variables)
    assert not watched.refresh()
    monkeypatch.setattr(watch, "gc", None)
    assert not watched.refresh()
