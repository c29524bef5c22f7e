"""One process's end of the peer store: its snapshots, its server, and its links to the others."""

import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor

from shoal.base.nests import map_tensors
from shoal.base.timeline import timed
from shoal.groups.group import Group
from shoal.groups.regions import open_memory
from shoal.peers.arena import SharedFile, Slot
from shoal.peers.directory import Directory
from shoal.peers.snapshots import NotYet, Part, PeerSnapshot, SnapshotCache
from shoal.peers.wire import Client, Refused, Server, Unreachable

_MAX_REQUEST_BYTES = 1 << 16
_MAX_CONNECTIONS = 64  # For each thread. The usual limit on descriptors is 1,024.
_TRIES_TO_MAP = 3


class _Clients(threading.local):
    """Each thread's clients, by worker."""

    def __init__(self) -> None:
        self.known: dict[int, Client] = {}
        self.connected: dict[int, Client] = {}  # The most recently used last.

    def use(self, worker: int) -> Client:
        """Its client. To make room, the connection that has been idle longest is closed."""
        self.connected.pop(worker, None)
        if len(self.connected) >= _MAX_CONNECTIONS:
            self.connected.pop(next(iter(self.connected))).close()
        return self.connected.setdefault(worker, self.known[worker])


class StoreNode:
    """It refers to no strategy or model, so it can serve on after those are dropped."""

    def __init__(self, workers: Group, timeout: float) -> None:
        self.is_closed = False
        self._workers = workers
        self._timeout = timeout
        self._directory = None if workers.origin is None else Directory(workers.origin)
        self._may_map = "shm" in workers.transport
        self.snapshots = SnapshotCache(self._may_map)
        self._server: Server | None = None
        self._starting = threading.Lock()
        self._clients = _Clients()
        self._files: dict[int, SharedFile] = {}  # The arenas of other workers on this host.

    @timed("exchange", "reading from a peer")
    def find(
        self,
        stack: ExitStack,
        worker: int,
        replica: int,
        name: str,
        version: int | None,
        part: Part,
    ) -> Any:
        """What `replica`, of that `worker`, saved. It holds still until `stack` is closed."""
        if worker == self._workers.rank:
            return stack.enter_context(self.snapshots.pinned(replica, name, version)).value(part)
        assert self._directory is not None
        owner = self._directory.processes[worker]
        if worker not in self._clients.known:
            if owner.has_died():
                raise Unreachable("is gone")
            if (address := self._directory.address_of(worker)) is None:
                raise NotYet("the name is unknown; it has saved nothing")
            key = self._directory.key_of(worker)
            self._clients.known[worker] = Client(*address, key, self._timeout, owner.has_died)
        client = self._clients.use(worker)

        # The owner may reuse a slot before we lock it. After a few tries, let it send the bytes.
        for may_map in [True] * _TRIES_TO_MAP * (self._may_map and owner.is_visible) + [False]:
            try:
                kind, *answer = client.ask([replica, name, version, may_map, part])
            except Unreachable:
                self._files.pop(worker, None)  # Our mapping would keep all its memory alive.
                raise
            if kind == "not yet":
                raise NotYet(*answer)
            if kind == "value":
                return answer[0]
            arena, offset, nbytes, serial, description, sizes = answer
            with suppress(OSError), ExitStack() as attempt:
                if (file := self._files.get(worker)) is None:
                    file = self._files[worker] = SharedFile(open_memory(arena))
                attempt.enter_context(file.locked(offset, is_exclusive=False))
                if (slot := Slot(nbytes, file, offset)).serial == serial:
                    stack.push(attempt.pop_all())
                    return PeerSnapshot(slot, description.encode(), sizes).value(part)
        raise Refused("its answer makes no sense")

    def answer(self, request: Any) -> list[Any]:
        replica, name, version, may_map, part = request
        try:
            with self.snapshots.pinned(replica, name, version) as snapshot:
                slot, description = snapshot.slot, snapshot.description.decode()
                if not may_map or slot.file is None:
                    return ["value", map_tensors(Tensor.clone, snapshot.value(part))]
                place = self.snapshots.arena.address.decode(), slot.offset, slot.nbytes
                return ["mapped", *place, slot.serial, description, snapshot.sizes]
        except NotYet as error:
            return ["not yet", str(error)]

    def discard(self, name: str) -> None:
        self.snapshots.discard(name)

    def start_serving(self) -> None:
        with self._starting:
            if self._server is None and self._directory is not None:
                host, key = self._directory.own_host(), self._directory.key_of(self._workers.rank)
                self._server = Server(self.answer, host, 0, key, _MAX_REQUEST_BYTES)
                serve = partial(self._server.serve, until=lambda: self._server is None)
                self._thread = threading.Thread(target=serve, name="shoal-store", daemon=True)
                self._thread.start()
                self._directory.post(host, self._server.port)

    def close(self, may_wait: bool) -> None:
        """Free the server, sockets and snapshots.

        If it `may_wait`, it first serves on for as long as others train and ask.
        """
        self.is_closed, server = True, self._server
        try:
            if self._directory is not None:
                with suppress(RuntimeError):  # The job's store may have gone with its chief.
                    self._directory.finish()
                    if may_wait and self._directory.is_in_use():
                        self._wait_for_the_others(self._directory)
        finally:
            self._server = self._directory = None  # This stops the server.
            if server is not None:
                self._thread.join(5)
            self.snapshots, self._clients, self._files = SnapshotCache(False), _Clients(), {}

    def _wait_for_the_others(self, directory: Directory) -> None:
        server, start = self._server, time.monotonic()
        self._workers.close()  # One that waits for this process in a collective must not hang.
        # The chief stays even with nothing to serve: the job's store may be in its process.
        while (server or self._workers.rank == 0) and directory.unfinished():
            if time.monotonic() > max(start, server.last_request if server else 0) + self._timeout:
                return
            time.sleep(0.05)
