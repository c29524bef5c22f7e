"""A list of tensors of unlike shapes, such as pictures or clips, with one for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from shoal.base.nests import children, rebuild
from shoal.whole.boundary import as_plain
from shoal.whole.divisions.batch import Level, RowRange, on_device_of
from shoal.whole.divisions.division import Division, Glue, on_host, require
from shoal.whole.divisions.sample import Sample
from shoal.whole.split.storage import pick_rows


@final
class Listed:
    """Holds a list of tensors, which so counts as one leaf."""

    __slots__ = ("items",)

    def __init__(self, items: list[Tensor]) -> None:
        self.items = items

    def sizes(self) -> tuple[int | None, ...]:
        """Those that all have, with None for an axis whose length varies."""
        columns = map(set, zip(*(item.shape for item in self.items), strict=False))
        return tuple(column.pop() if len(column) == 1 else None for column in columns)


def listed(nest: Any) -> Any:
    """`nest` with each list of plain tensors as a `Listed`."""
    if type(nest) is list and {*map(type, nest)} == {Tensor}:
        return Listed(nest)
    items = children(nest)
    found = [*map(listed, items or ())]
    is_unchanged = all(new is old for new, old in zip(found, items or (), strict=True))
    return nest if is_unchanged else rebuild(nest, found)


@final
@dataclass(frozen=True)
class Items(Division):
    """The entries of its level are the tensors' elements."""

    level: int
    between = "the tensors of a list"

    def take(self, whole: Any, part: RowRange) -> Any:
        own = whole.items[part.rows.start : part.rows.stop]
        if not (own[0].requires_grad and torch.is_grad_enabled()):
            return own
        # As one tensor they have one gradient, which every replica waits for.
        return _unflattened(
            part.cut(_flattened(whole.items), 0, self.level), [x.shape for x in own]
        )

    def join(self, own: Any, part: RowRange, glue: Glue) -> Any:
        # Each shape comes after its number of axes, which a `squeeze` may have made unlike.
        shapes = np.array([n for item in own.items for n in (item.ndim, *item.shape)])
        numbers = iter(on_host(glue(on_device_of(own.items[0], shapes), 0, None)).tolist())
        everyones = [[*islice(numbers, ndim)] for ndim in numbers]
        return _unflattened(as_plain(glue(_flattened(own.items), 0, None)), everyones)

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        """Row 0 is as short as any along each axis, and row 1 as long."""
        two = []
        for choose in min, max:
            item = choose(whole.items, key=Tensor.numel)
            for axis in range(item.ndim):
                length = choose(each.shape[axis] for each in whole.items)
                item = pick_rows(item, axis, [i % item.shape[axis] for i in range(length)], None)
            two.append(item)
        return [two[row].detach().clone() for row in sample.rows]

    def totals(self, whole: Any) -> Mapping[int, int]:
        return {self.level: sum(map(Tensor.numel, whole.items))}

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        require(len({(x.ndim, x.dtype, x.device, x.requires_grad) for x in whole.items}) == 1)
        counts = np.array([item.numel() for item in whole.items])
        require(counts.all() and not any(map(vars, whole.items)))
        return {self.level: Level(counts)}


def _flattened(items: Sequence[Tensor]) -> Tensor:
    return torch.cat([item.reshape(-1) for item in items])


def _unflattened(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split([*map(prod, shapes)])
    return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
