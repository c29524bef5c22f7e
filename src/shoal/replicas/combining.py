"""Combining values in cross-replica code, where one thread holds all of a process's components."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shoal.base.errors import MismatchError, contrast
from shoal.base.nests import map_leaves
from shoal.groups.group import WIDER, describe, named, reduce_in_rank_order
from shoal.groups.messages import broadcast_value
from shoal.groups.reductions import as_tensor, check_op
from shoal.groups.threads import reachable
from shoal.replicas.context import Site
from shoal.replicas.distributed import Distributed, Mirrored, Unanimous, select

# Sums each replica's tensors over the job, and returns the first replica's totals.
Summer = Callable[[list[list[Tensor]]], list[Tensor]]


def contributions(site: Site, op: str, value: Any) -> list[Any]:
    """What each local replica adds to a reduction of `value`."""
    check_op(op)
    count = len(site.devices)

    def spelled_out(leaf: Any) -> Any:
        if isinstance(leaf, Distributed) and not leaf._local_results():
            raise ValueError("This PerReplica has no values. Give it one for each replica.")
        if (
            op == "sum"
            and count > 1
            and not isinstance(leaf, (Distributed, Unanimous, bool, type(None)))
        ):
            raise ValueError(
                f"A sum of one plain {type(leaf).__name__} over {count} replicas is ambiguous: it "
                "could count once, or once for each. Pass a PerReplica, or a tensor that each "
                "replica made."
            )
        is_variable = isinstance(leaf, Distributed) and leaf._for_replica(0) is leaf
        return Mirrored(part.detach() for part in leaf._local_results()) if is_variable else leaf

    value = map_leaves(spelled_out, value)
    return [select(value, index, count) for index in range(count)]


def reduce_all(
    site: Site, op: str, values: Sequence[Any], summer: Summer | None = None
) -> list[Tensor]:
    """Reduce each value over all replicas of the job, in one fused exchange."""
    columns = [[as_tensor(part) for part in contributions(site, op, v)] for v in values]
    forms = [[describe(t.dtype, t.shape) for t in column] for column in columns]
    call = named(f"reducing by {str(op)!r}: {', '.join(form[0] for form in forms)}")
    if op == "only_first_replica":
        firsts = [column[0].clone() for column in columns]
        return list(broadcast_value(site.workers, call, firsts, 0, site.devices[0]))
    for form in forms:
        if len(set(form)) > 1:
            raise MismatchError(
                f"Cannot add {contrast(form)}. For parts that differ in length, use "
                "`strategy.reduce(op, value, axis=0)`."
            )
    rows = [[_own_copy(column, index) for column in columns] for index in range(len(site.devices))]
    if summer is not None:
        totals = summer(rows)
    else:
        totals = [_add(parts) for parts in zip(*rows, strict=True)]
        site.workers.all_reduce_many(call, totals, "sum")
    totals = [total / site.size if op == "mean" else total for total in totals]
    dtypes = [column[0].dtype for column in columns]
    return [t.to(d) if d.is_floating_point else t for t, d in zip(totals, dtypes, strict=True)]


def _own_copy(column: Sequence[Tensor], index: int) -> Tensor:
    tensor = column[index]
    if tensor.is_sparse and not all(other.is_sparse for other in column):
        tensor = tensor.to_dense()
    return tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=True)


def _add(parts: Sequence[Tensor]) -> Tensor:
    total = reduce_in_rank_order([reachable(part) for part in parts], "sum", reuse_first=True)
    return total.coalesce() if total.is_sparse else total
