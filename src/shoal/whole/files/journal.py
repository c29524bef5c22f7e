"""How replicas tell one another what they have done to files, apart from their collectives.

The stretch of a script between two collectives is a *round*. A replica that has entered the next
collective will do nothing more in this round. A thread answers for each replica, so it can be
asked where it is while it computes, sleeps or waits.
"""

import json
import os
import secrets
import selectors
import socket
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shoal.base.errors import ShoalError
from shoal.base.forks import Creator
from shoal.cluster.deadline import Deadline
from shoal.groups.calls import named
from shoal.groups.connect import listening_address
from shoal.groups.group import Group
from shoal.groups.mesh import Mesh

ANY_ROUND = -1  # For what other threads do.
# How long such a thread waits for the writer's: once the writer has left the round, and in all.
_THREAD_LAG_SECONDS, _THREAD_SECONDS = 2.0, 30.0
_PARKED_SECONDS = 1.0
_MOST_POLLS = 8
_LONGEST_MESSAGE = 1 << 30  # One may hold all that a program has printed.
_COLLECTIVES = "torch.distributed.distributed_c10d", "shoal.groups."


class JournalEntry(NamedTuple):
    """Something that a writer has done."""

    key: str  # The call's site, action and name, which are alike on every replica.
    round: int
    path: str
    is_change: bool = False
    errno: int = 0
    source: str = ""  # Of a renaming.
    version: str = ""  # Of a read: the last change that the writer asked for.
    outcome: Any = None  # Of a program.


class _Whereabouts(NamedTuple):
    round: int = -1
    starved: list[int] | None = None  # The writer that it waits for, and its count of that one's.
    parked_for: float = 0.0


