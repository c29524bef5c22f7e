"""Saving the last finished step when a replica is lost.

Under synchronous training every replica holds the same weights, so any survivor can write the whole
checkpoint by itself. Each `save` takes a *snapshot*, which is a `Note` of every entry. Replicas
compare the notes' fingerprints in the exchange that `save` makes anyway, and send each other the
few small states that differ, such as a random stream. Nothing more happens unless a wait fails,
or an error ends the script. Then the newest snapshot that is not *torn*, by a later change to what
it only watches, is written.
"""

import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import ne
from typing import Any, final

from shoal.base.errors import name_replicas
from shoal.base.forks import Creator
from shoal.checkpoint import continuity, save
from shoal.checkpoint.agreement import Enclosure
from shoal.checkpoint.background import await_writes
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.format.records import Checkpoint
from shoal.checkpoint.rescue.notes import Note
from shoal.cluster.deadline import Loss, rescue_after, rescuers
from shoal.cluster.mailbox import Mailbox, RescueReport
from shoal.groups.calls import named
from shoal.strategies.local import LocalReplicas

log = logging.getLogger("shoal")

_SHARING = named("Checkpointer.save(), sharing what differs between replicas")
# Weights that take no more in all are copied, and so cannot be torn; but only if that should take
# at most so long, or such a part of a step.
_TINY_BYTES, _CHEAP_SECONDS, _CHEAP_FRACTION = 2 << 20, 0.003, 0.02
_SECONDS_PER_BYTE, _SECONDS_PER_TENSOR = 1e-9, 1e-5  # To copy, with cold caches.
_MOST_SHARED_BYTES = 4 << 20  # From all processes together, in each step.
# Snapshots stop once this many in a row have each taken so long, and such a part of their step.
_COSTLY_STEPS, _COSTLY_SECONDS, _COSTLY_FRACTION = 3, 0.01, 0.1


@dataclass
class _Snapshot:
    step: int
    notes: list[Note]
    updates: tuple[int, int]  # How many optimizer steps had been offered, and had begun.
    is_compared: bool = False  # Whether every replica has reached this `save`.
    obstacle: str = ""  # Why it cannot be written.
    differing: dict[str, list[bytes]] = field(default_factory=dict)  # Each process's, by entry.


