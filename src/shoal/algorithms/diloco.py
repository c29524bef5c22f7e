"""DiLoCo (Douillard et al., 2023): local SGD whose rounds are the steps of an outer optimizer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.local_steps import AroundStep, require_optimizers
from shoal.algorithms.replica import Replica
from shoal.base.arguments import require_whole_number
from shoal.compat.hooks import Handle
from shoal.state.optimizers import parameters_of


@final
@dataclass(frozen=True)
class DiLoCo(Algorithm):
    """Each replica applies its own gradient. Every `sync_every` steps, the mean change since the
    last round is the gradient of an outer Nesterov SGD, from whose result all go on.

    It keeps two more copies of the weights.

    With `outer_lr=1` and `outer_momentum=0` it is `LocalSGD`.
    """

    sync_every: int
    _: KW_ONLY
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    def __post_init__(self) -> None:
        require_whole_number("`sync_every`", self.sync_every, 1)
        if not (self.outer_lr > 0 and 0 <= self.outer_momentum < 1):
            raise ValueError(f"{self} needs `outer_lr` above 0, and `outer_momentum` in [0, 1).")

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        return [_Rounds(self, replica, optimizer) for optimizer in optimizers]


class _Rounds(AroundStep):
    def __init__(self, rule: DiLoCo, replica: Replica, optimizer: Optimizer) -> None:
        super().__init__(optimizer, self._begin, self._end)
        self._rule = rule
        self._replica = replica
        self._starts: dict[int, Tensor] = {}  # By the weight's position in the optimizer.
        self._velocities: dict[int, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"starts": self._starts, "velocities": self._velocities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        weights = parameters_of(self.optimizer)
        self._starts, self._velocities = (
            {i: saved.to(weights[i].device) for i, saved in state[name].items() if i < len(weights)}
            for name in ("starts", "velocities")
        )

    def _begin(self, step: int, weights: list[Tensor]) -> None:
        for index, weight in enumerate(weights):
            if step % self._rule.sync_every == 0 or index not in self._starts:
                self._starts[index] = weight.detach().clone()

    def _end(self, step: int, weights: list[Tensor]) -> None:
        rule, replica = self._rule, self._replica
        if (step + 1) % rule.sync_every:
            return
        replica.average(weights, f"averaging after step {step + 1}{replica.progress.whereabouts}")
        for index, weight in enumerate(weights):
            if weight.requires_grad:
                change = self._starts[index] - weight
                velocity = self._velocities.setdefault(index, torch.zeros_like(weight))
                velocity.mul_(rule.outer_momentum).add_(change)
                ahead = change.add_(velocity, alpha=rule.outer_momentum)
                weight.copy_(self._starts[index].sub_(ahead, alpha=rule.outer_lr))
