"""Reading an optimizer's parameter groups, and hearing of its steps."""

from typing import Protocol
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shoal import compat


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def copy_hyperparameters(source: Optimizer, target: Optimizer) -> None:
    for ours, theirs in zip(source.param_groups, target.param_groups, strict=True):
        theirs.update({name: value for name, value in ours.items() if name != "params"})


class StepWatcher(Protocol):
    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self, optimizer: Optimizer) -> None: ...


class _Steps:
    """Those of all optimizers. Torch is left as it is, except between `start` and `stop`."""

    def __init__(self) -> None:
        self.count = 0
        self.watchers = WeakSet[StepWatcher]()
        self._hooks: list[compat.hooks.Handle] = []

    def start(self) -> None:
        self._hooks = self._hooks or [
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
        ]

    def stop(self) -> None:
        """Unless somebody is still watching."""
        if not self.watchers:
            compat.hooks.remove_all(self._hooks)
            self._hooks = []

    @compat.eager
    def _before(self, optimizer: Optimizer, *_: object) -> None:
        for each in self.watchers:
            each.before_step(optimizer)

    @compat.eager
    def _after(self, optimizer: Optimizer, *_: object) -> None:
        self.count += 1
        for each in self.watchers:
            each.after_step(optimizer)


steps = _Steps()
