"""Forming the group of a job's processes, on the best transport that works for all of them."""

import json
import logging
import os
import socket
from functools import cache
from itertools import accumulate, pairwise

from shoal.base.errors import MismatchError, ShoalError, contrast, name_replicas
from shoal.cluster.job import Job
from shoal.cluster.machine import Process
from shoal.cluster.patience import Patience
from shoal.cluster.rendezvous import LOOPBACK, Rendezvous
from shoal.groups.distributed import DistributedGroup
from shoal.groups.group import Group
from shoal.groups.regions import RegionError, share_region
from shoal.groups.threads import ThreadGroup

try:
    from shoal.groups import _kernel
    from shoal.groups.shared import SharedMemoryGroup
except ImportError:
    HAS_KERNEL = False
else:
    HAS_KERNEL = True

TRANSPORTS = ("auto", "shm", "gloo")

log = logging.getLogger("shoal")


def choose_transport(transport: str | None) -> str:
    """`transport` if given, else `SHOAL_TRANSPORT`, else "auto"."""
    chosen = transport or os.environ.get("SHOAL_TRANSPORT") or "auto"
    if chosen not in TRANSPORTS:
        raise ValueError(f"Unknown transport {chosen!r}. Use 'auto', 'shm' or 'gloo'.")
    return chosen


def alone(replicas: int) -> Group:
    """The group of workers of a job that has only this one."""
    group = ThreadGroup(0, 1, [])
    group.members = [range(replicas)]
    return group


def connect(
    job: Job, transport: str, timeout: float, on_gpu: bool = False, replicas: int = 1
) -> Group:
    """Join the job's other processes, each of which calls this."""
    if job.size == 1:
        return alone(replicas)
    rendezvous = Rendezvous(job, timeout)
    hello = json.dumps([Process.this(), transport, HAS_KERNEL, on_gpu, replicas]).encode()
    identities, asked, kernels, gpus, counts = zip(
        *map(json.loads, rendezvous.exchange(hello)), strict=True
    )
    if len(set(asked)) > 1:
        raise MismatchError(f"The transport is {contrast(asked)}. Ask for the same everywhere.")
    processes = [Process(*identity) for identity in identities]
    members = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
    patience = Patience(job.rank, members, timeout)
    one_machine = all(process.is_visible for process in processes)

    if transport == "shm" or (transport == "auto" and one_machine and not all(gpus)):
        try:
            if lacking := [rank for rank, kernel in enumerate(kernels) if not kernel]:
                raise RegionError(
                    f"the shared-memory kernel is not installed on {name_replicas(lacking)} "
                    "(it needs Linux, and a C compiler when Shoal is installed)"
                )
            (region,) = share_region(rendezvous.exchange, job.rank, _kernel.region_bytes(job.size))
        except RegionError as error:
            if transport == "shm":
                raise ShoalError(
                    f"The 'shm' transport cannot start: {error}. Use 'auto'."
                ) from None
            if job.rank == 0:
                _warn_once(f"shoal: using Gloo, which is slower, because {error}.")
        else:
            return _opened(SharedMemoryGroup(job.rank, processes, region, patience))
    address = _own_address(job, one_machine)
    return _opened(DistributedGroup(job.rank, processes, rendezvous.store, address, patience))


def _opened(group: Group) -> Group:
    group.barrier()  # Nobody may exit, and take the store along, while others still read it.
    return group


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _own_address(job: Job, one_machine: bool) -> str | None:
    """Where Gloo should listen; None leaves that to torch."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if one_machine:
        return LOOPBACK
    if job.host is None:
        return None
    # Connecting a datagram socket sends nothing. It only asks which address the route leaves from.
    family, kind, _, _, store = socket.getaddrinfo(job.host, job.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(store)
        return str(probe.getsockname()[0])
