"""Choosing a strategy from the environment."""

from shoal.cluster.deadline import choose_timeout
from shoal.cluster.job import find_job
from shoal.groups.connect import choose_transport
from shoal.strategies.devices import default_device
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy
from shoal.strategies.one_device import OneDeviceStrategy
from shoal.strategies.parameter_server import ParameterServerStrategy
from shoal.strategies.strategy import Strategy


def auto_strategy(*, transport: str | None = None, timeout: float | None = None) -> Strategy:
    """The strategy that the environment describes.

    That is one replica under plain `python`, and one a process under `shoal run`, `torchrun`,
    `srun`, `mpiexec` or `TF_CONFIG`. A cluster with `ps` tasks gets an asynchronous
    `ParameterServerStrategy`, and its evaluator is on its own.
    The arguments are those of `MultiWorkerMirroredStrategy`.
    """
    transport, timeout = choose_transport(transport), choose_timeout(timeout)
    job = find_job()
    if job.cluster and "ps" in job.cluster and job.task and job.task.type != "evaluator":
        return ParameterServerStrategy(transport=transport, timeout=timeout)
    if job.size == 1 and (job.task is None or job.task.type == "evaluator"):
        return OneDeviceStrategy(default_device(0))
    return MultiWorkerMirroredStrategy(transport=transport, timeout=timeout)
