"""Timing contenders in turns, so that a noisy machine treats them alike."""

import math
import time
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeVar

import torch

from shoal import Strategy

T = TypeVar("T")
Contenders = Mapping[str, Callable[[], object]]
Samples = dict[str, list[float]]  # Seconds, by contender and round. The first contender is Shoal.


def take_turns(names: Iterable[str], rounds: int, turn: Callable[[str], T]) -> dict[str, list[T]]:
    """What `turn(name)` gave in each round, by name."""
    samples: dict[str, list[T]] = {name: [] for name in names}
    order = list(samples)
    for _ in range(rounds):
        for name in order:
            samples[name].append(turn(name))
        order.append(order.pop(0))  # Nobody always follows the same contender.
    return samples


def compare(strategy: Strategy, contenders: Contenders, rounds: int, seconds: float) -> Samples:
    """Give each contender `rounds` turns of about `seconds`. The slowest replica's time counts."""

    def time_calls(call: Callable[[], object], count: int) -> float:
        start = _start_together(strategy)
        for _ in range(count):
            call()
        elapsed = torch.tensor(_when_idle(strategy) - start, dtype=torch.float64)
        return strategy.all_reduce(elapsed, "max").item() / count

    counts = {}
    for name, call in contenders.items():
        time_calls(call, 3)
        counts[name] = 1
        for fraction in (0.1, 1):  # The first estimate doubles as a warm-up.
            counts[name] = math.ceil(fraction * seconds / time_calls(call, counts[name]))

    def turn(name: str) -> float:
        time_calls(contenders[name], 1)  # Refill the caches.
        return time_calls(contenders[name], counts[name])

    return take_turns(contenders, rounds, turn)


def compare_in_windows(
    strategy: Strategy, contenders: Contenders, exempt: Container[str], rounds: int, seconds: float
) -> Samples:
    """Give each contender `rounds` windows of `seconds`. The mean of the replicas' paces counts.

    In the `exempt` contenders, each replica goes by its own clock and waits for nobody.
    """

    def time_window(name: str, seconds: float) -> float:
        # Replicas that wait for each other must make the same number of calls.
        agree: Callable[[object], bool] = bool if name in exempt else strategy.any
        start, calls = _start_together(strategy), 0
        while not calls or not agree(time.perf_counter() - start >= seconds):
            contenders[name]()
            calls += 1
        pace = torch.tensor(calls / (_when_idle(strategy) - start), dtype=torch.float64)
        return 1 / strategy.all_reduce(pace, "mean").item()

    take_turns(contenders, 3, lambda name: time_window(name, 0))  # A warm-up.
    return take_turns(contenders, rounds, lambda name: time_window(name, seconds))


def _start_together(strategy: Strategy) -> float:
    """The time, once no replica has earlier work left."""
    _when_idle(strategy)
    strategy.barrier()
    return _when_idle(strategy)


def _when_idle(strategy: Strategy) -> float:
    """The time, once this replica's work is done. On a GPU, a call returns when it is queued."""
    if strategy.device.type == "cuda":
        torch.cuda.synchronize(strategy.device)
    return time.perf_counter()
