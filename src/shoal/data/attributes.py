"""The links of a chain of samplers or datasets, and the fields of a sample or batch."""

import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from shoal.base.nests import children

Path = tuple[Any, ...]  # The keys, positions and attributes that lead to a field.

_MOST_ITEMS = 64
_DEEPEST_FIELD = 4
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


def fields_of(
    node: Any, path: Path = (), is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Path, Any]]:
    """A sample or batch, and the containers and leaves in it. Long lists are only begun."""
    yield path, node
    if is_leaf(node) or isinstance(node, (Tensor, np.ndarray, PurePath, *_NOT_ENTERED)):
        return
    if len(path) == _DEEPEST_FIELD or hasattr(type(node), "__array_interface__"):
        return
    named: Iterable[tuple[Any, Any]]
    if isinstance(node, Mapping):
        named = node.items()
    elif (items := children(node)) is not None:
        named = itertools.islice(enumerate(items), _MOST_ITEMS // 4)
    else:
        named = getattr(node, "__dict__", {}).items()
    for name, child in itertools.islice(named, _MOST_ITEMS):
        yield from fields_of(child, (*path, name), is_leaf)
