"""Gradient variance, and the noise scale of McCandlish et al. (2018), from one scalar a replica."""

import math
from collections.abc import Iterable, Sequence
from typing import final

import torch
from torch import Tensor

_WORTH_SLICING = 1 << 17


@final
class GradientMonitor:
    """Measures how much the replicas' gradients differ. Give it to `SynchronousSGD(monitor=...)`.

    Every replica reads the same values. They change at `optimizer.step()`, and are None until a
    step has had two shares with rows. Only the first exchange of a step is measured, so
    accumulate under `no_sync`.

    Args:
        decay: Of the moving averages whose ratio is the noise scale.
        every: Measure one step in this many. It costs up to two passes over the gradients.

    Attributes:
        variance: The weighted mean of `|g_r|²`, less `|G|²`, at the latest measured step.
        noise_scale: About the batch size, in rows or in what `weigh` counts, beyond which a larger
            batch stops paying.
    """

    def __init__(self, decay: float = 0.9, every: int = 1) -> None:
        if not 0 <= decay < 1 or every < 1:
            raise ValueError(
                f"`decay` must be in [0, 1) and `every` 1 or more, not {decay}, {every}."
            )
        self.decay = decay
        self.every = every
        self.variance: float | None = None
        self.noise_scale: float | None = None
        self._noise = self._signal = 0.0

    def __repr__(self) -> str:
        return f"GradientMonitor(decay={self.decay}, every={self.every})"

    def _observe(self, parts: Sequence[float], own_squares: Sequence[float], square: float) -> None:
        """`own_squares` are `|g_r|²`, and `square` is `|G|²`."""
        batch, shares = sum(parts), sum(map(bool, parts))
        mean_square = sum(part / batch * own for part, own in zip(parts, own_squares, strict=True))
        if shares < 2 or not math.isfinite(mean_square):
            return
        share = batch / shares
        self.variance = mean_square - square
        signal = (batch * square - share * mean_square) / (batch - share)
        noise = self.variance / (1 / share - 1 / batch)
        self._signal += (1 - self.decay) * (signal - self._signal)
        self._noise += (1 - self.decay) * (noise - self._noise)
        self.noise_scale = self._noise / self._signal if self._signal else math.inf


def squared_norm(gradients: Iterable[Tensor | None], part: int = 0, parts: int = 1) -> float:
    """The sum of squares; or one of some `parts` of it, which replicas can compute at once."""
    total = 0.0
    for index, gradient in enumerate(gradients):
        is_large = gradient is not None and gradient.numel() > _WORTH_SLICING
        if gradient is None or (not is_large and index % parts != part):
            continue
        flat = (gradient.coalesce().values() if gradient.is_sparse else gradient).reshape(-1)
        flat = flat.tensor_split(parts)[part] if is_large and parts > 1 else flat
        flat = flat.float() if flat.itemsize < 4 else flat
        total += abs(torch.vdot(flat, flat).item())
    return total
