"""A worker's side of the parameter servers: its connections, and the variables that they serve."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import MismatchError, ReplicaLostError, ShoalError
from shoal.base.forks import Creator
from shoal.base.refusals import refuse
from shoal.base.timeline import timed
from shoal.cluster.addresses import (
    LOOPBACK,
    address_to_serve,
    gloo_interface,
    is_address,
    is_loopback,
    join_address,
    leads_to_loopback,
    split_address,
)
from shoal.cluster.secret import REPAIR, find_secret, sign
from shoal.cluster.spec import ClusterSpec, Task, hosts_of
from shoal.peers.wire import Client, Refused, Stranger, Unreachable
from shoal.replicas.tensor_like import Component
from shoal.replicas.variables import MirroredVariable
from shoal.tensors.digests import bytes_of, digest

_OVERWRITES = (
    "This worker edits its weights at every step. An edit replaces the servers' weights, and so "
    "discards what other workers have pushed meanwhile. Move the edit into an optimizer, or pass "
    "`synchronous=True` to `ParameterServerStrategy`."
)


@dataclass(eq=False)
class Remote:
    """A value on the `ps` task `task`, and the version of it that the local `tensor` holds."""

    key: int
    task: int
    tensor: Tensor
    version: int = 0
    refreshes: int = 0
    edited_at: int | None = None  # The `refreshes` before its latest edit.
    _row_sums: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.note_cache()

    @property
    def cache(self) -> Tensor:
        return self.tensor.detach()  # Taken anew, since the user may assign to `.data`.

    def note_cache(self, rows: Tensor | None = None) -> None:
        """Take the cache, or these rows, to be what the server holds.

        Only a checksum shows an edit through `.data`. A table that changes by rows has one for each
        row, since to read it all would cost far more than a sparse step does.
        """
        self._noted_marks = self._marks()
        if rows is None:
            self._digest, self._row_sums = digest(self.cache), None
        elif self._row_sums is None:
            self._row_sums = _sum_rows(self.cache)
        else:
            self._row_sums[rows.numpy()] = _sum_rows(self.cache[rows])

    def _marks(self) -> tuple[int, int]:
        """They change at an ordinary edit, and at an assignment to `.data`."""
        return compat.version(self.tensor), 0 if self.tensor.is_sparse else self.tensor.data_ptr()

    def is_edited(self, gradient: Tensor | None = None) -> bool:
        """With a sparse `gradient`, only in its rows. The others can wait until they are used."""
        if self._marks() != self._noted_marks:
            return True
        if self._row_sums is None:
            return self._digest != digest(self.cache)
        if gradient is None or not gradient.is_sparse:
            return not np.array_equal(self._row_sums, _sum_rows(self.cache))
        rows = gradient.coalesce().indices()[0].cpu()
        return not np.array_equal(self._row_sums[rows.numpy()], _sum_rows(self.cache[rows]))


def _sum_rows(table: Tensor) -> np.ndarray:
    """For each row, the sum of its bytes, each times a random number that goes by its place."""
    width = math.prod(table.shape[1:]) * table.itemsize
    data = np.from_dlpack(bytes_of(table.cpu())).reshape(len(table), width)
    return np.asarray(np.einsum("ij,j->i", data, _multipliers(width)))


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


@dataclass(eq=False, repr=False)
class Servers:
    """The connections of the worker numbered `worker` to every `ps` task."""

    cluster: ClusterSpec
    job: bytes  # The same in all of this job's workers, and new at each start.
    worker: int
    timeout: float
    placement: str
    is_asynchronous: bool

    def __post_init__(self) -> None:
        self.addresses = server_addresses(self.cluster)
        self.tasks = range(len(self.addresses))
        self._loads = [0] * len(self.tasks)
        self._keys = itertools.count()
        self._creator = Creator()
        self._lock = threading.Lock()  # Any thread may read a variable.
        places = (server_place(self.cluster, task, is_own=False) for task in self.tasks)
        self._clients = [
            Client(*place, key, self.timeout, is_starting=True, job=self.job)
            for place, key in zip(places, server_keys(self.cluster), strict=True)
        ]
        self.ask("open", {task: {} for task in self.tasks})

    def place(self, tensors: Iterable[Tensor]) -> list[Remote]:
        """Give each tensor a home. Every worker calls this, and the first sends the values."""
        remotes = []
        for tensor in tensors:
            key = next(self._keys)
            lightest = self._loads.index(min(self._loads))
            task = lightest if self.placement == "by_size" else key % len(self.tasks)
            self._loads[task] += tensor.nbytes
            remotes.append(Remote(key, task, tensor))
        if self.worker == 0:
            self.ask("create", by_task(remotes, values=[remote.cache for remote in remotes]))
        return remotes

    def empty_variable(self) -> "ServerVariable":
        variable = object.__new__(ServerVariable)
        variable._servers = self
        return variable

    def write(self, remotes: Sequence[Remote], values: Sequence[Tensor], method: str) -> None:
        self.ask("write", by_task(remotes, values=values), method=method)

    def send_edits(
        self,
        remotes: Sequence[Remote],
        gradients: Sequence[Tensor | None] = (),
        is_racing: bool = False,
    ) -> None:
        """Replace on the servers whatever this worker has loaded or edited.

        `gradients` are those that it is about to push. It `is_racing` if others may have pushed
        since it last pulled.
        """
        pairs = itertools.zip_longest(remotes, gradients)
        if edited := [remote for remote, gradient in pairs if remote.is_edited(gradient)]:
            for remote in edited:
                remote.edited_at, last = remote.refreshes, remote.edited_at
                if is_racing and last == remote.refreshes - 1:
                    refuse("overwritten_updates", _OVERWRITES)
            self.write(edited, [remote.cache for remote in edited], "copy_")

    def pull(self, remotes: Sequence[Remote]) -> None:
        refresh(remotes, self.ask("pull", by_task(remotes, versions=[r.version for r in remotes])))

    def mark_idle(self) -> None:
        """This worker is about to wait for the others, so `max_staleness` must not wait for it."""
        self.ask("mark_idle", {task: {"worker": self.worker} for task in self.tasks})

    @timed("exchange", "the parameter servers")
    def ask(
        self, op: str, arguments: Mapping[int, Mapping[str, Any]], **common: Any
    ) -> dict[int, Any]:
        """Send each task its own `arguments` and the `common` ones. Returns the replies by task.

        All requests go out before any reply is read, so that the tasks work at once.
        """
        self._creator.require("the parameter servers")
        if not self._clients:
            raise RuntimeError("The strategy is closed, so its parameter servers are out of reach.")
        replies = {}
        with self._lock:
            try:
                for task, its_arguments in arguments.items():
                    self._clients[task].send({"op": op, **common, **its_arguments})
                for task in arguments:
                    replies[task] = self._clients[task].receive()
            except (Refused, Unreachable) as error:
                who = f"The parameter server ps {task} ({self.addresses[task]})"
                if isinstance(error, Stranger):
                    raise MismatchError(
                        f"{who} was started for another cluster, or with another secret. Give "
                        f"every task the same list of workers, and each job its own ports. {REPAIR}"
                    ) from None
                if isinstance(error, Refused):
                    raise ShoalError(f"{who} refused a request to {op}: {error}.") from None
                raise ReplicaLostError(f"{who} {error}.") from None
        return replies

    def close(self, has_failed: bool) -> None:
        """Hang up. A worker that has not failed says that it is done: servers exit when all are."""
        for task in range(0 if has_failed else len(self._clients)):
            with suppress(ShoalError):
                self.ask("finish", {task: {}}, worker=self.worker)
        while self._clients:
            self._clients.pop().close()


def server_addresses(cluster: ClusterSpec) -> list[str]:
    """Where the `ps` tasks listen: on loopback, if all tasks name the same host."""
    hosts = hosts_of(cluster)
    if len(hosts) > 1 or any(map(is_loopback, hosts)):
        return list(cluster["ps"])
    return [join_address(LOOPBACK, split_address(address)[1]) for address in cluster["ps"]]


def server_keys(cluster: ClusterSpec) -> list[bytes]:
    """The key to each `ps` task. A user's jobs may share a secret, but not their workers' ports."""
    key = sign(find_secret(), "ps", *(cluster[job][index] for job, index in cluster.workers))
    return [sign(key, task) for task in range(len(cluster["ps"]))]


def server_place(cluster: ClusterSpec, task: int, is_own: bool) -> tuple[str, int]:
    """Where that `ps` task listens. On its own host, its name may lead elsewhere."""
    host, port = split_address(server_addresses(cluster)[task])
    if not is_address(host) and (is_own or leads_to_loopback(host)):
        host = address_to_serve(host, gloo_interface(), hosts_of(cluster))
    return host, port


def by_task(remotes: Sequence[Remote], **columns: Iterable[Any]) -> dict[int, dict[str, Any]]:
    """Split columns, of one item a remote, into each task's {column: {remote's key: item}}."""
    requests: dict[int, dict[str, Any]] = {r.task: {name: {} for name in columns} for r in remotes}
    for name, items in columns.items():
        for remote, item in zip(remotes, items, strict=True):
            requests[remote.task][name][remote.key] = item
    return requests


@torch.no_grad()
def refresh(remotes: Sequence[Remote], replies: Mapping[int, Mapping[int, Any]]) -> None:
    """Bring each cache up to date from the reply to a "pull" or "step"."""
    for remote in remotes:
        remote.version, rows, values = replies[remote.task][remote.key]
        if rows is not None:
            remote.cache[rows] = values.to(remote.cache.device)
        elif values is not None:
            remote.cache.copy_(values)
        remote.refreshes += 1
        if values is not None:
            remote.note_cache(rows)


@final
class ServerVariable(MirroredVariable):
    """It lives on the `ps` task `task`. Its one component is a cache, which each read refreshes.

    Asynchronous workers' writes are applied as they arrive. Synchronous ones are aggregated first.
    """

    _servers: Servers
    _remote: Remote

    @property
    def task(self) -> tuple[str, int]:
        return Task("ps", self._remote.task)

    def load_components(self, values: Sequence[Tensor]) -> None:
        self._write_all("copy_", values[0])

    def _initialize(self) -> None:
        super()._initialize()
        (self._remote,) = self._servers.place([self._parts[0].detach()])
        self._worker.group.barrier()  # Nobody reads it before the chief has sent it.

    def _local_results(self) -> Sequence[Tensor]:
        parts = super()._local_results()
        self._servers.pull([self._remote])
        return parts

    def _write(self, method: str, value: Any) -> None:
        if self._servers.is_asynchronous or self._worker.size == 1:
            return self._write_all(method, value)
        super()._write(method, value)

    def _write_all(self, method: str, value: Any) -> None:
        workers, value = self._worker.group, self._one_value(value)
        if self._servers.is_asynchronous:
            return self._servers.write([self._remote], [value], method)
        workers.barrier()  # Everyone has read the old value.
        if workers.rank == 0:
            self._servers.write([self._remote], [value], method)
        workers.barrier()

    @contextmanager
    def _updating(self) -> Iterator[list[Component]]:
        before = self._local_results()[0].detach().clone()
        yield [scratch := Component(before.clone(), False)]
        self._write_all("add_", scratch - before)  # So that others' writes meanwhile are kept.
