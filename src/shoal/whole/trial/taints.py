"""What the values of a tensor in a trial depend on."""

from enum import IntEnum
from typing import NamedTuple

from shoal.whole.trial.recorder import Value


class Kind(IntEnum):
    """An operation's result is the highest of its inputs'."""

    CONSTANT = 0
    ROWS = 1  # Each row on its own inputs.
    POSITIONS = 2  # On where a row stands in the batch, as in `arange(len(x))`.
    MIXED = 3  # On other rows, or on how many there are.


class Taint(NamedTuple):
    kind: Kind
    cause: str = ""


class Operand(NamedTuple):
    """An operation's input."""

    value: Value
    taint: Taint
    row_axes: list[int]
