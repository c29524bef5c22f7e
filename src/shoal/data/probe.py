"""Reading items from a copy of a dataset, to learn whether its `__getitem__` keeps state.

Any change counts as state, but for three kinds. A handle may be opened. The first read may set
something up, if that is the same whichever item comes first. And a file's position, or an attribute
of a library's transform, may change if reading the same item again leaves it as it was.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, final

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from shoal.data.copies import FILES, Copy, access, is_from_library
from shoal.data.splitting import fields_of
from shoal.state import contents
from shoal.state.contents import MISSING, Access, is_a
from shoal.state.sandbox import Change
from shoal.state.streams import GENERATORS, Streams
from shoal.state.tripwire import Tripped
from shoal.tensors.digests import digest

T = TypeVar("T")

_REREADS = 6  # An unseeded coin must land alike in all of them to pass for state.
_SAMPLE = 1024  # The elements that stand for an array.


class Habits(NamedTuple):
    """What a dataset does, besides giving items."""

    state: str | None = None  # Where it keeps some, as in "`served`".
    draws: bool = False  # Whether it draws from the global random streams.
    is_inert: bool = True  # Whether it changed nothing, not even to open a handle.


def probe(
    dataset: Any, indices: Sequence[int], times: int, describe: Callable[[Any], T]
) -> tuple[list[list[T | None]], Habits]:
    """Describe the items that many times over, with the same draws. None is one that raised."""
    try:
        with Copy(dataset, strict=True) as copy:
            reads = _Prober(copy)
            items = [
                [None if item is MISSING else describe(item) for item in map(reads.read, indices)]
                for _ in range(times)
            ]
        if reads.set_up and not reads.state:
            with Copy(dataset, strict=True) as copy:
                (other := _Prober(copy)).read(indices[-1])
            reads.state = _first_difference(reads.set_up, other.set_up)
    except Tripped as what:  # It has put something hidden into an item or an attribute.
        return [[]] * times, Habits(f"`{what}`", is_inert=False)
    return items, Habits(reads.state, reads.draws, not (reads.changes or reads.state))


@final
class _Prober:
    def __init__(self, copy: Copy) -> None:
        self.state: str | None = None
        self.draws = False
        self.changes: list[Change] = []
        self.set_up: dict[str, Any] = {}  # What the first read left in the user's own objects.
        self._copy = copy
        self._is_first = True
        self._opened: dict[int, Any] = {}  # The files that the copy has opened, by `id`.

    def read(self, index: int) -> Any:
        before, known = self._outlines(), len(self.changes)
        item = self._load(index)
        after = self._outlines()
        new = [change for change in self.changes[known:] if not self._opens_a_handle(change)]
        own = {_name(change) for change in self.changes if not _is_in_a_library(change.holder)}
        moved = {*map(_name, new), *(n for n in after if after[n] != before.get(n, after[n]))}
        if self._is_first:
            self._is_first, self.set_up = False, {name: after[name] for name in moved & own}
            moved |= after.keys() - own
        elif moved & own:
            self.state = self.state or min(moved & own)
        if moved and not self.state:
            self.state = self._read_again(index, digest(item), after, min(moved))
        return item

    def _read_again(self, index: int, first: int, left: dict[str, Any], name: str) -> str | None:
        """State shows as a further change, or as a first item that the later ones differ from."""
        again = digest(self._load(index))
        if difference := self.state or _first_difference(left, self._outlines()):
            return difference
        others = (digest(self._load(index)) for _ in range(_REREADS))
        return name if again != first and all(each == again for each in others) else None

    def _load(self, index: int) -> Any:
        copy, item, found = self._copy, MISSING, None
        copy.streams.seed("comparing", index)
        seeded = Streams.of_process().get_state()
        try:
            with copy.guard, warnings.catch_warnings(action="ignore"):
                item = copy.value[index]
        except Tripped as what:
            found = f"`{what}`" if copy.sandbox.tripped else str(what)
        except Exception as error:  # If it matters, the loop will meet it too, and say more.
            found = "a large array" if "read-only" in str(error) else None
        if (original := copy.overwritten()) is not None:
            found = f"an object of the class `{type(original).__name__}`"
        self.state = self.state or found
        self.draws |= Streams.of_process().get_state() != seeded
        self.changes += copy.sandbox.changes()
        return item

    def _opens_a_handle(self, change: Change) -> bool:
        """One that takes another's place may be a sample, such as the last image."""
        if not _is_handle(change.value):
            return False
        held = {id(part) for _, part in contents.parts(change.holder)}
        return all(id(each.value) in held for each in self.changes if each.name == change.name)

    def _outlines(self) -> dict[str, Any]:
        """What the reads have left, in values that can be compared."""
        outlines: dict[str, Any] = {}
        for change in self.changes:
            fields = dict(fields_of(change.value, is_leaf=_is_handle))
            self._opened |= {id(each): each for each in fields.values() if is_a(each, FILES)}
            kept = {path: each for path, each in fields.items() if not _is_handle(each)}
            outlines[_name(change)] = {path: _outline(each) for path, each in kept.items() if path}
            outlines[_name(change)][()] = _outline(change.value)
        if files := [*(file for file, _ in self._copy.files), *self._opened.values()]:
            outlines["a file's position"] = [*map(_position, files)]
        return outlines


def _name(change: Change) -> str:
    return f"`{change.name}`" if change.name else "its own items"


def _first_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    return min((name for name in one | other if one.get(name) != other.get(name)), default=None)


def _is_in_a_library(holder: Any) -> bool:
    return callable(holder) and is_from_library(holder) and not is_a(holder, (Dataset, type))


def _is_handle(value: Any) -> bool:
    if contents.is_immutable(value) or type(value) in GENERATORS or contents.size(value):
        return is_a(value, np.memmap)
    is_data = is_a(value, (Tensor, bytearray))
    return access(value) is Access.SHARE and not is_data


def _outline(field: Any) -> Any:
    if _is_handle(field):
        return None
    if type(field) in GENERATORS or access(field) is Access.HIDE:
        return object()  # It equals nothing, since any use changes it.
    if is_a(field, (Tensor, np.ndarray)):
        return digest(field.reshape(-1)[:_SAMPLE])
    return digest(field) if is_a(field, contents.CONSTANTS) else type(field).__name__


def _position(file: Any) -> Any:
    with suppress(OSError, ValueError):  # It is closed, or is being iterated over.
        return file.tell()
    return file.closed or object()
