"""Gradient variance, and the noise scale of McCandlish et al. (2018), from one scalar a replica."""

import inspect
import math
import struct
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, final

import torch
from torch import Tensor

from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.step.gradients import GradientTable, Rows

_WORTH_SLICING = 1 << 17  # Elements, beyond which replicas each square a slice of a gradient.
_CALL = named("backward(), measuring the gradients")
_MEASUREMENT = struct.Struct("<ddd")
# A checkpoint's names for the monitor's attributes.
_SAVED = {"variance": "variance", "scale": "noise_scale", "noise": "_noise", "signal": "_signal"}


@final
class GradientMonitor:
    """Measures how much the replicas' gradients differ. Give it to `SynchronousSGD(monitor=...)`.

    Every replica reads the same values. They change at `optimizer.step()`, and are None until a
    step has had two shares with rows. Only the first exchange of a step is measured, so
    accumulate under `no_sync`.

    A `GradScaler`'s factor is divided out.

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


@final
class GradientMeter:
    """Measures one replica's gradients of one model. Threads of a process share the monitor."""

    def __init__(
        self, monitor: GradientMonitor, table: GradientTable, group: Group, reports: bool
    ) -> None:
        self.table = weakref.ref(table)
        self.rows = 0.0  # This replica's, since the last step.
        self._monitor = monitor
        self._group = group
        self._reports = reports
        self._steps = 0
        self._has_measured = False  # Once an averaged gradient is mixed into `.grad`, it cannot.
        self._own_square: float | None = (
            None  # Of this replica's gradient, if it is to be measured.
        )
        self._observation: tuple[Sequence[float], Sequence[float], float] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps} | {k: getattr(self._monitor, v) for k, v in _SAVED.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        vars(self._monitor).update({attribute: state[key] for key, attribute in _SAVED.items()})

    def before_averaging(self, selected: Rows) -> None:
        is_due = not self._has_measured and self._steps % self._monitor.every == 0
        self._own_square = None
        if is_due and (table := self.table()) and table in selected:
            self._own_square = squared_norm(table.parameters[row].grad for row in selected[table])

    def after_averaging(self, selected: Rows) -> None:
        if self._own_square is None or (table := self.table()) is None:
            return
        group, self._has_measured = self._group, True
        grads = [table.parameters[row].grad for row in selected[table]]
        mine = self.rows, self._own_square, squared_norm(grads, group.rank, group.size)
        payloads = group.all_gather_bytes(_CALL, _MEASUREMENT.pack(*mine))
        rows, squares, parts = zip(*map(_MEASUREMENT.unpack, payloads), strict=True)
        if any(rows) and self._reports:
            # Undo the weighting: `.grad` held `factor * g`; for a summed loss, times all the rows.
            unit = sum(rows) if table.loss_is_summed else 1
            factors = [own * group.size / sum(rows) * unit or 1 for own in rows]
            own = [square / factor**2 for square, factor in zip(squares, factors, strict=True)]
            self._observation = rows, own, sum(parts) / unit**2

    def on_step(self, stepped: Rows) -> None:
        """A backward counts only if this model steps next: a GAN's other one passes through it."""
        self._steps += (is_own_model := self.table() in stepped)
        if is_own_model and self._observation is not None:
            rows, own_squares, square = self._observation
            unit = _loss_scale() ** 2
            self._monitor._observe(rows, [own / unit for own in own_squares], square / unit)
        self._has_measured, self.rows, self._observation = False, 0.0, None


def _loss_scale() -> float:
    """That of the `GradScaler` that is taking this step, if any. It tells an optimizer nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        scaler = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(scaler, torch.amp.GradScaler):
            return scaler.get_scale()
        frame = frame.f_back
    return 1.0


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
