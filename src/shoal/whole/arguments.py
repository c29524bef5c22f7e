"""Taking a module's arguments and results apart into leaves, and putting them together again."""

import copy
import enum
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from shoal.base.nests import children, rebuild
from shoal.whole.split import SplitTensor

# Values that cannot change, and so can be compared between calls.
CONSTANTS = (
    *(bool, int, float, complex, str, bytes, type(None), np.number, np.bool_),
    *(torch.dtype, torch.device, enum.Enum, type),
)
_CODE = (nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_TENSORS = frozenset([*_PLAIN_TENSORS, SplitTensor])

OPAQUE = "opaque"


def flatten(nest: Any, leaves: list[Any], into_objects: bool = False) -> Hashable:
    """Append the leaves of `nest`, and return a description of the containers around them.

    `into_objects` also looks in the attributes of objects that hold tensors, such as a cache.
    """
    items = _items(nest, into_objects)
    if items is None:
        leaves.append(nest)
        return None
    keys = tuple(nest) if isinstance(nest, Mapping) else ()
    return type(nest).__qualname__, keys, *[flatten(item, leaves, into_objects) for item in items]


def unflatten(like: Any, leaves: Iterator[Any], into_objects: bool = False) -> Any:
    """New containers like those of `like`, around other leaves."""
    items = _items(like, into_objects)
    if items is None:
        return next(leaves)
    filled = [unflatten(item, leaves, into_objects) for item in items]
    if children(like) is not None:
        return rebuild(like, filled)
    twin = copy.copy(like)
    vars(twin).update(zip(vars(like), filled, strict=True))
    return twin


def flatten_call(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """`flatten`, with a short cut for the usual call, which has only tensors by position."""
    if not kwargs and _TENSORS.issuperset(map(type, args)):
        return None, list(args)
    leaves: list[Any] = []
    return flatten((args, kwargs), leaves), leaves


def _items(node: Any, into_objects: bool) -> Any:
    if isinstance(node, (Tensor, PackedSequence)):  # The rows of a packed batch are interleaved.
        return None
    items = children(node)
    if items is None and into_objects and _holds_tensors(node):
        return list(vars(node).values())
    return items


def _holds_tensors(node: Any, depth: int = 6) -> bool:
    if isinstance(node, Tensor):
        return True
    items = children(node)
    if items is None and hasattr(node, "__dict__") and not isinstance(node, _CODE):
        items = list(vars(node).values())
    return depth > 0 and any(_holds_tensors(item, depth - 1) for item in items or ())


def describe_leaf(leaf: Any) -> Hashable:
    """An argument's shape and kind, or a constant's value. `OPAQUE` marks what cannot be cut."""
    if type(leaf) in _PLAIN_TENSORS and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf.shape, leaf.dtype
    if isinstance(leaf, SplitTensor):
        return leaf.shape, leaf.dtype, leaf.axis, leaf.sizes
    return (type(leaf), leaf) if isinstance(leaf, CONSTANTS) else OPAQUE
