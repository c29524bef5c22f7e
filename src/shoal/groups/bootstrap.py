"""What processes find out and agree on before they are a group, for strategies and DDP alike."""

import json
import logging
import mmap
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, count, pairwise
from typing import Any

from shoal.base.errors import MismatchError, ShoalError, contrast, name_replicas
from shoal.cluster.deadline import Deadline
from shoal.cluster.machine import Process
from shoal.cluster.rendezvous import all_gather_by_store
from shoal.cluster.signed_store import SignedStore
from shoal.groups.group import Group, GroupSpec
from shoal.groups.regions import RegionError, new_memory

try:
    from shoal.groups import _kernel
    from shoal.groups.shared import SharedMemoryGroup
except ImportError:
    HAS_KERNEL = False
else:
    HAS_KERNEL = True

_warn_once = cache(logging.getLogger("shoal").warning)

# Given an all-gather, it divides the GPUs, and returns the ranks of processes that share one.
ClaimGpus = Callable[[Callable[[bytes], list[bytes]]], list[int]]


class Bootstrap:
    """Every process makes one, on a `store` whose keys nothing else has used."""

    def __init__(
        self,
        store: SignedStore,
        rank: int,
        size: int,
        timeout: float,
        transport: str,
        on_gpu: bool = False,
        replicas: int = 1,
        claim_gpus: ClaimGpus | None = None,
    ) -> None:
        self.rank = rank
        self.transport = transport
        self._timeout = timeout
        deadline, turns = Deadline(rank, [[r] for r in range(size)], timeout), count()
        self._all_gather = lambda data: all_gather_by_store(store, next(turns), data, deadline)

        hello = json.dumps([Process.this(), transport, HAS_KERNEL, on_gpu, replicas]).encode()
        identities, asked, self._has_kernel, gpus, counts = zip(
            *map(json.loads, self._all_gather(hello)), strict=True
        )
        if len(set(asked)) > 1:
            raise MismatchError(f"The transport is {contrast(asked)}. Ask for the same everywhere.")
        sharers = claim_gpus(self._all_gather) if claim_gpus and any(gpus) else []
        self.on_gpus = all(gpus) and not sharers  # Each has its own, as NCCL requires.
        self.has_gpus = any(gpus)
        self.processes = [Process(*identity) for identity in identities]
        self._replicas = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
        hosts: dict[str, list[int]] = {}
        for other, process in enumerate(self.processes):
            hosts.setdefault(process.pid_space, []).append(other)
        self.hosts = list(hosts.values())  # The ranks on each.
        self.local_ranks = hosts[self.processes[rank].pid_space]
        self.spans_hosts = len(hosts) > 1
        if sharers and rank == 0:
            who = name_replicas(replica for each in sharers for replica in self._replicas[each])
            _warn_once(
                f"shoal: {who} share GPUs, so tensors travel through the host's memory, which is "
                "slower than NCCL. For speed, start one process for each GPU."
            )

    def spec(self, parts: Sequence[Sequence[int]], transport: str, **more: Any) -> GroupSpec:
        """A group with one member for each list of ranks: the first, which speaks for the rest."""
        processes = [self.processes[ranks[0]] for ranks in parts]
        return GroupSpec(
            rank=[ranks[0] for ranks in parts].index(self.rank),
            members=[[replica for r in ranks for replica in self._replicas[r]] for ranks in parts],
            transport=transport,
            spans_hosts=len({process.pid_space for process in processes}) > 1,
            on_gpus=self.on_gpus,
            processes=processes,
            timeout=self._timeout,
            **more,
        )

    def map_memory(self, extra_bytes: int = 0) -> tuple[mmap.mmap | None, list[list[int]], str]:
        """Map a region on each host, with `extra_bytes` at its end. Every process calls this.

        Returns this process's region, the sets of ranks that share one, and why any host could not.
        On such a host each process is a set of its own.
        """
        local = self.local_ranks

        def all_gather_locally(payload: bytes) -> list[bytes]:  # All hosts make the same rounds.
            payloads = self._all_gather(payload)
            return [payloads[rank] for rank in local]

        maps, failure = list[mmap.mmap](), ""
        lacking = [rank for rank in local if not self._has_kernel[rank]]
        nbytes = 1 if lacking else _kernel.region_bytes(len(local)) + extra_bytes
        place = all_gather_locally, local.index(self.rank), nbytes
        try:
            with new_memory(*place, lambda file: maps.append(mmap.mmap(file, nbytes))):
                pass
        except RegionError as error:
            failure = str(error)
        if lacking:
            failure = (
                f"the shared-memory kernel is not installed on {name_replicas(lacking)} "
                "(it needs Linux, and a C compiler when Shoal is installed)"
            )
        failures = self._all_gather(failure.encode() if len(local) > 1 else b"")
        why = next(filter(None, failures), b"").decode()
        if self.transport == "shm" and (why or self.spans_hosts):
            why = why or "the job spans hosts"
            raise ShoalError(f"The 'shm' transport cannot start: {why}. Use 'auto'.")
        if why and self.rank == 0:
            _warn_once(f"shoal: using Gloo, which is slower, because {why}.")
        parts = [ranks for ranks in self.hosts if not failures[ranks[0]]]
        parts += [[rank] for rank, failed in enumerate(failures) if failed]
        return None if failure or len(local) == 1 else maps[0], sorted(parts), why

    def shared_group(self, spec: GroupSpec, region: mmap.mmap) -> Group:
        # Across hosts, the network's threads need the cores that spinning would take.
        return SharedMemoryGroup(spec, region, may_spin=not self.spans_hosts)
