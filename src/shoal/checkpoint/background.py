"""Writing a checkpoint while training goes on."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import logging
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from shoal.base.allocator import in_huge_pages
from shoal.base.errors import CheckpointError
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.format.records import Checkpoint, Record
from shoal.checkpoint.storage import lease
from shoal.checkpoint.storage.location import Location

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
        self._folder, self._timeout = folder, timeout
        self._memory: dict[str, mmap.mmap] = {}
        self.failure: str | None = None  # Of the latest write.

    def reserve(self, purpose: str, nbytes: int) -> Tensor:
        """At least so many bytes. The write before must have been waited for."""
        if len(self._memory.get(purpose, b"")) <= nbytes:  # No mapping can be empty.
            self._memory.pop(purpose, None)
            self._memory[purpose] = in_huge_pages(nbytes * 65 // 64 + 1)  # Spare pages are free.
        return torch.frombuffer(self._memory[purpose], dtype=torch.uint8)

    def copy(self, checkpoint: Checkpoint) -> Checkpoint:
        """One that training will not change."""
        tensors = [each for record in checkpoint.records for each in record.tensors.values()]
        sizes = [(each.nbytes // 64 + 1) * 64 for each in tensors]  # So that all are aligned.
        rooms = iter(self.reserve("states", sum(sizes))[: sum(sizes)].split(sizes))

        def copy(tensor: Tensor) -> Tensor:
            room: Tensor = next(rooms).view(tensor.dtype)[: tensor.numel()]
            return room.view(tensor.shape).copy_(tensor.detach())

        records = [
            Record(outlines, {key: copy(each) for key, each in own.items()})
            for outlines, own in checkpoint.records
        ]
        return replace(checkpoint, records=records)

    def start(self, stages: Sequence[Callable[[], object]]) -> None:
        if stages:
            # Not a daemon, so the process finishes the write before it exits.
            thread = threading.Thread(target=self._write, args=[stages], name="shoal-checkpoint")
            _writes[self._folder.path.resolve()] = thread
            thread.start()

    def wait(self) -> None:
        """Raise `CheckpointError` if the latest write has failed, or does not end in time."""
        await_writes(self._folder, self._timeout)
        failure, self.failure = self.failure, None
        if failure is not None:
            atexit.unregister(_fail_the_job)
            raise CheckpointError(failure)

    def _write(self, stages: Sequence[Callable[[], object]]) -> None:
        try:
            for stage in stages:
                stage()
        except Exception as error:
            log.error("shoal: %s", error)
            atexit.register(_fail_the_job)  # There may be no later `save` to raise it.
            self.failure = str(error)


def _fail_the_job() -> None:
    sys.stdout.flush()
    os._exit(1)


def _finish() -> None:
    for thread in list(_writes.values()):
        thread.join()  # As the interpreter is about to.
    lease.release_all()


# Drivers of object stores need thread pools, which stop taking work before the interpreter waits
# for threads, and long before `atexit`. Only this hook, if it is added after theirs, comes earlier.
threading._register_atexit(_finish)  # type: ignore[attr-defined]
