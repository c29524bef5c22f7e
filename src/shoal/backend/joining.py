"""How the ranks of a new process group find out whether they can share memory."""

import itertools
import json
import logging
import os
from functools import cache
from typing import final

import torch.distributed as dist

from shoal.backend.lane import COUNTER_BYTES, Lane
from shoal.base.errors import MismatchError, ShoalError, contrast, name_replicas
from shoal.cluster.deadline import Deadline
from shoal.cluster.machine import Process
from shoal.cluster.rendezvous import LOOPBACK, exchange_notes
from shoal.groups.connect import HAS_KERNEL, choose_transport
from shoal.groups.group import Group
from shoal.groups.regions import RegionError, share_region

if HAS_KERNEL:
    from shoal.groups import _kernel
    from shoal.groups.shared import SharedMemoryGroup

log = logging.getLogger("shoal")


@final
class Meeting:
    """The ranks of one new group, met through torch's store. Every rank creates one."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        # A group that is destroyed and made again gets the same store, with the old keys in it.
        prefix = f"shoal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{size}"
        self.store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/visits/{rank}', 1)}", store)
        self._rank = rank
        self._size = size
        self._patience = Deadline(rank, [[r] for r in range(size)], timeout)
        self._rounds = itertools.count()
        self._transport = choose_transport(None)
        hello = json.dumps([Process.this(), self._transport, HAS_KERNEL]).encode()
        identities, asked, self._kernels = zip(*map(json.loads, self._exchange(hello)), strict=True)
        if len(set(asked)) > 1:
            raise MismatchError(f"SHOAL_TRANSPORT is {contrast(asked)}. Set the same everywhere.")
        self._processes = [Process(*identity) for identity in identities]
        self._one_machine = all(process.is_visible for process in self._processes)

    @property
    def address(self) -> str | None:
        """Where Gloo should listen; None leaves that to torch."""
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
        return LOOPBACK if self._one_machine and not chosen else None

    def share_memory(self) -> tuple[Group, Lane] | None:
        """The shared-memory group and its lane; or None, on every rank, if Gloo must do it all."""
        wanted = self._transport == "shm" or (self._transport == "auto" and self._one_machine)
        if self._size == 1 or not wanted:
            return None
        try:
            if lacking := [rank for rank, kernel in enumerate(self._kernels) if not kernel]:
                raise RegionError(
                    f"the shared-memory kernel is not installed on {name_replicas(lacking)} "
                    "(it needs Linux, and a C compiler when Shoal is installed)"
                )
            (region,) = share_region(self._exchange, self._rank, _kernel.region_bytes(self._size))
            (counters,) = share_region(self._exchange, self._rank, COUNTER_BYTES * self._size)
        except RegionError as error:
            if self._transport == "shm":
                raise ShoalError(
                    f"The 'shm' transport cannot start: {error}. Use 'auto'."
                ) from None
            if self._rank == 0:
                _warn_once(f"shoal: the backend uses only Gloo, which is slower, because {error}.")
            return None
        group = SharedMemoryGroup(self._rank, self._processes, region, self._patience)
        return group, Lane(self._rank, counters)

    def _exchange(self, note: bytes) -> list[bytes]:
        store = dist.PrefixStore(str(next(self._rounds)), self.store)
        return exchange_notes(store, note, self._patience)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
