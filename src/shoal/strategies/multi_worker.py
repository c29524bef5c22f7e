"""Replicas in several processes, each with all of the model."""

from collections.abc import Sequence
from typing import final

import torch

from shoal.cluster.job import find_job
from shoal.cluster.patience import choose_timeout
from shoal.groups.connect import choose_transport, connect
from shoal.strategies.devices import DeviceLike, canonical, default_device
from shoal.strategies.strategy import Strategy


@final
class MultiWorkerMirroredStrategy(Strategy):
    """One replica in each process of a job started by `shoal run`, `shoal.launch` or `torchrun`.

    Every process constructs it, and waits for the others. If torch.distributed is already
    initialised, its ranks are the replicas. Afterwards all have the chief's random state.

    Args:
        devices: This process's device, in a list. By default its own GPU, or else the CPU.
        transport: "shm", "gloo" or "auto". By default `SHOAL_TRANSPORT`, or else "auto".
        timeout: Seconds to wait for a replica. By default `SHOAL_TIMEOUT`, or else 1800.
    """

    def __init__(
        self,
        devices: Sequence[DeviceLike] | None = None,
        *,
        transport: str | None = None,
        timeout: float | None = None,
    ) -> None:
        job = find_job()
        if devices is not None and (isinstance(devices, str) or len(devices) != 1):
            raise ValueError(f"`devices` must list one device, such as ['cpu'], not {devices!r}.")
        device = default_device(job.local_rank) if devices is None else canonical(devices[0])
        if device.type == "cuda":
            torch.cuda.set_device(device)
        group = connect(
            job, choose_transport(transport), choose_timeout(timeout), device.type == "cuda"
        )
        super().__init__(group, device)
