"""Giving each replica of a sharded job its rows of a checkpoint, whatever job wrote that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.entries import Entry
from shoal.checkpoint.format.records import Checkpoint, Record, merged
from shoal.checkpoint.format.tensor_files import Form
from shoal.checkpoint.group import CheckpointGroup
from shoal.tensors.digests import bytes_of


def read_shards(
    checkpoint: Checkpoint | None,
    entries: Sequence[Entry],
    viewers: Sequence[int],
    group: CheckpointGroup,
) -> dict[str, Tensor]:
    """New shards, by key, for what the entries take as such. Every process calls this.

    The `viewers` have the checkpoint mapped, so they read only the rows that they take.
    """
    wanted = {}
    for entry in entries if checkpoint else ():
        assert checkpoint is not None
        saved = checkpoint.records[0].tensors
        for key in entry.keys_to_shard(saved, checkpoint.sharded):
            wanted[key] = entry.kind == "model", *Form.of(saved[key])
    current = {key: shard for entry in entries for key, shard in entry.shards().items()}
    size, shards = len(group.members), {}
    for key, (is_weight, dtype, shape) in group.broadcast(wanted, viewers[0]).items():
        # Weights that had drifted apart are averaged, as in any other change of algorithm.
        records = checkpoint.records[: None if is_weight else 1] if checkpoint else []
        form, like = Form(dtype, shape), _nearest(key, current)
        if len(viewers) == size:
            rows = _rows(records, key, form.rows(group.rank, size)).to(like.device, copy=True)
        else:
            whole = _rows(records, key, range(shape[0])) if group.rank == viewers[0] else None
            rows = _relay(whole, form, viewers[0], group).to(like.device)
        shards[key] = like.with_rows(rows, shape)
    return shards


def without(checkpoint: Checkpoint, keys: Collection[str]) -> Checkpoint:
    """With empty tensors in place of these."""
    first, *others = checkpoint.records
    stand_ins = Record({}, dict.fromkeys(keys, torch.empty(0, device="cpu")))
    return replace(checkpoint, records=[stand_ins.over(first), *(r.without(keys) for r in others)])


def _rows(records: Sequence[Record], key: str, rows: range) -> Any:
    own = [r.tensors[key][rows.start : rows.stop] if key in r.tensors else None for r in records]
    return merged([own[0] if each is None else each for each in own])


def _relay(whole: Tensor | None, form: Form, root: int, group: CheckpointGroup) -> Tensor:
    """This replica's rows of a tensor that `root` sends round, a little at a time."""
    place = group.rank, len(group.members)
    own = torch.empty(len(form.rows(*place)), *form.shape[1:], dtype=form.dtype, device="cpu")
    span, room = form.byte_range(*place), bytes_of(own)
    for start in range(0, form.nbytes, group.round_bytes):
        stop = min(start + group.round_bytes, form.nbytes)
        block = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        group.exchange(
            [block if whole is None else block.copy_(bytes_of(whole)[start:stop])], [root]
        )
        mine = block[max(0, span.start - start) : max(0, span.stop - start)]
        room[max(0, start - span.start) :][: len(mine)] = mine
    return own


def _nearest(key: str, shards: Mapping[str, Tensor]) -> Any:
    """The one at `key` or above it, or else the first. A new shard is of that one's model."""
    while key and key not in shards:
        key = key.rpartition("/")[0]
    return shards[key or next(iter(shards))]
