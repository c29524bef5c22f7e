"""Gradient variance, and the noise scale of McCandlish et al. (2018), from one scalar a replica."""

import inspect
import math
import struct
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, final

import torch
from torch import Tensor

from shoal.data.shares import Shares
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.gradients import GradientTable, Selection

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


class Probe:
    """Measures one replica's gradients for a monitor. Threads of a process share the monitor."""

    def __init__(self, monitor: GradientMonitor, group: Group, reports: bool) -> None:
        self.rows = 0.0  # This replica's, since the last step.
        self._monitor = monitor
        self._group = group
        self._reports = reports
        self._steps = 0
        self._has_measured = False  # Once an averaged gradient is mixed into `.grad`, it cannot.
        self.own_square = 0.0  # Of this replica's gradient, before it is averaged.
        self._observation: tuple[Sequence[float], Sequence[float], float] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps} | {k: getattr(self._monitor, v) for k, v in _SAVED.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        vars(self._monitor).update({attribute: state[key] for key, attribute in _SAVED.items()})

    @property
    def is_due(self) -> bool:
        return not self._has_measured and self._steps % self._monitor.every == 0

    def measure_mean(self, parameters: Sequence[Tensor], loss_is_summed: bool) -> None:
        group, self._has_measured = self._group, True
        part = squared_norm((parameter.grad for parameter in parameters), group.rank, group.size)
        payloads = group.all_gather_bytes(
            _CALL, _MEASUREMENT.pack(self.rows, self.own_square, part)
        )
        rows, squares, parts = zip(*map(_MEASUREMENT.unpack, payloads), strict=True)
        if any(rows) and self._reports:
            # Undo the weighting: `.grad` held `factor * g`; for a summed loss, times all the rows.
            unit = sum(rows) if loss_is_summed else 1
            factors = [factor * unit or 1 for factor in Shares(rows).factors]
            own = [square / factor**2 for square, factor in zip(squares, factors, strict=True)]
            self._observation = rows, own, sum(parts) / unit**2

    def on_step(self, is_own_model: bool) -> None:
        """A backward counts only if this model steps next: a GAN's other one passes through it."""
        self._steps += is_own_model
        if is_own_model and self._observation is not None:
            rows, own_squares, square = self._observation
            unit = _loss_scale() ** 2
            self._monitor._observe(rows, [own / unit for own in own_squares], square / unit)
        self._has_measured, self.rows, self._observation = False, 0.0, None


class Probes:
    """All of a replica's probes, as the step sees them."""

    def __init__(self) -> None:
        self._by_table: dict[int, Probe] = {}  # The collector may remove one at any moment.

    def add(self, table: GradientTable, probe: Probe) -> None:
        self._by_table[table.number] = probe
        weakref.finalize(table, self._by_table.pop, table.number)

    def count_samples(self, weights: LossWeights) -> None:
        for probe in self._by_table.copy().values():
            probe.rows += weights.own_rows()

    def before_reducing(self, to_reduce: Sequence[Selection]) -> list[tuple[Probe, Selection]]:
        measuring = []
        for selection in to_reduce:
            if (probe := self._by_table.get(selection.table.number)) and probe.is_due:
                probe.own_square = squared_norm(p.grad for p in selection.parameters)
                measuring.append((probe, selection))
        return measuring

    def after_reducing(self, measuring: list[tuple[Probe, Selection]]) -> None:
        for probe, selection in measuring:
            probe.measure_mean(selection.parameters, selection.table.loss_is_summed)

    def on_step(self, stepped: Sequence[Selection]) -> None:
        for number, probe in self._by_table.copy().items():
            probe.on_step(any(table.number == number for table, _ in stepped))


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
