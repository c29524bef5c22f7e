"""Strategies for a job of several processes."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any, final

from torch import nn

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.equalising import average_model
from shoal.base import environment
from shoal.base.arguments import require_whole_number
from shoal.cluster.job import find_job
from shoal.cluster.spec import ClusterLike, Task, TaskLike
from shoal.groups.calls import named
from shoal.groups.connect import choose_transport
from shoal.parameter_server.algorithm import (
    AsynchronouslyOnServers,
    OnServers,
    SynchronouslyOnServers,
)
from shoal.parameter_server.client import Servers, server_keys, server_place
from shoal.parameter_server.server import ParameterServer
from shoal.strategies.devices import DeviceLike, connect_worker, device_list
from shoal.strategies.strategy import Strategy
from shoal.tensors.devices import on_the_host


@final
class MultiWorkerMirroredStrategy(Strategy):
    """Replicas in each process of a job, which a launcher, a scheduler or a cluster describes.

    Every process constructs it, and waits for the others. If torch.distributed is already
    initialised, its ranks are the workers. Afterwards all have the chief's random state.

    Args:
        devices: One for each of this process's replicas. By default its own GPU, or else the CPU.
        cluster: A `ClusterSpec`, or the dict for one. By default that of `TF_CONFIG`.
        task: This process's, as {"type": "worker", "index": 0} or ("worker", 0). Likewise.
        transport: "shm", "gloo" or "auto". By default `SHOAL_TRANSPORT`, or else "auto".
        timeout: Seconds to wait for a replica. By default `SHOAL_TIMEOUT`, or else 1800.
        concurrent: As for `MirroredStrategy`.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike] | None = None,
        *,
        cluster: ClusterLike | None = None,
        task: TaskLike | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        concurrent: bool = False,
    ) -> None:
        job = find_job(cluster, task)
        if not job.trains:
            raise ValueError(
                f"This process is {job.task} by {job.source}, but only 'chief' and 'worker' tasks "
                "hold replicas. An evaluator can use `shoal.auto_strategy()`; this strategy "
                "needs no 'ps' task, so start none."
            )
        self.cluster, self.task = job.cluster, job.task
        timeout = environment.timeout(timeout)
        chosen, workers = connect_worker(job, devices, choose_transport(transport), timeout)
        super().__init__(chosen, workers, concurrent=concurrent, timeout=timeout)


@final
class ParameterServerStrategy(Strategy):
    """Parameters and variables live on the cluster's `ps` tasks, which also run the optimizer.

    Start it with `shoal run -n 4 --ps 2 train.py`, or on a cluster that has a `ps` job. On a `ps`
    task the constructor serves until the workers have finished, and then exits with code 0.

    An edit through `.data` to a sparse table is sent when this worker next uses an edited row,
    saves or synchronizes. A server that hears nothing for the timeout fails with `StallError`.

    Args:
        devices: This worker's one device, in a list. By default its own GPU, or else the CPU.
        synchronous: Whether each step applies the whole batch's gradient, as one process would.
            By default each worker's is applied as it arrives.
        max_staleness: How many steps a worker may be ahead of the slowest. By default any number.
        placement: "round_robin", or "by_size" to put each value on the task that holds least.

    The other arguments are those of `MultiWorkerMirroredStrategy`.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike] | None = None,
        *,
        synchronous: bool = False,
        max_staleness: int | None = None,
        placement: str = "round_robin",
        cluster: ClusterLike | None = None,
        task: TaskLike | None = None,
        transport: str | None = None,
        timeout: float | None = None,
    ) -> None:
        if placement not in ("round_robin", "by_size"):
            raise ValueError(f"Unknown placement {placement!r}. Use 'round_robin' or 'by_size'.")
        if max_staleness is not None:
            require_whole_number("`max_staleness`", max_staleness, 0)
        job, timeout = find_job(cluster, task), environment.timeout(timeout)
        if not job.cluster or "ps" not in job.cluster or not job.cluster.workers or not job.task:
            raise ValueError(
                f"This strategy needs a cluster with workers and a 'ps' job, not {job.cluster}. "
                "Start it with `shoal run -n 4 --ps 2 train.py`."
            )
        self.cluster, self.task = job.cluster, job.task
        if job.task.type == "ps":
            host, port = server_place(job.cluster, job.task.index, is_own=True)
            key = server_keys(job.cluster)[job.task.index]
            server = ParameterServer(len(job.cluster.workers))
            with on_the_host():
                server.serve(host, port, key, timeout)
            sys.exit(0)
        if not job.trains:
            raise ValueError(f"{job.task} holds no replica. It can use `shoal.auto_strategy()`.")

        if devices is not None and len(device_list(devices)) > 1:
            raise ValueError("A worker of this strategy has one device. Start a worker for each.")
        chosen, workers = connect_worker(job, devices, choose_transport(transport), timeout)
        start = workers.all_gather_bytes(named("creating the strategy"), secrets.token_bytes(16))[0]
        servers = Servers(job.cluster, start, workers.rank, timeout, placement, not synchronous)
        super().__init__(chosen, workers, servers=servers, timeout=timeout)
        kind = SynchronouslyOnServers if synchronous else AsynchronouslyOnServers
        self._rule: OnServers = kind(servers, None if synchronous else max_staleness)

    @property
    def parameter_devices(self) -> tuple[Any, ...]:
        """The `ps` tasks."""
        return tuple(Task("ps", index) for index in self._rule.servers.tasks)

    def barrier(self) -> None:
        """Wait until every worker has arrived. Meanwhile `max_staleness` holds none back for us."""
        self._rule.servers.mark_idle()
        super().barrier()

    def synchronize(self, model: nn.Module) -> None:
        """Wait for every worker, pull the servers' weights, and average the buffers."""
        servers, remotes = self._rule.servers, self._rule.remotes_of(model)
        servers.send_edits(remotes)
        self.barrier()
        servers.pull(remotes)
        average_model(self._replica, model, weights=False)

    def _choose_algorithm(self, algorithm: Algorithm | None) -> Algorithm:
        if algorithm is not None:
            raise ValueError(
                "Parameter servers have their own rule, so leave `algorithm` out. Choose with "
                "`ParameterServerStrategy(synchronous=True)`."
            )
        return self._rule
