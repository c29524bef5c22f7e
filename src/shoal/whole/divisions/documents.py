"""What marks the documents in a packed row: positions that start again, or a mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from shoal.whole.divisions.batch import Level, RowRange, on_device_of
from shoal.whole.divisions.division import Axis, Division, on_host, require
from shoal.whole.divisions.sample import Sample


@final
@dataclass(frozen=True)
class Positions(Axis):
    """Each token's place in its document, from 0."""

    between = "documents"

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        like = sample.cut(whole, self.axis, self.level)
        return like.copy_(on_device_of(whole, sample.batch[self.level].places()).view_as(like))

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        positions = on_host(whole).reshape(-1)
        found = Level(np.diff(np.flatnonzero(positions == 0), append=len(positions)))
        require(np.array_equal(found.places(), positions))
        return {self.level: found}


@final
@dataclass(frozen=True)
class Blocks(Division):
    """A mask whose last two axes are of tokens, and in which no token sees another document.

    Whether True means *seen* or *hidden* is the module's business, which a trial finds out.
    """

    level: int
    hidden: float  # Its value for tokens of two documents.
    seen: float  # Its value for each token and itself. One that saw nothing would average all.
    axes = -2, -1
    between = "documents"

    def take(self, whole: Any, part: RowRange) -> Any:
        queries = part.cut(whole, whole.ndim - 2, self.level)
        return part.cut(queries, whole.ndim - 1, self.level).contiguous()  # Kernels align it.

    def stand_in(self, whole: Any, sample: Sample) -> Any:
        owners = on_device_of(whole, sample.batch[self.level].owners)
        mask = whole.new_full((*whole.shape[:-2], len(owners), len(owners)), self.hidden)
        return mask.masked_fill_(owners[:, None] == owners, self.seen)

    def totals(self, whole: Any) -> Mapping[int, int]:
        return {self.level: whole.shape[-1]}

    def levels(
        self, whole: Any, totals: Mapping[int, int], known: Mapping[int, Level]
    ) -> Mapping[int, Level]:
        require(is_square(whole))
        tokens = totals[self.level]
        is_seen = (whole != self.hidden).reshape(-1, tokens, tokens).view(torch.uint8).amax(0)
        # The first and the last key that each query sees. `argmax` gives the first of equals.
        firsts, lasts = is_seen.argmax(1), tokens - 1 - is_seen.flip(1).argmax(1)
        sees_itself = (whole.diagonal(0, -2, -1) == self.seen).reshape(-1, tokens).all(0)
        *spans, fits = on_host(torch.stack([firsts, lasts, sees_itself]))
        require(fits.all() and self.seen != self.hidden)
        return {self.level: Level.between(np.stack(spans), tokens)}


def is_square(leaf: Any) -> bool:
    is_plain = type(leaf) is Tensor and leaf.ndim > 1 and not leaf.requires_grad
    return is_plain and leaf.shape[-1] == leaf.shape[-2] > 1 and leaf.numel() > 0