@final
class Rescue:
    """Every process calls `taking_snapshot` in each `save`, and `rescue` when the job fails."""

    def __init__(
        self,
        entries: Sequence[Entry],
        local: LocalReplicas,
        folder: Folder,
        lack: Callable[[], str],
    ) -> None:
        self._lack = lack  # It says what has changed that no entry holds, if anything.
        self._entries, self._local, self._folder = entries, local, folder
        self._obstacle = _lasting_obstacle(entries, local)
        self._snapshots: list[_Snapshot] = []  # The newest first. Two only during the exchange.
        self._are_alike = False  # Whether replicas held the same states at the last exchange.
        self._have_differed = False  # In more than their random streams, at any exchange.
        self._may_prune = False
        self._contested_step: int | None = None  # The last at which it took over from another.
        self._copying_seconds: float | None = None  # For the weights. Unknown until a snapshot.
        self._costly_steps, self._costliest = 0, ""
        self._ended_at = time.monotonic()
        self._lock = threading.Lock()  # Several threads may each lose a connection.
        self._mailbox, self._creator = Mailbox.of_launcher(), Creator()
        if self._mailbox is not None:
            arguments = self._mailbox, local.workers.rank, self._creator
            weakref.finalize(self, _withdraw, *arguments).atexit = False

    @property
    def is_possible(self) -> bool:
        """All processes give the same answer."""
        return not self._obstacle

    @contextmanager
    def taking_snapshot(
        self, step: int, is_resumed_from: bool, is_whole: bool
    ) -> Iterator[Enclosure]:
        """Meanwhile all processes are to exchange what this gives.

        Unless the step `is_whole`, as it is not in mid-accumulation, the last snapshot is kept.
        """
        self._may_prune = is_resumed_from  # Otherwise its steps may have been chosen, as the best.
        if self not in rescuers:
            self._contested_step = step if rescuers else None
            rescuers.clear()
            rescuers.add(self)
            self._tell(self._failure(self._obstacle) if self._obstacle else RescueReport(True))
        if self._obstacle or not is_whole:
            yield Enclosure()
            return
        snapshot = self._take(step)
        if step == self._contested_step:
            snapshot.obstacle = "another checkpointer saves other objects in between"
        fingerprints = [number for note in snapshot.notes for number in note.fingerprint]
        small_bytes = [note.small_bytes for note in snapshot.notes]
        # A replica may die before it gets here. If it never had a state of its own, none is lost.
        earlier = self._snapshots
        if self._are_alike and not self._have_differed:
            self._snapshots = [snapshot, *earlier]

        def confirm(everyone: list[Any]) -> None:
            nonlocal earlier
            self._snapshots = earlier
            if None not in everyone:
                self._compare(snapshot, *zip(*everyone, strict=True))
                earlier = [snapshot]

        try:
            mine = [fingerprints, small_bytes, snapshot.obstacle, self._costly_steps]
            yield Enclosure(mine, confirm)
        finally:
            self._snapshots = earlier

    def spoil(self, step: int, obstacle: str) -> None:
        for snapshot in self._snapshots:
            snapshot.obstacle = snapshot.obstacle or obstacle * (snapshot.step == step)

    def stand_down(self) -> None:
        """The job's state is on the disk, or is not this checkpointer's to save any more."""
        self._snapshots = []
        if self in rescuers:
            rescuers.discard(self)
            self._tell(RescueReport())

    def rescue(self, loss: Loss) -> None:
        """Write the newest snapshot that can be, and say how that went. This raises nothing."""
        if not self._creator.is_running:  # A forked child, such as a loader's worker, has failed.
            return
        with self._lock:
            if self not in rescuers:
                return
            self._tell(RescueReport(is_writing=True))
            try:
                report = self._write_newest(loss)
            except Exception as error:  # The loss of the replica is the error to raise.
                report = self._failure(str(error).rstrip("."))
            rescuers.discard(self)
            if report.step >= 0:
                continuity.note_saved(str(self._folder.path), report.step, self._local.workers.rank)
            self._tell(report)
            if self._mailbox is None and report.text:
                log.warning("shoal: %s", report.text)

    # ---- In each step ----

    def _take(self, step: int) -> _Snapshot:
        if self._copying_seconds is None:
            self._copying_seconds = math.inf
            self._take(step)  # Only to measure the weights.
        step_seconds = time.monotonic() - self._ended_at
        copies_weights = self._copying_seconds <= max(
            _CHEAP_SECONDS, _CHEAP_FRACTION * step_seconds
        )
        snapshot, seconds = _Snapshot(step, [], self._updates()), {}
        began = time.thread_time()  # It ignores a busy machine, but is slow to read.
        for entry in self._entries:
            start = time.monotonic()
            try:
                snapshot.notes.append(Note(entry, copies_weights))
            except Exception as error:  # Such as a lazy model. A step that is due raises it.
                snapshot.obstacle = f"reading `{entry.name}` raised {error!r}"
            seconds[entry.name] = time.monotonic() - start
        self._copying_seconds = _seconds_to_copy_weights(snapshot.notes)
        self._ended_at = time.monotonic()
        limit = max(_COSTLY_SECONDS, _COSTLY_FRACTION * step_seconds)
        self._costly_steps = self._costly_steps + 1 if time.thread_time() - began > limit else 0
        self._costliest = max(seconds, key=seconds.__getitem__)
        return snapshot

    def _compare(
        self,
        snapshot: _Snapshot,
        fingerprints: Sequence[list[int]],
        small_bytes: Sequence[list[int]],
        obstacles: Sequence[str],
        costly_steps: Sequence[int],
    ) -> None:
        """Each argument has every process's value, so all come to the same verdict."""
        if max(costly_steps) >= _COSTLY_STEPS:
            self._obstacle = f"it takes too long to read `{self._costliest}` after every step"
            self._tell(self._failure(self._obstacle))
            if self._local.workers.rank == 0:
                log.warning("shoal: %s, so a death will cost unsaved steps.", self._obstacle)
        snapshot.is_compared = True
        snapshot.obstacle = self._obstacle or max(obstacles)
        self._are_alike = not snapshot.obstacle and all(f == fingerprints[0] for f in fingerprints)
        if self._are_alike or snapshot.obstacle:
            return
        differs = [len(set(each)) > 1 for each in zip(*fingerprints, strict=True)]
        shared, nbytes = [], 0
        for index, note in enumerate(snapshot.notes):
            small_differs, large_differs = differs[2 * index : 2 * index + 2]
            self._have_differed |= (small_differs or large_differs) and note.entry.kind != "random"
            if small_differs:
                shared.append(note)
                nbytes += sum(theirs[index] for theirs in small_bytes)
            if large_differs or nbytes > _MOST_SHARED_BYTES:
                snapshot.obstacle = f"too much of `{note.entry.name}` differs between replicas"
                return
        for note in shared:
            everyones = self._local.workers.all_gather_bytes(_SHARING, note.encode())
            snapshot.differing[note.entry.name] = everyones

    def _updates(self) -> tuple[int, int]:
        steps = [replica.step for replica in self._local.replicas]
        return sum(s.updates_offered for s in steps), sum(s.updates_begun for s in steps)

    # ---- After a loss ----

    def _write_newest(self, loss: Loss) -> RescueReport:
        if obstacle := self._obstacle or loss.obstacle:
            return self._failure(obstacle)
        await_writes(self._folder, self._local.store.timeout)  # The job may fall back on that.
        for snapshot in self._snapshots:
            obstacle = snapshot.obstacle or self._tear_in(snapshot, loss) or _divergence(snapshot)
            if not obstacle:
                return self._write(snapshot, loss)
        return self._failure(obstacle) if obstacle else RescueReport()

    def _write(self, snapshot: _Snapshot, loss: Loss) -> RescueReport:
        def require_whole() -> None:  # Another thread may have gone on training meanwhile.
            if tear := self._tear_in(snapshot, loss):
                raise RuntimeError(tear)

        if not self._folder.add_first(self._assemble(snapshot), require_whole, self._may_prune):
            return RescueReport()
        text = f"saved step {snapshot.step}, the last that was finished, in {self._folder.path}."
        if not snapshot.is_compared:
            text += (
                f" {name_replicas(loss.replicas).capitalize()} had not reached `save`, so the "
                "state is the survivors'. It had been the same at every earlier step."
            )
        return RescueReport(step=snapshot.step, text=text)

    def _tear_in(self, snapshot: _Snapshot, loss: Loss) -> str:
        offered, begun = map(ne, self._updates(), snapshot.updates)
        # A slow survivor may yet find every message there, and update what a host's replicas share.
        may_be_updated = begun or (offered and not loss.stops_all)
        if may_be_updated and any(n.weight_bytes and not n.is_all_copied for n in snapshot.notes):
            return f"an update of the weights had begun since step {snapshot.step}"
        for note in snapshot.notes:
            if not note.is_intact():
                return f"`{note.entry.name}` had changed since step {snapshot.step}"
        is_short = len(snapshot.notes) < len(self._entries)
        return (
            f"more has been found to save since step {snapshot.step}" if is_short else self._lack()
        )

    def _assemble(self, snapshot: _Snapshot) -> Checkpoint:
        columns: dict[str, list[Any]] = {}
        for note in snapshot.notes:
            name = note.entry.name
            columns[name] = []
            for rank, replicas in enumerate(self._local.workers.members):
                encoded = snapshot.differing.get(name)
                states = note.states_of_peer(encoded[rank]) if encoded else note.states
                columns[name] += [states[index % len(states)] for index in range(len(replicas))]
        return save.assemble(snapshot.step, [note.entry for note in snapshot.notes], columns)

    @staticmethod
    def _failure(obstacle: str) -> RescueReport:
        return RescueReport(
            text=f"the survivors could not save the last step, since {obstacle}. The job falls "
            "back to its last checkpoint."
        )

    def _tell(self, report: RescueReport) -> None:
        if self._mailbox is not None:
            self._mailbox.tell_rescue(self._local.workers.rank, report)


