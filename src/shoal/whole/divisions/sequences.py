"""A `PackedSequence`, whose steps are stored by time, with the longest sequence first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from shoal.whole.divisions.batch import Level, Numbers, RowRange, on_device_of
from shoal.whole.divisions.division import Division, Glue, on_host, require


@final
@dataclass(frozen=True)
class Packed(Division):
    """Its rows are its sequences, in the order that they had before they were sorted."""

    level: int
    between = "sequences"

    def take(self, whole: Any, part: RowRange) -> Any:
        steps, rows = part.batch[self.level], part.rows
        owners = steps.owners[steps.entries(rows)] - rows.start
        data = part.cut(whole.data, 0, self.level)
        return _packed(data, steps.counts[rows.start : rows.stop], owners, whole)

    def join(self, own: Any, part: RowRange, glue: Glue) -> Any:
        steps = part.batch[self.level]
        return _packed(glue(own.data, 0, self.level), steps.counts, steps.owners, own)

    def totals(self, whole: Any) -> Mapping[int, int]:
        return {self.level: len(whole.data)}

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        by_time = on_host(whole.batch_sizes)
        require(len(by_time) and (np.diff(by_time) <= 0).all())
        owners = Level(by_time).places()
        if whole.sorted_indices is not None:
            order, inverse = on_host(torch.stack([whole.sorted_indices, whole.unsorted_indices]))
            require(np.array_equal(order.argsort(), inverse) and len(order) == by_time[0])
            owners = order[owners]
        return {self.level: Level(np.bincount(owners), owners)}


def _packed(data: Tensor, lengths: Numbers, owners: Numbers, like: Any) -> PackedSequence:
    still_running = len(lengths) - np.bincount(lengths).cumsum()[:-1]
    order = owners[: len(lengths)]  # Every sequence has a first step.
    indices = () if like.sorted_indices is None else (order, order.argsort())
    return PackedSequence(
        data, torch.from_numpy(still_running), *(on_device_of(data, each) for each in indices)
    )
