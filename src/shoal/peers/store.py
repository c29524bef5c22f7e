"""The peer store: a replica saves tensors, and the others read them without its help."""

import fcntl
import operator
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, final

import torch
from torch import Tensor

from shoal.base import environment
from shoal.base.errors import StoreError
from shoal.base.nests import map_tensors
from shoal.base.timeline import timed
from shoal.groups.group import Group, describe, named
from shoal.peers.directory import Directory
from shoal.peers.snapshots import NotYet, Part, PeerSnapshot, Slot, SnapshotCache
from shoal.peers.wire import Client, Refused, Server, Unreachable, key_of

_MAX_REQUEST_BYTES = 1 << 16
_MAPPED_PER_NAME = 4


class OwnerLost(StoreError):
    """The replica that was asked is dead."""


def agree_on_key(workers: Group) -> bytes:
    """What requests between processes must carry: from `SHOAL_SECRET`, or else the chief's draw."""
    secret, call = environment.secret(), named("creating the strategy")
    drawn = workers.all_gather_bytes(call, b"" if secret else secrets.token_bytes(32))
    return key_of(secret) if secret else drawn[0]


class _Connections(threading.local):
    """Each thread's sockets to peers, and the memory of theirs that it has mapped."""

    def __init__(self) -> None:
        self.clients: dict[int, Client] = {}
        self.slots: dict[tuple[int, str], Callable[[int, bytes], Slot]]  # By replica and name.
        self.slots = defaultdict(lambda: lru_cache(_MAPPED_PER_NAME)(Slot))


