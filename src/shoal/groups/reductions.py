"""Combining one value a replica into one value for all. Every member of the group calls these."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from shoal.base.errors import MismatchError, contrast
from shoal.base.nests import children, rebuild
from shoal.groups.calls import Call, all_reduce_call, describe, named
from shoal.groups.group import WIDER, Group, reduce_in_rank_order
from shoal.groups.messages import all_gather_json, broadcast_value
from shoal.groups.threads import reachable
from shoal.tensors.devices import in_float64

# In `reduce` and `mean`, integers keep their dtype, and booleans are counted as torch counts them.
_SUMMED_IN = WIDER | {torch.int16: torch.int16, torch.bool: torch.int64}
_form = attrgetter("dtype", "shape", "is_sparse")


def check_op(op: str) -> None:
    if op not in ("sum", "mean", "only_first_replica"):
        raise ValueError(
            f"Unknown op {op!r}. `reduce` takes 'sum', 'mean' or 'only_first_replica'; "
            "for 'min' and 'max' use `all_reduce`."
        )


def reduce_many(
    group: Group, doing: str, op: str, terms: Sequence[Sequence[Tensor]], count: int
) -> list[Tensor]:
    """Reduce several values in one exchange. `terms[i]` holds this member's terms of the i-th.

    They are added in order, and then over members. A mean divides by `count`. 16-bit floats are
    rounded once, at the end; sums of int16 and bool are int32. The results are new tensors.
    """
    firsts = [own[0] for own in terms]
    if op == "only_first_replica" and firsts:
        chiefs = broadcast_value(group, named(doing), firsts, 0, firsts[0].device)
        return [tensor.clone() for tensor in chiefs]
    totals = [*map(_local_sum, terms)]
    group.all_reduce_many(_sum_call(doing, *map(_form, totals)), totals, "sum")
    totals = [total / count for total in totals] if op == "mean" else totals
    return [*map(_narrowed, totals, firsts)]


def reduce(group: Group, op: str, value: Any, axis: int | None) -> Any:
    """Combine over replicas and, if given, along `axis`, where the parts may differ in length."""
    check_op(op)
    op = str(op)

    def combine(tensor: Tensor, name: str) -> Tensor:
        doing = f"reduce({op!r}{name}, axis={axis})"
        if op == "only_first_replica":
            return reduce_many(group, doing, op, [[tensor]], group.size)[0]
        total, count = _widened(tensor), group.size
        if axis is not None:
            _check_axis(tensor, axis, "reduce")
            lengths = group.all_gather_bytes(named(doing), b"%d" % tensor.shape[axis])
            total, count = total.sum(axis), sum(map(int, lengths))
        group.all_reduce_many(_sum_call(doing, _form(total)), [total], "sum")
        return _narrowed(total / count if op == "mean" else total, tensor)

    def combine_numbers(number: float, name: str) -> float:
        # Python's own arithmetic: exact for integers, and an idle replica's 0 adds to floats.
        if axis is not None:
            _check_axis(torch.zeros((), device="cpu"), axis, "reduce")
        numbers = all_gather_json(group, named(f"reduce({op!r}{name}) of a number"), number)
        results = {"sum": sum(numbers), "mean": sum(numbers) / len(numbers)}
        return cast(float, results.get(op, numbers[0]))

    return _each_leaf(combine, combine_numbers, value)


def weighted_mean(group: Group, value: Any, parts: tuple[float, ...]) -> Any:
    """The mean by `parts`, one a replica. A value with no weight is left out: it may be NaN."""

    def combine(tensor: Tensor, name: str) -> Tensor:
        total = _widened(tensor)
        if not total.is_floating_point() and not total.is_complex():
            total = in_float64(total)
        mine = parts[group.rank]
        total = total.mul_(mine / sum(parts)) if mine else total.zero_()
        group.all_reduce_many(_sum_call(f"mean(){name}", _form(total)), [total], "sum")
        return _narrowed(total if any(parts) else total.fill_(torch.nan), tensor)

    def combine_numbers(number: float, name: str) -> float:
        numbers = all_gather_json(group, named(f"mean(){name} of a number"), number)
        terms = [x * (part / sum(parts)) for x, part in zip(numbers, parts, strict=True) if part]
        return sum(terms) if terms else math.nan

    return _each_leaf(combine, combine_numbers, value)


def gather(group: Group, value: Any, axis: int) -> Any:
    """Join the replicas' tensors along `axis`, in order. Lists of strings or numbers join too."""
    items = children(value)
    if type(value) in (list, tuple) and all(isinstance(x, (str, int, float)) for x in value):
        lists = all_gather_json(group, named("gather() of a list"), value)
        return type(value)(item for part in lists for item in part)
    if items is not None:
        return rebuild(value, [gather(group, item, axis) for item in items])

    tensor = as_tensor(value)
    _check_axis(tensor, axis, "gather")
    parts = group.gather(named(f"gather(axis={axis})"), tensor)
    # An empty part need not match: it may be `torch.empty(0)`, or padded to another length.
    filled = [part for part in parts if part.ndim and part.numel()] or parts
    others = {(*part.shape[:axis], *part.shape[axis:][1:], part.ndim) for part in filled}
    if len(others) > 1:
        raise MismatchError(
            f"`gather` needs shapes that differ only on axis {axis}, but got "
            f"{contrast(tuple(part.shape) for part in parts)}. Pad them to one size first."
        )
    return torch.cat(filled, axis)


