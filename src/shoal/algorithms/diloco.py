"""DiLoCo (Douillard et al., 2023): local SGD whose rounds are the steps of an outer optimizer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import final

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.local_steps import around_step, require_count, require_optimizers
from shoal.base.compat import Handle


@final
@dataclass(frozen=True)
class DiLoCo(Algorithm):
    """Each replica applies its own gradient. Every `sync_every` steps, the mean change since the
    last round is the gradient of an outer Nesterov SGD, from whose result all go on.

    It keeps two more copies of the weights.
    """

    sync_every: int
    _: KW_ONLY
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    def __post_init__(self) -> None:
        require_count("sync_every", self.sync_every, 1)
        if not (self.outer_lr > 0 and 0 <= self.outer_momentum < 1):
            raise ValueError(f"{self} needs `outer_lr` above 0, and `outer_momentum` in [0, 1).")

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        starts: dict[Tensor, Tensor] = {}
        velocities: dict[Tensor, Tensor] = {}

        def begin_round(step: int, weights: list[Tensor]) -> None:
            for weight in weights:
                if step % self.sync_every == 0 or weight not in starts:
                    starts[weight] = weight.detach().clone()

        def end_round(step: int, weights: list[Tensor]) -> None:
            if (step + 1) % self.sync_every:
                return
            replica.average(weights, f"averaging after step {step + 1}{replica.ledger.whereabouts}")
            for weight in [weight for weight in weights if weight.requires_grad]:
                change = starts[weight] - weight
                velocity = velocities.setdefault(weight, torch.zeros_like(weight))
                velocity.mul_(self.outer_momentum).add_(change)
                ahead = change.add_(velocity, alpha=self.outer_momentum)
                weight.copy_(starts[weight].sub_(ahead, alpha=self.outer_lr))

        return [
            handle for each in optimizers for handle in around_step(each, begin_round, end_round)
        ]
