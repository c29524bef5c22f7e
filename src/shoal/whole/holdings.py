"""The tensors and integers that a call's arguments hold in objects, such as a cache's.

A row-wise module is given the very objects, so that what it does to them lasts. For the length of
the call they hold this replica's rows, and afterwards the whole batch's tensors again. What the
module has stored is left split, so a cache is never gathered, and may be written to in place.
"""

import enum
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, final

from torch import Tensor, is_grad_enabled, nn, strided

from shoal import compat
from shoal.state import contents
from shoal.whole.split.tensor import SplitTensor

CONSTANTS = (*contents.CONSTANTS, type)
CODE = (nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
TENSORS = frozenset([Tensor, nn.Parameter, SplitTensor])

_VALUES = TENSORS | {int}
_MOST_HOLDERS = 1024  # In the objects that one call is given.


@contents.by_class
def is_plain_class(kind: type) -> bool:
    """Whether all of an instance's state is in its `__dict__`."""
    is_plain = contents.native_base(kind) in (object, types.SimpleNamespace) and kind.__dictoffset__
    return bool(is_plain) and not (issubclass(kind, (*CODE, *CONSTANTS)) or contents.slots_of(kind))


@contents.by_class
def _is_constant_class(kind: type) -> bool:
    return issubclass(kind, CONSTANTS)


@final
class Holdings:
    """What some `objects` hold at this moment. Instances of `integers` count as `int`s do."""

    def __init__(self, objects: Sequence[Any], integers: Collection[type] = ()) -> None:
        self.objects = objects
        self.values: list[Any] = []  # The tensors and the integers.
        self.holders: dict[int, int] = {}  # The number of each object and container, by its `id`.
        self.is_complete = True  # Otherwise something in them cannot be described or cut.
        self._slots: list[tuple[Any, Any]] = []  # The container of each value, and its key there.
        self._kinds = _VALUES.union(integers) if integers else _VALUES
        self._structure: list[Any] = []
        self._walk(objects, enumerate(objects))
        self.structure = (*self._structure,)  # All about them but the `values`.

    def _walk(self, container: Any, items: Iterable[tuple[Any, Any]]) -> None:
        structure, holders = self._structure, self.holders
        for key, value in items:
            if (kind := type(value)) in self._kinds:
                self._slots.append((container, key))
                self.values.append(value)
                structure += key, ...
            elif _is_constant_class(kind):
                structure += key, value
            elif kind is tuple:
                structure += key, kind, len(value)
                self._walk(_InTuple(container, key), enumerate(value))
            elif id(value) in holders:
                structure += key, holders[id(value)]
            elif len(holders) < _MOST_HOLDERS and (kind in (list, dict) or is_plain_class(kind)):
                holders[id(value)] = len(holders)
                inner = value if kind is list or kind is dict else vars(value)
                structure += key, kind, len(inner)
                self._walk(inner, enumerate(inner) if kind is list else inner.items())
            else:
                self.is_complete = False

    def fill(self, values: Iterable[Any]) -> None:
        """Put these in the places of its own `values`."""
        for (container, key), value in zip(self._slots, values, strict=True):
            container[key] = value

    def restore(self, as_whole: Callable[[int, Tensor], Tensor]) -> None:
        """Put the whole batch's tensors back after a call that has raised.

        Where `values` has been set to None, to free memory, that is `as_whole(position, tensor)`.
        """
        for position, (container, key) in enumerate(self._slots):
            with suppress(LookupError):  # The call has removed it.
                if isinstance(now := container[key], Tensor):
                    old = self.values[position]
                    container[key] = as_whole(position, now) if old is None else old

    @cached_property
    def shapes(self) -> tuple[Hashable, ...]:
        """What a call may rest on in each value. None marks a tensor that cannot be cut."""
        return (*map(_describe, self.values),)

    def outline(self, of_tensor: Callable[[Tensor], Hashable]) -> Hashable:
        """The structure, with `of_tensor` of each. A cache's are alike, so that is seldom asked."""
        distinct = dict(zip(self.shapes, self.values, strict=True)).items()
        outlines = {k: (of_tensor(v), is_writable(v)) for k, v in distinct if type(v) is not int}
        return self.structure, *map(outlines.get, self.shapes)

    def guess_axes(self, rows: int, axis: int) -> Iterator[tuple[int | None, ...]]:
        """Where each value's rows may be. They are too many to guess one by one."""

        def likeliest(value: Any) -> int | None:
            shape = getattr(value, "shape", ())
            axes = [value.split_axis] if type(value) is SplitTensor else [axis, *range(len(shape))]
            return next((each for each in axes if shape[each : each + 1] == (rows,)), None)

        yield (first := (*map(likeliest, self.values),))
        is_split = [type(value) is SplitTensor for value in self.values]
        second = tuple(a if s else None for a, s in zip(first, is_split, strict=True))
        if second != first:
            yield second


NOTHING_HELD = Holdings(())


def held_in(leaves: Sequence[Any]) -> Holdings:
    """`flatten_call` puts it last."""
    return leaves[-1] if leaves and type(leaves[-1]) is Holdings else NOTHING_HELD


def with_held(leaves: Sequence[Any]) -> list[Any]:
    """All that a plan has an axis for: a call's leaves, and then what its objects hold."""
    return [*leaves, *held_in(leaves).values]


def is_writable(value: Any, axis: int | None = 0) -> bool:
    """Whether a row-wise module may change in place what is held, if its rows are along `axis`.

    Replicas all make the same write to a tensor without rows, and each writes its own rows of a
    split one. If it also had the others' rows, as after `x[0]`, those would go stale.
    """
    is_apart = type(value) is SplitTensor and value.split_memory.whole is None
    return (type(value) is Tensor if axis is None else is_apart) and not is_grad_enabled()


def _describe(value: Any) -> Hashable:
    if type(value) is int:
        return value
    if vars(value) and compat.tracing.attributes_of(value):
        return None
    if type(value) is SplitTensor:
        return value.geometry, value.requires_grad, is_writable(value)
    is_dense = value.layout is strided and not value.is_nested
    return (value.shape, value.stride(), value.dtype, value.requires_grad) if is_dense else None


@final
class _InTuple:
    """Stands for the tuple `container[key]`. To set an item of this replaces that."""

    def __init__(self, container: Any, key: Any) -> None:
        self._container, self._key = container, key

    def __getitem__(self, index: int) -> Any:
        return self._container[self._key][index]

    def __setitem__(self, index: int, value: Any) -> None:
        items = self._container[self._key]
        if items[index] is not value:
            self._container[self._key] = (*items[:index], value, *items[index + 1 :])
