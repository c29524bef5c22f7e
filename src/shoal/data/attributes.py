"""Looking through what a dataset, sampler, transform or batch holds or refers to."""

import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from shoal.base.nests import children

Path = tuple[Any, ...]  # The keys, positions and attributes that lead to a field.

_MOST_PARTS = 4096
_MOST_ITEMS = 64  # A longer container holds data, and not settings.
_DEEPEST_FIELD = 4
_ENTRY_POINTS = ("__getitem__", "__iter__", "__call__", "forward")
_NOT_ENTERED = (str, bytes, int, float, type(None), type, types.ModuleType)


def chain(root: Any, *names: str) -> list[Any]:
    """`root`, what it holds under any of `names`, what those hold under them, and so on."""
    found = [root]
    for part in found:
        for name in names:
            inner = getattr(part, name, None)
            if inner is not None and not any(inner is other for other in found):
                found.append(inner)
    return found


def fields_of(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A sample or batch, and the containers and leaves in it. Long lists are only begun."""
    yield path, node
    is_leaf = isinstance(node, (Tensor, np.ndarray, PurePath, *_NOT_ENTERED))
    if is_leaf or len(path) == _DEEPEST_FIELD or hasattr(type(node), "__array_interface__"):
        return
    named: Iterable[tuple[Any, Any]]
    if isinstance(node, Mapping):
        named = node.items()
    elif (items := children(node)) is not None:
        named = itertools.islice(enumerate(items), _MOST_ITEMS // 4)
    else:
        named = getattr(node, "__dict__", {}).items()
    for name, child in itertools.islice(named, _MOST_ITEMS):
        yield from fields_of(child, (*path, name))


def parts_of(root: Any) -> Iterator[tuple[str, Any]]:
    """Each object that `root` holds, nearest first, with the path to it."""
    pending, seen = deque([("", root)]), {id(root)}
    while pending:
        path, part = pending.popleft()
        yield path, part
        for name, child in list(_children(part).items()):
            is_new = id(child) not in seen and not isinstance(child, _NOT_ENTERED)
            if is_new and len(seen) < _MOST_PARTS:
                seen.add(id(child))
                pending.append((f"{path}.{name}", child))


def _children(part: Any) -> Mapping[Any, Any]:
    if isinstance(part, (list, tuple, dict)):
        if len(part) > _MOST_ITEMS:
            return {}
        return part if isinstance(part, dict) else dict(enumerate(part))
    if isinstance(part, (Tensor, np.ndarray)):
        return {}
    if isinstance(part, partial):
        return {"func": part.func, "args": part.args, "keywords": part.keywords}
    if isinstance(part, types.MethodType):
        return {"self": part.__self__}
    if isinstance(part, types.FunctionType):
        return _variables_of(part)
    methods = {name: getattr(type(part), name, None) for name in _ENTRY_POINTS}
    written = {name: each for name, each in methods.items() if type(each) is types.FunctionType}
    return {**getattr(part, "__dict__", {}), **written}


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    """Those outside it that it uses, such as a generator at the top of the script."""
    code, scope = function.__code__, function.__globals__
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    names = [name for each in (code, *inner) for name in each.co_names]
    variables = {name: scope[name] for name in names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return variables
