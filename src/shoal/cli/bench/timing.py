"""Timing contenders in turns, so that a noisy machine treats them alike."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from shoal.strategies.strategy import Strategy


@dataclass(frozen=True)
class Comparison:
    """Seconds a call, for each contender and round. The first contender is Shoal."""

    seconds: dict[str, list[float]]

    def median(self, name: str) -> float:
        return float(np.median(self.seconds[name]))

    def speed_over(self, name: str) -> list[float]:
        """The quartiles of Shoal's speed over `name`'s, taken round by round."""
        ratios = np.divide(self.seconds[name], next(iter(self.seconds.values())))
        return list(np.quantile(ratios, [0.25, 0.5, 0.75]))


def compare(
    strategy: Strategy, contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float
) -> Comparison:
    """Give each contender `rounds` turns of about `seconds`. The slowest replica's time counts."""

    def time_calls(call: Callable[[], object], count: int) -> float:
        strategy.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        return strategy.all_reduce(elapsed, "max").item() / count

    counts = {}
    for name, call in contenders.items():
        time_calls(call, 3)
        counts[name] = 1
        for fraction in (0.1, 1):  # The first estimate doubles as a warm-up.
            counts[name] = math.ceil(fraction * seconds / time_calls(call, counts[name]))

    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for round in range(rounds):
        first = round % len(names)  # Nobody always follows the same contender.
        for name in names[first:] + names[:first]:
            time_calls(contenders[name], 1)  # Refill the caches.
            times[name].append(time_calls(contenders[name], counts[name]))
    return Comparison(times)
