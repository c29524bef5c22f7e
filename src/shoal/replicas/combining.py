"""Combining values in cross-replica code, where one thread holds all of a process's components."""

from typing import Any

from torch import Tensor

from shoal.base.errors import MismatchError, contrast
from shoal.base.nests import map_leaves
from shoal.groups.group import describe
from shoal.groups.reductions import as_tensor, check_op, reduce_many
from shoal.replicas.context import WorkerContext
from shoal.replicas.distributed import CommonNumber, Distributed, Mirrored, select


def contributions(op: str, value: Any, count: int) -> list[Any]:
    """What each of `count` local replicas adds to a reduction of `value`."""
    check_op(op)

    def components(leaf: Any) -> Any:
        if isinstance(leaf, Distributed):
            if not (parts := leaf._local_results()):
                raise ValueError("This PerReplica has no values. Give it one for each replica.")
            is_variable = leaf._for_replica(0) is leaf
            return Mirrored(part.detach() for part in parts) if is_variable else leaf
        if op == "sum" and count > 1 and not isinstance(leaf, (CommonNumber, bool, type(None))):
            raise ValueError(
                f"A sum of one plain {type(leaf).__name__} over {count} replicas is ambiguous: it "
                "could count once, or once for each. Pass a PerReplica, or a tensor that each "
                "replica made."
            )
        return leaf

    value = map_leaves(components, value)
    return [select(value, index, count) for index in range(count)]


def terms_of(op: str, value: Any, count: int) -> list[Tensor]:
    """The `contributions` to a reduction of one tensor, in a form in which they can be added."""
    terms = [as_tensor(part) for part in contributions(op, value, count)]
    if op == "only_first_replica":
        return terms
    if len(set(forms := [describe(term.dtype, term.shape) for term in terms])) > 1:
        raise MismatchError(
            f"Cannot add {contrast(forms)}. For parts that differ in length, use "
            "`strategy.reduce(op, value, axis=0)`."
        )
    return terms if all(term.is_sparse for term in terms) else [t.to_dense() for t in terms]


def reduce_variable(worker: WorkerContext, op: str, name: str, value: Any) -> Tensor:
    """Reduce the components of the variable `name`, or the writes to it, over the whole job."""
    worker.require_open(f"`{name}`")
    terms = terms_of(op, value, worker.count)
    return reduce_many(worker.group, f"reducing by {str(op)!r}", op, [terms], worker.size)[0]
