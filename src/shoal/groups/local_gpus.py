"""Collectives among the GPUs of one process, in a few large pieces and with no wait for any GPU.

One thread queues every member's part. `everyone[member][i]` is that member's i-th tensor. Torch
orders a copy between GPUs after, and before, the other work of both current streams.
"""

from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.cuda import nccl

from shoal.groups.calls import Op
from shoal.groups.group import WIDER, reduce_in_rank_order
from shoal.groups.packing import pack, plan_packs, unpack

Members = Sequence[Sequence[Tensor]]


def reduce(everyone: Members, op: Op, on_one: bool) -> None:
    """Combine in place. If `on_one`, the first member's device does all the arithmetic."""
    for _, parts in _packs(everyone, [0] * len(everyone[0])):
        flats = [pack(part) for part in parts]
        if on_one:
            flats = [reduce_in_rank_order(flats, op, reuse_first=True)] * len(flats)
        # NCCL's minimum and maximum may drop a NaN.
        elif op in ("sum", "mean") and dist.is_nccl_available() and nccl.is_available(flats):
            flats = _by_nccl(flats, op)
        else:
            _by_slices(flats, op)
        for flat, part in zip(flats, parts, strict=True):
            unpack(flat, part)


def broadcast(everyone: Members, roots: Sequence[int]) -> None:
    for root, parts in _packs(everyone, roots):
        flat = pack(parts[root])
        for part in (*parts[:root], *parts[root + 1 :]):
            unpack(flat, part)


def _packs(everyone: Members, roots: Sequence[int]) -> Iterator[tuple[int, Members]]:
    """Each pack's root, and each member's tensors in it."""
    for indices in plan_packs(everyone[0], lambda i: (roots[i], *(m[i].device for m in everyone))):
        yield roots[indices[0]], [[member[i] for i in indices] for member in everyone]


def _by_nccl(flats: list[Tensor], op: Op) -> list[Tensor]:
    totals = [flat.to(WIDER.get(flat.dtype, flat.dtype)) for flat in flats]
    nccl.all_reduce(totals)  # On each GPU's current stream.
    return [total.div_(len(totals)) for total in totals] if op == "mean" else totals


def _by_slices(flats: list[Tensor], op: Op) -> None:
    """Each device combines one slice, for all."""
    for owner, slices in enumerate(zip(*(f.tensor_split(len(flats)) for f in flats), strict=True)):
        result = reduce_in_rank_order([each.to(flats[owner].device) for each in slices], op)
        for each in slices:
            each.copy_(result)
