"""The collectives that go through shared memory.

Each takes the arguments of the `ProcessGroup` method, and returns its task, or None to leave the
call to Gloo or NCCL. That choice rests only on what is equal on all ranks. Invalid arguments are
left to them too, so that they raise torch's usual errors.

Tasks work on `.data`: like Gloo's, these collectives are invisible to autograd.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from shoal.backend.dispatcher import Task
from shoal.groups.group import Call, Group, Op, describe, named

_OPS: dict[object, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}
_FLOATING = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_NUMERIC = _FLOATING | {torch.int8, torch.uint8, torch.int32, torch.int64}


def all_reduce(group: Group, tensors: list[Tensor], options: Any) -> Task | None:
    if not (_is_single(tensors) and (op := _op(tensors[0], options))):
        return None
    call = _call("all_reduce", tensors[0], repr(op))
    return Task(partial(group.all_reduce_many, call, [tensors[0].data], op), tensors)


def reduce(group: Group, tensors: list[Tensor], options: Any) -> Task | None:
    root = options.rootRank
    if not (_is_single(tensors) and 0 <= root < group.size and (op := _op(tensors[0], options))):
        return None
    call, data = _call("reduce", tensors[0], f"{op!r}, dst={root}"), tensors[0].data
    return Task(
        lambda: group.all_reduce_many(call, [data if group.rank == root else data.clone()], op),
        tensors,
    )


def reduce_scatter_single(group: Group, part: Tensor, whole: Tensor, options: Any) -> Task | None:
    if not (_divides(group, whole, part) and (op := _op(whole, options))):
        return None
    call, source, target = _call("reduce_scatter", whole, repr(op)), whole.data, part.data

    def run() -> None:
        total = source.clone(memory_format=torch.contiguous_format)
        group.all_reduce_many(call, [total], op)
        target.copy_(total.view(group.size, *target.shape)[group.rank])

    return Task(run, [part])


def broadcast(group: Group, tensors: list[Tensor], options: Any) -> Task | None:
    root = options.rootRank
    if not (_is_single(tensors) and 0 <= root < group.size):
        return None
    call = _call("broadcast", tensors[0], f"src={root}")
    return Task(partial(group.broadcast_many, call, [tensors[0].data], [root]), tensors)


def all_gather(
    group: Group, outputs: list[list[Tensor]], tensors: list[Tensor], options: Any
) -> Task | None:
    if not (_is_single(tensors) and len(outputs) == 1 and len(outputs[0]) == group.size):
        return None
    (mine,), (parts,) = tensors, outputs
    if not all(_is_dense(p) and (p.dtype, p.shape) == (mine.dtype, mine.shape) for p in parts):
        return None
    return Task(partial(_gather, group, [part.data for part in parts], mine.data), parts)


def all_gather_single(group: Group, whole: Tensor, part: Tensor, options: Any) -> Task | None:
    if not _divides(group, whole, part):
        return None
    source, target = part.data, whole.data

    def run() -> None:
        gathered = target.contiguous()
        _gather(group, gathered.view(group.size, *source.shape).unbind(), source)
        if gathered is not target:
            target.copy_(gathered)

    return Task(run, [whole])


def _gather(group: Group, parts: Sequence[Tensor], mine: Tensor) -> None:
    parts[group.rank].copy_(mine)
    group.broadcast_many(_call("all_gather", mine), parts, range(group.size))


def _is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)  # A subclass may have no memory of its own.
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_quantized
    )


def _is_single(tensors: list[Tensor]) -> bool:
    return isinstance(tensors, list) and len(tensors) == 1 and _is_dense(tensors[0])


def _divides(group: Group, whole: Tensor, part: Tensor) -> bool:
    """Whether `whole` holds one `part` for each rank."""
    return (
        _is_dense(whole)
        and _is_dense(part)
        and (whole.dtype, whole.numel()) == (part.dtype, part.numel() * group.size)
    )


def _op(tensor: Tensor, options: Any) -> Op | None:
    op = _OPS.get(options.reduceOp.op)
    return op if tensor.dtype in (_FLOATING if op == "mean" else _NUMERIC) else None


def _call(name: str, tensor: Tensor, detail: str = "") -> Call:
    # As on Gloo, ranks must agree on the number of elements but not on the shape.
    return _named(name, tensor.dtype, tensor.numel(), detail)


@lru_cache(maxsize=4096)
def _named(name: str, dtype: torch.dtype, count: int, detail: str) -> Call:
    return named(f"{name}({describe(dtype, [count])}{detail and ', '}{detail})")