class Journal:
    """Every replica makes one, at the same point."""

    def __init__(self, group: Group) -> None:
        assert group.origin is not None
        self.group, self.rank = group, group.rank
        self.neighbours = [r for r, each in enumerate(group.origin.processes) if each.is_visible]
        self.disks: dict[int, list[int]] = {}  # The replicas that share each device.
        self.gone: set[int] = set()
        self.on_change: Callable[[int, JournalEntry], None] = lambda writer, entry: None
        self._entries = defaultdict[tuple[int, int], dict[str, deque[JournalEntry]]](dict)
        self._places = defaultdict[int, _Whereabouts](_Whereabouts)
        self._sightings: dict[tuple[int, str], bool] = {}
        self._own_folders: set[str] = set()  # Where a thread has waited for the writer in vain.
        self._counts = Counter[int]()  # Of entries and holds, by their writer.
        self._holds: dict[int, str] = {}  # The change with which each writer waits for readers.
        self._sites = defaultdict[int, set[int]](set)  # Those that each replica has come to.
        self._starved: list[int] | None = None
        self._parked_at: tuple[int, float] | None = None
        self._deadline = Deadline(group.rank, group.members, group.timeout)
        self._news, self._sending = threading.Condition(), threading.Lock()
        self._creator, self._script = Creator(), threading.current_thread()
        meet = partial(group.all_gather_bytes, named("the first `distribute`"))
        host, key = listening_address(group.origin), group.origin.store.key
        self._peers = Mesh(self.rank, host, key, meet, group.timeout).detach()
        for peer in self._peers.values():
            peer.settimeout(group.timeout)
        self._thread = threading.Thread(target=self._listen, name="shoal-files", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._creator.is_running:
            for peer in self._peers.values():
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
            self._thread.join(self.group.timeout)
        for peer in self._peers.values():
            peer.close()

    def publish(self, entry: JournalEntry) -> None:
        with self._news:
            self._counts[self.rank] += 1
        self._send(range(self.rank + 1, self.group.size), "entry", *entry)

    def find(self, writer: int, wanted: JournalEntry) -> JournalEntry | None:
        """The writer's entry for the same call, or None once it is clear that none will come."""
        polled = wanted.path, os.path.dirname(wanted.path)

        def missing() -> list[int]:
            entries = self._entries[writer, wanted.round]
            if entries.get(wanted.key) or self._has_been_there(writer, wanted):
                return []
            self._starved = [writer, self._counts[writer]]
            # A writer that keeps looking for this very file is waiting for this replica to make it.
            looks = (each[0] for each in entries.values() if len(each) >= _MOST_POLLS)
            is_awaited = any(not look.is_change and look.path in polled for look in looks)
            return [] if is_awaited or self._has_left(writer, wanted.round) else [writer]

        with self._news:
            try:
                self._wait(wanted.path, missing)
            finally:
                self._starved = None
            found = self._entries[writer, wanted.round].get(wanted.key)
            return found.popleft() if found else None

    def _has_been_there(self, writer: int, wanted: JournalEntry) -> bool:
        """Whether the writer ran the same line on another path, and now waits further on."""
        if self._holds.get(writer, wanted.key) != wanted.key:
            site = wanted.key.split()[0]
            for key, entries in self._entries[writer, wanted.round].items():
                if entries and key.split()[0] == site:
                    entries.popleft()
                    return True
        return False

    def find_for_thread(self, writer: int, wanted: JournalEntry) -> JournalEntry | None:
        """Threads keep no order, so one entry answers for every such call, and waits are brief."""
        round, folder = self.group.rounds(), os.path.dirname(wanted.path)
        end = time.monotonic() + _THREAD_SECONDS * (folder not in self._own_folders)

        def missing() -> list[int]:
            nonlocal end
            if self._has_left(writer, round):
                end = min(end, time.monotonic() + _THREAD_LAG_SECONDS * (writer not in self.gone))
            return [writer] * (wanted.key not in entries and time.monotonic() < end)

        with self._news:
            entries = self._entries[writer, ANY_ROUND]
            self._wait(wanted.path, missing)
            if wanted.key in entries:
                return entries[wanted.key][0]
        self._own_folders.add(folder)
        return None

    def is_common(self, site: int) -> bool:
        """Whether all replicas come to this place in the script. Only the chief waits to know."""
        if self.rank and site not in self._sites[self.rank]:
            self._sites[self.rank].add(site)
            self._send([0], "site", site)
        if self.rank or all(site in self._sites[rank] for rank in self._peers):
            return True
        here = JournalEntry(f"{site} meet", self.group.rounds(is_exact=True), "a distributed model")
        self.await_readers(self._peers, here)
        return all(site in self._sites[rank] for rank in self._peers)

    def await_readers(self, readers: Collection[int], change: JournalEntry) -> None:
        """Wait until each has caught up with this writer, or has left the round."""

        def is_behind(rank: int) -> bool:
            has_caught_up = self._places[rank][:2] == (change.round, [self.rank, sent])
            return not (has_caught_up or self._has_left(rank, change.round))

        with self._news:
            sent = self._counts[self.rank] = self._counts[self.rank] + 1
            self._send(range(self.rank + 1, self.group.size), "holding", change.key)
            self._wait(change.path, lambda: [*filter(is_behind, readers)])

    def sharers(self, path: str, may_probe: bool = True) -> list[int] | None:
        """The replicas for which `path` is on this one's disk: those that see a file put there."""
        if len(self.neighbours) == self.group.size:
            return self.neighbours
        folder = next(each for each in Path(path).parents if os.path.isdir(each))
        device = folder.stat().st_dev
        if device not in self.disks and may_probe:
            marker = folder / f".shoal-{secrets.token_hex(8)}"
            try:
                marker.touch()
            except OSError:
                return self.neighbours
            try:
                self._probe(str(marker), device)
            finally:
                marker.unlink(missing_ok=True)
        return self.disks.get(device)

    def _probe(self, marker: str, device: int) -> None:
        others = self._peers.keys() - self.neighbours
        self._send(others, "look", marker)
        with self._news:
            seen = self._sightings
            self._wait(marker, lambda: [r for r in others - self.gone if (r, marker) not in seen])
            ranks = sorted([*self.neighbours, *(r for r in others if seen.get((r, marker)))])
            ranks = self.disks.setdefault(device, ranks)
        self._send(ranks, "disk", os.path.dirname(marker), ranks)  # They may outlive this replica.

    def _has_left(self, rank: int, round: int) -> bool:
        place = self._places[rank]
        is_parked = place.round == round and place.parked_for > _PARKED_SECONDS
        return rank in self.gone or place.round > round or is_parked

    def _wait(self, path: str, missing: Callable[[], list[int]]) -> None:
        start, ask_at = time.monotonic(), 0.0003
        while ranks := missing():
            if (waited := time.monotonic() - start) >= ask_at:
                ask_at = waited + min(0.0003 + waited / 4, 0.1)
                self._send(ranks, "where")
                if waited > 1:
                    doing = f"using {path} (for a file of one replica's, use `strategy.alone()`)"
                    try:
                        self._deadline.check(doing, waited, ranks, {})
                    except ShoalError:
                        self.gone.update(ranks)  # Or cleaning up would wait again for each file.
                        raise
            self._news.wait(ask_at - waited)

    def _send(self, ranks: Iterable[int], *message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            for rank in self._peers.keys() & ranks:
                with suppress(OSError):  # The listener sees who has gone.
                    self._peers[rank].sendall(line, socket.MSG_NOSIGNAL)

    # ---- The listening thread ----

    def _listen(self) -> None:
        unread = {rank: bytearray() for rank in self._peers}
        with selectors.DefaultSelector() as selector:
            for rank, peer in self._peers.items():
                selector.register(peer, selectors.EVENT_READ, rank)
            while selector.get_map():
                for key, _ in selector.select():
                    rank, data = key.data, b""
                    with suppress(OSError):
                        data = self._peers[rank].recv(1 << 16)
                    if len(unread[rank]) + len(data) > _LONGEST_MESSAGE:
                        self._peers[rank].shutdown(socket.SHUT_RDWR)
                        unread[rank], data = bytearray(), b""
                    unread[rank] += data
                    if data and b"\n" not in data:
                        continue
                    *lines, unread[rank] = unread[rank].split(b"\n")
                    with self._news:
                        for line in lines:
                            self._receive(rank, *json.loads(line))
                        if not data:
                            selector.unregister(key.fileobj)
                            self.gone.add(rank)
                        self._news.notify_all()

    def _receive(self, rank: int, kind: str, *fields: Any) -> None:
        if kind == "entry":
            entry, now = JournalEntry(*fields), self.group.rounds()
            for past in [each for each in self._entries if ANY_ROUND < each[1] < now]:
                del self._entries[past]
            self._entries[rank, entry.round].setdefault(entry.key, deque()).append(entry)
            self._counts[rank] += 1
            self._holds.pop(rank, None)
            if entry.is_change:
                self.on_change(rank, entry)
        elif kind == "holding":
            self._counts[rank] += 1
            self._holds[rank] = fields[0]
        elif kind == "site":
            self._sites[rank].add(fields[0])
        elif kind == "where":
            self._send([rank], "here", self.group.rounds(), self._starved, self._parked_for())
        elif kind == "here":
            self._places[rank] = _Whereabouts(*fields)
        elif kind == "look":
            self._send([rank], "seen", fields[0], os.path.lexists(fields[0]))
        elif kind == "seen":
            self._sightings[rank, fields[0]] = fields[1]
        elif kind == "disk":
            with suppress(OSError):
                self.disks.setdefault(os.stat(fields[0]).st_dev, fields[1])

    def _parked_for(self) -> float:
        """How long the script has been over, or in a collective that no round counts: one of
        torch's, or another strategy's."""
        frame = sys._current_frames().get(self._script.ident or 0)
        stack = traceback.walk_stack(frame) if frame else ()
        modules = (str(each.f_globals.get("__name__")) for each, _ in stack)
        if self._script.is_alive() and not any(name.startswith(_COLLECTIVES) for name in modules):
            self._parked_at = None
            return 0.0
        now, progress = time.monotonic(), self._counts[self.rank] + self.group.rounds()
        if self._parked_at is None or self._parked_at[0] != progress:
            self._parked_at = progress, now
        return now - self._parked_at[1]
