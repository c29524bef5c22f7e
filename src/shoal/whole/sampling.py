"""Choosing tokens for this replica's rows: the very ones that one process would choose."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from shoal import compat
from shoal.whole import draws


class Sampling(NamedTuple):
    """A call of `multinomial`, for rows that come between so many others `before` and `after`."""

    before: int
    after: int
    samples: int
    replaces: bool
    generator: torch.Generator | None

    def draw(self, chances: Tensor) -> Tensor:
        """On a CPU, invalid chances give -1."""
        if chances.is_cpu and not (chances.min() >= 0 and _are_positive(chances.amax(1))):
            return chances.new_full((len(chances), self.samples), -1, dtype=torch.long)
        is_race = self.samples == 1 or not self.replaces
        is_fast = is_race and chances.is_cpu and _racing_is_right(chances.dtype)
        return self.by_racing(chances) if is_fast else self.plainly(chances)

    def plainly(self, chances: Tensor) -> Tensor:
        """The draws do not depend on the chances, so ones stand in for the other rows."""
        whole = torch.constant_pad_nd(chances, (0, 0, self.before, self.after), 1)
        tokens = whole.multinomial(self.samples, self.replaces, generator=self.generator)
        return tokens.narrow(0, self.before, len(chances))

    def by_racing(self, chances: Tensor) -> Tensor:
        """As in torch, each token waits an exponential time over its chance, and the first win."""
        skipped = self.before * chances.shape[1], self.after * chances.shape[1]
        generator = self.generator or torch.default_generator
        uniform = draws.fractions(chances.shape, *skipped, generator)
        speeds = chances / uniform.neg_().log1p_().to(chances.dtype).neg_()
        return best(speeds)[:, None] if self.samples == 1 else speeds.topk(self.samples).indices


def best(scores: Tensor) -> Tensor:
    """`scores.argmax(1)`. NumPy's is ten times as fast, and treats ties and NaN in the same way."""
    if scores.is_cpu and scores.dtype in (torch.float32, torch.float64):
        return torch.from_numpy(scores.numpy(force=True).argmax(1))
    return scores.argmax(1)


def _are_positive(values: Tensor) -> bool:
    return bool(values.min() > 0 and values.max() < torch.inf)


@cache
def _racing_is_right(dtype: torch.dtype) -> bool:
    """Other releases and builds of torch draw in other ways."""

    def agrees(samples: int) -> bool:
        found, chances = [], torch.arange(297, device="cpu").view(3, 99).to(dtype)
        for draw in Sampling.plainly, Sampling.by_racing:
            generator = torch.Generator().manual_seed(0)
            tokens = draw(Sampling(2, 1, samples, False, generator), chances)
            found.append((tokens, generator.get_state()))
        return all(map(torch.equal, *found))

    with compat.tracing.without_modes():
        return draws.kernel_is_right() and agrees(1) and agrees(9)
