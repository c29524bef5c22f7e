"""How large the rows of one call are, and some of those rows. All of this is on the host."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.whole.split.communicator import Sizes

Numbers = NDArray[Any]


@final
class Level:
    """One kind of *entry*, such as tokens or edges, of which each row has its count.

    A row's entries lie together, unless `owners` gives each entry's row in another order.
    """

    def __init__(self, counts: Numbers, owners: Numbers | None = None) -> None:
        self.counts = counts
        self.starts = np.concatenate([[0], counts.cumsum()])
        self.total = int(self.starts[-1])
        self.is_interleaved = owners is not None and bool((np.diff(owners) < 0).any())
        self._owners = owners

    @staticmethod
    def between(links: Numbers, total: int) -> "Level":
        """The shortest rows that no link leaves. A link is a column of entries' numbers."""
        begun, ended = (np.bincount(ends, minlength=total) for ends in (links.min(0), links.max(0)))
        last_entries = np.flatnonzero((begun - ended).cumsum() == 0)
        return Level(np.diff(last_entries, prepend=-1))

    @cached_property
    def owners(self) -> Numbers:
        if self._owners is not None:
            return self._owners
        return np.arange(len(self.counts)).repeat(self.counts)

    def places(self) -> Numbers:
        """Each entry's number within its row, if they lie together."""
        return np.arange(self.total) - self.starts[self.owners]  # type: ignore[no-any-return]

    def entries(self, rows: range) -> Numbers:
        return np.flatnonzero((rows.start <= self.owners) & (self.owners < rows.stop))

    def count(self, rows: range) -> int:
        return int(self.starts[rows.stop] - self.starts[rows.start])


# The first level is the rows themselves, with one entry each. A batch with more is *ragged*.
Batch = Sequence[Level]


@lru_cache(maxsize=64)
def level_of_rows(rows: int) -> Level:
    return Level(np.ones(rows, dtype=np.int64))


def ranges_of(sizes: Sizes) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def shares_by_work(batch: Batch, replicas: int, least: int) -> Sizes:
    """Runs of at `least` so many rows, each with about the same part of every level's entries."""
    done = sum(level.starts / max(level.total, 1) for level in batch[1:])
    assert isinstance(done, np.ndarray)
    rows, ends = batch[0].total, [0]
    for replica in range(1, replicas):
        nearest = int(np.abs(done - done[-1] * replica / replicas).argmin())
        ends.append(min(max(nearest, ends[-1] + least), rows - least * (replicas - replica)))
    return tuple(stop - start for start, stop in pairwise([*ends, rows]))


def on_device_of(like: Tensor, numbers: Numbers, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor on the device of `like`. The host does not wait for that device."""
    return torch.from_numpy(numbers).to(like.device, dtype, non_blocking=True)


class RowRange:
    """Any range of a batch's rows. Gradients pass through what it cuts."""

    def __init__(self, batch: Batch, rows: range) -> None:
        self.batch = batch
        self.rows = rows

    def first(self, level: int) -> int:
        """How many of that level's entries the earlier rows have."""
        return int(self.batch[level].starts[self.rows.start])

    def cut(self, whole: Tensor, axis: int, level: int) -> Tensor:
        """These rows' entries, in the order that they have in `whole`."""
        found = self.batch[level]
        if found.is_interleaved:
            return whole.index_select(axis, on_device_of(whole, found.entries(self.rows)))
        return whole.narrow(axis, self.first(level), found.count(self.rows))
