"""Putting a module's Python state and the random streams back, and saying what had moved."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal.base.digests import digest
from shoal.whole.arguments import CONSTANTS

_DEPTH = 3  # How far into an attribute's lists, dicts and objects to look.
_LARGEST_COPIED_BUFFER = 1 << 20  # Elements. Statistics are small, and masks are not written to.
_MISSING = object()


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        self._containers: dict[int, tuple[str, Any, Any]] = {}  # Its name, itself and a copy.
        self._streams = [_stream(random), _stream(np.random)]
        for prefix, each in module.named_modules():
            self._note(prefix, vars(each), _DEPTH)
        self._buffers = [
            (name, buffer, buffer.detach().clone())
            for name, buffer in module.named_buffers()
            if buffer.layout is torch.strided and buffer.numel() <= _LARGEST_COPIED_BUFFER
        ]

    def restore_attributes(self) -> list[tuple[str, Any]]:
        """Returns the name of each attribute that had changed, and what it had become."""
        changes = []
        for name, live, saved in self._containers.values():
            if found := list(_changes(name, live, saved)):
                changes += found
                live.clear()
                (live.update if isinstance(live, (dict, set)) else live.extend)(saved)
        return changes

    def restore_buffers(self) -> list[str]:
        """Returns the names of those whose values had changed."""
        changed = [each for each in self._buffers if digest(each[1]) != digest(each[2])]
        for _, buffer, saved in changed:
            buffer.data.copy_(saved)
        return [name for name, _, _ in changed]

    def restore_streams(self) -> bool:
        """Returns whether Python's, NumPy's or one of the module's own had been drawn from."""
        return any([restore() for restore in self._streams])  # noqa: C419 - Each one must run.

    def _note(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, (*CONSTANTS, Tensor, nn.Module)) or id(value) in self._containers:
            return
        if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
            self._streams.append(_stream(value))
        elif isinstance(value, (dict, list, set, deque)):
            self._containers[id(value)] = (
                name,
                value,
                dict(value) if isinstance(value, dict) else copy.copy(value),
            )
            items = value.items() if isinstance(value, dict) else ((None, item) for item in value)
            for key, item in items if depth else ():
                self._note(_member(name, key), item, depth - 1)
        elif depth and _is_plain_object(value):
            self._note(name, vars(value), depth - 1)


def _is_plain_object(value: Any) -> bool:
    """Such as a configuration or a meter. Other threads may be using a logger or a lock."""
    is_shared = type(value).__module__.startswith(("logging", "builtins", "threading"))
    return not is_shared and not callable(value) and type(getattr(value, "__dict__", None)) is dict


def _member(name: str, key: object) -> str:
    if not isinstance(key, str) or key in ("_buffers", "_parameters", "_modules"):
        return name
    return f"{name}.{key}".lstrip(".")


def _changes(name: str, live: Any, saved: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(live, dict):
        for key in live.keys() | saved.keys():
            if not _is_same(new := live.get(key, _MISSING), saved.get(key, _MISSING)):
                yield _member(name, key), new
    elif (
        live != saved
        if isinstance(live, set)
        else (len(live) != len(saved) or not all(map(_is_same, live, saved)))
    ):
        yield name, live


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, CONSTANTS) and new == old)


def _stream(source: Any) -> Callable[[], bool]:
    """A function that puts a generator back as it is now, and says whether it had moved."""
    get: Callable[[], Any]
    put: Callable[[Any], None]
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        get, put = lambda: bits.state, lambda state: setattr(bits, "state", state)
    elif isinstance(source, random.SystemRandom):
        return lambda: True
    elif hasattr(source, "getstate"):
        get, put = source.getstate, source.setstate
    else:
        get, put = source.get_state, source.set_state
    saved = get()

    def restore() -> bool:
        now = get()
        put(saved)
        return bool(now != saved if hasattr(source, "getstate") else digest(now) != digest(saved))

    return restore
