"""A worker's side of the parameter servers."""

import atexit
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal.base import compat
from shoal.base.errors import ReplicaLostError, ShoalError
from shoal.base.timeline import timed
from shoal.cluster.addresses import split_address
from shoal.groups.group import Group
from shoal.peers.wire import Client, Refused, Unreachable

PLACEMENTS = ("round_robin", "by_size")


@dataclass(eq=False)
class Remote:
    """A value on the `ps` task `task`, and the version of it that `cache` holds."""

    key: int
    task: int
    cache: Tensor
    version: int = 0

    def __post_init__(self) -> None:
        self.clean = compat.version(self.cache)

    @property
    def is_edited(self) -> bool:
        """Whether something other than a pull has changed the cache."""
        return compat.version(self.cache) != self.clean


class Servers:
    def __init__(
        self, addresses: Sequence[str], key: bytes, workers: Group, timeout: float, placement: str
    ) -> None:
        self.worker = workers.rank
        self.timeout = timeout
        self._addresses = addresses
        self._by_size = placement == "by_size"
        self._loads = [0] * len(addresses)
        self._keys = itertools.count()
        self._lock = threading.Lock()  # The process's replicas share the connections.
        self._clients = [
            Client(*split_address(a), key, timeout, is_starting=True) for a in addresses
        ]
        self.ask_all("open")
        atexit.register(self._finish, os.getpid())

    def __len__(self) -> int:
        return len(self._clients)

    def place(self, tensors: Iterable[Tensor]) -> list[Remote]:
        """Give each tensor a home. Every worker calls this, and the first sends the values."""
        remotes = []
        for tensor in tensors:
            key = next(self._keys)
            task = self._loads.index(min(self._loads)) if self._by_size else key % len(self)
            self._loads[task] += tensor.nbytes
            remotes.append(Remote(key, task, tensor))
        if self.worker == 0:
            values = by_task(remotes, [remote.cache for remote in remotes])
            self.ask("create", {task: {"values": each} for task, each in values.items()})
        return remotes

    def write(self, remotes: Sequence[Remote], values: Sequence[Tensor], method: str) -> None:
        requests = by_task(remotes, values).items()
        self.ask("write", {task: {"values": each, "method": method} for task, each in requests})

    def send_edits(self, remotes: Sequence[Remote]) -> None:
        """Replace on the servers whatever this worker has loaded or edited."""
        if edited := [remote for remote in remotes if remote.is_edited]:
            self.write(edited, [remote.cache for remote in edited], "copy_")

    def pull(self, remotes: Sequence[Remote]) -> None:
        versions = by_task(remotes, [remote.version for remote in remotes])
        refresh(remotes, self.ask("pull", {task: {"versions": v} for task, v in versions.items()}))

    def rest(self) -> None:
        """This worker is about to wait for the others, so `max_staleness` must not wait for it."""
        self.ask_all("rest", worker=self.worker)

    def ask_all(self, op: str, **arguments: Any) -> dict[int, Any]:
        return self.ask(op, dict.fromkeys(range(len(self)), arguments))

    @timed("exchange", "the parameter servers")
    def ask(self, op: str, arguments: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        """Send each task its request, and then collect the replies, so that they work at once."""
        replies = {}
        with self._lock:
            try:
                for task, its_arguments in arguments.items():
                    self._clients[task].send({"op": op, **its_arguments})
                for task in arguments:
                    replies[task] = self._clients[task].receive()
            except (Refused, Unreachable) as error:
                who = f"The parameter server ps {task} ({self._addresses[task]})"
                if isinstance(error, Refused):
                    raise ShoalError(f"{who} refused a request to {op}: {error}.") from None
                raise ReplicaLostError(f"{who} {error}.") from None
        return replies

    def finish(self) -> None:
        """Tell the servers that this worker is done. They exit when all are."""
        atexit.unregister(self._finish)
        for task in range(len(self)):
            with suppress(ShoalError):
                self.ask("finish", {task: {"worker": self.worker}})

    def _finish(self, pid: int) -> None:
        if os.getpid() == pid and not hasattr(sys, "last_value"):
            self.finish()


def by_task(remotes: Sequence[Remote], values: Iterable[Any]) -> dict[int, dict[int, Any]]:
    grouped: dict[int, dict[int, Any]] = {}
    for remote, value in zip(remotes, values, strict=True):
        grouped.setdefault(remote.task, {})[remote.key] = value
    return grouped


@torch.no_grad()
def refresh(remotes: Sequence[Remote], replies: Mapping[int, Mapping[int, Any]]) -> None:
    for remote in remotes:
        remote.version, rows, values = replies[remote.task][remote.key]
        if rows is not None:
            remote.cache[rows] = values.to(remote.cache.device)
        elif values is not None:
            remote.cache.copy_(values)
        remote.clean = compat.version(remote.cache)
