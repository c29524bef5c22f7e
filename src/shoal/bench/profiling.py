"""What each replica runs for `shoal bench profile`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from shoal.base import timeline
from shoal.bench.setup import OPTIMIZERS
from shoal.bench.timing import Comparison, compare
from shoal.bench.workloads import build
from shoal.data import dataset
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy
from shoal.strategies.strategy import Strategy

_STEPS_A_CALL = {"small-mlp": 10}


@contextmanager
def recording() -> Iterator[None]:
    """Jobs that are launched in this block record their time."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOAL_PROFILE"] = folder
        try:
            yield
        finally:
            del os.environ["SHOAL_PROFILE"]


def measure(workload: str, rounds: int, seconds: float) -> Comparison:
    """Two jobs would differ by more than recording costs, so one job turns it on and off."""
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    steps = _STEPS_A_CALL.get(workload, 1)
    owners = [type(strategy._local.workers), dataset, dataset.DistributedDataset]
    timed = [(o, n, fn) for o in owners for n, fn in vars(o).items() if timeline.is_timed(fn)]

    epoch = _epoch(strategy, workload, steps)  # One model: two would differ by where they lie.

    def call(records: bool) -> None:
        timeline.clear()  # A full trace takes no more spans, and is cheaper.
        for owner, name, fn in timed:
            setattr(owner, name, fn if records else fn.__wrapped__)
        epoch()

    contenders = {"profiled": partial(call, True), "plain": partial(call, False)}
    calls = compare(strategy, contenders, rounds, seconds)
    return Comparison({name: [t / steps for t in times] for name, times in calls.seconds.items()})


def _epoch(strategy: Strategy, workload: str, steps: int) -> Callable[[], None]:
    torch.set_flush_denormal(True)
    model, inputs, targets = build(workload)
    model, optimizer = strategy.prepare(model, OPTIMIZERS["adamw"](model.parameters()))
    shares: Any = [(inputs, targets)] * (steps * strategy.num_replicas)
    loader = DataLoader(shares, strategy.num_replicas, collate_fn=lambda own: own[0])
    batches = strategy.distribute_dataset(loader)

    def epoch() -> None:
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    return epoch
