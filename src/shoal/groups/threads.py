"""A group whose members are threads of one process.

On CPUs each member does its own part of a collective. On GPUs the first queues everybody's, in a
few large pieces and with no wait for any GPU: torch orders a copy between GPUs after, and before,
the other work of both current streams.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, final

import torch.distributed as dist
from torch import Tensor
from torch.cuda import nccl

from shoal.groups.calls import Call, Op, with_layout
from shoal.groups.group import WIDER, Group, GroupSpec, Route, reduce_in_rank_order
from shoal.groups.packing import pack, plan_packs, unpack
from shoal.groups.thread_barrier import ThreadBarrier
from shoal.tensors.cuda_streams import current_streams, on_streams


@final
class ThreadGroup(Group):
    """Its members use the last of `barriers`, a stack that whoever runs them maintains."""

    def __init__(
        self,
        rank: int,
        size: int,
        barriers: list[ThreadBarrier],
        on_one: bool = False,
        spec: GroupSpec | None = None,
    ) -> None:
        super().__init__(spec or GroupSpec(rank, [[r] for r in range(size)], "threads"))
        self._barriers = barriers
        self._on_one = on_one  # Whether member 0 does all the arithmetic, on its own device.

    def _disconnect(self) -> None:
        for barrier in self._barriers:
            barrier.departed[self.rank] = "left the job"

    def all_gather_object(self, call: Call, value: Any) -> list[Any] | None:
        """Every member's object, itself and not a copy; None if they are in different calls."""
        if self.size == 1:
            return [value]
        if not self._barriers:
            raise RuntimeError(
                f"With several replicas in a process, {call.text} belongs inside a function that "
                "is given to `strategy.run`."
            )
        return self._barriers[-1].all_gather_object(self.rank, call, value)

    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        return self.all_gather_object(call, payload)

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op, route: Route | None) -> None:
        def own_part(copies: Sequence[Tensor], _: int) -> None:
            self._combine(copies, op, self.rank)

        def on_gpus(parts: Sequence[Sequence[Tensor]], _: int) -> None:
            flats = [*map(pack, parts)]
            # NCCL's minimum and maximum may drop a NaN.
            may_use_nccl = op in ("sum", "mean") and not self._on_one and dist.is_nccl_available()
            if may_use_nccl and nccl.is_available(flats):
                flats = [flat.to(WIDER.get(flat.dtype, flat.dtype)) for flat in flats]
                nccl.all_reduce(flats)  # On each GPU's current stream.
                flats = [flat.div_(self.size) for flat in flats] if op == "mean" else flats
            else:
                for member in range(self.size):
                    self._combine(flats, op, member)
            for flat, part in zip(flats, parts, strict=True):
                unpack(flat, part)

        self._together(call, tensors, [0] * len(tensors), own_part, on_gpus)

    def _combine(self, copies: Sequence[Tensor], op: Op, member: int) -> None:
        """That member's part of the arithmetic, on its device: its slice for all, or everything."""
        if not self._on_one:
            copies = [copy.view(-1).tensor_split(self.size)[member] for copy in copies]
        elif member:
            return
        first, *others = parts = [*map(reachable, copies)]
        result = reduce_in_rank_order([first.to(parts[member].device), *others], op, True)
        for copy in copies:
            if copy is not result:
                copy.copy_(result)

    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None:
        def own_part(copies: Sequence[Tensor], root: int) -> None:
            if root != self.rank:
                copies[self.rank].copy_(reachable(copies[root]).view(copies[self.rank].shape))

        def on_gpus(parts: Sequence[Sequence[Tensor]], root: int) -> None:
            flat = pack(parts[root])
            for part in (*parts[:root], *parts[root + 1 :]):
                unpack(flat, part)

        self._together(call, tensors, roots, own_part, on_gpus)

    def _together(
        self,
        call: Call,
        tensors: list[Tensor],
        roots: Sequence[int],
        own_part: Callable[[Sequence[Tensor], int], None],
        on_gpus: Callable[[Sequence[Sequence[Tensor]], int], None],
    ) -> None:
        """Give `own_part` all members' copies of each tensor, or `on_gpus` theirs of each pack."""
        offer = tensors, current_streams(tensor.device for tensor in tensors if tensor.is_cuda)
        offers = self.all_gather_object(with_layout(call, tensors, roots), offer)
        everyone, streams = zip(*offers or self._mismatch(call), strict=True)
        if not any(streams):
            for *copies, root in zip(*everyone, roots, strict=True):
                own_part(copies, root)
        elif self.rank == 0:
            packs = plan_packs(tensors, lambda i: (roots[i], *(own[i].device for own in everyone)))
            with on_streams(chain.from_iterable(streams)):
                for indices in packs:
                    on_gpus([[own[i] for i in indices] for own in everyone], roots[indices[0]])
        self.all_gather_bytes(call)


def reachable(tensor: Tensor) -> Tensor:
    """XLA devices cannot read one another's memory, so their tensors go through the host."""
    return tensor.cpu() if tensor.device.type == "xla" else tensor
