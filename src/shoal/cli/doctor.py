"""`shoal doctor`."""

import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from torch.cuda import nccl

from shoal import __version__
from shoal.base import environment
from shoal.base.errors import ShoalError, StallError, name_replicas
from shoal.cli.run import HostfileOption, HostRankOption, HostsOption, InterfaceOption, listed_hosts
from shoal.cluster.addresses import join_address
from shoal.cluster.hosts import Host, find_host_rank, ranks_by_host
from shoal.cluster.job import Job, find_job
from shoal.cluster.machine import usable_cores
from shoal.contracts import BROKEN, HOLDS, run_contracts
from shoal.groups.background import Completion, returns_within
from shoal.groups.bootstrap import HAS_KERNEL
from shoal.groups.connect import choose_transport
from shoal.groups.group import Group
from shoal.step.batch_norm import cpu
from shoal.strategies.devices import connect_worker, device_for_one

_BARRIERS = 10
_NCCL_ADVICE = (
    "Run again with NCCL_DEBUG=INFO to see why. Between hosts, NCCL_SOCKET_IFNAME must name an "
    "interface that all can reach; within one, try NCCL_P2P_DISABLE=1, or under Slurm "
    "`--gpu-bind=none`."
)


def doctor(
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the other replicas.")] = 30,
    hosts: HostsOption = None,
    hostfile: HostfileOption = None,
    host_rank: HostRankOption = None,
    interface: InterfaceOption = None,
    contracts: Annotated[
        bool, typer.Option(help="Check what Shoal borrows from torch and the trainers.")
    ] = True,
) -> None:
    """Show the job that this process is in, and check that its other replicas answer.

    Start it as you would the script: `srun shoal doctor`, `shoal run -n 2 -m shoal doctor`.
    With --hosts or --hostfile it only shows where `shoal run` would put the replicas.

    Exits with 1 if a replica does not answer, NCCL fails or a contract is broken, and with 2 if the
    settings are wrong.
    """
    timeout = environment.timeout(timeout)
    name = environment.host() or socket.gethostname()
    _say("versions", f"shoal {__version__}, torch {torch.__version__}")
    _say("machine", f"{name}, {usable_cores()} cores, {torch.cuda.device_count()} GPUs")
    _say("kernel", "installed" if HAS_KERNEL else "not installed, so Gloo carries everything")
    if HAS_KERNEL and not cpu.HAS_KERNEL:
        _say("kernel", "BatchNorm's is not installed, so it runs on torch's slower operators")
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
        _say("device", device_for_one())
        _say("transport", "none, since there is nobody to exchange with")
        if torch.cuda.is_available() and dist.is_nccl_available():
            _try_nccl(_count_own_gpus, torch.cuda.device_count(), timeout)
    else:
        _call_others(job, timeout)
    if contracts and not job.local_rank:  # A host's processes share their packages.
        _check_contracts()


def _check_contracts() -> None:
    results = run_contracts()
    broken = [name for name, outcome in results.items() if outcome.startswith(BROKEN)]
    for name, outcome in results.items():
        if outcome != HOLDS:
            _say("contract", f"{name}: {outcome}")
    _say("contracts", f"{[*results.values()].count(HOLDS)} of {len(results)} hold")
    if broken:
        raise ShoalError(
            f"The installed libraries have changed what Shoal relies on: {', '.join(broken)}. "
            "Upgrade Shoal, or install versions that it was tested with, which its manual lists "
            'under "What has run where".'
        )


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
        if group.on_nccl:
            _try_nccl(partial(_count_replicas, group, device), job.size, timeout)
        elif device.type == "cuda":
            _say("nccl", "not used, so the GPU's tensors travel through the host's memory")
    finally:
        group.close()


def _try_nccl(count_gpus: Callable[[], float], expected: int, timeout: float) -> None:
    """It runs on another thread, since NCCL's first call cannot be interrupted if it hangs."""
    name = f"NCCL {'.'.join(map(str, nccl.version()))}"
    attempt = Completion()
    if not returns_within(timeout, partial(attempt.run, count_gpus), "shoal-doctor"):
        raise StallError(f"{name} has not ended an all-reduce after {timeout:g} s. {_NCCL_ADVICE}")
    if attempt.result != expected:
        raise ShoalError(
            f"{name} failed to add up a 1 from each of {expected} GPUs, and gave: "
            f"{attempt.error or attempt.result}\n{_NCCL_ADVICE}"
        )
    _say("nccl", f"{name} adds up rightly over {expected} GPU(s)")


def _count_own_gpus() -> float:
    """As `MirroredStrategy` would."""
    ones = [torch.ones(1, device=f"cuda:{index}") for index in range(torch.cuda.device_count())]
    nccl.all_reduce(ones)
    return min(each.item() for each in ones)


def _count_replicas(group: Group, device: torch.device) -> float:
    with torch.cuda.device(device):
        group.all_reduce(total := torch.ones(1, device=device))
        group.settle()
        return total.item()


def _say(label: str, value: object) -> None:
    print(f"{label:<10} {value}\n", end="", flush=True)  # One write: replicas share a terminal.
