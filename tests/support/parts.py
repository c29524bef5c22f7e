"""Parts to build models from: what a module does, crossed with where it keeps things."""

import array
import ctypes
import io
import itertools
import operator
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

# ---- Places. Each is a function of the owning module, and gives a `Place` in it. ----


class Place(NamedTuple):
    get: Callable  # Of the owner.
    put: Callable  # Of the owner and a value.


class Slotted:
    __slots__ = ("value",)


KEPT, settings = None, ModuleType("settings")


def put_in_a_global(_, value):
    global KEPT
    KEPT = value


def in_a_closure(owner):
    kept = None

    def put(_, value):
        nonlocal kept
        kept = value

    return Place(lambda _: kept, put)


def held(name, make, get=lambda it: it.value, put=lambda it, v: setattr(it, "value", v)):
    """In an object that is the owner's attribute `name`."""

    def place(owner):
        it = make()
        owner.register_buffer(name, it) if torch.is_tensor(it) else setattr(owner, name, it)
        return Place(lambda m: get(getattr(m, name)), lambda m, v: put(getattr(m, name), v))

    return place


def first_item(name, make):
    return held(name, make, lambda it: int(it[0]), lambda it, v: operator.setitem(it, 0, v))


def position(counter):
    return int(repr(counter).strip("count()"))


def advance(counter, value):
    while position(counter) < value:
        next(counter)


FOR_ANYTHING = {
    "attribute": lambda _: Place(lambda m: m.kept, lambda m, v: setattr(m, "kept", v)),
    "slots": held("slotted", Slotted),
    "closure": in_a_closure,
    "partial": held(
        "bound", lambda: partial(dict), lambda f: f()["v"], lambda f, v: f.keywords.update(v=v)
    ),
    "class": lambda _: Place(lambda m: m.shared, lambda m, v: setattr(type(m), "shared", v)),
    "global": lambda _: Place(lambda _: KEPT, put_in_a_global),
    "Python module": lambda _: Place(
        lambda _: settings.value, lambda _, v: setattr(settings, "value", v)
    ),
    "nn.Module": held("other", nn.Module),
    "deque": held("queue", lambda: deque(maxlen=2), lambda it: it[-1], lambda it, v: it.append(v)),
}
# The others hold a whole number, which only grows and stays below 256.
PLACES = FOR_ANYTHING | {
    "NumPy array": first_item("numbers", lambda: np.zeros(1)),
    "buffer": first_item("buffer", lambda: torch.zeros(1)),
    "array.array": first_item("array", lambda: array.array("i", [0])),
    "bytearray": first_item("bytes", lambda: bytearray(1)),
    "itertools.count": held("counter", itertools.count, position, advance),
    "StringIO": held("text", io.StringIO, io.StringIO.tell, lambda it, v: it.seek(v)),
    "ctypes": held("integer", ctypes.c_int),
}

# ---- Behaviours. Each is a function of a `Part` and its activations. ----


class Behaviour(NamedTuple):
    act: Callable
    start: Callable | None = None  # Makes what it keeps, if that is no whole number.


def counted(m):
    m.keep(m.value() + 1)
    return 1 + 1 / m.value()


def cached_once(m, x):
    if m.value() is None:
        m.keep(torch.linspace(0, 1, x.shape[-1]))
    return x + m.value()


def remembered(m, x):
    before = m.value()
    m.keep(x.detach())
    return x if before is None else x + before.mean(0)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def hooked(m, x, change):
    x.register_hook(change)
    return x


def hooked_for_a_call(m, x):
    with m.last.register_forward_hook(lambda _, args, out: out - out.mean(0) / m.value()):
        return m.last(x)


