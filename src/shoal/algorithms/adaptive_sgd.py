"""KungFu's adaptive SGD: model averaging at first, and synchronous SGD from a given step on."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.equalising import copy_from_chief
from shoal.algorithms.local_steps import AroundStep, require_optimizers
from shoal.algorithms.replica import Replica
from shoal.algorithms.synchronous_averaging import SynchronousAveraging, pull_towards_mean
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base.arguments import require_whole_number
from shoal.compat.hooks import Handle, remove_all


@final
@dataclass(frozen=True)
class AdaptiveSGD(Algorithm):
    """`SynchronousAveraging(alpha)` for `change_step` steps. Then all take the chief's weights,
    buffers and optimizer state, and `SynchronousSGD` takes over."""

    change_step: int
    _: KW_ONLY
    alpha: float = 0.1

    def __post_init__(self) -> None:
        require_whole_number("`change_step`", self.change_step, 0)
        SynchronousAveraging(self.alpha)

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        return [_Phases(self, replica, model, optimizers)]


class _Phases:
    def __init__(
        self, rule: AdaptiveSGD, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        self._rule = rule
        self._replica = replica
        self._model = model
        self._optimizers = optimizers
        self._is_synchronous = False
        self._counters = [AroundStep(each, self._pull) for each in optimizers[:-1]]
        self._counters.append(AroundStep(optimizers[-1], self._pull, self._count))
        self._handles: list[Handle] = [*self._counters]
        if rule.change_step == 0:
            self._change_over()

    def remove(self) -> None:
        remove_all(self._handles)

    def state_dict(self) -> dict[str, Any]:
        counters = [counter.state_dict() for counter in self._counters]
        return {"is_synchronous": self._is_synchronous, "counters": counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for counter, saved in zip(self._counters, state["counters"], strict=False):
            counter.load_state_dict(saved)
        if state["is_synchronous"] or self._is_synchronous:
            self._change_over()

    def _pull(self, step: int, weights: list[Tensor]) -> None:
        if not self._is_synchronous:
            pull_towards_mean(self._replica, self._rule.alpha, step, weights)

    def _count(self, step: int, weights: list[Tensor]) -> None:
        if not self._is_synchronous and step + 1 >= self._rule.change_step:
            self._change_over()

    def _change_over(self) -> None:
        copy_from_chief(self._replica, self._model, self._optimizers)
        if not self._is_synchronous:
            self._is_synchronous = True
            # An optimizer's hooks are running, so it can take no more. Its next step finds it.
            self._handles += SynchronousSGD().attach(self._replica, self._model, [])
