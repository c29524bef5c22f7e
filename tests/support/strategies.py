"""Every kind of strategy, and helpers for code that runs on their replicas."""

import os

import torch.nn.functional as F

import shoal
from shoal import replica_context
from tests.support.models import (
    loader,
    step,
)


def cpus(count):
    return [f"cpu:{index}" for index in range(count)]


def me():
    return replica_context().replica_id


def listed(strategy, value):
    return [
        part.tolist() if hasattr(part, "tolist") else part for part in strategy.local_results(value)
    ]


def merging(fn):
    return lambda: replica_context().merge_call(fn)


# name: (processes, how each builds its strategy)
STRATEGIES = {
    "one device": (0, lambda: shoal.OneDeviceStrategy("cpu")),
    "mirrored": (0, lambda: shoal.MirroredStrategy(cpus(5))),
    "concurrent": (0, lambda: shoal.MirroredStrategy(cpus(3), concurrent=True)),
    "central": (0, lambda: shoal.CentralStorageStrategy(cpus(4))),
    "processes": (2, shoal.auto_strategy),
    "threads in processes": (2, lambda: shoal.MultiWorkerMirroredStrategy(cpus(2))),
    "uneven threads on gloo": (
        2,
        lambda: shoal.MultiWorkerMirroredStrategy(
            cpus(1 + 2 * int(os.environ["RANK"])), transport="gloo"
        ),
    ),
}


def trainer(strategy, model, optimizer):
    def train_step(x, y):
        loss = F.cross_entropy(model(x), y)
        step(optimizer, loss)
        return strategy.mean(loss)

    batches = strategy.distribute_dataset(loader())
    return lambda: [strategy.local_results(strategy.run(train_step, b))[0] for b in batches]