# The number that a part keeps starts between 2 and 15, on either side of a share and of a batch.
OF_LENGTH = {
    "above a threshold": lambda n, k: 1.5 if n > k else 1,
    "equal to a number": lambda n, k: 1.5 if n == k else 1,
    "as a float, against a threshold": lambda n, k: 1.5 if n / k >= 1.0 else 1,
    "in float arithmetic": lambda n, k: (k / n) ** 0.5,
    "modulo a number": lambda n, k: 1 + n % k / 10,
    "rounded down": lambda n, k: 1 + n // k / 10,
    "capped": lambda n, k: min(n, k) / k,
}
LENGTHS = {
    "len": lambda x: len(x),
    "shape": lambda x: x.shape[0],
    "size": lambda x: x.size(0),
    "numel": lambda x: x.numel() // x.shape[1:].numel(),
}
OF_GRADIENT = {
    "linear": lambda m, grad: grad * -0.1 * m.value(),
    "clamping": lambda m, grad: grad.clamp(-1e-5 * m.value(), 1e-5 * m.value()),
    "mixing": lambda m, grad: grad - grad.mean(0) / m.value(),
    "counting": lambda m, grad: grad * counted(m),
}
ON_NUMBERS = {
    "scales": lambda m, x: x * (1 + 1 / m.value()),
    "counts": lambda m, x: x * counted(m),
    "counts for the loop alone": lambda m, x: (counted(m), x)[1],
    "centres": lambda m, x: x - x.mean(0) / m.value(),
    "rolls": lambda m, x: x + x.roll(m.value(), 0),
    "accumulates": lambda m, x: x.cumsum(0) / m.value(),
    "draws from Python": lambda m, x: x + random.random() / m.value(),
    "draws from NumPy": lambda m, x: x + np.random.rand() / m.value(),
    "draws from torch": lambda m, x: x + torch.rand(x.shape[-1]) / m.value(),
    "hooks a module for a call": hooked_for_a_call,
    "has a hooked module": lambda m, x: m.last(x),
    "prints": lambda m, x: print("at", m.value()) or x,
    "prints of its rows": lambda m, x: print(m.value(), len(x), f"{x.abs().mean():.5f}") or x,
}
for name, fn in OF_LENGTH.items():
    ON_NUMBERS[f"length {name}"] = lambda m, x, fn=fn: x * fn(m.length(x), m.value())
for name, fn in OF_GRADIENT.items():
    ON_NUMBERS[f"{name} backward"] = lambda m, x, fn=fn: Backward.apply(x, partial(fn, m))
    ON_NUMBERS[f"{name} tensor hook"] = lambda m, x, fn=fn: hooked(m, x, partial(fn, m))

BEHAVIOURS = {name: Behaviour(act) for name, act in ON_NUMBERS.items()} | {
    "caches a table": Behaviour(cached_once, lambda: None),
    "caches its length": Behaviour(lambda m, x: m.keep(m.length(x)) or x, lambda: None),
    "caches rows for the loss": Behaviour(lambda m, x: m.keep(x.sin()) or x, lambda: None),
    "caches rows for the next call": Behaviour(remembered, lambda: None),
    "draws from its own Random": Behaviour(
        lambda m, x: x + m.value().random(), lambda: random.Random(0)
    ),
    "draws from its own NumPy generator": Behaviour(
        lambda m, x: x + m.value().random(), lambda: np.random.default_rng(0)
    ),
    "draws from its own torch generator": Behaviour(
        lambda m, x: x + torch.rand((), generator=m.value()), torch.Generator
    ),
}


class Recipe(NamedTuple):
    behaviour: str
    place: str
    number: int
    length: str
    switch: str | None  # The place of a number: the part acts only while that is odd.


class Part(nn.Module):
    """Passes what `inner` returns through a behaviour."""

    def __init__(self, recipe, inner):
        super().__init__()
        self.inner, self.last, self.length = inner, nn.Tanh(), LENGTHS[recipe.length]
        self.act, start = BEHAVIOURS[recipe.behaviour]
        self.place = PLACES[recipe.place](self)
        self.keep(start() if start else recipe.number)
        self.switch = recipe.switch and PLACES[recipe.switch](self)
        if self.switch:
            self.switch.put(self, 0)
        if recipe.behaviour == "has a hooked module":
            self.last.register_forward_hook(lambda _, args, out: out.flip(0) * counted(self))

    def value(self):
        return self.place.get(self)

    def keep(self, value):
        self.place.put(self, value)

    def flip(self):
        if self.switch:
            self.switch.put(self, self.switch.get(self) + 1)

    def forward(self, x):
        x = self.inner(x)
        return x if self.switch and self.switch.get(self) % 2 == 0 else self.act(self, x)
