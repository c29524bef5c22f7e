"""A group whose members are threads of one process."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, final

from torch import Tensor

from shoal.groups import local_gpus
from shoal.groups.calls import Call, Op, with_layout
from shoal.groups.group import Group, GroupSpec, reduce_in_rank_order
from shoal.groups.local_gpus import Members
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

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        def own_part(everyone: Members) -> None:
            for copies in zip(*everyone, strict=True):
                if not self._on_one:  # Each member combines its own slice, for all.
                    _combine([c.view(-1).tensor_split(self.size)[self.rank] for c in copies], op)
                elif self.rank == 0:
                    _combine(copies, op)

        on_gpus = partial(local_gpus.reduce, op=op, on_one=self._on_one)
        return self._together(call, tensors, (), own_part, on_gpus)

    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        def own_part(everyone: Members) -> None:
            for index, (tensor, root) in enumerate(zip(tensors, roots, strict=True)):
                if root != self.rank:
                    tensor.copy_(reachable(everyone[root][index]).view(tensor.shape))

        on_gpus = partial(local_gpus.broadcast, roots=roots)
        return self._together(call, tensors, roots, own_part, on_gpus)

    def _together(
        self,
        call: Call,
        tensors: list[Tensor],
        roots: Sequence[int],
        own_part: Callable[[Members], None],
        on_gpus: Callable[[Members], None],
    ) -> bool:
        """Each member does its `own_part` of a collective; or the first queues all, `on_gpus`."""
        offer = tensors, current_streams(tensor.device for tensor in tensors if tensor.is_cuda)
        offers = self.all_gather_object(with_layout(call, tensors, roots), offer)
        if offers is None:
            return False
        everyone, streams = zip(*offers, strict=True)
        if not any(streams):
            own_part(everyone)
        elif self.rank == 0:
            with on_streams(chain.from_iterable(streams)):
                on_gpus(everyone)
        return self._all_gather_bytes(call, b"") is not None


def _combine(copies: Sequence[Tensor], op: Op) -> None:
    result = reduce_in_rank_order([reachable(copy) for copy in copies], op, reuse_first=True)
    for copy in copies:
        if copy is not result:
            copy.copy_(result)


def reachable(tensor: Tensor) -> Tensor:
    """XLA devices cannot read one another's memory, so their tensors go through the host."""
    return tensor.cpu() if tensor.device.type == "xla" else tensor
