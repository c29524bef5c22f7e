"""The memory that snapshots lie in: slots of one file, which other processes on the host map.

A slot starts with the serial number of what it holds. A reader in another process locks the slot
and then checks that number; the kernel drops the lock if the reader dies. The owner zeroes the
number, under the same lock, before it reuses or frees the slot. So a reader finds either a snapshot
that holds still, or that it came too late.
"""

import mmap
import os
import struct
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from shoal.groups.regions import create_memory, reopen

if sys.platform != "win32":  # There, `create_memory` fails, and all slots are private.
    import fcntl

_FLOCK = struct.Struct("hhqqi0q")  # C's `struct flock`: type, whence, start, length and pid.


class SharedFile:
    """A file that only grows. It takes two descriptors, however many slots it has."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: mmap.mmap | None = None
        weakref.finalize(self, os.close, descriptor).atexit = False

    def mapped(self, nbytes: int) -> mmap.mmap:
        """A mapping of at least the first `nbytes`. A shorter one lasts as long as its views."""
        mapping = self._mapping
        if mapping is None or len(mapping) < nbytes:
            mapping = self._mapping = mmap.mmap(self.descriptor, 0)
        return mapping

    @contextmanager
    def locked(self, offset: int, is_exclusive: bool) -> Iterator[None]:
        """Lock one byte. Raises `OSError` at once if another lock is in the way."""

        def set_lock(kind: int) -> None:
            fcntl.fcntl(own, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))

        with ExitStack() as stack:
            # A lock belongs to one opening of the file, so threads and nested blocks each need one.
            stack.callback(os.close, own := reopen(self.descriptor))
            set_lock(fcntl.F_WRLCK if is_exclusive else fcntl.F_RDLCK)
            stack.callback(set_lock, fcntl.F_UNLCK)  # A child forked meanwhile keeps it open.
            yield


class Slot:
    """`nbytes` of a shared file; or, with no file, of private memory."""

    def __init__(self, nbytes: int, file: SharedFile | None = None, offset: int = 0) -> None:
        self.nbytes, self.file, self.offset = nbytes, file, offset
        self.pins = 0  # The readers in the owner's own process.
        self._private = np.empty(0 if file else nbytes, np.uint8)

    @property
    def memory(self) -> memoryview:
        end = self.offset + self.nbytes
        whole = memoryview(self.file.mapped(end)) if self.file else self._private.data
        return whole[self.offset : end]

    @property
    def serial(self) -> int:
        return self.memory[:8].cast("Q")[0]

    @serial.setter
    def serial(self, number: int) -> None:
        self.memory[:8].cast("Q")[0] = number

    def try_to_void(self) -> bool:
        """Turn later readers away. False, with nothing changed, if somebody is reading."""
        if self.pins or self.file is None:
            return not self.pins
        with suppress(OSError), self.file.locked(self.offset, is_exclusive=True):
            self.serial = 0
            return True
        return False


class Arena:
    """Hands out slots: shared ones if it `may_share` and the system allows, else private ones.

    A slot takes up a power of two of the file, so a freed place fits many later slots, and no slot
    starts in the middle of an earlier one. Only the bytes in use have memory behind them.
    """

    def __init__(self, may_share: bool) -> None:
        self.address = b""  # By which other processes open the file, once there is one.
        self._may_share = may_share
        self._file: SharedFile | None = None
        self._end = 0
        self._vacant: dict[int, list[int]] = defaultdict(list)  # Offsets, by capacity.
        self._still_read: list[Slot] = []
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> Slot:
        if self._may_share:
            with self._lock, suppress(OSError):  # Readers then get the bytes over the wire.
                return self._allocate_shared(nbytes)
        return Slot(nbytes)

    def free(self, slot: Slot) -> None:
        """Give its memory back: now, or if somebody is reading it, at a later `free`."""
        with self._lock:
            slots, self._still_read = [*self._still_read, slot], []
            for each in slots:
                if each.file is None:
                    continue
                if not each.try_to_void():
                    self._still_read.append(each)
                    continue
                capacity = _capacity(each.nbytes)
                mapping = each.file.mapped(each.offset + capacity)
                with suppress(OSError):  # Some sandboxes cannot; the place is still reused.
                    mapping.madvise(mmap.MADV_REMOVE, each.offset, capacity)
                self._vacant[capacity].append(each.offset)

    def _allocate_shared(self, nbytes: int) -> Slot:
        file, capacity = self._file or self._create(), _capacity(nbytes)
        if not (vacant := self._vacant[capacity]):
            end = self._end + capacity
            os.ftruncate(file.descriptor, _capacity(end))  # Doubling keeps new mappings rare.
            file.mapped(end)
            vacant.append(self._end)
            self._end = end
        os.posix_fallocate(file.descriptor, vacant[-1], nbytes)  # Fail now, not at first touch.
        return Slot(nbytes, file, vacant.pop())

    def _create(self) -> SharedFile:
        descriptor, address = create_memory(mmap.PAGESIZE)
        file = SharedFile(descriptor)
        with file.locked(0, is_exclusive=True):  # Raises on a system that lacks such locks.
            self._file, self.address = file, address
        return file


def _capacity(nbytes: int) -> int:
    return max(mmap.PAGESIZE, 1 << (nbytes - 1).bit_length())
