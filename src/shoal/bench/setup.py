"""What `shoal bench train` was asked to measure, checked before any process starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import shoal
from shoal import Algorithm, GradientMonitor, Strategy
from shoal.bench.workloads import OPTIMIZERS

ALGORITHMS = ("sync", "pair", "sma", "adaptive", "local", "diloco", "ps", "ps-sync", "none")

_TAKING_STEPS: dict[str, Callable[[int], Algorithm]] = {
    "adaptive": shoal.AdaptiveSGD,
    "local": shoal.LocalSGD,
    "diloco": shoal.DiLoCo,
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
        if self.transport not in (None, "auto", "shm", "gloo"):
            raise ValueError(f"Unknown transport {self.transport!r}. Use auto, shm or gloo.")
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
            return shoal.ParameterServerStrategy(
                ["cpu"], synchronous=synchronous, transport=self.transport
            )
        return shoal.MultiWorkerMirroredStrategy(["cpu"], transport=self.transport)

    def make_algorithm(self, monitor: GradientMonitor | None = None) -> Algorithm | None:
        """None if the servers have the rule, or if there is no rule."""
        name, _, steps = self.algorithm.partition(":")
        if name in _TAKING_STEPS:
            return _TAKING_STEPS[name](int(steps or _DEFAULT_STEPS))
        if name == "sync":
            return shoal.SynchronousSGD(
                fuse=self.fuse,
                hierarchical=self.hierarchical,
                compression=self.compression,
                monitor=monitor,
            )
        if name == "pair":
            return shoal.PairAveraging(fuse=self.fuse)
        return shoal.SynchronousAveraging() if name == "sma" else None
