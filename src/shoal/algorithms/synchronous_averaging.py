"""Synchronous model averaging, KungFu's SMA: each replica is pulled towards the mean of all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.local_steps import AroundStep, require_optimizers
from shoal.algorithms.replica import Replica
from shoal.compat.hooks import Handle


@final
@dataclass(frozen=True)
class SynchronousAveraging(Algorithm):
    """Each step, `w ← (1 - alpha) w + alpha mean(w)`; then the replica applies its own gradient."""

    alpha: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.alpha <= 1:
            raise ValueError(
                f"`alpha` must be above 0 and at most 1, such as 0.1, not {self.alpha}."
            )

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        pull = partial(pull_towards_mean, replica, self.alpha)
        return [AroundStep(optimizer, before=pull) for optimizer in optimizers]


def pull_towards_mean(replica: Replica, alpha: float, step: int, weights: list[Tensor]) -> None:
    means = [weight.detach().clone() for weight in weights]
    replica.average(means, f"averaging in step {step + 1}{replica.progress.whereabouts}")
    for weight, mean in zip(weights, means, strict=True):
        weight.lerp_(mean, alpha)
