"""Timing contenders in turns, so that a noisy machine treats them alike."""

import math
import time
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from shoal import Strategy


@dataclass(frozen=True)
class Comparison:
    """Seconds a call, for each contender and round. The first contender is Shoal."""

    seconds: dict[str, list[float]]

    def median(self, name: str) -> float:
        return float(np.median(self.seconds[name]))

    def quartiles(self, name: str) -> list[float]:
        return list(np.quantile(self.seconds[name], [0.25, 0.5, 0.75]))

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

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), rounds):
        time_calls(contenders[name], 1)  # Refill the caches.
        times[name].append(time_calls(contenders[name], counts[name]))
    return Comparison(times)


def compare_in_windows(
    strategy: Strategy,
    contenders: Mapping[str, Callable[[], object]],
    independent: Container[str],
    rounds: int,
    seconds: float,
) -> Comparison:
    """Give each contender `rounds` windows of `seconds`. The mean of the replicas' paces counts.

    In the `independent` contenders, each replica goes by its own clock and waits for nobody.
    """

    def time_window(name: str, seconds: float) -> float:
        # Replicas that wait for each other must make the same number of calls.
        agree: Callable[[object], bool] = bool if name in independent else strategy.any
        strategy.barrier()
        start, calls = time.perf_counter(), 0
        while not calls or not agree(time.perf_counter() - start >= seconds):
            contenders[name]()
            calls += 1
        pace = torch.tensor(calls / (time.perf_counter() - start), dtype=torch.float64)
        return 1 / strategy.all_reduce(pace, "mean").item()

    for name in turns(list(contenders), 3):  # A warm-up.
        time_window(name, 0)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), rounds):
        times[name].append(time_window(name, seconds))
    return Comparison(times)


def turns(names: list[str], rounds: int) -> Iterator[str]:
    for round in range(rounds):
        first = round % len(names)  # Nobody always follows the same contender.
        yield from names[first:] + names[:first]
