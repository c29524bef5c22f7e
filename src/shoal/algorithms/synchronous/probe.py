"""Feeding a `GradientMonitor` from one replica's exchanges."""

import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from shoal.algorithms.algorithm import Replica
from shoal.algorithms.synchronous.gradients import Gradient, TrackedModel
from shoal.algorithms.synchronous.monitor import GradientMonitor, squared_norm
from shoal.data.shares import Shares
from shoal.groups.group import named

_CALL = named("backward(), measuring the gradients")
_NOTE = struct.Struct("<ddd")
_SAVED = {"variance": "variance", "scale": "noise_scale", "noise": "_noise", "signal": "_signal"}


class Probe:
    def __init__(self, monitor: GradientMonitor, model: TrackedModel, replica: Replica) -> None:
        self._monitor = monitor
        self._model: Callable[[], TrackedModel | None] = weakref.ref(model)
        self._replica = replica
        self._steps = 0
        self._is_fresh = True  # No exchanged gradient is mixed into `.grad` yet.
        self._rows = 0.0  # This replica's, in what is pending.
        self._gradients: list[Gradient] = []
        self._own_square = 0.0
        self._observation: tuple[Sequence[float], Sequence[float], float] | None = None

    def remove(self) -> None:
        self._model = lambda: None

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps} | {k: getattr(self._monitor, v) for k, v in _SAVED.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        vars(self._monitor).update({attribute: state[key] for key, attribute in _SAVED.items()})

    def count(self, shares: Shares) -> None:
        ledger = self._replica.ledger
        rows = ledger.input_rows if ledger.is_default(shares) else 0
        self._rows += rows or shares.parts[ledger.rank]

    def stepped(self, gradients: Sequence[Gradient]) -> None:
        """A backward counts only if this model steps next: a GAN's other one passes through it."""
        model = self._model()
        if model and any(id(g.parameter) in model.by_parameter for g in gradients):
            self._steps += 1
            if self._observation is not None:
                self._monitor._observe(*self._observation)
        self._is_fresh, self._rows, self._observation = True, 0.0, None

    def measure_own(self, due: Sequence[tuple[Gradient, int]]) -> bool:
        """Before an exchange. Returns whether to `measure_all` after it."""
        model = self._model()
        mine = [g for g, _ in due if model and id(g.parameter) in model.by_parameter]
        if not mine or not self._is_fresh or self._steps % self._monitor.every:
            return False
        self._gradients, self._own_square = mine, squared_norm(g.parameter.grad for g in mine)
        return True

    def measure_all(self) -> None:
        group, model, self._is_fresh = self._replica.group, self._model(), False
        gradients, self._gradients = self._gradients, []
        part = squared_norm((g.parameter.grad for g in gradients), group.rank, group.size)
        notes = group.all_gather_bytes(_CALL, _NOTE.pack(self._rows, self._own_square, part))
        parts, squares, global_parts = zip(*map(_NOTE.unpack, notes), strict=True)
        if model is None or not any(parts) or not self._replica.is_first_in_process:
            return
        # Undo the weighting: `.grad` held `factor * g`; for a summed loss, times all the rows.
        unit = sum(parts) if model.summed else 1
        factors = [factor * unit or 1 for factor in Shares(parts).factors]
        own = [square / factor**2 for square, factor in zip(squares, factors, strict=True)]
        self._observation = parts, own, sum(global_parts) / unit**2
