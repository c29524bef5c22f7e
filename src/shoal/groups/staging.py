"""Collectives of GPU tensors by way of the host's memory, for processes that cannot use NCCL.

NCCL refuses two processes on one GPU, and a job in which only some have one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.groups.packing import pack, plan_packs, unpack


def through_the_host(tensors: list[Tensor], collective: Callable[[list[Tensor]], bool]) -> bool:
    """Run `collective` in place on copies in the host's memory. If it succeeds, copy them back."""
    if all(tensor.is_cpu for tensor in tensors):
        return collective(tensors)
    # Each copy to the host waits for the GPU, so they are few and large.
    staged = [t if t.is_cpu else torch.empty(0, dtype=t.dtype, device="cpu") for t in tensors]
    packs = []
    for indices in plan_packs(tensors, lambda index: tensors[index].device):
        if not (originals := [tensors[index] for index in indices])[0].is_cpu:
            packs.append((flat := pack(originals).cpu(), originals))
            for index, part in zip(
                indices, flat.split([*map(Tensor.numel, originals)]), strict=True
            ):
                staged[index] = part
    if not collective(staged):
        return False
    for flat, originals in packs:
        unpack(flat, originals)
    return True
