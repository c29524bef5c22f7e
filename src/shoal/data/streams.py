"""The random streams that loading can draw from, handled as one."""

import copy
import json
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shoal.data.randomness import mix
from shoal.state import contents
from shoal.state.contents import is_a

State = dict[str, Any]  # By stream, in values that can be compared and saved.

_MOST_PARTS = 4096
_MOST_ITEMS = 64  # A longer container holds data, and not settings.
_ENTRY_POINTS = ("__getitem__", "__iter__", "__call__", "forward")
_NOT_ENTERED = (str, bytes, int, float, type(None), type, types.ModuleType)


class _Stream(NamedTuple):
    generator: Any
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Streams:
    """The generators that `holder` can reach, and torch's, NumPy's and Python's global ones."""

    def __init__(self, holder: Any, with_global: bool = True) -> None:
        self._streams = dict(_GLOBAL) if with_global else {}
        for path, part in named_parts(holder):
            if (adapt := GENERATORS.get(type(part))) and part is not torch.default_generator:
                self._streams[path] = adapt(part)

    def has(self, generator: Any) -> bool:
        return any(stream.generator is generator for stream in self._streams.values())

    def have_drawn_globally(self, since: State) -> bool:
        return any(stream.get() != since[name] for name, stream in _GLOBAL.items())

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


def state_of(generator: Any) -> Any:
    return GENERATORS[type(generator)](generator).get()


def named_parts(root: Any) -> Iterator[tuple[str, Any]]:
    """What `root` holds, nearest first, each under the first path that leads to it.

    Checkpoints store generators under these paths, and rows' draws are seeded by them. So neither
    the steps of a path nor their order may change.
    """
    pending, seen = deque([("", root)]), {id(root)}
    while pending:
        path, part = pending.popleft()
        yield path, part
        for name, child in _steps_from(part).items():
            if id(child) not in seen and not is_a(child, _NOT_ENTERED) and len(seen) < _MOST_PARTS:
                seen.add(id(child))
                pending.append((f"{path}.{name}", child))


def _steps_from(part: Any) -> dict[Any, Any]:
    if is_a(part, (list, tuple, dict, torch.Tensor, np.ndarray)):
        return dict(contents.items(part)) if contents.size(part) <= _MOST_ITEMS else {}
    if is_a(part, partial):
        return contents.fields(part)
    if type(part) is types.MethodType:
        return {"self": part.__self__}
    if type(part) is types.FunctionType:
        cells = zip(part.__code__.co_freevars, part.__closure__ or (), strict=True)
        return globals_used(part) | {n: v for n, cell in cells for _, v in contents.parts(cell)}
    methods = {name: getattr(type(part), name, None) for name in _ENTRY_POINTS}
    written = {name: each for name, each in methods.items() if type(each) is types.FunctionType}
    return contents.namespace(part) | written


def globals_used(function: types.FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return {name: scope[name] for each in (code, *inner) for name in each.co_names if name in scope}


def _of_torch(generator: torch.Generator) -> _Stream:
    return _Stream(
        generator,
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


def _of_python(generator: Any) -> _Stream:
    return _Stream(generator, generator.getstate, generator.setstate, generator.seed)


def _of_random_state(generator: Any) -> _Stream:
    def get_state() -> tuple[Any, ...]:
        name, words, *rest = generator.get_state()
        return name, words.tobytes(), *rest

    def set_state(state: tuple[Any, ...]) -> None:
        name, words, *rest = state
        generator.set_state((name, np.frombuffer(words, np.uint32).tolist(), *rest))

    return _Stream(generator, get_state, set_state, lambda seed: generator.seed(seed % 2**32))


def _of_numpy(generator: np.random.Generator) -> _Stream:
    bits = generator.bit_generator
    return _Stream(
        generator,
        lambda: json.dumps(bits.state, default=np.ndarray.tolist),
        lambda state: setattr(bits, "state", json.loads(state)),
        lambda seed: setattr(bits, "state", type(bits)(seed).state),
    )


GENERATORS: dict[type, Callable[[Any], _Stream]] = {
    torch.Generator: _of_torch,
    random.Random: _of_python,
    np.random.RandomState: _of_random_state,
    np.random.Generator: _of_numpy,
}
_GLOBAL = {
    "torch": _of_torch(torch.default_generator),
    "numpy": _of_random_state(np.random.rand.__self__),  # type: ignore[attr-defined]
    "python": _of_python(random.seed.__self__),  # type: ignore[attr-defined]
}
