"""`shoal doctor`."""

import socket
import time
from importlib.metadata import version
from typing import Annotated

import torch
import typer

from shoal.base import environment
from shoal.base.errors import name_replicas
from shoal.cli.run import HostfileOption, HostRankOption, HostsOption, InterfaceOption, listed_hosts
from shoal.cluster.addresses import join_address
from shoal.cluster.hosts import Host, find_host_rank, ranks_by_host
from shoal.cluster.job import Job, find_job
from shoal.cluster.machine import usable_cores
from shoal.groups.bootstrap import HAS_KERNEL
from shoal.groups.connect import choose_transport
from shoal.strategies.devices import connect_worker

_BARRIERS = 10


def doctor(
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the other replicas.")] = 30,
    hosts: HostsOption = None,
    hostfile: HostfileOption = None,
    host_rank: HostRankOption = None,
    interface: InterfaceOption = None,
) -> None:
    """Show the job that this process is in, and check that its other replicas answer.

    Start it as you would the script: `srun shoal doctor`, `shoal run -n 2 -m shoal doctor`.
    With --hosts or --hostfile it only shows where `shoal run` would put the replicas.
    """
    timeout = environment.timeout(timeout)
    name = environment.host() or socket.gethostname()
    _say("versions", f"shoal {version('shoal')}, torch {torch.__version__}")
    _say("machine", f"{name}, {usable_cores()} cores, {torch.cuda.device_count()} GPUs")
    _say("kernel", "installed" if HAS_KERNEL else "not installed, so Gloo carries everything")
    if listed := listed_hosts(hosts, hostfile, host_rank):
        _show_hosts(listed, host_rank, interface)
        return
    job = find_job()
    _say("source", job.source)
    if job.cluster is not None:
        _say("cluster", job.cluster.as_dict())
        _say("task", job.task)
    if not job.trains:
        _say("place", "holds no replica, and nobody waits for it")
    elif job.size == 1:
        _say("place", "the only replica")
        _say("transport", "none, since there is nobody to exchange with")
    else:
        _call_others(job, timeout)


def _show_hosts(hosts: list[Host], host_rank: int | None, interface: str | None) -> None:
    for rank, (host, ranks) in enumerate(zip(hosts, ranks_by_host(hosts), strict=True)):
        _say(f"host {rank}", f"{host.name}, with {name_replicas(ranks)}")
    _say("place", f"host {find_host_rank(hosts, host_rank, interface)}")


def _call_others(job: Job, timeout: float) -> None:
    _say("place", f"replica {job.rank} of {job.size}")
    _say("meeting", join_address(job.host, job.port) if job.host else "torch.distributed's store")
    (device,), group = connect_worker(job, None, choose_transport(None), timeout)
    try:
        _say("device", device)
        _say("transport", group.transport)
        _say("reason", group.reason)
        start = time.perf_counter()
        for _ in range(_BARRIERS):
            group.barrier()
        milliseconds = (time.perf_counter() - start) / _BARRIERS * 1e3
        _say("replicas", f"all {job.size} answer; a barrier takes {milliseconds:.2f} ms")
    finally:
        group.close()


def _say(label: str, value: object) -> None:
    print(f"{label:<10} {value}\n", end="", flush=True)  # One write: replicas share a terminal.
