"""KungFu's adaptive SGD: model averaging at first, and synchronous SGD from a given step on."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.equalising import copy_from_chief
from shoal.algorithms.local_steps import around_step, require_count, require_optimizers
from shoal.algorithms.synchronous import SynchronousSGD
from shoal.algorithms.synchronous.steps import guard_from_next_step
from shoal.algorithms.synchronous_averaging import SynchronousAveraging, pull_towards_mean
from shoal.base.compat import Handle


@final
@dataclass(frozen=True)
class AdaptiveSGD(Algorithm):
    """`SynchronousAveraging(alpha)` for `change_step` steps. Then all take the chief's weights,
    buffers and optimizer state, and `SynchronousSGD` takes over."""

    change_step: int
    _: KW_ONLY
    alpha: float = 0.1

    def __post_init__(self) -> None:
        require_count("change_step", self.change_step, 0)
        SynchronousAveraging(self.alpha)

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        handles: list[Handle] = []
        averaging = list(optimizers)

        def change_over() -> None:
            averaging.clear()
            copy_from_chief(replica, model, optimizers)
            handles.extend(SynchronousSGD().attach(replica, model, []))
            for optimizer in optimizers:  # Its hooks are running, so it can take no more now.
                guard_from_next_step(optimizer)

        def pull(step: int, weights: list[Tensor]) -> None:
            if averaging:
                pull_towards_mean(replica, self.alpha, step, weights)

        def count(optimizer: Optimizer, step: int, weights: list[Tensor]) -> None:
            if averaging and step + 1 == self.change_step and optimizer is optimizers[-1]:
                change_over()

        for optimizer in optimizers:
            handles += around_step(optimizer, pull, partial(count, optimizer))
        if self.change_step == 0:
            change_over()
        return handles
