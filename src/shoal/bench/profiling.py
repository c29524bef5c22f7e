"""What each replica runs for `shoal bench profile`, in a job that has `SHOAL_PROFILE` set."""

import sys
from functools import partial
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader

from shoal import MultiWorkerMirroredStrategy
from shoal.base import timeline
from shoal.bench.timing import Comparison, compare
from shoal.bench.workloads import build_for_training, train_step

_STEPS_A_CALL = {"small-mlp": 10}


def measure(workload: str, rounds: int, seconds: float) -> Comparison:
    """Two jobs would differ by more than recording costs, so one job turns it on and off."""
    strategy, steps = MultiWorkerMirroredStrategy(["cpu"]), _STEPS_A_CALL.get(workload, 1)
    model, optimizer, inputs, targets = build_for_training(workload, seed=0)
    model, optimizer = strategy.prepare(model, optimizer)
    shares: Any = [(inputs, targets)] * (steps * strategy.num_replicas)
    loader = DataLoader(shares, strategy.num_replicas, collate_fn=lambda own: own[0])
    batches, timed = strategy.distribute_dataset(loader), _timed_functions()
    timeline.MOST_SPANS = sys.maxsize  # A full trace takes no more spans, and would be cheaper.

    def epoch(records: bool) -> None:
        for owner, name, fn in timed:
            setattr(owner, name, fn if records else fn.__wrapped__)
        for x, y in batches:
            train_step(model, optimizer, x, y)

    contenders = {"profiled": partial(epoch, True), "plain": partial(epoch, False)}
    calls = compare(strategy, contenders, rounds, seconds)
    return Comparison({name: [t / steps for t in times] for name, times in calls.seconds.items()})


def _timed_functions() -> list[tuple[object, str, Any]]:
    """Every wrapper that `timeline.timed` made, with the module or class and name that hold it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("shoal.")]
    classes = {
        each for module in modules for each in vars(module).values() if isinstance(each, type)
    }
    return [
        (owner, name, fn)
        for owner in (*modules, *classes)
        for name, fn in vars(owner).items()
        if isinstance(fn, FunctionType) and fn.__code__.co_filename == timeline.__file__
        if hasattr(fn, "__wrapped__")
    ]
