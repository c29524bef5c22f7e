"""Running the user's optimizer on other parameters than its own."""

from typing import Any

from torch.optim import Optimizer

from shoal.step.updates import Update


class TwinUpdate(Update):
    """While it is on, the step runs on a shallow copy of the optimizer, which `begin` fills."""

    _is_on: bool
    _twin: Any

    def target(self, optimizer: Optimizer) -> Optimizer:
        if self._twin is None:
            self._twin = object.__new__(type(optimizer))
            self._twin.__dict__ = vars(optimizer).copy()
        return self._twin if self._is_on else optimizer
