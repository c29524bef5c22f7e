"""A padded batch, whose rows are run in pieces, each with only some positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

from torch import Tensor

from shoal.whole.divisions.batch import RowRange, level_of_rows
from shoal.whole.divisions.division import Division
from shoal.whole.split.storage import copy_in_order, order_of


@final
class PaddedPiece(RowRange):
    """A range of the rows in some `order`. Each level after the first is one mask's positions."""

    def __init__(self, order: Tensor, rows: range, windows: Sequence[slice]) -> None:
        super().__init__([level_of_rows(len(order))], rows)
        self.windows = windows
        self._numbers = order[rows.start : rows.stop]

    def cut(self, whole: Tensor, axis: int, level: int) -> Tensor:
        if not level:
            return whole.index_select(axis, self._numbers.to(whole.device))
        window = self.windows[level - 1]
        return whole.narrow(axis, window.start, window.stop - window.start)


@final
@dataclass(frozen=True)
class Padded(Division):
    """An argument or a random draw, which may have rows, positions, both or neither."""

    row_axis: int | None
    masks: Mapping[int, int]  # For each axis that has positions, which mask's they are.

    def take(self, whole: Any, part: RowRange) -> Any:
        own = whole
        for axis, mask in self.masks.items():
            own = part.cut(own, axis, mask + 1)
        if self.row_axis is not None:
            own = part.cut(own, self.row_axis, 0)
        return copy_in_order(own, order) if own is not whole and (order := order_of(whole)) else own
