"""Forming the group of a job's processes, on the best transport that works for all of them."""

import json
import logging
import os
import socket
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise

import psutil
import torch.distributed as dist

from shoal.base import environment
from shoal.base.errors import MismatchError, ShoalError, contrast, name_replicas
from shoal.cluster.deadline import Deadline
from shoal.cluster.job import Job
from shoal.cluster.machine import Process
from shoal.cluster.rendezvous import LOOPBACK, Rendezvous, is_loopback
from shoal.groups.distributed import DistributedGroup
from shoal.groups.group import Group, Origin
from shoal.groups.nested import NestedGroup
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
    chosen = transport or environment.transport()
    if chosen not in TRANSPORTS:
        raise ValueError(f"Unknown transport {chosen!r}. Use 'auto', 'shm' or 'gloo'.")
    return chosen


def alone(replicas: int) -> Group:
    """The group of workers of a job that has only this one."""
    group = ThreadGroup(0, 1, [])
    group.members, group.reason = [range(replicas)], "the job is a single process"
    return group


def connect(
    job: Job, transport: str, timeout: float, on_gpu: bool = False, replicas: int = 1
) -> Group:
    """Join the job's other processes, each of which calls this."""
    if job.size == 1:
        return alone(replicas)
    rendezvous = Rendezvous(job, timeout)
    builder = _Builder(rendezvous, transport, on_gpu, replicas)
    group = builder.build("main")
    group.origin = Origin(job, rendezvous.store, builder.processes)
    if group.spans_hosts and not builder.on_gpus:  # Two NCCL collectives at once can deadlock.
        group._use_lanes([builder.build(f"lane {number}") for number in range(2)])
    group.barrier()  # Nobody may exit, and take the store along, while others still read it.
    return group


class _Builder:
    def __init__(self, rendezvous: Rendezvous, transport: str, on_gpu: bool, replicas: int) -> None:
        self._rendezvous = rendezvous
        self._rank = rendezvous.job.rank
        self._transport = transport
        hello = json.dumps([Process.this(), transport, HAS_KERNEL, on_gpu, replicas]).encode()
        identities, asked, self._kernels, gpus, counts = zip(
            *map(json.loads, rendezvous.exchange(hello)), strict=True
        )
        if len(set(asked)) > 1:
            raise MismatchError(f"The transport is {contrast(asked)}. Ask for the same everywhere.")
        self.on_gpus = all(gpus)
        self.processes = [Process(*identity) for identity in identities]
        self._members = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
        machines: dict[str, list[int]] = {}
        for rank, process in enumerate(self.processes):
            machines.setdefault(process.pid_space, []).append(rank)
        self._machines = list(machines.values())

    def build(self, name: str) -> Group:
        everyone = range(len(self.processes))
        flat = partial(self._distributed, f"{name}/all", [[rank] for rank in everyone], name)
        if self._transport == "gloo":
            return _explained(flat(), "it was asked for")
        inner, parts, trouble = self._within_hosts(name)
        if self._transport == "shm" and (trouble or len(parts) > 1):
            why = trouble or "the job spans hosts"
            raise ShoalError(f"The 'shm' transport cannot start: {why}. Use 'auto'.")
        if trouble and self._rank == 0:
            _warn_once(f"shoal: using Gloo, which is slower, because {trouble}.")
        if len(parts) == 1:
            return _explained(inner, "all processes are on one host")
        if len(parts) == len(everyone):
            return _explained(flat(), trouble or "each host has one process")

        part = next(index for index, ranks in enumerate(parts) if self._rank in ranks)
        outer = self._distributed(f"{name}/leaders", parts, name) if inner.rank == 0 else None
        group = NestedGroup(inner, outer, parts, part, flat)
        group.members, group.spans_hosts = self._members, len(self._machines) > 1
        group.transport = "gloo" if self.on_gpus else "shm+gloo"
        return _explained(group, f"the processes are on {len(parts)} hosts")

    def _within_hosts(self, name: str) -> tuple[Group, list[list[int]], str]:
        """This process's inner group, every inner group's ranks, and why any fell apart."""
        here = next(ranks for ranks in self._machines if self._rank in ranks)
        inner, trouble = alone(1), ""
        if self.on_gpus and self._transport == "auto":
            if len(here) > 1:
                inner = self._distributed(f"{name}/{here[0]}", [[rank] for rank in here], name)
            return inner, self._machines, ""

        def exchange(note: bytes) -> list[bytes]:  # Every host goes through the same rounds.
            notes = self._rendezvous.exchange(note)
            return [notes[rank] for rank in here]

        lacking = [rank for rank in here if not self._kernels[rank]]
        try:
            nbytes = 1 if lacking else _kernel.region_bytes(len(here))
            (region,) = share_region(exchange, here.index(self._rank), nbytes)
        except RegionError as error:
            trouble = str(error)
        if lacking:
            trouble = (
                f"the shared-memory kernel is not installed on {name_replicas(lacking)} "
                "(it needs Linux, and a C compiler when Shoal is installed)"
            )
        if len(here) == 1:
            trouble = ""
        elif not trouble:
            patience = self._patience([[rank] for rank in here])
            may_spin = len(self._machines) == 1  # Otherwise the network's threads need the cores.
            inner = SharedMemoryGroup(
                patience.rank, [self.processes[r] for r in here], region, patience, may_spin
            )
            inner.is_quiet = name != "main"

        troubles = [note.decode() for note in self._rendezvous.exchange(trouble.encode())]
        parts = [
            part
            for ranks in self._machines
            for part in ([[rank] for rank in ranks] if troubles[ranks[0]] else [ranks])
        ]
        return inner, sorted(parts), next(filter(None, troubles), "")

    def _distributed(self, key: str, parts: Sequence[Sequence[int]], name: str) -> Group:
        """A group of the first process of each of `parts`."""
        patience = self._patience(parts)
        processes = [self.processes[ranks[0]] for ranks in parts]
        store = dist.PrefixStore(key, self._rendezvous.store)
        address = own_address(self._rendezvous.job, len(self._machines) == 1)
        group = DistributedGroup(patience.rank, processes, store, address, patience)
        group.spans_hosts = len({process.pid_space for process in processes}) > 1
        group.is_quiet = name != "main"
        return group

    def _patience(self, parts: Sequence[Sequence[int]]) -> Deadline:
        members = [[replica for r in ranks for replica in self._members[r]] for ranks in parts]
        rank = [ranks[0] for ranks in parts].index(self._rank)
        return Deadline(rank, members, self._rendezvous.timeout)


def _explained(group: Group, reason: str) -> Group:
    group.reason = reason
    return group


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def own_address(job: Job, one_machine: bool) -> str | None:
    """The address by which the job's other processes reach this one; None leaves it to torch."""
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
        address = str(probe.getsockname()[0])
    if is_loopback(address) and not is_loopback(job.host):  # Debian maps a host's own name there.
        addresses = (a for each in psutil.net_if_addrs().values() for a in each)
        outward = [
            a.address for a in addresses if a.family == family and not is_loopback(a.address)
        ]
        return outward[0] if outward else address
    return address
