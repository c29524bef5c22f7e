"""The collectives of a `ProcessGroup` that Shoal carries, each as one call on a `Group`.

A planner takes the method's outputs and inputs as flat lists of dense CPU tensors, and returns
None to leave the call to Gloo or NCCL. That choice rests only on what is equal on all ranks.
Invalid arguments are left to them too, so that they raise torch's usual errors.

Plans write to `.data`: like Gloo's, these collectives are invisible to autograd.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from shoal.backend.work import Work
from shoal.base.nests import tensors_in
from shoal.compat.c10d import AllgatherOptions
from shoal.groups.calls import Call, Op, describe, named
from shoal.groups.group import Group

_OPS: dict[object, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}
_UNKNOWN_TO_GLOO = {torch.int16, torch.uint16, torch.uint32}
_INTEGRAL = _UNKNOWN_TO_GLOO | {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_NUMERIC = _INTEGRAL | {torch.float32, torch.float64, torch.float16, torch.bfloat16}
_form = attrgetter("dtype", "shape")


class Operands(NamedTuple):
    """A call's arguments. The lists are its own, since the caller may reuse theirs meanwhile."""

    outputs: list[Tensor]
    inputs: list[Tensor]  # The same list, if the collective works in place.
    options: Any
    rank: int
    size: int


class CallPlan(NamedTuple):
    """The ways to carry a call. With neither, Gloo takes it as it came."""

    name: str
    in_shared_memory: Callable[[Group], None] | None
    on_gloo: Callable[[dist.ProcessGroup], dist.Work] | None = None


def _reduction(name: str, of: Operands, starts: Sequence[int], *details: str) -> CallPlan | None:
    """The inputs, end to end, are combined, and the outputs are cut from that at `starts`."""
    outputs, inputs, options, _, size = of
    dtype, op = inputs[0].dtype, options.reduceOp.op
    if dtype not in _NUMERIC or any(tensor.dtype != dtype for tensor in (*inputs, *outputs)):
        return None
    # Gloo cannot do these as they are asked, so they are done in int64.
    is_integer_mean = dtype in _INTEGRAL and op == ReduceOp.AVG
    is_widened = is_integer_mean or dtype in _UNKNOWN_TO_GLOO

    def join() -> Tensor:
        joined = torch.cat([tensor.data.reshape(-1) for tensor in inputs])
        return joined.long() if is_widened else joined

    def deliver(total: Tensor) -> None:
        total = total.div_(size, rounding_mode="trunc") if is_integer_mean else total
        for output, start in zip(outputs, starts, strict=False):
            output.data.copy_(total[start : start + output.numel()].view(output.shape))

    def in_shared_memory(group: Group) -> None:
        call = _call_on(name, inputs, repr(_OPS[op]), *details)
        if is_widened or len(inputs) > 1 or not starts:
            group.all_reduce_many(call, [total := join()], "sum" if is_integer_mean else _OPS[op])
            deliver(total)
        elif outputs is inputs:
            if not group.try_all_reduce_many(call, data := [inputs[0].data], _OPS[op]):
                group.all_reduce_many(call, data, _OPS[op])
        else:
            own = outputs[0].new_empty(outputs[0].shape)  # The output may lie within the input.
            group.reduce_scatter_into(call, own, inputs[0].data.contiguous(), _OPS[op])
            outputs[0].data.copy_(own)

    def on_gloo(gloo: dist.ProcessGroup) -> dist.Work:
        widened = dist.AllreduceOptions()
        widened.reduceOp = ReduceOp(ReduceOp.SUM if is_integer_mean else op)
        widened.timeout = options.timeout
        work, summing = Work(outputs, is_pending=True), gloo.allreduce([join()], widened)
        summing.get_future().add_done_callback(lambda f: work.run(lambda: deliver(f.wait()[0])))
        if not options.asyncOp:
            work.wait()
        return work

    return CallPlan(name, in_shared_memory if op in _OPS else None, on_gloo if is_widened else None)


def _all_reduce(of: Operands) -> CallPlan | None:
    """Several tensors would mean one for each device, unless the call is the coalesced one."""
    is_valid = len(of.inputs) == 1 or isinstance(of.options, dist.AllreduceCoalescedOptions)
    return _reduction("all_reduce", of, _starts(of.inputs)) if is_valid else None


def _reduce(of: Operands) -> CallPlan | None:
    root = of.options.rootRank
    is_valid = len(of.inputs) == 1 and 0 <= root < of.size
    return _reduction("reduce", of, [0] * (of.rank == root), f"dst={root}") if is_valid else None


def _reduce_scatter(of: Operands) -> CallPlan | None:
    """From a list with an input for each rank."""
    if len(of.inputs) != of.size or [of.inputs[of.rank].shape] != [t.shape for t in of.outputs]:
        return None
    return _reduction("reduce_scatter", of, [_starts(of.inputs)[of.rank]])


def _reduce_scatter_single(of: Operands) -> CallPlan | None:
    """Each output is this rank's part of one input."""
    if not _divide_evenly(of.inputs, of.outputs, of.size):
        return None
    pairs = zip(_starts(of.inputs), of.outputs, strict=True)
    return _reduction("reduce_scatter", of, [at + of.rank * part.numel() for at, part in pairs])


def _broadcast(of: Operands) -> CallPlan | None:
    root, data = of.options.rootRank, [tensor.data for tensor in of.inputs]
    if len(data) != 1 or not 0 <= root < of.size:
        return None
    call = _call_on("broadcast", data, f"src={root}")
    return CallPlan("broadcast", lambda group: group.broadcast_many(call, data, [root]))


