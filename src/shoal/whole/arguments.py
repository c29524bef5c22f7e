"""Taking a module's arguments and results apart into leaves, and putting them together again."""

import copy
import enum
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from shoal.base.nests import children, rebuild
from shoal.state import contents
from shoal.whole.split.tensor import SplitTensor

_CONSTANTS = (*contents.CONSTANTS, type)
_CODE = (nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
_TENSORS = frozenset([Tensor, nn.Parameter, SplitTensor])
_MOST_HOLDERS = 512  # In the objects that one call is given.

OPAQUE = "opaque"
FLEX = "torch.nn.attention.flex_attention"  # Only a script that uses it should pay to import it.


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


def leaves_of(node: Any, into_objects: bool = False) -> list[Any]:
    leaves: list[Any] = []
    flatten(node, leaves, into_objects)
    return leaves


def map_once(fn: Callable[[Any, Any], Any], leaves: Sequence[Any], how: Sequence[Any]) -> list[Any]:
    """`map`, by which what is passed twice stays one object, as `query is key` asks."""
    if len(leaves) == 1:
        return [fn(leaves[0], how[0])]
    keys = [*zip(map(id, leaves), how, strict=True)]
    done = {key: fn(leaf, key[1]) for key, leaf in dict(zip(keys, leaves, strict=True)).items()}
    return [done[key] for key in keys]


def _items(node: Any, into_objects: bool) -> Any:
    if node is None or isinstance(node, (Tensor, int, PackedSequence)):
        return None  # The rows of a packed batch are interleaved.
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
    """What a plan may rest on in an argument, besides values. `OPAQUE` marks what cannot be cut."""
    kind = type(leaf)
    if kind in _TENSORS and leaf.layout is torch.strided and not leaf.is_nested:
        division = kind is SplitTensor and (leaf.split_axis, leaf.split_sizes)
        return leaf.shape, leaf.dtype, division, describe_attributes(leaf) if vars(leaf) else ()
    if issubclass(kind, _CONSTANTS):
        return id(kind), leaf
    if is_block_mask(kind):
        return kind.__name__
    if is_object(leaf) and (found := Inventory([leaf])).is_complete:
        # Without gradients, it is likely a cache that is to be read, and a trial would be in vain.
        return OPAQUE if found.slots and not torch.is_grad_enabled() else found.description
    return OPAQUE


def describe_attributes(tensor: Tensor) -> Hashable:
    """A row-wise module may read those that are constants."""
    return (*[(k, v if isinstance(v, _CONSTANTS) else type(v)) for k, v in vars(tensor).items()],)


def is_block_mask(kind: type) -> bool:
    return kind.__name__ == "BlockMask" and kind.__module__ == FLEX


def rows_of_mask(mask: Any, start: int, rows: int) -> Any:
    """Flex attention's mask for these rows of the batch, which the kernel will number from 0."""
    own, mask_mod = copy.copy(mask), mask.mask_mod
    for name, value in vars(mask).items():
        if isinstance(value, Tensor) and len(value) > 1:  # One row's blocks may serve for all.
            setattr(own, name, value[start : start + rows])
    own.mask_mod = lambda row, head, query, key: mask_mod(row + start, head, query, key)
    return own


def is_object(leaf: Any) -> bool:
    """Whether all its state is in its `__dict__`."""
    return _is_plain_class(type(leaf))


@contents.by_class
def _is_plain_class(kind: type) -> bool:
    is_plain = contents.native_base(kind) in (object, types.SimpleNamespace) and kind.__dictoffset__
    return bool(is_plain) and not (
        issubclass(kind, (*_CODE, *_CONSTANTS)) or contents.slots_of(kind) or is_block_mask(kind)
    )


@final
class Inventory:
    """What some objects hold. A row-wise module may store tensors in them, as in a cache.

    Instances of `stand_in` count as tensors.
    """

    def __init__(self, objects: Iterable[Any], stand_in: type = Tensor) -> None:
        self.slots: list[tuple[Any, Any]] = []  # The dict or list that has each tensor, and where.
        self.holders: dict[int, Any] = {}
        self.is_complete = True  # Otherwise something in them cannot be described.
        self._tensors = Tensor, stand_in
        self.description = (*map(self._describe, objects),)

    def tensors(self) -> list[Any]:
        return [container[key] for container, key in self.slots]

    def _describe(self, node: Any) -> Hashable:
        kind = type(node)
        is_container = kind is list or kind is dict
        if kind is tuple and all(issubclass(type(item), _CONSTANTS) for item in node):
            return node  # type: ignore[no-any-return]
        is_new = id(node) not in self.holders and len(self.holders) < _MOST_HOLDERS
        if not (is_new and (is_container or _is_plain_class(kind))):
            self.is_complete = False
            return None
        self.holders[id(node)] = node
        container = node if is_container else vars(node)
        described: list[Any] = [kind]
        for key, value in enumerate(node) if kind is list else container.items():
            if issubclass(type(value), _CONSTANTS):
                described.append((key, value))
            elif issubclass(type(value), self._tensors):
                self.slots.append((container, key))
                described.append(key)
            else:
                described.append((key, self._describe(value)))
        return (*described,)
