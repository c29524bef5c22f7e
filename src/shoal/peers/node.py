"""One process's end of the peer store: its snapshots, its server, and its links to the others.

Processes post their servers' addresses in the job's store, and say there when they have finished.
"""

import json
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor

from shoal.base.nests import map_tensors
from shoal.base.timeline import timed
from shoal.cluster.rendezvous import has_exited
from shoal.cluster.secret import sign
from shoal.groups.connect import listening_address
from shoal.groups.group import Group, Origin
from shoal.groups.regions import open_memory
from shoal.peers.arena import SharedFile, Slot
from shoal.peers.snapshots import Part, PeerSnapshot, SnapshotCache
from shoal.peers.wire import Client, NotYet, Refused, Server, Unreachable

_MAX_REQUEST_BYTES = 1 << 16
_MAX_CONNECTIONS = 64  # For each thread. The usual limit on descriptors is 1,024.
_TRIES_TO_MAP = 3


class StoreNode:
    """It refers to no strategy or model, so it can serve on after those are dropped."""

    def __init__(self, workers: Group, timeout: float) -> None:
        self.is_closed = False
        self._workers = workers
        self._timeout = timeout
        origin = workers.origin  # None in a job of one process.
        self._origin = origin and origin._replace(store=origin.store.within("peers"))
        self._may_map = "shm" in workers.transport
        self.snapshots = SnapshotCache(self._may_map)
        self._server: Server | None = None
        self._starting = threading.Lock()
        self._own = threading.local()  # For each thread's clients.
        self._files: dict[int, SharedFile] = {}  # The arenas of other workers on this host.

    @timed("exchange", "reading from a peer")
    def find(
        self, stack: ExitStack, worker: int, what: tuple[int, str, int | None], part: Part
    ) -> Any:
        """That worker's save, by replica, name and version. It holds still until `stack` closes."""
        if self._origin is None or worker == self._workers.rank:
            return stack.enter_context(self.snapshots.pinned(*what)).value(part)
        client = self._client(self._origin, worker)
        is_near = self._may_map and self._origin.processes[worker].is_visible
        # The owner may reuse a slot before we lock it. After a few tries, let it send the bytes.
        for may_map in [True] * _TRIES_TO_MAP * is_near + [False]:
            try:
                kind, *answer = client.ask([*what, may_map, part])
            except Unreachable:
                self._files.pop(worker, None)  # Our mapping would keep all its memory alive.
                raise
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

    def _client(self, origin: Origin, worker: int) -> Client:
        """This thread's. To make room, the connection that has been idle longest is closed."""
        clients: dict[int, Client] = vars(self._own).setdefault("clients", {})
        if (client := clients.pop(worker, None)) is None:
            if (has_died := origin.processes[worker].has_died)():
                raise Unreachable("is gone")
            if not origin.store.check([f"address/{worker}"]):
                raise NotYet("the name is unknown; it has saved nothing")
            host, port = json.loads(origin.store.get(f"address/{worker}"))
            client = Client(host, port, sign(origin.store.key, worker), self._timeout, has_died)
        if len(clients) >= _MAX_CONNECTIONS:
            [*clients.values()][-_MAX_CONNECTIONS].close()
        return clients.setdefault(worker, client)  # The most recently used is last.

    def answer(self, request: Any) -> list[Any]:
        replica, name, version, may_map, part = request
        with self.snapshots.pinned(replica, name, version) as snapshot:
            slot, description = snapshot.slot, snapshot.description.decode()
            if not may_map or slot.file is None:
                return ["value", map_tensors(Tensor.clone, snapshot.value(part))]
            place = self.snapshots.arena.address.decode(), slot.offset, slot.nbytes
            return ["mapped", *place, slot.serial, description, snapshot.sizes]

    def discard(self, name: str) -> None:
        self.snapshots.discard(name)

    def start_serving(self) -> None:
        with self._starting:
            if self._server is not None or self._origin is None:
                return
            store, rank = self._origin.store, self._workers.rank
            host = listening_address(self._origin)
            self._server = Server(self.answer, host, 0, sign(store.key, rank), _MAX_REQUEST_BYTES)
            serve = partial(self._server.serve, until=lambda: self._server is None)
            self._thread = threading.Thread(target=serve, name="shoal-store", daemon=True)
            self._thread.start()
            store.set(f"address/{rank}", json.dumps([host, self._server.port]))
            store.set("in use", "")
            # Unlike `set`, this awaits a reply. So after a later barrier, all find the address.
            store.check(["in use"])

    def close(self, may_wait: bool) -> None:
        """Free the server, sockets and snapshots.

        If it `may_wait`, it first serves on for as long as others train and ask.
        """
        self.is_closed, server = True, self._server
        try:
            if (origin := self._origin) is not None:
                with suppress(RuntimeError):  # The job's store may have gone with its chief.
                    origin.store.set(f"finished/{self._workers.rank}", "")
                    if may_wait and origin.store.check(["in use"]):
                        self._wait_for_the_others(origin)
        finally:
            self._server = self._origin = None  # This stops the server.
            if server is not None:
                self._thread.join(5)
            self.snapshots, self._own, self._files = SnapshotCache(False), threading.local(), {}

    def _wait_for_the_others(self, origin: Origin) -> None:
        server, start = self._server, time.monotonic()
        self._workers.close()  # One that waits for this process in a collective must not hang.
        # The chief stays even with nothing to serve: the job's store may be in its process.
        while (server or self._workers.rank == 0) and unfinished(origin):
            if time.monotonic() > max(start, server.last_request if server else 0) + self._timeout:
                return
            time.sleep(0.05)


def unfinished(origin: Origin) -> list[int]:
    return [
        worker
        for worker, process in enumerate(origin.processes)
        if not process.has_died()
        and not origin.store.check([f"finished/{worker}"])
        and not has_exited(origin.store, worker)  # A death on another host.
    ]
