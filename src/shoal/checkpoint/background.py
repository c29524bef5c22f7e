"""Writing a checkpoint while training goes on."""

import atexit
import logging
import mmap
import os
import sys
import threading
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.checkpoint.files import Checkpoint, Record
from shoal.checkpoint.folder import Folder

log = logging.getLogger("shoal")


class BackgroundWriter:
    """One write at a time, from one copy of the state, whose memory the next write reuses."""

    def __init__(self, folder: Folder, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._memory: mmap.mmap | None = None
        self._thread: threading.Thread | None = None
        self.failure: str | None = None  # Of the latest write.

    def add(self, checkpoint: Checkpoint) -> None:
        """Copy the tensors and return. The write before must have been waited for."""
        copy = replace(checkpoint, records=self._copy(checkpoint.records))
        # Not a daemon, so the process finishes the write before it exits.
        self._thread = threading.Thread(target=self._write, args=[copy], name="shoal-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Raise `CheckpointError` if the latest write has failed, or does not end in time."""
        if self._thread is not None:
            self._thread.join(self._timeout)
            if self._thread.is_alive():
                raise CheckpointError(
                    f"A write to {self._folder.path} has not ended after {self._timeout:g} s. "
                    "Check the disk, or raise SHOAL_TIMEOUT."
                )
        failure, self.failure = self.failure, None
        if failure is not None:
            atexit.unregister(_fail_the_job)
            raise CheckpointError(failure)

    def _write(self, checkpoint: Checkpoint) -> None:
        try:
            self._folder.add(checkpoint)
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
            self._memory = _allocate(needed + needed // 64)  # Untouched pages cost nothing.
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


def _allocate(nbytes: int) -> mmap.mmap:
    """Huge pages speed the first copy. Forks do not inherit it, so they cause no copy-on-write."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return memory
