"""The snapshots that one process has saved, in memory that others on its host can map.

A snapshot never changes while anyone reads it. Readers in this process pin its slot, and readers in
others hold a shared file lock, which the kernel drops if they die. A retired slot is reused only
when it has neither, and gets a new serial number, by which a reader that came too late can tell.
"""

import fcntl
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from shoal.groups.regions import create_memory, open_memory
from shoal.peers.wire import Refused, from_frames, to_frames

Part = tuple[int, int] | None  # A slice of a saved list, or else all of the value.

_ALIGNMENT = 64  # Of each tensor, in bytes. The serial number takes up the first block.


class NotYet(Refused):
    """What was asked for may still be saved."""


class Slot:
    """The memory of one snapshot: its serial number, and then each tensor's bytes."""

    def __init__(self, nbytes: int, address: bytes | None = None) -> None:
        """New memory; or, given an `address`, another process's."""
        self.pins = 0
        self.address, self._descriptor = address, -1
        if address is not None:
            self._descriptor = open_memory(address)
        else:
            with suppress(OSError, AttributeError):  # Without it, readers use the wire.
                self._descriptor, self.address = create_memory(nbytes)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.memory = memoryview(mmap.mmap(self._descriptor, nbytes))

    @property
    def serial(self) -> int:
        return int.from_bytes(self.memory[:8])

    @contextmanager
    def locked(self, how: int) -> Iterator[None]:
        """Hold the file lock. Raises `BlockingIOError` if another's is in the way."""
        with ExitStack() as stack:
            if self._descriptor >= 0:
                fcntl.flock(self._descriptor, how | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, self._descriptor, fcntl.LOCK_UN)
            yield

    def frames(self, sizes: Sequence[int]) -> list[memoryview]:
        starts = _offsets(sizes)[:-1]
        return [self.memory[at : at + size] for at, size in zip(starts, sizes, strict=True)]


def _offsets(sizes: Sequence[int]) -> list[int]:
    rounded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
    return list(itertools.accumulate(rounded, initial=_ALIGNMENT))


class PeerSnapshot(NamedTuple):
    slot: Slot
    description: bytes
    sizes: list[int]

    def value(self, part: Part = None) -> Any:
        whole = from_frames(self.description, self.slot.frames(self.sizes))
        return whole if part is None else whole[slice(*part)]


class SnapshotCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._serials = itertools.count(1)
        # By replica and name: snapshots by version, the newest save last; and slots to reuse.
        self._saved: dict[tuple[int, str], dict[int | None, PeerSnapshot]] = {}
        self._retired: dict[tuple[int, str], list[Slot]] = {}

    def save(self, replica: int, name: str, value: Any, version: int | None, keep: int) -> None:
        description, tensors = to_frames(value)
        sizes, key = [tensor.nbytes for tensor in tensors], (replica, name)
        nbytes = _offsets(sizes)[-1]
        while True:
            with self._lock:
                spares = self._retired.setdefault(key, [])
                slot = spares.pop(0) if spares else None
            if slot is not None and (slot.pins or len(slot.memory) != nbytes):
                continue
            slot = slot or Slot(nbytes)
            with suppress(BlockingIOError), slot.locked(fcntl.LOCK_EX):
                slot.memory[:8] = next(self._serials).to_bytes(8)
                for frame, tensor in zip(slot.frames(sizes), tensors, strict=True):
                    if frame:
                        torch.frombuffer(frame, dtype=torch.uint8).copy_(tensor)
                break
        with self._lock:
            versions = self._saved.setdefault(key, {})
            dropped = [versions.pop(version, None)]
            versions[version] = PeerSnapshot(slot, description, sizes)
            numbered = sorted(number for number in versions if number is not None)
            dropped += [versions.pop(number) for number in numbered[:-keep]]
            spares += [snapshot.slot for snapshot in dropped if snapshot is not None]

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
