"""A group whose members are threads of one process."""

from collections.abc import Sequence
from typing import Any, final

from torch import Tensor

from shoal.groups.group import Call, Group, GroupSpec, Op, reduce_in_rank_order, with_layout
from shoal.groups.thread_barrier import ThreadBarrier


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
        everyone = self.all_gather_object(with_layout(call, tensors), tensors)
        if everyone is None:
            return False
        for copies in zip(*everyone, strict=True):
            if not self._on_one:  # Each member combines its own slice, for all.
                _combine([c.view(-1).tensor_split(self.size)[self.rank] for c in copies], op)
            elif self.rank == 0:
                _combine(copies, op)
        return self._all_gather_bytes(call, b"") is not None

    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        everyone = self.all_gather_object(with_layout(call, tensors, roots), tensors)
        if everyone is None:
            return False
        for index, (tensor, root) in enumerate(zip(tensors, roots, strict=True)):
            if root != self.rank:
                tensor.copy_(reachable(everyone[root][index]).view(tensor.shape))
        return self._all_gather_bytes(call, b"") is not None


def _combine(copies: Sequence[Tensor], op: Op) -> None:
    result = reduce_in_rank_order([reachable(copy) for copy in copies], op, reuse_first=True)
    for copy in copies:
        if copy is not result:
            copy.copy_(result)


def reachable(tensor: Tensor) -> Tensor:
    """XLA devices cannot read one another's memory, so their tensors go through the host."""
    return tensor.cpu() if tensor.device.type == "xla" else tensor
