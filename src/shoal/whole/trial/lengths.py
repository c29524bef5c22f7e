"""Following what Python does with tensors' lengths, so that `if len(x) > 8` is not missed.

A trial has only a few rows. In its second run each length that the module's code reads comes with
a *formula*, which gives it for any batch. Every decision that the code takes on one is noted as a
*condition*, and the verdict holds only for batches that meet them all. An integer argument that
changes between calls, a *count*, is followed in the same way.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.whole.trial.refusals import NotRowWise

# A number, `ROWS`, `(SIZE, argument, axis)`, `(COUNT, argument, 0)`, or a function of `operator` by
# name with two formulas.
Formula = Any
Condition = tuple[Formula, Any]  # With the value that it had.

ROWS, SIZE, COUNT = "rows", "size", "count"
UNKNOWN = "unknown"  # The length of something like `x[mask]`.
_FOLLOWED = ("add", "sub", "mul", "floordiv", "mod")
FEW, TWICE = 2, 4  # The rows in the first and the second run.

BY_LENGTH = "goes by its number of rows"


def holds(conditions: Sequence[Condition], rows: int, leaves: Sequence[Any]) -> bool:
    """Whether code would decide the same on this many rows of these arguments."""
    try:
        return all(_evaluate(formula, rows, leaves) == value for formula, value in conditions)
    except ZeroDivisionError:
        return False


def _evaluate(formula: Formula, rows: int, leaves: Sequence[Any]) -> Any:
    if not isinstance(formula, (tuple, list)):
        return rows if formula == ROWS else formula
    name, left, right = formula
    if name == SIZE:
        return leaves[left].shape[right]
    if name == COUNT:
        return leaves[left]
    return getattr(operator, name)(_evaluate(left, rows, leaves), _evaluate(right, rows, leaves))


class Lengths:
    """The lengths that one run's code reads. Only given the `earlier` run's are they followed."""

    def __init__(
        self, leaves: Sequence[Any], axes: Sequence[int | None], earlier: "Lengths | None"
    ) -> None:
        self.conditions: set[Condition] = set()
        self.loose_ends: set[str] = set()  # What code did with lengths that no condition describes.
        self.checks: set[str] = set()  # Comparisons such as assertions make, which seldom switch.
        self.counts: list[Any] = []
        self._read: list[int] = []
        self._earlier = None if earlier is None else iter(earlier._read)
        self._sizes: dict[int, Formula] = {}  # The arguments' other lengths.
        for index, (leaf, row_axis) in enumerate(zip(leaves, axes, strict=True)):
            for axis, size in enumerate(leaf.shape if isinstance(leaf, Tensor) else ()):
                if axis != row_axis and size > 1:
                    self._sizes.setdefault(size, (SIZE, index, axis))

    def count(self, index: int, value: int) -> Any:
        """What to give the code for the count that is this argument."""
        if self._earlier is None:
            return value
        self.counts.append(count := _Count(Known(value, (COUNT, index, 0), self)))
        return count

    def on_read(self, result: Any, is_dynamic: bool) -> Any:
        """What to give the code for the `result` of a call such as `x.size()`.

        `is_dynamic` says that some lengths may by now depend on the rows' values.
        """
        if type(result) is torch.Size:
            return torch.Size([self.on_read(length, is_dynamic) for length in result])
        if type(result) is not int:
            return result
        self._read.append(result)
        if self._earlier is None:
            return result
        if (before := next(self._earlier, None)) is None:
            raise NotRowWise(BY_LENGTH)
        if is_dynamic and (result != before or not result):
            return _Rows(Known(result, UNKNOWN, self))
        if result == before:  # If an argument has this length too, it is taken to be that one.
            return _Size(Known(result, self._sizes.get(result, result), self))
        return _Rows(Known(result, self.formula_of(before, result), self))

    def formula_of(self, before: int, now: int) -> Formula:
        """For a length that has grown since the earlier run."""
        a_row = (now - before) // (TWICE - FEW)
        return "add", self._times(ROWS, a_row), now - a_row * TWICE

    def _times(self, formula: Formula, factor: int) -> Formula:
        for size, each in self._sizes.items():
            if factor % size == 0:
                formula, factor = ("mul", formula, each), factor // size
        return "mul", formula, factor

    def note(self, formula: Formula, value: Any) -> None:
        if UNKNOWN in repr(formula):
            raise NotRowWise("goes by how many of its rows a mask picks")
        self.conditions.add((formula, value))


class Known(NamedTuple):
    value: int
    formula: Formula
    lengths: Lengths


class _Length:
    """An integer that reports what is decided on it."""

    known: Known

    def pinned(self) -> int:
        """The plain number, for a use that cannot be followed."""
        self.known.lengths.loose_ends.add(f"used {self.known.value}")
        return self.known.value

    def _compare(self, name: str, other: Any) -> Any:
        value, formula, lengths = self.known
        if not isinstance(other, (int, float, _Length)):
            return NotImplemented
        theirs, their_formula = _value_and_formula(other)
        # The formula of a `_Size` is a guess. Whether a length is 1 is part of a plan's key.
        # By `repr`, a length that happens to be 9 differs from the code's own 9, which is a float.
        if type(self) is _Size and repr(formula) != repr(their_formula):
            is_bound = name not in ("eq", "ne") and theirs > 1
            noted = lengths.loose_ends if is_bound else lengths.checks
            noted.add(f"compared {formula} with {their_formula}")
        outcome = bool(getattr(operator, name)(value, theirs))
        lengths.note((name, formula, their_formula), outcome)
        return outcome

    def _compute(self, name: str, is_reflected: bool, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented  # The tensor's own method gives this to torch.
        apply, order = getattr(operator, name), -1 if is_reflected else 1
        if not isinstance(other, (int, _Length)) or name not in _FOLLOWED:
            return apply(*(self.pinned(), pinned(other))[::order])
        values, formulas = zip(*map(_value_and_formula, (self, other)[::order]), strict=True)
        known = Known(apply(*values), (name, *formulas), self.known.lengths)
        if _Rows not in (kinds := (type(self), type(other))):
            return _Count(known) if _Count in kinds else _Size(known)
        for count in (each for each in (self, other) if type(each) is _Count):
            count.pinned()  # The result is taken for a length, whose uses are not all seen.
        # `n // 16` and `n % 2` are the same in both runs, so no operation would show their effect.
        if name == "mod" or (name == "floordiv" and values[0] % values[1]):
            return _Rows(known).pinned()
        if name == "floordiv":
            known.lengths.note(("mod", *formulas), 0)
        return _Rows(known)

    def __int__(self) -> int:
        return self.pinned()

    def __float__(self) -> float:
        return float(self.pinned())

    def __bool__(self) -> bool:
        return bool(self._compare("ne", 0))

    def __neg__(self) -> Any:
        return self._compute("mul", False, -1)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Length, f"__{_name}__", partialmethod(_Length._compare, _name))
for _name in (*_FOLLOWED, "truediv", "pow", "lshift", "rshift"):
    setattr(_Length, f"__{_name}__", partialmethod(_Length._compute, _name, False))
    setattr(_Length, f"__r{_name}__", partialmethod(_Length._compute, _name, True))


class _Size(_Length, int):
    """A length other than the rows'. The module may compute with it as it likes."""

    def __new__(cls, known: Known) -> "_Size":
        self = super().__new__(cls, known.value)
        self.known = known
        return self


