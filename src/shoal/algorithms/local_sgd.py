"""Local SGD (Stich, 2019): train alone, and average the weights now and then."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.local_steps import AroundStep, require_optimizers
from shoal.algorithms.replica import Replica
from shoal.base.arguments import require_whole_number
from shoal.compat.hooks import Handle


@final
@dataclass(frozen=True)
class LocalSGD(Algorithm):
    """Each replica applies its own gradient. Every `sync_every` steps, `w ← mean(w)`.

    Optimizer state and buffers stay local.
    """

    sync_every: int

    def __post_init__(self) -> None:
        require_whole_number("`sync_every`", self.sync_every, 1)

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)

        def average(step: int, weights: list[Tensor]) -> None:
            if (step + 1) % self.sync_every == 0:
                replica.average(
                    weights, f"averaging after step {step + 1}{replica.progress.whereabouts}"
                )

        return [AroundStep(optimizer, after=average) for optimizer in optimizers]
