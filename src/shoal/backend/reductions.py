"""The collectives that combine tensors. Most are one all-reduce, of which a rank keeps some pieces.

Each function takes the arguments of a `ProcessGroup` method and returns a plan, or None to leave
the call to Gloo or NCCL, by the same rule as in `transfers.py`.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from shoal.backend.tensors import Place, are_dense, call_on, divide_evenly
from shoal.backend.work import Finished, Pending
from shoal.groups.calls import Op
from shoal.groups.group import Group

_SHARED_OPS: dict[object, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}
_FLOATING = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_UNKNOWN_TO_GLOO = frozenset({torch.int16, torch.uint16, torch.uint32})
_INTEGRAL = _UNKNOWN_TO_GLOO | {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_NUMERIC = _FLOATING | _INTEGRAL


class Reduction(NamedTuple):
    """`terms`, laid end to end, are combined over the ranks, and `outputs` are cut from that.

    Both lists are its own, since the caller may reuse theirs while it waits to run.
    """

    name: str
    op: Any
    terms: list[Tensor]
    outputs: list[Tensor]
    starts: list[int] | None  # Of each output in the total. None if this rank keeps nothing.
    root: int | None = None
    is_plain_scatter: bool = False  # Of one tensor, in equal parts, which needs no all-reduce.

    @property
    def fits_shared_memory(self) -> bool:
        return self.op in _SHARED_OPS

    @property
    def is_widened(self) -> bool:
        """Whether it is done in int64, since Gloo cannot do it as it is asked."""
        dtype = self.terms[0].dtype
        return dtype in _UNKNOWN_TO_GLOO or (dtype in _INTEGRAL and self.op == ReduceOp.AVG)

    def run(self, group: Group) -> None:
        op, is_widened = _SHARED_OPS[self.op], self.is_widened
        where = () if self.root is None else (f"dst={self.root}",)
        call = call_on(self.name, self.terms, repr(op), *where)
        if self.outputs is self.terms and self.starts == [0] and not is_widened:
            return group.all_reduce_many(call, [self.terms[0].data], op)  # In place.
        if self.is_plain_scatter and not is_widened:
            output = self.outputs[0].data
            own = torch.empty_like(
                output, memory_format=torch.contiguous_format
            )  # They may overlap.
            group.reduce_scatter_into(call, own, self.terms[0].data.contiguous(), op)
            output.copy_(own)
            return
        total = self._joined()
        group.all_reduce_many(call, [total], "sum" if is_widened and op == "mean" else op)
        self._deliver(total, group.size)

    def start_widened(self, stock: dist.ProcessGroup, asked: Any) -> dist.Work:
        """Start it on Gloo, with the options that were `asked` for."""
        total, size, options = self._joined(), stock.size(), dist.AllreduceOptions()
        options.reduceOp = ReduceOp(ReduceOp.SUM if self.op == ReduceOp.AVG else self.op)
        options.timeout = asked.timeout
        summing = stock.allreduce([total], options)
        if not asked.asyncOp:
            summing.wait()
            self._deliver(total, size)
            return Finished(self.outputs)
        work = Pending(self.outputs)
        summing.get_future().add_done_callback(
            lambda summed: work.run(lambda: self._deliver(summed.wait()[0], size))
        )
        return work

    def _joined(self) -> Tensor:
        joined = torch.cat([term.data.reshape(-1) for term in self.terms])
        return joined.long() if self.is_widened else joined

    def _deliver(self, total: Tensor, size: int) -> None:
        if self.is_widened and self.op == ReduceOp.AVG:
            total.div_(size, rounding_mode="trunc")
        for output, start in zip(self.outputs, self.starts or (), strict=False):
            output.data.copy_(total[start : start + output.numel()].view(output.shape))


def all_reduce(place: Place, tensors: list[Tensor], options: Any) -> Reduction | None:
    if not (are_dense(tensors, 1) and tensors[0].dtype in _NUMERIC):
        return None
    terms = [*tensors]
    return Reduction("all_reduce", options.reduceOp.op, terms, terms, [0])


def all_reduce_coalesced(place: Place, tensors: list[Tensor], options: Any) -> Reduction | None:
    if not (are_dense(tensors) and _can_join(tensors)):
        return None
    terms = [*tensors]
    return Reduction("all_reduce", options.reduceOp.op, terms, terms, _starts(terms))


def reduce(place: Place, tensors: list[Tensor], options: Any) -> Reduction | None:
    root = options.rootRank
    if not (are_dense(tensors, 1) and _can_join(tensors) and 0 <= root < place.size):
        return None
    terms, starts = [*tensors], [0] if place.rank == root else None
    return Reduction("reduce", options.reduceOp.op, terms, terms, starts, root)


def reduce_scatter(
    place: Place, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any
) -> Reduction | None:
    if not (are_dense(outputs, 1) and len(inputs) == 1 and are_dense(inputs[0], place.size)):
        return None
    terms = [*inputs[0]]
    if not (_can_join([*terms, *outputs]) and terms[place.rank].shape == outputs[0].shape):
        return None
    starts = [_starts(terms)[place.rank]]
    return Reduction("reduce_scatter", options.reduceOp.op, terms, [*outputs], starts)


def reduce_scatter_single(
    place: Place, part: Tensor, whole: Tensor, options: Any
) -> Reduction | None:
    return reduce_scatter_single_coalesced(place, [part], [whole], options)


def reduce_scatter_single_coalesced(
    place: Place, parts: list[Tensor], wholes: list[Tensor], options: Any
) -> Reduction | None:
    if not (divide_evenly(wholes, parts, place.size) and _can_join(wholes)):
        return None
    starts = [
        start + place.rank * part.numel()
        for start, part in zip(_starts(wholes), parts, strict=True)
    ]
    op, is_plain = options.reduceOp.op, len(wholes) == 1
    return Reduction("reduce_scatter", op, [*wholes], [*parts], starts, None, is_plain)


def _can_join(tensors: list[Tensor]) -> bool:
    return tensors[0].dtype in _NUMERIC and len({tensor.dtype for tensor in tensors}) == 1


def _starts(tensors: list[Tensor]) -> list[int]:
    return [0, *accumulate(tensor.numel() for tensor in tensors[:-1])]
