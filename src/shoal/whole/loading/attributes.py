"""Looking through what a dataset, sampler or transform holds or refers to."""

import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from shoal.base.digests import digest
from shoal.base.nests import map_leaves
from shoal.data.source import length_of

_MOST_PARTS = 4096
_MOST_ITEMS = 64  # A longer container holds data, and not settings.
_SAMPLED_ROWS = 16
_ENTRY_POINTS = ("__getitem__", "__iter__", "__call__", "forward")
_NOT_ENTERED = (str, bytes, int, float, type(None), type, types.ModuleType)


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


def digest_rows(dataset: Any) -> int:
    """A digest of some entries of each table in which a dataset keeps one entry a row.

    It shows an unseeded `random_split` or an unsorted `glob`, and loads nothing.
    """
    parts = [part for _, part in parts_of(dataset)]
    lengths = {length_of(part) for part in parts if part is dataset or isinstance(part, Dataset)}
    tables = [part for part in parts if _is_table(part) and len(part) in lengths]
    sampled = [list(table[:: len(table) // _SAMPLED_ROWS + 1]) for table in tables]
    return digest(map_leaves(_without_folder, sampled))


def _is_table(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.ndim > 0 and not (part.is_sparse or part.is_nested or part.is_sparse_csr)
    return part.ndim > 0 if isinstance(part, np.ndarray) else isinstance(part, (list, tuple))


def _without_folder(leaf: Any) -> Any:
    """Hosts may keep the same files in different places."""
    return str(leaf).rpartition("/")[2] if isinstance(leaf, (str, PurePath)) else leaf
