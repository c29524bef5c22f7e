"""Writing a checkpoint while training goes on."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import logging
import mmap
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shoal.base.allocator import in_huge_pages
from shoal.base.errors import CheckpointError
from shoal.checkpoint import lease
from shoal.checkpoint.files import Checkpoint, Record
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.location import Location

log = logging.getLogger("shoal")

_writes = WeakValueDictionary[Location, threading.Thread]()  # This process's latest, by folder.


def await_writes(folder: Folder, timeout: float) -> None:
    """Return once no checkpointer of this process, even one that was dropped, is writing there."""
    if (thread := _writes.get(folder.path.resolve())) is not None:
        thread.join(timeout)
        if thread.is_alive():
            raise CheckpointError(
                f"A write to {folder.path} has not ended after {timeout:g} s. Check the disk or "
                "store, or raise SHOAL_TIMEOUT."
            )


class BackgroundWriter:
    """One write at a time, from one copy of the state, whose memory the next write reuses."""

    def __init__(self, folder: Folder, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._memory: mmap.mmap | None = None
        self._rows: mmap.mmap | None = None
        self.failure: str | None = None  # Of the latest write.

    def copy(self, checkpoint: Checkpoint) -> Checkpoint:
        """One that training will not change. The write before must have been waited for."""
        return replace(checkpoint, records=self._copy(checkpoint.records))

    def reserve(self, nbytes: int) -> Tensor:
        """Likewise, room for the files that this process writes of a sharded checkpoint."""
        if self._rows is None or len(self._rows) < nbytes:
            self._rows = None
            self._rows = in_huge_pages(nbytes + 1)  # No mapping can be empty.
        return torch.frombuffer(self._rows, dtype=torch.uint8)

    def start(self, write: Callable[[], None]) -> None:
        # Not a daemon, so the process finishes the write before it exits.
        thread = threading.Thread(target=self._write, args=[write], name="shoal-checkpoint")
        _writes[self._folder.path.resolve()] = thread
        thread.start()

    def wait(self) -> None:
        """Raise `CheckpointError` if the latest write has failed, or does not end in time."""
        await_writes(self._folder, self._timeout)
        failure, self.failure = self.failure, None
        if failure is not None:
            atexit.unregister(_fail_the_job)
            raise CheckpointError(failure)

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            log.error("shoal: %s", error)
            atexit.register(_fail_the_job)  # There may be no later `save` to raise it.
            self.failure = str(error)

    def _copy(self, records: list[Record]) -> list[Record]:
        needed = sum(
            _padded_bytes(tensor) for record in records for tensor in record.tensors.values()
        )
        if self._memory is None or len(self._memory) < needed:
            self._memory = None
            self._memory = in_huge_pages(needed + needed // 64)  # Untouched pages cost nothing.
        copies, offset = [Record(record.outlines, {}) for record in records], 0
        for record, copy in zip(records, copies, strict=True):
            for key, tensor in record.tensors.items():
                count = max(1, tensor.numel())
                flat = torch.frombuffer(
                    self._memory, dtype=tensor.dtype, count=count, offset=offset
                )
                copy.tensors[key] = flat[: tensor.numel()].view(tensor.shape).copy_(tensor)
                offset += _padded_bytes(tensor)
        return copies


def _fail_the_job() -> None:
    sys.stdout.flush()
    os._exit(1)


def _padded_bytes(tensor: Tensor) -> int:
    return (tensor.nbytes // 64 + 1) * 64


def _finish() -> None:
    for thread in list(_writes.values()):
        thread.join()  # As the interpreter is about to.
    lease.release_all()


# Drivers of object stores need thread pools, which stop taking work before the interpreter waits
# for threads, and long before `atexit`. Only this hook, if it is added after theirs, comes earlier.
threading._register_atexit(_finish)  # type: ignore[attr-defined]
