"""The files that one process writes of a sharded checkpoint, and its receipt for them.

Receipts are files too, so the process that commits the checkpoint can wait for them on a background
thread, where it could make no collective. An empty one means "at work", and a missing one "failed".
A disk that is too full for the reason may still take an empty file, named by the error's number.
"""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, final

import xxhash
from torch import Tensor

from shoal.base import codec
from shoal.checkpoint.files import MANIFEST_BYTES
from shoal.checkpoint.layout import File
from shoal.checkpoint.location import Location, NewFile
from shoal.tensors.digests import memory_of

_POLL_SECONDS = 0.02
_REMOTE_POLL_SECONDS = 0.1


@final
class Part:
    """One process's files, each written once from front to back.

    A failure is kept until `finish`, because the other replicas still need this one's rows.

    Args:
        memory: Room for all of the files' bytes. If given, nothing is written before `finish`.
    """

    def __init__(
        self, path: Location, rank: int, own: Sequence[File], memory: Tensor | None
    ) -> None:
        self.files = {file.name: file for file in own}
        self._path = path
        self._memory = memory
        self._held: list[tuple[str, Tensor]] = []
        self._open: dict[str, NewFile] = {}
        self._checksums: dict[str, xxhash.xxh3_128] = {}
        self._unwritten = {file.name: file.nbytes - len(file.head) for file in own}
        self._failure: OSError | None = None
        self._receipt = _receipt_of(path, rank)
        self._receipt.write_bytes(b"")
        self._at_work = ExitStack()
        self._at_work.enter_context(self._receipt.mark_in_use())

    def append(self, name: str, data: Tensor) -> None:
        """Add bytes to a file. The caller may reuse them afterwards."""
        if self._memory is None:
            self._write(name, memory_of(data))
        else:
            room, self._memory = self._memory[: len(data)], self._memory[len(data) :]
            self._held.append((name, room.copy_(data)))

    def finish(self) -> None:
        """Flush the files, and give their checksums, or the failure, in the receipt."""
        for name, data in self._held:
            self._write(name, memory_of(data))
        for name in self.files.keys() - self._checksums.keys():  # They are all head.
            self._write(name, memoryview(b""))
        try:
            self._sign({"files": self._flushed()})
        except OSError as error:
            self._withdraw(error)
        finally:
            self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].discard()
        with suppress(OSError):
            self._at_work.close()

    def _write(self, name: str, data: memoryview) -> None:
        if self._failure is not None:
            return
        try:
            if name not in self._checksums:
                self._checksums[name] = xxhash.xxh3_128(self.files[name].head)
                self._open[name] = (self._path / name).create()
                self._open[name].write(self.files[name].head)
            self._checksums[name].update(data)
            self._open[name].write(data)
            self._unwritten[name] -= len(data)
            if self._unwritten[name] == 0:
                self._open.pop(name).close()
        except OSError as error:
            self._failure = error

    def _flushed(self) -> dict[str, Any]:
        if self._failure is not None:
            raise self._failure
        for name in self.files:
            (self._path / name).flush()
        return {
            name: {"bytes": file.nbytes, "xxh128": self._checksums[name].hexdigest()}
            for name, file in self.files.items()
        }

    def _sign(self, contents: dict[str, Any]) -> None:
        self._receipt.write_bytes(json.dumps(contents).encode())
        self._receipt.flush()  # Another host sees it only then.

    def _withdraw(self, error: OSError) -> None:
        try:
            for name in self.files:  # On a full disk, this makes room for the reason.
                (self._path / name).unlink()
            self._sign({"failure": str(error)})
        except OSError:
            with suppress(OSError):
                (self._path / f"{self._receipt.name}-{error.errno}").write_bytes(b"")
            with suppress(OSError):
                self._receipt.unlink()


@final
class Receipts:
    """Those of all the processes that write to one folder. Make it once each has its `Part`."""

    def __init__(self, path: Location, ranks: Sequence[int], timeout: float) -> None:
        self._paths = {rank: _receipt_of(path, rank) for rank in ranks}
        self._timeout = timeout
        # A lock ends with its process. But not every file system shows one host another's locks.
        self._watched = {rank for rank, each in self._paths.items() if each.is_in_use()}

    def collect(self) -> dict[str, Any]:
        """Wait for all, and return the size and checksum of each file. Raises `OSError`."""
        deadline = time.monotonic() + self._timeout
        receipts = {rank: self._await(rank, deadline) for rank in self._paths}
        listed: dict[str, Any] = {}
        for rank, receipt in receipts.items():
            if "failure" in receipt:
                raise OSError(f"replica {rank} could not write its files ({receipt['failure']})")
            listed |= receipt["files"]
            self._paths[rank].unlink()
        return dict(sorted(listed.items()))

    def _await(self, rank: int, deadline: float) -> dict[str, Any]:
        path = self._paths[rank]
        while time.monotonic() < deadline:
            is_busy = path.is_in_use()
            try:
                if not is_busy:
                    return dict(codec.parse(path.read_bytes(MANIFEST_BYTES)))
            except FileNotFoundError:
                return {"failure": _reason_beside(path)}
            except ValueError:  # It is empty, or half written.
                if rank in self._watched:
                    return {"failure": "its process ended"}
            time.sleep(_REMOTE_POLL_SECONDS if path.is_remote else _POLL_SECONDS)
        return {"failure": f"not within {self._timeout:g} s"}


def _reason_beside(receipt: Location) -> str:
    for name, _ in receipt.parent.entries():
        if (number := name.removeprefix(f"{receipt.name}-")).isdecimal():
            return os.strerror(int(number))
    return "nor its reason"


def _receipt_of(path: Location, rank: int) -> Location:
    return path / f".receipt-{rank}"
