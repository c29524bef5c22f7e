"""The snapshots that one process has saved, by replica, name and version.

A snapshot never changes while anyone reads it. Readers in this process pin its slot, and readers in
others lock it, as `arena` describes.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from shoal.peers.arena import Arena, Slot
from shoal.peers.wire import NotYet, Refused, from_frames, to_frames

Part = tuple[int, int] | None  # A slice of a saved list, or else all of the value.

_ALIGNMENT = 64  # Of each tensor, in bytes. The serial number takes up the first block.


def _offsets(sizes: Sequence[int]) -> list[int]:
    rounded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
    return list(itertools.accumulate(rounded, initial=_ALIGNMENT))


def _frames(slot: Slot, sizes: Sequence[int]) -> list[memoryview]:
    memory, starts = slot.memory, _offsets(sizes)[:-1]
    return [memory[at : at + size] for at, size in zip(starts, sizes, strict=True)]


class PeerSnapshot(NamedTuple):
    slot: Slot
    description: bytes
    sizes: list[int]

    def value(self, part: Part = None) -> Any:
        whole = from_frames(self.description, _frames(self.slot, self.sizes))
        return whole if part is None else whole[slice(*part)]


class SnapshotCache:
    def __init__(self, may_share: bool) -> None:
        self.arena = Arena(may_share)
        self._lock = threading.Lock()
        self._serials = itertools.count(1)
        # By replica and name: snapshots by version, the newest save last; and a slot to reuse,
        # since writing to fresh memory costs a fault for each page.
        self._saved: dict[tuple[int, str], dict[int | None, PeerSnapshot]] = {}
        self._spare: dict[tuple[int, str], Slot] = {}

    def save(self, replica: int, name: str, value: Any, version: int | None, keep: int) -> None:
        description, tensors = to_frames(value)
        sizes, key = [tensor.nbytes for tensor in tensors], (replica, name)
        slot = self._take_slot(key, _offsets(sizes)[-1])
        for frame, tensor in zip(_frames(slot, sizes), tensors, strict=True):
            if frame:
                torch.frombuffer(frame, dtype=torch.uint8).copy_(tensor)
        slot.serial = next(self._serials)
        with self._lock:
            versions = self._saved.setdefault(key, {})
            dropped = [versions.pop(version, None)]
            versions[version] = PeerSnapshot(slot, description, sizes)
            numbered = sorted(number for number in versions if number is not None)
            dropped += [versions.pop(number) for number in numbered[:-keep]]
            unused = [snapshot.slot for snapshot in dropped if snapshot is not None]
            if unused and key not in self._spare:
                self._spare[key] = unused.pop()
        for slot in unused:
            self.arena.free(slot)

    def discard(self, name: str) -> None:
        """Forget all that any replica has saved under `name`."""
        with self._lock:
            keys = [key for key in self._saved if key[1] == name]
            unused = [snapshot.slot for key in keys for snapshot in self._saved.pop(key).values()]
            unused += [self._spare.pop(key) for key in keys if key in self._spare]
        for slot in unused:
            self.arena.free(slot)

    def _take_slot(self, key: tuple[int, str], nbytes: int) -> Slot:
        with self._lock:
            spare = self._spare.pop(key, None)
        if spare is not None:
            if spare.nbytes == nbytes and spare.try_to_void():
                return spare
            self.arena.free(spare)
        return self.arena.allocate(nbytes)

    @contextmanager
    def pinned(self, replica: int, name: str, version: int | None) -> Iterator[PeerSnapshot]:
        with self._lock:
            snapshot = self._find(replica, name, version)
            snapshot.slot.pins += 1
        try:
            yield snapshot
        finally:
            with self._lock:
                snapshot.slot.pins -= 1

    def _find(self, replica: int, name: str, version: int | None) -> PeerSnapshot:
        versions = self._saved.get((replica, name))
        if not versions:
            names = sorted(known for owner, known in self._saved if owner == replica)
            raise NotYet(f"the name is unknown; it has saved {names[:20] or 'nothing'}")
        if version is None:
            return next(reversed(versions.values()))
        if version in versions:
            return versions[version]
        kept = sorted(number for number in versions if number is not None)
        if not kept or version > kept[-1]:
            raise NotYet(f"that is a future version, not saved yet; it has {kept}")
        raise Refused(f"that version was evicted, or never saved; it has {kept}")
