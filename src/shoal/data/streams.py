"""The random streams that loading can draw from, handled as one."""

import types
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from shoal.state import contents
from shoal.state.contents import is_a
from shoal.state.streams import GENERATORS, GLOBAL, Streams

_MOST_PARTS = 4096
_MOST_ITEMS = 64  # A longer container holds data, and not settings.
_ENTRY_POINTS = ("__getitem__", "__iter__", "__call__", "forward")
_NOT_ENTERED = (str, bytes, int, float, type(None), type, types.ModuleType)


def streams_of(holder: Any) -> Streams:
    """The generators that `holder` can reach, and torch's, NumPy's and Python's global ones."""
    found = {
        path: GENERATORS[type(part)](part)
        for path, part in named_parts(holder)
        if type(part) in GENERATORS and part is not torch.default_generator
    }
    return Streams(GLOBAL | found)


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
