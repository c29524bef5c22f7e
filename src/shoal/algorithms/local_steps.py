"""What algorithms share when each replica applies its own gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.base import compat
from shoal.base.optimizers import parameters_of

# Gets the number of steps that came before this one, and the optimizer's parameters.
Action = Callable[[int, list[Tensor]], object]


class AroundStep:
    """A rule for one optimizer: what to do `before` and `after` its steps, which this counts."""

    def __init__(
        self, optimizer: Optimizer, before: Action | None = None, after: Action | None = None
    ) -> None:
        self.optimizer = optimizer
        self._before = before
        self._after = after
        self._steps = 0
        self._handles = [
            optimizer.register_step_pre_hook(self._on_start),
            optimizer.register_step_post_hook(self._on_end),
        ]

    def remove(self) -> None:
        compat.remove_all(self._handles)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]

    @compat.eager
    def _on_start(self, optimizer: Optimizer, *_: Any) -> None:
        if self._before is not None:
            with torch.no_grad():
                self._before(self._steps, parameters_of(optimizer))

    @compat.eager
    def _on_end(self, optimizer: Optimizer, *_: Any) -> None:
        if self._after is not None:
            with torch.no_grad():
                self._after(self._steps, parameters_of(optimizer))
        self._steps += 1


def require_optimizers(algorithm: object, optimizers: Sequence[Optimizer]) -> None:
    if not optimizers:
        raise ValueError(
            f"{type(algorithm).__name__} acts at each step, so it needs the optimizer: "
            "`strategy.prepare(model, optimizer, algorithm=...)`."
        )
