"""Measuring time and memory. Contenders take turns, so that a noisy machine treats them alike."""

import math
import time
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from shoal import Strategy
from shoal.cluster.machine import usable_cores

T = TypeVar("T")
Contenders = Mapping[str, Callable[[], object]]
Samples = dict[str, list[float]]  # Seconds, by contender and round. The first contender is Shoal.

_SETTLE_SECONDS = 0.01  # Longer than a replica polls in a collective before it sleeps.
_MOST_SPIN_SECONDS = 0.3  # Intel's OpenMP threads spin for 0.2 s, and GNU's for milliseconds.


class Solo(partial[object]):
    """A contender that only the chief calls, on every replica's cores, while the others sleep.

    As it runs in a replica's process, it has the same allocator settings as the rest. Its threads
    start after the model is built, and so inherit the flushing of denormals.
    """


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

    def time_calls(name: str, count: int, untimed: int = 0) -> float:
        turn = partial(_time_calls, strategy, contenders[name], count, untimed)
        elapsed = on_all_cores(strategy, turn) if isinstance(contenders[name], Solo) else turn()
        return strategy.all_reduce(torch.tensor(elapsed, dtype=torch.float64), "max").item() / count

    counts = {}
    for name in contenders:
        call_seconds = time_calls(name, 1, untimed=2)
        if call_seconds < 2 * seconds:  # A better estimate could change the count.
            call_seconds = time_calls(name, math.ceil(0.1 * seconds / call_seconds))
        counts[name] = math.ceil(seconds / call_seconds)
    # An untimed call refills the caches. One that is as long as a turn gains too little from that.
    return take_turns(contenders, rounds, lambda it: time_calls(it, counts[it], counts[it] > 1))


def _time_calls(strategy: Strategy, call: Callable[[], object], count: int, untimed: int) -> float:
    for _ in range(untimed):
        call()
    start = _when_idle(strategy) if isinstance(call, Solo) else _start_together(strategy)
    for _ in range(count):
        call()
    return _when_idle(strategy) - start


def on_all_cores(strategy: Strategy, turn: Callable[[], float]) -> float:
    """The chief's `turn()`. The others get 0 at once, and fall asleep in their next collective."""
    own_threads = torch.get_num_threads()
    all_threads = min(strategy.reduce("sum", own_threads), usable_cores())
    if not strategy.is_chief:
        return 0
    time.sleep(_SETTLE_SECONDS)
    # This overrides OMP_NUM_THREADS. It also drops oneDNN's kernels, which one call builds again.
    torch.set_num_threads(all_threads)
    elapsed = turn()
    torch.set_num_threads(own_threads)
    _wait_for_threads_to_sleep()
    return elapsed


def _wait_for_threads_to_sleep() -> None:
    """OpenMP's threads spin after their last task, on cores that the next contender needs."""
    for _ in range(round(_MOST_SPIN_SECONDS / _SETTLE_SECONDS)):
        used = time.process_time()
        time.sleep(_SETTLE_SECONDS)
        if time.process_time() - used < _SETTLE_SECONDS / 10:
            return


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


def proportional_bytes(strategy: Strategy) -> int:
    """This replica's proportional set size, which counts a shared page once among its users."""
    strategy.barrier()
    nbytes = psutil.Process().memory_full_info().pss
    strategy.barrier()
    return int(nbytes)


def peak_bytes() -> int:
    """The most memory that this process has had resident."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
