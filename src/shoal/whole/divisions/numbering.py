"""Tensors of entries' numbers, as of a bag's start or an edge's ends. A part counts from 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from shoal.whole.divisions.batch import Level, Numbers, RowRange, on_device_of
from shoal.whole.divisions.division import Axis, Division, on_host, require
from shoal.whole.divisions.sample import Sample


@final
@dataclass(frozen=True)
class Offsets(Division):
    """Where each row's entries start, as `nn.EmbeddingBag` takes it, or a stack of such vectors."""

    of: tuple[int, ...]  # The level of each vector.
    has_last: bool  # Whether it ends with the number of entries.
    axes = (-1,)
    between = "offsets"

    def take(self, whole: Any, part: RowRange) -> Any:
        rows = slice(part.rows.start, part.rows.stop + 1)
        return self._like(whole, [part.batch[n].starts[rows] - part.first(n) for n in self.of])

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        return self.take(whole, RowRange(sample.batch, range(len(sample.rows))))

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        require(whole.shape[:-1].numel() == len(self.of) and whole.shape[-1])
        found: dict[int, Level] = {}
        for level, starts in zip(self.of, on_host(whole).reshape(len(self.of), -1), strict=True):
            counts = np.diff(starts if self.has_last else np.append(starts, totals[level]))
            require(starts[0] == 0 and (counts >= 0).all())
            require(np.array_equal(found.setdefault(level, Level(counts)).counts, counts))
        return found

    def _like(self, whole: Any, bounds: list[Numbers]) -> Any:
        starts = np.stack([each if self.has_last else each[:-1] for each in bounds])
        return on_device_of(whole, starts.reshape(*whole.shape[:-1], -1), whole.dtype)


@final
@dataclass(frozen=True)
class Pointers(Axis):
    """For each entry, the numbers of some entries of the `target` level in its own row.

    Edges point at nodes. A vector that gives each node's graph points at the rows themselves.
    """

    target: int = 0
    between = "graphs"

    def take(self, whole: Any, part: RowRange) -> Any:
        return part.cut(whole, self.axis, self.level) - part.first(self.target)

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        own, target = sample.batch[self.level], sample.batch[self.target]
        like = sample.cut(whole, self.axis, self.level)
        columns = like.movedim(self.axis, -1)
        places = own.places() + np.arange(columns.shape[:-1].numel())[:, None]
        numbers = target.starts[own.owners] + places % target.counts[own.owners]
        columns.copy_(on_device_of(whole, numbers.reshape(columns.shape)))
        return like

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        require(whole.numel())
        numbers = np.moveaxis(on_host(whole), self.axis, -1).reshape(-1, totals[self.level])
        require(numbers.min() >= 0 and numbers.max() < totals[self.target or self.level])
        if self.target:
            target = known.get(self.target) or Level.between(numbers, totals[self.target])
            found, owners = {self.target: target}, target.owners[numbers]
            counts = np.bincount(owners[0], minlength=len(target.counts))
            require(not target.is_interleaved)
        else:  # Code takes the last number for the last row's, so every row must have entries.
            found, owners, counts = {}, numbers, np.bincount(numbers[0])
            require(counts.all() and (np.diff(numbers[0]) >= 0).all())
        require((owners == owners[0]).all())
        return {**found, self.level: Level(counts, owners[0])}