class _Rows(_Length, torch.SymInt):
    """A length that grows with the rows.

    Python would read an `int`'s value unseen, as in `0.1 * n`. Torch takes a `SymInt` in its place.
    """

    def __init__(self, known: Known) -> None:
        self.known = known

    def pinned(self) -> int:
        value, formula, lengths = self.known
        lengths.note(formula, value)
        return value

    __index__ = pinned
    __hash__: Any = None  # Or a library's cache would keep it, and hand it to the real model.

    def __repr__(self) -> str:
        return repr(self.pinned())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # For `isinstance`.


class _Count(_Rows):
    """It may be an axis or a switch as well as a length, so every use of it must be seen."""


INTEGERS = _Size, _Rows, _Count


def _value_and_formula(number: Any) -> tuple[Any, Formula]:
    return number.known[:2] if isinstance(number, _Length) else (number + 0, float(number))


def pinned(value: Any) -> Any:
    """`value` with plain numbers, for a use that cannot be followed."""
    return _map(lambda length: length.pinned(), value)


def counting(*bounds: Any) -> range:
    """Stands for `range` in a trial. The built-in would read a `_Size` unseen."""
    return range(*pinned(bounds))


def plain(value: Any) -> Any:
    """`value` with plain numbers, for an operator. The record shows what that does with them."""
    # Except with a count of 0: a pad or a slice by that does nothing, so its axis goes unnoticed.
    return _map(lambda length: length.known.value or pinning_counts(length), value)


def pinning_counts(value: Any) -> Any:
    """`plain`, for an operator that might take a count as the number of an axis."""
    return _map(lambda n: n.pinned() if type(n) is _Count else n.known.value, value)


def _map(fn: Callable[[_Length], int], value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple, torch.Size):
        return kind([_map(fn, item) for item in value])
    if kind is slice:
        return slice(*_map(fn, (value.start, value.stop, value.step)))
    if kind is dict:
        return {key: _map(fn, item) for key, item in value.items()}
    return fn(value) if issubclass(kind, _Length) else value
