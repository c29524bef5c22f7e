"""Giving each replica of a sharded job its rows of a checkpoint, whatever job wrote that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import final

import torch
from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.checkpoint import rows
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.files import Checkpoint, Record
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.location import Location
from shoal.checkpoint.reading import OpenCheckpoint
from shoal.checkpoint.rows import Form
from shoal.tensors.digests import bytes_of

_CALL = "Checkpointer.restore(), reading rows"

# For each tensor that is to be sharded: its form, and the stored tensors whose mean it is.
Wanted = dict[str, tuple[Form, list[str]]]


def take_out(checkpoint: Checkpoint, entries: Sequence[Entry]) -> tuple[Checkpoint, Wanted]:
    """The checkpoint with empty tensors in place of those that are to be sharded; and those."""
    first, *others = checkpoint.records
    wanted: Wanted = {}
    for entry in entries:
        for key in entry.keys_to_shard(first.tensors, checkpoint.sharded):
            saved = first.tensors[key]
            holders = [r if key in own.tensors else 0 for r, own in enumerate(checkpoint.records)]
            # Weights that had drifted apart are averaged, as in any other change of algorithm.
            is_mean = entry.kind == "model" and saved.is_floating_point() and any(holders)
            wanted[key] = Form.of(saved), [f"{r}/{key}" for r in (holders if is_mean else [0])]
    stand_ins = Record({}, dict.fromkeys(wanted, torch.empty(0, device="cpu")))
    records = [stand_ins.over(first), *(record.without(wanted) for record in others)]
    return replace(checkpoint, records=records), wanted


@final
class RowReader:
    """The `viewers` have the checkpoint open. They read their own rows, and the others'."""

    def __init__(
        self,
        path: Location,
        opened: OpenCheckpoint | None,
        viewers: Sequence[int],
        group: CheckpointGroup,
    ) -> None:
        self._path = path
        self._opened = opened
        self._group = group
        self._size = len(group.members)
        blind = [rank for rank in range(self._size) if rank not in viewers]
        self._senders = {rank: viewers[n % len(viewers)] for n, rank in enumerate(blind)}
        self._failure: OSError | None = None

    def shards(self, wanted: Wanted, current: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """New shards, to go with the `current` ones. All call this. Raises `CheckpointError`."""
        shards = {}
        for key, (described, sources) in wanted.items():
            form = Form(*described)
            parts = [self._rows(source, form) for source in sources]
            own = parts[0] if len(parts) == 1 else torch.stack(parts).mean(0)
            shards[key] = rows.as_shard(own, form.shape, _nearest(key, current))
        self._group.run_on_all(self._require_success, _CALL)
        return shards

    def _rows(self, source: str, form: Form) -> Tensor:
        rank, size = self._group.rank, self._size
        shape = [len(form.rows(rank, size)), *form.shape[1:]]
        own = torch.empty(shape, dtype=form.dtype, device="cpu")
        if self._opened is not None:
            self._read(source, form.byte_range(rank, size).start, bytes_of(own))
        if self._senders:
            self._relay(source, form, bytes_of(own))
        return own

    def _relay(self, source: str, form: Form, own: Tensor) -> None:
        quota = max(1, rows.ROUND_BYTES // len(self._senders))
        for start in range(0, len(form.byte_range(0, self._size)), quota):
            buffers = {}
            for rank, sender in self._senders.items():
                if span := form.byte_range(rank, self._size)[start : start + quota]:
                    buffers[rank] = torch.empty(len(span), dtype=torch.uint8, device="cpu")
                    if sender == self._group.rank:
                        self._read(source, span.start, buffers[rank])
            self._group.exchange([*buffers.values()], [self._senders[rank] for rank in buffers])
            if self._group.rank in buffers:
                own[start : start + quota] = buffers[self._group.rank]

    def _read(self, source: str, start: int, into: Tensor) -> None:
        assert self._opened is not None
        try:
            self._opened.read_into(into, source, start)
        except OSError as error:  # The others are in the middle of collectives, so go on for now.
            self._failure = error

    def _require_success(self) -> None:
        if self._failure is not None:
            raise CheckpointError(
                f"{self._path} could not be read: {self._failure}. Nothing was changed. Check the "
                "disk, and restore again."
            )


def _nearest(key: str, shards: Mapping[str, Tensor]) -> Tensor:
    """The one at `key` or above it, or else the first. A new shard is of that one's model."""
    while key and key not in shards:
        key = key.rpartition("/")[0]
    return shards[key or next(iter(shards))]