def _each_leaf(
    on_tensor: Callable[[Tensor, str], Any],
    on_number: Callable[[Any, str], Any],
    value: Any,
    path: str = "",
) -> Any:
    """Combine each leaf. The functions also get its name, so that a mismatch of keys is caught."""
    items = children(value)
    if items is not None:
        keys = list(value) if isinstance(value, Mapping) else range(len(items))
        paths = [f"{path}[{key!r}]" for key in keys]
        return rebuild(value, [*map(partial(_each_leaf, on_tensor, on_number), items, paths)])
    name = f" of value{path}" if path else ""
    if isinstance(value, (int, float, np.number, np.bool_)):
        return on_number(value.item() if isinstance(value, np.generic) else value, name)
    return None if value is None else on_tensor(as_tensor(value), name)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, (np.ndarray, np.generic, int, float)):
        return torch.tensor(value, device="cpu")
    raise TypeError(
        f"A {type(value).__name__} cannot be combined over replicas. Pass tensors, numbers, "
        "or lists, tuples and dicts of those."
    )


def _widened(tensor: Tensor) -> Tensor:
    """A copy in a dtype that has room for a sum."""
    return tensor.to(_SUMMED_IN.get(tensor.dtype, tensor.dtype), copy=True)


def _narrowed(total: Tensor, term: Tensor) -> Tensor:
    return total.to(term.dtype) if term.is_floating_point() else total


def _local_sum(terms: Sequence[Tensor]) -> Tensor:
    total = terms[0].to(WIDER.get(terms[0].dtype, terms[0].dtype), copy=True)
    if len(terms) > 1:
        total = reduce_in_rank_order([*map(reachable, [total, *terms[1:]])], "sum", True)
    return total.coalesce() if total.is_sparse else total


@lru_cache(maxsize=4096)
def _sum_call(doing: str, *forms: tuple[torch.dtype, torch.Size, bool]) -> Call:
    """Name a sum of tensors of these forms, or raise for a dtype that cannot be added."""
    for form in forms:
        all_reduce_call("sum", *form)
    return named(f"{doing} on {', '.join(describe(*form) for form in forms)}")


def _check_axis(tensor: Tensor, axis: int, function: str) -> None:
    if not -tensor.ndim <= axis < tensor.ndim:
        repair = "Pass `axis=None`" if function == "reduce" else "Pass `value.reshape(1)`"
        raise ValueError(
            f"`{function}` along axis {axis} needs a tensor with that axis, not one of shape "
            f"{tuple(tensor.shape)}. {repair} for a scalar."
        )
