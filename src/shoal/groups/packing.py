"""Joining a device's tensors, so that one large copy or collective replaces many small ones.

The tensors are contiguous and detached.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from shoal import compat
from shoal.tensors.buckets import bucketed

PACK_BYTES = 25 << 20  # As DDP's buckets. It bounds the memory that packing takes.


def plan_packs(tensors: Sequence[Tensor], kind: Callable[[int], Hashable]) -> Iterator[list[int]]:
    """Lists of the positions of tensors that have one dtype and `kind`, leaving out empty ones."""
    alike: dict[Hashable, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            alike.setdefault((tensor.dtype, kind(index)), []).append(index)
    for indices in alike.values():
        yield from bucketed(indices, PACK_BYTES, nbytes=lambda i: tensors[i].nbytes, overfill=False)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements, end to end. A single tensor is not copied."""
    parts = [tensor if tensor.ndim == 1 else tensor.view(-1) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def unpack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """The inverse of `pack`. `flat` may be on another device, and of another dtype."""
    parts = [tensor.view(-1) for tensor in tensors]
    if len(parts) > 1:
        compat.copy_each(parts, flat.to(parts[0]).split([*map(len, parts)]))
    elif flat.device != parts[0].device or flat.data_ptr() != parts[0].data_ptr():
        parts[0].copy_(flat)