def _lasting_obstacle(entries: Sequence[Entry], local: LocalReplicas) -> str:
    if local.workers.size == 1:  # It would pay for snapshots, and a death would still lose them.
        return "the job has only one process"
    if any(entry.shards() for entry in entries):
        return "the model is sharded, and each replica's rows are lost with it"
    if local.servers is not None:
        return "the weights are on parameter servers"
    for entry in entries:
        for name in entry.about()["classes"].values() if entry.kind == "algorithm" else ():
            if name != "SynchronousSGD":
                return f"under {name} each replica has a state of its own"
    if local.workers.on_nccl:  # The host runs ahead, and an aborted collective leaves garbage.
        return "a GPU may already have applied gradients that NCCL never delivered"
    return ""


def _seconds_to_copy_weights(notes: Sequence[Note]) -> float:
    nbytes, count = sum(n.weight_bytes for n in notes), sum(n.weight_count for n in notes)
    seconds = nbytes * _SECONDS_PER_BYTE + count * _SECONDS_PER_TENSOR
    return seconds if nbytes <= _TINY_BYTES else math.inf


def _divergence(snapshot: _Snapshot) -> str:
    """The lost replica may have raised for that very reason, and a restart is to go back."""
    for note in snapshot.notes:
        if note.has_diverged():
            return f"`{note.entry.name}` held NaN or infinity at step {snapshot.step}"
    return ""


def _withdraw(mailbox: Mailbox, rank: int, creator: Creator) -> None:
    """A checkpointer has been dropped, so the launcher need not wait for it."""
    if creator.is_running and not rescuers and mailbox.rescue(rank).is_pending:
        mailbox.tell_rescue(rank, RescueReport())


# An error that nothing caught is in `sys.last_value`, whose traceback keeps the checkpointer alive.
# This runs before the hooks that `background.py` has added or names, which end all writing.
threading._register_atexit(  # type: ignore[attr-defined]
    lambda: rescue_after(getattr(sys, "last_value", None))
)
