"""Walking the containers that batches and results come in, and rebuilding them as they were."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor


def children(node: Any) -> Sequence[Any] | None:
    """The items of a list, tuple, mapping or dataclass; None for a leaf."""
    if isinstance(node, (list, tuple)):
        return node
    if isinstance(node, Tensor):
        return None
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, items: Sequence[Any]) -> Any:
    """A container like `node`, of its class and with its other attributes, that holds `items`."""
    kind: Any = type(node)
    if isinstance(node, (list, tuple)):
        return kind(*items) if hasattr(node, "_fields") else kind(items)
    if isinstance(node, MutableMapping):
        twin = copy.copy(node)
        for key, item in zip(node, items, strict=True):
            twin[key] = item
        return twin
    if isinstance(node, Mapping):
        return kind(dict(zip(node, items, strict=True)))
    twin = copy.copy(node)
    for field, item in zip(dataclasses.fields(node), items, strict=True):
        object.__setattr__(twin, field.name, item)  # It may be frozen.
    return twin


def map_leaves(fn: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `fn` to each leaf. A container in which nothing changed is returned itself."""
    items = children(nest)
    if items is None:
        return fn(nest)
    mapped = [map_leaves(fn, item) for item in items]
    unchanged = all(new is old for new, old in zip(mapped, items, strict=True))
    return nest if unchanged else rebuild(nest, mapped)


def map_tensors(fn: Callable[[Tensor], Any], nest: Any) -> Any:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    found = []
    for item in children(nest) or ():
        found += [item] if isinstance(item, Tensor) else tensors_in(item)
    return found
