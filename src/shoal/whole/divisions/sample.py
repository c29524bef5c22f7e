"""The small batch that a trial makes up in place of a ragged one."""

from collections.abc import Sequence
from itertools import count, islice
from typing import final

import numpy as np
from torch import Tensor

from shoal.whole.divisions.batch import Level, level_of_rows
from shoal.whole.split.storage import order_of, pick_rows


@final
class Sample:
    """Copies of two unlike rows, numbered 0 and 1, in the order of `rows`.

    Together the two have a prime number of entries, which is another at each level. So an axis
    shows its level by its length, even where the real batch has as many edges as nodes.
    """

    def __init__(self, levels: int, rows: Sequence[int]) -> None:
        self.rows = rows
        primes = (n for n in count(5) if all(n % factor for factor in range(2, n)))
        totals = islice(primes, levels - 1)
        self._counts = [np.array([1, 1]), *(np.array([n // 2, n - n // 2]) for n in totals)]
        self.batch = [level_of_rows(len(rows)), *(Level(two[[*rows]]) for two in self._counts[1:])]
        self.totals = [level.total for level in self.batch]

    def cut(self, whole: Tensor, axis: int, level: int) -> Tensor:
        """Values for that level's entries. They are real ones, but of any row."""
        found = self.batch[level]
        entries = found.places() + np.array(self.rows)[found.owners] * self._counts[level][0]
        return pick_rows(whole, axis, (entries % whole.shape[axis]).tolist(), order_of(whole))

    def counts_along(self, tensor: Tensor, axis: int) -> list[int]:
        """Each row's entries there, if the axis is a level's."""
        fitting = (each for each in self.batch if tensor.shape[axis : axis + 1] == (each.total,))
        return next((level.counts.tolist() for level in fitting), [])
