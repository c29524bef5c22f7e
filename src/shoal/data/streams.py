"""The random streams that loading can draw from, handled as one."""

import copy
import json
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from shoal.data.attributes import parts_of
from shoal.data.randomness import mix

State = dict[str, Any]  # By stream, in values that can be compared and saved.


class _Stream(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Streams:
    """The generators that `holder` can reach, and torch's, NumPy's and Python's global ones."""

    def __init__(self, holder: Any, with_global: bool = True) -> None:
        self._streams = dict(_GLOBAL) if with_global else {}
        for path, part in parts_of(holder):
            if (adapt := _ADAPTERS.get(type(part))) and part is not torch.default_generator:
                self._streams[path] = adapt(part)

    def without_global(self) -> "Streams":
        own = copy.copy(self)
        own._streams = {name: each for name, each in self._streams.items() if name not in _GLOBAL}
        return own

    def get_state(self) -> State:
        return {name: stream.get() for name, stream in self._streams.items()}

    def set_state(self, state: State) -> None:
        """Set those streams that `state` has."""
        for name in state.keys() & self._streams.keys():
            self._streams[name].set(state[name])

    def seed(self, *key: object) -> None:
        for name, stream in self._streams.items():
            stream.seed(mix(key, name))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Put the streams back afterwards, as they were."""
        state = self.get_state()
        try:
            yield
        finally:
            self.set_state(state)


@contextmanager
def undisturbed(holder: Any) -> Iterator[Streams]:
    """Call the user's dataset or function for a purpose of our own, and then cover the traces.

    The random streams are put back. So are the attributes of `holder` and of its datasets and
    transforms, and what their containers hold: counters, caches and files that were opened.
    """
    saved: list[tuple[Any, Any]] = []
    owner = holder.__self__ if isinstance(holder, types.MethodType) else holder
    for _, part in parts_of(holder):
        if part is owner or isinstance(part, Dataset) or callable(part):
            attributes = getattr(part, "__dict__", {})
            containers = [c for c in (attributes, *attributes.values()) if type(c) in _REFILL]
            saved += [(container, copy.copy(container)) for container in containers]
    streams = Streams(holder)
    try:
        with streams.set_aside():
            yield streams
    finally:
        for container, contents in saved:
            if _has_changed(container, contents):
                container.clear()
                _REFILL[type(container)](container, contents)


_REFILL: dict[type, Callable[[Any, Any], None]] = {
    dict: dict.update,
    set: set.update,
    list: list.extend,
    deque: deque.extend,
}


def _has_changed(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        now, before = now.values(), before.values()
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _of_torch(generator: torch.Generator) -> _Stream:
    return _Stream(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


def _of_python(generator: Any) -> _Stream:
    return _Stream(generator.getstate, generator.setstate, generator.seed)


def _of_random_state(generator: Any) -> _Stream:
    def get_state() -> tuple[Any, ...]:
        name, words, *rest = generator.get_state()
        return name, words.tobytes(), *rest

    def set_state(state: tuple[Any, ...]) -> None:
        name, words, *rest = state
        generator.set_state((name, np.frombuffer(words, np.uint32).tolist(), *rest))

    return _Stream(get_state, set_state, lambda seed: generator.seed(seed % 2**32))


def _of_numpy(generator: np.random.Generator) -> _Stream:
    bits = generator.bit_generator
    return _Stream(
        lambda: json.dumps(bits.state, default=np.ndarray.tolist),
        lambda state: setattr(bits, "state", json.loads(state)),
        lambda seed: setattr(bits, "state", type(bits)(seed).state),
    )


_ADAPTERS: dict[type, Callable[[Any], _Stream]] = {
    torch.Generator: _of_torch,
    random.Random: _of_python,
    np.random.RandomState: _of_random_state,
    np.random.Generator: _of_numpy,
}
_GLOBAL = {
    "torch": _of_torch(torch.default_generator),
    "numpy": _of_random_state(np.random),
    "python": _of_python(random),
}
