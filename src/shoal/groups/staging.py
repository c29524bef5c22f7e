"""Collectives of GPU tensors by way of the host's memory, for processes that cannot use NCCL.

NCCL refuses two processes on one GPU, and a job in which only some have one.
"""

from collections.abc import Callable, Sequence
from typing import final

import torch
from torch import Tensor

from shoal.groups.group import Call, Group, GroupSpec, Op, Route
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


@final
class StagedGroup(Group):
    """Stands in for `inner`, which then sees only CPU tensors."""

    def __init__(self, inner: Group) -> None:
        spec = GroupSpec(inner.rank, inner.members, inner.transport, inner.reason)
        super().__init__(spec._replace(spans_hosts=inner.spans_hosts, origin=inner.origin))
        self._inner = inner

    @property
    def host(self) -> Group | None:
        return self._inner.host

    def _disconnect(self) -> None:
        self._inner.close()

    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        return self._inner._all_gather_bytes(call, payload)

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        return through_the_host(tensors, lambda staged: self._inner._reduce(call, staged, op))

    def _reduce_agreed(self, call: Call, tensors: list[Tensor], op: Op, route: Route) -> None:
        def reduce(staged: list[Tensor]) -> bool:
            self._inner._reduce_agreed(call, staged, op, route)
            return True

        through_the_host(tensors, reduce)

    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        broadcast = self._inner._broadcast_many
        return through_the_host(tensors, lambda staged: broadcast(call, staged, roots))
