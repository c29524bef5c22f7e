"""Train a PyTorch model on many cores, GPUs or machines, from your own loop."""

from shoal import naming
from shoal.algorithms.adaptive_sgd import AdaptiveSGD
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.diloco import DiLoCo
from shoal.algorithms.local_sgd import LocalSGD
from shoal.algorithms.pair_averaging import PairAveraging
from shoal.algorithms.replica import Replica
from shoal.algorithms.synchronous_averaging import SynchronousAveraging
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.backend import register as _register_backend
from shoal.base.errors import (
    CheckpointError,
    MismatchError,
    ReplicaLostError,
    ShoalError,
    ShoalWarning,
    StallError,
    StoreError,
)
from shoal.base.refusals import allow
from shoal.checkpoint.checkpointer import Checkpointer
from shoal.cluster.spec import ClusterSpec
from shoal.data.own import InputContext
from shoal.launcher.function import launch
from shoal.replicas.context import replica_context
from shoal.replicas.distributed import Mirrored, PerReplica
from shoal.replicas.variables import (
    Aggregation,
    MirroredVariable,
    Synchronization,
    SyncOnReadVariable,
    Variable,
)
from shoal.step.monitor import GradientMonitor
from shoal.strategies import devices as _devices
from shoal.strategies.auto import auto_strategy, distribute, get_strategy
from shoal.strategies.in_process import (
    CentralStorageStrategy,
    MirroredStrategy,
    OneDeviceStrategy,
    XLAStrategy,
)
from shoal.strategies.multi_process import (
    MultiWorkerMirroredStrategy,
    ParameterServerStrategy,
)
from shoal.strategies.strategy import Strategy

__version__ = "0.3.0"

__all__ = [  # noqa: RUF022
    # The one line
    "distribute",
    "get_strategy",
    # Where replicas live
    "auto_strategy",
    "Strategy",
    "OneDeviceStrategy",
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "CentralStorageStrategy",
    "ParameterServerStrategy",
    "XLAStrategy",
    "InputContext",
    # What they hold
    "replica_context",
    "PerReplica",
    "Mirrored",
    "Variable",
    "MirroredVariable",
    "SyncOnReadVariable",
    "Aggregation",
    "Synchronization",
    "naming",
    # How they agree
    "SynchronousSGD",
    "SynchronousAveraging",
    "AdaptiveSGD",
    "LocalSGD",
    "DiLoCo",
    "PairAveraging",
    "GradientMonitor",
    "Algorithm",
    "Replica",
    # Starting and resuming them
    "launch",
    "Checkpointer",
    "ClusterSpec",
    # What can go wrong
    "ShoalError",
    "MismatchError",
    "ReplicaLostError",
    "StallError",
    "CheckpointError",
    "StoreError",
    "ShoalWarning",
    "allow",
]

_register_backend()
if _devices.may_be_in_a_job():
    _devices.prefer_own_gpu()
