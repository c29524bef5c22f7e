"""Values with one component a replica, and the nests that hold them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, final

import torch
from torch.nn.utils.rnn import PackedSequence

from shoal.base.errors import MismatchError, contrast
from shoal.base.nests import children, map_leaves, rebuild
from shoal.groups.calls import describe
from shoal.groups.reductions import as_tensor, check_op


class Distributed:
    """Something of which each local replica sees its own component."""

    def _for_replica(self, index: int) -> Any:
        raise NotImplementedError

    def _local_results(self) -> Sequence[Any]:
        raise NotImplementedError


class PerReplica(Distributed):
    """The `values` of this process's replicas, in order. `run` gives each its own."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.values)})"

    def __bool__(self) -> bool:
        raise TypeError("Replicas may differ on this. Combine them first, with `strategy.reduce`.")

    def _for_replica(self, index: int) -> Any:
        return self.values[index]

    def _local_results(self) -> Sequence[Any]:
        return self.values


@final
class Mirrored(PerReplica):
    """Equal values, one on each of `devices`: what `reduce_to` returns."""

    def __init__(self, values: Iterable[Any], devices: Iterable[torch.device] = ()) -> None:
        super().__init__(values)
        self.devices = tuple(devices)

    def _for_replica(self, index: int) -> Any:
        return self.values[index if index < len(self.values) else 0]


@final
class Mapped(PerReplica):
    """What `strategy.map` returns: a list of results for each replica. `reduce` takes them all."""


class CommonNumber:
    """A number that every replica returned.

    Python shares its constants and small integers, so equal counts can look like one shared object.
    This is that number, and also remembers that each replica contributed it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[1], (self + 0,)  # type: ignore[operator]


_COMMON = {kind: type(kind.__name__, (CommonNumber, kind), {}) for kind in (int, float)}


def select(nest: Any, index: int, count: int) -> Any:
    """The nest as the `index`-th of `count` local replicas sees it."""

    def component(leaf: Any) -> Any:
        if type(leaf) is PerReplica and len(leaf.values) != count:
            raise ValueError(
                f"This PerReplica has {len(leaf.values)} values, but the process has {count} "
                "replicas. Give it one for each."
            )
        return leaf._for_replica(index) if isinstance(leaf, Distributed) else leaf

    return map_leaves(component, nest)


def local_results(nest: Any, count: int) -> tuple[Any, ...]:
    """The nest once for each component of its distributed values; just once if it has none."""
    lengths = [1]

    def component(index: int, leaf: Any) -> Any:
        parts = leaf._local_results() if isinstance(leaf, Distributed) else [leaf]
        lengths.append(count if isinstance(leaf, CommonNumber) else len(parts))
        return parts[min(index, len(parts) - 1)]

    first = map_leaves(partial(component, 0), nest)  # This also finds how many there are.
    return first, *(map_leaves(partial(component, i), nest) for i in range(1, max(lengths)))


def contributions(op: str, value: Any, count: int) -> list[Any]:
    """What each of `count` local replicas adds to a reduction of `value`."""
    check_op(op)

    def components(leaf: Any) -> Any:
        if isinstance(leaf, Distributed):
            if not (parts := leaf._local_results()):
                raise ValueError("This PerReplica has no values. Give it one for each replica.")
            is_variable = leaf._for_replica(0) is leaf
            return Mirrored(part.detach() for part in parts) if is_variable else leaf
        if op == "sum" and count > 1 and not isinstance(leaf, (CommonNumber, bool, type(None))):
            raise ValueError(
                f"A sum of one plain {type(leaf).__name__} over {count} replicas is ambiguous: it "
                "could count once, or once for each. Pass a PerReplica, or a tensor that each "
                "replica made."
            )
        return leaf

    value = map_leaves(components, value)
    return [select(value, index, count) for index in range(count)]


def terms_of(op: str, value: Any, count: int) -> list[torch.Tensor]:
    """The `contributions` to a reduction of one tensor, in a form in which they can be added."""
    terms = [as_tensor(part) for part in contributions(op, value, count)]
    if op == "only_first_replica":
        return terms
    if len(set(forms := [describe(term.dtype, term.shape) for term in terms])) > 1:
        raise MismatchError(
            f"Cannot add {contrast(forms)}. For parts that differ in length, use "
            "`strategy.reduce(op, value, axis=0)`."
        )
    return terms if all(term.is_sparse for term in terms) else [t.to_dense() for t in terms]


def regroup(values: Sequence[Any], batches: bool = False) -> Any:
    """Turn one nest a replica into one nest of `PerReplica` leaves. Shared objects stay whole.

    Shares of a batch are never taken for shared, and their lists may differ in length.
    """
    first = values[0]
    if len(values) == 1:
        return first
    if not batches and all([value is first for value in values]):  # noqa: C419
        return _COMMON[type(first)](first) if type(first) in _COMMON else first
    owner = getattr(first, "owner", None) if isinstance(first, torch.Tensor) else None
    if isinstance(owner, Distributed) and [*map(id, values)] == [*map(id, owner._local_results())]:
        return owner

    shapes = [_shape(value) for value in values]
    if len(set(shapes)) > 1 and not batches:
        raise MismatchError(
            f"Replicas returned different structures: {contrast(shapes)}. Return the same "
            "containers everywhere, with tensors for whatever varies in length."
        )
    # A `PackedSequence` is a tuple, but one that must hold real tensors.
    if len(set(shapes)) > 1 or children(first) is None or isinstance(first, PackedSequence):
        return PerReplica(values)
    if isinstance(first, Mapping):
        return rebuild(first, [regroup([v[key] for v in values], batches) for key in first])
    columns = zip(*(children(value) or () for value in values), strict=True)
    return rebuild(first, [regroup(column, batches) for column in columns])


def _shape(node: Any) -> str:
    items = children(node)
    if items is None:
        return "a single value"
    content = sorted(map(repr, node)) if isinstance(node, Mapping) else len(items)
    return f"a {type(node).__name__} of {content}"