def _all_gather(of: Operands) -> CallPlan | None:
    """The outputs receive rank 0's inputs, then rank 1's, and so on."""
    if [*map(_form, of.outputs)] != [*map(_form, of.inputs)] * of.size:
        return None
    parts = [of.outputs[i :: len(of.inputs)] for i in range(len(of.inputs))]
    return CallPlan("all_gather", partial(_gather, targets=parts, sources=of.inputs))


def _all_gather_single(of: Operands) -> CallPlan | None:
    """Each output receives all ranks' forms of one input."""

    def run(group: Group) -> None:
        wholes = [output.data.contiguous() for output in of.outputs]
        pairs = zip(wholes, of.inputs, strict=True)
        _gather(group, [[*whole.view(of.size, *part.shape)] for whole, part in pairs], of.inputs)
        for output, whole in zip(of.outputs, wholes, strict=True):
            if not output.is_contiguous():
                output.data.copy_(whole)

    return CallPlan("all_gather", run) if _divide_evenly(of.outputs, of.inputs, of.size) else None


def _gather(group: Group, targets: list[list[Tensor]], sources: list[Tensor]) -> None:
    """Fill `targets[i][r]` with rank r's `sources[i]`, all in one exchange."""
    for parts, source in zip(targets, sources, strict=True):
        parts[group.rank].data.copy_(source.data)
    every_part = [part.data for parts in targets for part in parts]
    roots = [*range(group.size)] * len(targets)
    group.broadcast_many(_call_on("all_gather", sources), every_part, roots)


def _divide_evenly(wholes: list[Tensor], parts: list[Tensor], size: int) -> bool:
    return [(t.dtype, t.numel()) for t in wholes] == [(t.dtype, t.numel() * size) for t in parts]


def _starts(tensors: list[Tensor]) -> list[int]:
    return [0, *accumulate(tensor.numel() for tensor in tensors[:-1])]


def _call_on(name: str, tensors: Sequence[Tensor], *details: str) -> Call:
    # As on Gloo, ranks must agree on the number of elements but not on the shape.
    return _named(name, details, *[(tensor.dtype, tensor.numel()) for tensor in tensors])


@lru_cache(maxsize=4096)
def _named(name: str, details: tuple[str, ...], *forms: tuple[torch.dtype, int]) -> Call:
    described = [describe(dtype, [numel]) for dtype, numel in forms]
    return named(f"{name}({', '.join([*described, *details])})")


class Method(NamedTuple):
    """A collective whose full form is `arity` tensors or lists of them, and then its options."""

    planner: Callable[[Operands], CallPlan | None]
    options: type
    arity: int

    def read(
        self, given: Sequence[Any], keywords: dict[str, Any], rank: int, size: int
    ) -> Operands | None:
        """A call's `Operands`; or None if they are not understood, or not dense CPU tensors.

        Shorthand such as `allreduce(tensor, op)` must take the same route as the full form. Under
        DDP's `join`, a rank that has run out of data answers in shorthand the others' full calls.
        """
        outputs_first = sorted(keywords, key=lambda name: not name.startswith("output"))
        values = [*given, *map(keywords.get, outputs_first)]
        options = next((v for v in values if isinstance(v, self.options)), None) or self.options()
        lists = []
        for value in values:
            if isinstance(value, (Tensor, list, tuple)):
                lists.append(tensors_in(value))
            elif value is options or value is None:
                continue
            elif isinstance(value, ReduceOp) and hasattr(options, "reduceOp"):
                options.reduceOp = value
            elif isinstance(value, int) and hasattr(options, "rootRank"):
                options.rootRank = value
            else:  # Such as a timeout of the call's own.
                return None
        is_taken = len(lists) == self.arity and all(
            each and all(map(_is_dense, each)) for each in lists
        )
        return Operands(lists[0], lists[-1], options, rank, size) if is_taken else None


def _is_dense(tensor: Tensor) -> bool:
    # A subclass may have no memory of its own.
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return is_ordinary and tensor.is_cpu and tensor.layout is torch.strided


# The collectives that the group does not spell out, under each name that some release of torch
# calls them by. Those with None are always Gloo's or NCCL's, as sends and receives are.
_SCATTER = Method(_reduce_scatter_single, dist.ReduceScatterOptions, 2)
_GATHER = Method(_all_gather_single, AllgatherOptions, 2)
METHODS: dict[str, Method | None] = {
    "allreduce": Method(_all_reduce, dist.AllreduceOptions, 1),
    "allreduce_coalesced": Method(_all_reduce, dist.AllreduceCoalescedOptions, 1),
    "reduce": Method(_reduce, dist.ReduceOptions, 1),
    "reduce_scatter": Method(_reduce_scatter, dist.ReduceScatterOptions, 2),
    "broadcast": Method(_broadcast, dist.BroadcastOptions, 1),
    **dict.fromkeys(["allgather", "allgather_coalesced"], Method(_all_gather, AllgatherOptions, 2)),
    **dict.fromkeys(["reduce_scatter_single", "reduce_scatter_single_coalesced"], _SCATTER),
    **dict.fromkeys(["_reduce_scatter_base", "reduce_scatter_tensor_coalesced"], _SCATTER),
    **dict.fromkeys(["all_gather_single", "all_gather_single_coalesced"], _GATHER),
    **dict.fromkeys(["_allgather_base", "allgather_into_tensor_coalesced"], _GATHER),
    **dict.fromkeys(["gather", "scatter", "alltoall", "all_to_all_single", "alltoall_base"]),
}
