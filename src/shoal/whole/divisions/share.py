"""A replica's own rows of a batch. They are cut at the edge of a row-wise module."""

from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from shoal.whole import boundary, draws
from shoal.whole.boundary import RowLayout
from shoal.whole.divisions.batch import Batch, RowRange, on_device_of, ranges_of
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.storage import in_order, order_of


@final
class OwnRows(RowRange):
    """Replicas have `sizes` rows, in order. Every replica makes the same calls."""

    def __init__(self, batch: Batch, sizes: Sizes, communicator: Communicator) -> None:
        self.everyones = ranges = ranges_of(sizes)
        super().__init__(batch, ranges[communicator.rank])
        self.sizes = [sizes, *(tuple(map(level.count, ranges)) for level in batch[1:])]  # By level.
        own = sum(each[communicator.rank] for each in self.sizes)
        self.fraction = own / sum(map(sum, self.sizes))
        self._communicator = communicator

    def cut(self, whole: Tensor, axis: int, level: int) -> Tensor:
        if level and self.batch[level].is_interleaved:
            whole = boundary.as_plain(whole, "interleaved rows")
            whole = whole.index_select(axis, self.by_replica(whole, level))
        own = boundary.enter(whole, RowLayout(axis, self.sizes[level], self._communicator))
        if not whole.is_contiguous() and order_of(own) != (order := order_of(whole)):
            return in_order(own, order)  # That of overlapping windows goes by lengths.
        return own

    def by_replica(self, like: Tensor, level: int) -> Tensor:
        """The entries of the first replica's rows, then of the second's, and so on."""
        return on_device_of(like, np.concatenate([*map(self.batch[level].entries, self.everyones)]))

    def fill(
        self, axes: tuple[int, ...], level: int, op: Any, own: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Give `own`, which has entries along `axes`, the numbers that one process would draw."""
        found, order, rank = self.batch[level], order_of(own), self._communicator.rank
        # A run of entries can be drawn by itself, along one axis. Others are cut out afterwards.
        sizes = (found.total,) if found.is_interleaved else self.sizes[level]
        where = draws.DrawnRows(axes[0], sizes, 0 if found.is_interleaved else rank, order)
        if not (later := axes[not found.is_interleaved :]):
            return draws.fill(op, own, where, *args, **kwargs)
        shape = [found.total if axis in later else n for axis, n in enumerate(own.shape)]
        drawn = torch.empty(shape, dtype=own.dtype, device=own.device)
        draws.fill(op, drawn, where, *args, **kwargs)
        for axis in later:
            drawn = RowRange.cut(self, drawn, axis, level)
        return own.copy_(drawn)
