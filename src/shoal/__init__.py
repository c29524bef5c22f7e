"""Train a PyTorch model on many cores, GPUs or machines, from your own loop."""

from shoal.algorithms.synchronous import SynchronousSGD
from shoal.base.errors import MismatchError, ReplicaLostError, ShoalError, StallError
from shoal.data.own import InputContext
from shoal.launch.function import launch
from shoal.strategies.auto import auto_strategy
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy
from shoal.strategies.one_device import OneDeviceStrategy
from shoal.strategies.strategy import Strategy

__all__ = [  # noqa: RUF022
    # Where replicas live
    "auto_strategy",
    "Strategy",
    "OneDeviceStrategy",
    "MultiWorkerMirroredStrategy",
    "InputContext",
    # How they agree
    "SynchronousSGD",
    # Starting them
    "launch",
    # What can go wrong
    "ShoalError",
    "MismatchError",
    "ReplicaLostError",
    "StallError",
]