@final
class PeerStore:
    """Named, versioned snapshots of tensors. None of its methods is a collective.

    Attributes:
        keep: How many versions of each name are kept: the highest ones.
    """

    def __init__(self, workers: Group, timeout: float, owners: Callable[[], Sequence[int]]) -> None:
        self.keep = 3
        self.timeout = timeout
        self._workers = workers
        self._directory = None if workers.origin is None else Directory(workers.origin)
        self._key = agree_on_key(workers)
        self._owners = owners  # The replicas whose code is running.
        self._worker_of = {r: w for w, replicas in enumerate(workers.members) for r in replicas}
        self._may_map = "shm" in workers.transport
        self._snapshots = SnapshotCache()
        self._server: Server | None = None
        self._starting = threading.Lock()
        self._connections = _Connections()
        self._is_closed = False

    @timed("exchange", "publishing to peers")
    def save(self, name: str, tensor: Any, version: int | None = None) -> None:
        """Keep a snapshot of a tensor, or of a container of them. With no `version`, overwrite."""
        version = self._checked(name, version)
        if self.keep < 1:
            raise ValueError(f"`store.keep` must be at least 1, not {self.keep}.")
        value = tensor.read_value() if hasattr(tensor, "read_value") else tensor
        for replica in self._owners():
            self._snapshots.save(replica, name, value, version, self.keep)
        self._start()

    def request(
        self,
        replica: int,
        name: str,
        version: int | None = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        wait: float = 0,
    ) -> Any:
        """A copy, on the CPU, of what `replica` saved; with no `version`, of its newest save.

        It waits up to `wait` seconds for a name or version that is not saved yet. Raises
        `StoreError` if there is none, it has another `shape` or `dtype`, or its owner is dead.
        """
        with self.borrow(replica, name, version, wait) as value:
            if shape is not None or dtype is not None:
                _require_form(f"Replica {replica}'s {name!r}", value, shape, dtype)
            return map_tensors(Tensor.clone, value)

    @contextmanager
    def borrow(
        self,
        replica: int,
        name: str,
        version: int | None = None,
        wait: float = 0,
        part: Part = None,
    ) -> Iterator[Any]:
        """The saved value itself, which holds still until the block ends. Do not write to it."""
        version = self._checked(name, version)
        if replica not in self._worker_of:
            raise ValueError(
                f"`replica` must be from 0 to {len(self._worker_of) - 1}, not {replica}."
            )
        what = repr(name) + ("" if version is None else f" version {version}")
        problem = f"Replica {replica} cannot give {what}"
        start = time.monotonic()
        with ExitStack() as stack:
            while True:
                try:
                    value = self._find(stack, replica, name, version, part)
                    break
                except Refused as error:
                    waited = time.monotonic() - start
                    if not isinstance(error, NotYet) or waited >= wait:
                        raise StoreError(f"{problem}: {error}.") from None
                    time.sleep(min(0.05, 0.001 + waited / 10))
                except Unreachable as error:
                    raise OwnerLost(f"{problem}: it {error} (dead).") from None
            yield value

    @timed("exchange", "reading from a peer")
    def _find(
        self, stack: ExitStack, replica: int, name: str, version: int | None, part: Part
    ) -> Any:
        worker = self._worker_of[replica]
        if worker == self._workers.rank:
            return stack.enter_context(self._snapshots.pinned(replica, name, version)).value(part)
        assert self._directory is not None
        owner, clients = self._directory.processes[worker], self._connections.clients
        if worker not in clients:
            if owner.has_died():
                raise Unreachable("is gone")
            if (address := self._directory.address_of(worker)) is None:
                raise NotYet("the name is unknown; it has saved nothing")
            clients[worker] = Client(*address, self._key, self.timeout)

        # The owner may reuse a slot before we lock it. After a few tries, let it send the bytes.
        for may_map in [True] * 3 * (self._may_map and owner.is_visible) + [False]:
            kind, *answer = clients[worker].ask([replica, name, version, may_map, part])
            if kind == "not yet":
                raise NotYet(*answer)
            if kind == "value":
                return answer[0]
            address, nbytes, serial, description, sizes = answer
            with suppress(OSError), ExitStack() as attempt:
                slot = self._connections.slots[replica, name](nbytes, address.encode())
                attempt.enter_context(slot.locked(fcntl.LOCK_SH))
                if slot.serial == serial:
                    stack.push(attempt.pop_all())
                    return PeerSnapshot(slot, description.encode(), sizes).value(part)
        raise Refused("its answer makes no sense")

    def _answer(self, request: Any) -> list[Any]:
        replica, name, version, may_map, part = request
        try:
            with self._snapshots.pinned(replica, name, version) as snapshot:
                slot, description = snapshot.slot, snapshot.description.decode()
                if not may_map or slot.address is None:
                    return ["value", map_tensors(Tensor.clone, snapshot.value(part))]
                address, nbytes = slot.address.decode(), len(slot.memory)
                return ["mapped", address, nbytes, slot.serial, description, snapshot.sizes]
        except NotYet as error:
            return ["not yet", str(error)]

    def _start(self) -> None:
        with self._starting:
            if self._server is None and self._directory is not None:
                host = self._directory.own_host()
                self._server = Server(self._answer, host, 0, self._key, _MAX_REQUEST_BYTES)
                serve = partial(self._server.serve, until=lambda: self._server is None)
                self._thread = threading.Thread(target=serve, name="shoal-store", daemon=True)
                self._thread.start()
                self._directory.post(host, self._server.port)

    def close(self, has_failed: bool) -> None:
        """Free the server, sockets and snapshots. The strategy calls this, or else the exit does.

        Unless this process has failed, it first serves on for as long as others train and ask.
        """
        self._is_closed, server = True, self._server
        try:
            if self._directory is not None:
                with suppress(RuntimeError):  # The job's store may have gone with its chief.
                    self._directory.finish()
                    if not has_failed and self._directory.is_in_use():
                        self._wait_for_the_others(self._directory)
        finally:
            self._server = self._directory = None  # This stops the server.
            if server is not None:
                self._thread.join(5)
            self._snapshots, self._connections = SnapshotCache(), _Connections()

    def _wait_for_the_others(self, directory: Directory) -> None:
        server, start = self._server, time.monotonic()
        self._workers.close()  # One that waits for this process in a collective must not hang.
        # The chief stays even with nothing to serve: the job's store may be in its process.
        while (server or self._workers.rank == 0) and directory.unfinished():
            if time.monotonic() > max(start, server.last_request if server else 0) + self.timeout:
                return
            time.sleep(0.05)

    def _checked(self, name: object, version: Any) -> int | None:
        """The version as an int: it may be given as a tensor or a variable."""
        if self._is_closed:
            raise RuntimeError("The strategy is closed, and its store with it. Create a new one.")
        if not isinstance(name, str):
            raise TypeError(f"A name in the store is a string, such as 'weights', not {name!r}.")
        try:
            return None if version is None else operator.index(version)
        except TypeError:
            raise TypeError(
                f"A version is a whole number, such as the step, not {version!r}."
            ) from None


def _require_form(what: str, value: Any, shape: Sequence[int] | None, dtype: Any) -> None:
    if not isinstance(value, Tensor):
        raise StoreError(f"{what} is not one tensor, with one shape.")
    found = describe(value.dtype, value.shape)
    expected = describe(dtype or value.dtype, value.shape if shape is None else shape)
    if found != expected:
        raise StoreError(f"{what} has another shape or dtype: it is {found}, not {expected}.")
