"""Replicas in several processes, each with all of the model."""

from collections.abc import Sequence
from typing import final

from shoal.cluster.deadline import choose_timeout
from shoal.cluster.job import find_job
from shoal.cluster.spec import ClusterLike, TaskLike
from shoal.groups.connect import choose_transport, connect
from shoal.strategies.devices import DeviceLike, worker_devices
from shoal.strategies.strategy import Strategy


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
        chosen, timeout = worker_devices(devices, job.local_rank), choose_timeout(timeout)
        on_gpu = chosen[0].type == "cuda"
        workers = connect(job, choose_transport(transport), timeout, on_gpu, len(chosen))
        super().__init__(chosen, workers, concurrent=concurrent, timeout=timeout)
