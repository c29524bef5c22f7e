"""Taking a module's arguments and results apart into leaves, and putting them together again."""

import copy
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shoal.base.nests import children, rebuild
from shoal.state import contents
from shoal.whole.holdings import CODE, CONSTANTS, TENSORS, Holdings, is_plain_class
from shoal.whole.split.tensor import SplitTensor

OPAQUE = "opaque"
FLEX = "torch.nn.attention.flex_attention"  # Only a script that uses it should pay to import it.


def flatten(nest: Any, leaves: list[Any], given: Container[int] | None = None) -> Hashable:
    """Append the leaves of `nest`, and return a description of the containers around them.

    For a result, pass the `id`s of the objects that the call was `given`. Those are leaves, and any
    other object that holds tensors, such as a new cache, is a container.
    """
    items = _items(nest, given)
    if items is None:
        leaves.append(nest)
        return None
    keys = tuple(nest) if isinstance(nest, Mapping) else ()
    return type(nest).__qualname__, keys, *[flatten(item, leaves, given) for item in items]


def unflatten(like: Any, leaves: Iterator[Any], given: Container[int] | None = None) -> Any:
    """New containers like those of `like`, around other leaves."""
    items = _items(like, given)
    if items is None:
        return next(leaves)
    filled = [unflatten(item, leaves, given) for item in items]
    if children(like) is not None:
        return rebuild(like, filled)
    twin = copy.copy(like)
    vars(twin).update(zip(vars(like), filled, strict=True))
    return twin


def flatten_call(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """`flatten`. If there are objects among the leaves, one more at the end has what they hold."""
    if not kwargs and TENSORS.issuperset(map(type, args)):  # The usual call.
        return None, list(args)
    leaves: list[Any] = []
    containers = flatten((args, kwargs), leaves)
    if objects := [*filter(is_object, leaves)]:
        leaves.append(Holdings(objects))
    return containers, leaves


def leaves_of(node: Any, given: Container[int] | None = None) -> list[Any]:
    leaves: list[Any] = []
    flatten(node, leaves, given)
    return leaves


def map_once(fn: Callable[[Any, Any], Any], leaves: Sequence[Any], how: Sequence[Any]) -> list[Any]:
    """`map`, by which what is passed twice stays one object, as `query is key` asks."""
    if len(leaves) == 1:
        return [fn(leaves[0], how[0])]
    keys = [*zip(map(id, leaves), how, strict=True)]
    done = {key: fn(leaf, key[1]) for key, leaf in dict(zip(keys, leaves, strict=True)).items()}
    return [done[key] for key in keys]


def _items(node: Any, given: Container[int] | None) -> Any:
    if node is None or isinstance(node, (Tensor, int, PackedSequence)):
        return None  # The rows of a packed batch are interleaved.
    if given and id(node) in given:
        return None
    items = children(node)
    if items is None and given is not None and _holds_tensors(node):
        return list(vars(node).values())
    return items


def _holds_tensors(node: Any, depth: int = 6) -> bool:
    if isinstance(node, Tensor):
        return True
    items = children(node)
    if items is None and hasattr(node, "__dict__") and not isinstance(node, CODE):
        items = list(vars(node).values())
    return depth > 0 and any(_holds_tensors(item, depth - 1) for item in items or ())


def describe_leaf(leaf: Any) -> Hashable:
    """What a plan may rest on in an argument, besides values. `OPAQUE` marks what cannot be cut."""
    kind = type(leaf)
    if kind in TENSORS and leaf.layout is torch.strided and not leaf.is_nested:
        division = kind is SplitTensor and (leaf.split_axis, leaf.split_sizes)
        return leaf.shape, leaf.dtype, division, describe_attributes(leaf) if vars(leaf) else ()
    if issubclass(kind, CONSTANTS):
        return id(kind), leaf
    if kind is Holdings:
        can_be_cut = leaf.is_complete and None not in leaf.shapes
        return (leaf.structure, leaf.shapes) if can_be_cut else OPAQUE
    return kind.__name__ if is_block_mask(kind) or _is_object_class(kind) else OPAQUE


def describe_attributes(tensor: Tensor) -> Hashable:
    """A row-wise module may read those that are constants."""
    return (*[(k, v if isinstance(v, CONSTANTS) else type(v)) for k, v in vars(tensor).items()],)


def is_block_mask(kind: type) -> bool:
    return kind.__name__ == "BlockMask" and kind.__module__ == FLEX


def is_object(leaf: Any) -> bool:
    """Whether all its state is in its `__dict__`."""
    return _is_object_class(type(leaf))


@contents.by_class
def _is_object_class(kind: type) -> bool:
    return is_plain_class(kind) and not is_block_mask(kind) and kind is not Holdings
