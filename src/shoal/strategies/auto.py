"""Choosing a strategy from the environment."""

from typing import TypeVar, cast

import torch

from shoal.algorithms.algorithm import Algorithm
from shoal.base import environment
from shoal.base.arguments import Classes
from shoal.cluster.job import find_job
from shoal.groups.connect import choose_transport
from shoal.replicas.context import latest_worker
from shoal.sharding.blocks import Shard
from shoal.sharding.weight_files import Weights
from shoal.strategies.devices import device_for_one
from shoal.strategies.gpus import report_idle_gpus
from shoal.strategies.in_process import OneDeviceStrategy
from shoal.strategies.multi_process import MultiWorkerMirroredStrategy, ParameterServerStrategy
from shoal.strategies.strategy import Strategy

T = TypeVar("T")


def auto_strategy(*, transport: str | None = None, timeout: float | None = None) -> Strategy:
    """The strategy that the environment describes.

    That is one replica under plain `python`, and one a process under `shoal run`, `torchrun`,
    `srun`, `mpiexec` or `TF_CONFIG`. A cluster with `ps` tasks gets an asynchronous
    `ParameterServerStrategy`, and its evaluator is on its own.
    The arguments are those of `MultiWorkerMirroredStrategy`.
    """
    transport, timeout = choose_transport(transport), environment.timeout(timeout)
    job = find_job()
    if job.cluster and "ps" in job.cluster and job.task and job.task.type != "evaluator":
        return ParameterServerStrategy(transport=transport, timeout=timeout)
    if job.size == 1 and (job.task is None or job.task.type == "evaluator"):
        if job.task is None:
            report_idle_gpus(1, torch.cuda.device_count())
        return OneDeviceStrategy(device_for_one())
    return MultiWorkerMirroredStrategy(transport=transport, timeout=timeout)


_made_here: list[Strategy] = []  # Nobody else holds the one that `get_strategy` made.


def get_strategy() -> Strategy:
    """This process's latest open strategy; failing that, a new `auto_strategy()`."""
    if (worker := latest_worker()) is not None:
        return cast(Strategy, worker.strategy)
    _made_here[:] = [auto_strategy()]
    return _made_here[0]


def distribute(
    thing: T,
    /,
    *,
    batch_dim: int | None = None,
    algorithm: Algorithm | None = None,
    shard: Shard = False,
    weights: Weights | None = None,
    row_wise: Classes = (),
    skip_padding: bool = False,
) -> T:
    """`get_strategy().distribute(...)`: the one line that divides a model's work among replicas."""
    return get_strategy().distribute(
        thing,
        batch_dim=batch_dim,
        algorithm=algorithm,
        shard=shard,
        weights=weights,
        row_wise=row_wise,
        skip_padding=skip_padding,
    )
