"""Writing a sharded job's tensors: every process writes some files, from all replicas' rows."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint import layout, rows
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.layout import File, Piece
from shoal.checkpoint.parts import Part
from shoal.checkpoint.rows import Form
from shoal.compat.sharding import is_shard
from shoal.tensors.digests import bytes_of


class Divided(NamedTuple):
    """The tensors that all write together: the shards, and the rest of each sharded model."""

    forms: dict[str, Form]
    tensors: dict[str, Any]  # This replica's shards; and on replica 0, those that are plain.
    weights: set[str]  # The keys of those that are entries of a model's `state_dict`.

    def files(self, lanes: int) -> list[File]:
        return layout.plan(self.forms, self.weights, lanes)


def gather(divided: Divided, planned: Sequence[File], part: Part, group: CheckpointGroup) -> None:
    """Pass every file's bytes to the `part` that writes it. Every process calls this.

    In each round all lanes advance by the same number of bytes, so their writers work at once.
    """
    size = len(group.members)
    own, held = {}, {}
    for key, form in divided.forms.items():
        tensor = divided.tensors.get(key)
        if is_shard(tensor):
            own[key] = bytes_of(divided.tensors[key].to_local())
            held[key] = [len(form.byte_range(rank, size)) for rank in range(size)]
        else:
            held[key] = [form.nbytes]
            if tensor is not None:
                own[key] = bytes_of(tensor)
    quota = max(1, rows.ROUND_BYTES // size)
    lanes = ([file for file in planned if file.lane == lane] for lane in range(size))
    for batches in zip_longest(
        *(layout.batches(lane, held, quota) for lane in lanes), fillvalue=()
    ):
        pieces = [*chain(*batches)]
        arrived = _exchange(pieces, own, group)
        for piece in pieces:
            if piece.file in part.files:
                part.append(piece.file, arrived[piece].cpu())
    group.settle()


def _exchange(
    pieces: Sequence[Piece], own: Mapping[str, Tensor], group: CheckpointGroup
) -> dict[Piece, Tensor]:
    """Each piece's bytes. Those of one replica travel as one message."""
    by_root: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_root.setdefault(piece.root, []).append(piece)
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
