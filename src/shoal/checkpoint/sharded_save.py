"""Saving a sharded job: every process writes some of the files, from all replicas' rows.

Each then leaves a *receipt*, which lists its files. Receipts are files too, so the process that
commits the checkpoint can wait for them on a background thread, where it could make no collective.
An empty one means "at work", and a missing one "failed". A disk that is too full for the reason may
still take an empty file, named by the error's number.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from shoal.base import codec
from shoal.checkpoint.format import layout
from shoal.checkpoint.format.files import MANIFEST_BYTES
from shoal.checkpoint.format.layout import File, Piece
from shoal.checkpoint.format.tensor_files import Form, Listing, creating
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.storage import lease
from shoal.checkpoint.storage.location import Location
from shoal.compat.sharding import is_shard
from shoal.tensors.digests import bytes_of, memory_of

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.02, 0.1


class Shards(NamedTuple):
    """The tensors that all write together: the shards, and the rest of each sharded model."""

    forms: dict[str, Form]
    tensors: dict[str, Any]  # This replica's shards; and on replica 0, those that are plain.
    files: list[File]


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
        self._path, self._memory = path, memory
        self._held: list[tuple[str, Tensor]] = []
        self._begun: dict[str, Generator[None, memoryview, None]] = {}
        self._listed = Listing()
        self._failure: OSError | None = None
        self._receipt = _receipt_of(path, rank)
        self._receipt.write_bytes(b"")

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
        for name in self.files.keys() - self._begun.keys():  # They are all head.
            self._write(name, memoryview(b""))
        self.close()
        try:
            if self._failure is not None:
                raise self._failure
            for name in self.files:
                (self._path / name).flush()
            self._sign({"files": self._listed})
        except OSError as error:
            self._withdraw(error)

    def close(self) -> None:
        """Give up the files that are not whole."""
        for each in self._begun.values():
            with suppress(OSError):
                each.close()

    def _write(self, name: str, data: memoryview) -> None:
        if self._failure is None:
            try:
                with suppress(StopIteration):  # The file is whole.
                    if name not in self._begun:
                        next(self._begun.setdefault(name, self._fill(self.files[name])))
                    self._begun[name].send(data)
            except OSError as error:
                self._failure = error

    def _fill(self, file: File) -> Generator[None, memoryview, None]:
        """It keeps the file open until it has been sent all the bytes."""
        with creating(self._path / file.name, self._listed) as write:
            write(file.head)
            missing = file.nbytes - len(file.head)
            while missing:
                write(data := (yield))
                missing -= len(data)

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


def stream(shards: Shards, part: Part, group: CheckpointGroup) -> None:
    """Pass every file's bytes to the `part` that writes it. Every process calls this.

    In each round all lanes advance by the same number of bytes, so their writers work at once.
    """
    size = len(group.members)
    own = {k: bytes_of(t.to_local() if is_shard(t) else t) for k, t in shards.tensors.items()}
    held = {
        key: [len(form.byte_range(rank, size)) for rank in range(size)]
        if is_shard(shards.tensors.get(key))
        else [form.nbytes]
        for key, form in shards.forms.items()
    }
    quota = max(1, group.round_bytes // size)
    lanes = ([file for file in shards.files if file.lane == lane] for lane in range(size))
    batches = [layout.batches(lane, held, quota) for lane in lanes]
    for batch_of_each in zip_longest(*batches, fillvalue=()):
        arrived = _exchange(pieces := [*chain(*batch_of_each)], own, group)
        for piece in pieces:
            if piece.file in part.files:
                part.append(piece.file, arrived[piece].cpu())
    group.settle()


def _exchange(
    pieces: Sequence[Piece], own: Mapping[str, Tensor], group: CheckpointGroup
) -> dict[Piece, Tensor]:
    """Each piece's bytes. Those of one replica travel as one message."""
    by_root = defaultdict[int, list[Piece]](list)
    for piece in pieces:
        by_root[piece.root].append(piece)
    buffers = []
    arrived: dict[Piece, Tensor] = {}
    for theirs in by_root.values():
        sizes = [piece.nbytes for piece in theirs]
        buffers.append(torch.empty(sum(sizes), dtype=torch.uint8, device=group.device))
        arrived |= dict(zip(theirs, buffers[-1].split(sizes), strict=True))
    for piece in by_root.get(group.rank, ()):
        arrived[piece].copy_(own[piece.key][piece.start : piece.stop])
    group.exchange(buffers, [*by_root])
    return arrived


def await_receipts(path: Location, writers: Mapping[int, lease.Holder], timeout: float) -> Listing:
    """The files of all the processes, by rank, that write to a folder. Raises `OSError`."""
    deadline, listed = time.monotonic() + timeout, Listing()

    def await_one(receipt: Location, writer: lease.Holder) -> dict[str, Any]:
        while time.monotonic() < deadline:
            has_ended = lease.is_running(writer) is False
            try:
                return dict(codec.parse(receipt.read_bytes(MANIFEST_BYTES)))
            except FileNotFoundError:
                return {"failure": _reason_beside(receipt)}
            except ValueError:  # It is empty, or half written.
                if has_ended:
                    return {"failure": "its process ended"}
            time.sleep(_REMOTE_POLL_SECONDS if path.is_remote else _POLL_SECONDS)
        return {"failure": f"not within {timeout:g} s"}

    receipts = {rank: await_one(_receipt_of(path, rank), each) for rank, each in writers.items()}
    for rank, receipt in receipts.items():
        if "failure" in receipt:
            raise OSError(f"replica {rank} could not write its files ({receipt['failure']})")
        listed |= receipt["files"]
        _receipt_of(path, rank).unlink()
    return dict(sorted(listed.items()))


def _reason_beside(receipt: Location) -> str:
    for name, _ in receipt.parent.entries():
        if (number := name.removeprefix(f"{receipt.name}-")).isdecimal():
            return os.strerror(int(number))
    return "nor its reason"


def _receipt_of(path: Location, rank: int) -> Location:
    return path / f".receipt-{rank}"
