"""What `shoal bench train` was asked to measure, checked before any process starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import optim

from shoal.algorithms.adaptive_sgd import AdaptiveSGD
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.diloco import DiLoCo
from shoal.algorithms.local_sgd import LocalSGD
from shoal.algorithms.pair_averaging import PairAveraging
from shoal.algorithms.synchronous import SynchronousSGD
from shoal.algorithms.synchronous.monitor import GradientMonitor
from shoal.algorithms.synchronous_averaging import SynchronousAveraging
from shoal.groups.connect import choose_transport
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy
from shoal.strategies.parameter_server import ParameterServerStrategy
from shoal.strategies.strategy import Strategy

OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": partial(optim.SGD, lr=0.01),
    "adam": partial(optim.Adam, lr=0.01, fused=True),
    "adamw": partial(optim.AdamW, lr=1e-4, fused=True),
}
ALGORITHMS = ("sync", "pair", "sma", "adaptive", "local", "diloco", "ps", "ps-sync", "none")

_TAKING_STEPS: dict[str, Callable[[int], Algorithm]] = {
    "adaptive": AdaptiveSGD,
    "local": LocalSGD,
    "diloco": DiLoCo,
}
_DEFAULT_STEPS = 16


@dataclass(frozen=True)
class Setup:
    workload: str = "small-mlp"
    optimizer: str = "adamw"
    algorithm: str = "sync"
    fuse: bool = True
    transport: str | None = None
    hierarchical: bool = True
    compression: Any = None  # `SynchronousSGD` checks it.
    monitor_every: int | None = None
    straggler_seconds: float = 0
    link: str | None = None

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(
                f"Unknown optimizer {self.optimizer!r}. Use one of {', '.join(OPTIMIZERS)}."
            )
        name, colon, steps = self.algorithm.partition(":")
        if name not in ALGORITHMS or (colon and not (name in _TAKING_STEPS and steps.isdecimal())):
            raise ValueError(
                f"Unknown algorithm {self.algorithm!r}. Use one of {', '.join(ALGORITHMS)}. Only "
                f"{', '.join(_TAKING_STEPS)} take a number of steps, as in local:16."
            )
        for option, is_given, names in (
            ("--no-fuse", not self.fuse, ("sync", "pair")),
            ("--no-hierarchical", not self.hierarchical, ("sync",)),
            ("--compression", self.compression, ("sync",)),
            ("--monitor", self.monitor_every, ("sync",)),
        ):
            if is_given and name not in names:
                raise ValueError(
                    f"`{option}` does not apply to {name}. Leave it out, or use "
                    f"`--algorithm {' or '.join(names)}`."
                )
        if self.link and self.servers:
            raise ValueError(f"{name} is measured on one host. Leave `--link` out.")
        if not 0 <= self.straggler_seconds < math.inf:
            raise ValueError(f"`--straggler` takes seconds, not {self.straggler_seconds}.")
        choose_transport(self.transport)
        self.make_algorithm()

    @property
    def servers(self) -> int:
        return int(self.algorithm in ("ps", "ps-sync"))

    @property
    def is_asynchronous(self) -> bool:
        return self.algorithm in ("pair", "ps", "none")

    def make_strategy(self) -> Strategy:
        if self.servers:
            synchronous = not self.is_asynchronous
            return ParameterServerStrategy(
                ["cpu"], synchronous=synchronous, transport=self.transport
            )
        return MultiWorkerMirroredStrategy(["cpu"], transport=self.transport)

    def make_algorithm(self, monitor: GradientMonitor | None = None) -> Algorithm | None:
        """None if the servers have the rule, or if there is no rule."""
        name, _, steps = self.algorithm.partition(":")
        if name in _TAKING_STEPS:
            return _TAKING_STEPS[name](int(steps or _DEFAULT_STEPS))
        if name == "sync":
            return SynchronousSGD(
                fuse=self.fuse,
                hierarchical=self.hierarchical,
                compression=self.compression,
                monitor=monitor,
            )
        return {"pair": PairAveraging(fuse=self.fuse), "sma": SynchronousAveraging()}.get(name)
