"""Putting a module's Python state and the random streams back, and saying what had moved."""

import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.base.digests import digest
from shoal.whole.arguments import CONSTANTS
from shoal.whole.surroundings import MISSING, Surroundings, member_name

_LARGEST_COPIED_BUFFER = 1 << 20  # Elements. Statistics are small, and masks are not written to.


class Snapshot:
    def __init__(self, module: nn.Module, surroundings: Surroundings) -> None:
        self._containers = [
            (name, live, dict(live) if isinstance(live, dict) else copy.copy(live))
            for name, live in surroundings.containers
        ]
        self._variables = [(variable, variable.get()) for variable in surroundings.variables]
        self._streams = list(map(_stream, [random, np.random, *surroundings.generators]))
        self._buffers = [
            (name, buffer, buffer.detach().clone())
            for name, buffer in module.named_buffers()
            if buffer.layout is torch.strided and buffer.numel() <= _LARGEST_COPIED_BUFFER
        ]

    def restore_state(self) -> list[tuple[str, Any]]:
        """Returns the name of each attribute or variable that had changed, and its new value."""
        changes = []
        for name, live, saved in self._containers:
            if found := list(_changes(name, live, saved)):
                changes += found
                live.clear()
                (live.update if isinstance(live, (dict, set)) else live.extend)(saved)
        for variable, saved in self._variables:
            if not _is_same(new := variable.get(), saved):
                changes.append((variable.name, new))
                variable.put(saved)
        return changes

    def restore_buffers(self) -> list[str]:
        """Returns the names of those whose values had changed."""
        changed = [each for each in self._buffers if digest(each[1]) != digest(each[2])]
        for _, buffer, saved in changed:
            put_back(buffer, saved)
        return [name for name, _, _ in changed]

    def restore_streams(self) -> bool:
        """Returns whether Python's, NumPy's or one of the module's own had been drawn from."""
        return any([restore() for restore in self._streams])  # noqa: C419 - Each one must run.


def put_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape == saved.shape:
        tensor.data.copy_(saved)
    else:  # An observer for quantisation resizes its statistics.
        tensor.data = saved


def _changes(name: str, live: Any, saved: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(live, dict):
        for key in live.keys() | saved.keys():
            if not _is_same(new := live.get(key, MISSING), saved.get(key, MISSING)):
                yield member_name(name, key), new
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
