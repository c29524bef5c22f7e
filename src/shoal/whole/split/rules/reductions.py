"""Reductions. Over the split axis, replicas reduce their own rows and then combine the results."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from shoal.base.nests import map_tensors
from shoal.whole.split.rules.along import axes_in, reducing_dim
from shoal.whole.split.rules.call import Local, OpCall, Rule, require, rule_for
from shoal.whole.split.rules.pointwise import pointwise

# Given the call and the axes to reduce, a `Local` or the plain result, with those axes or not.
Across = Callable[[OpCall, list[int]], Any]


def _reduce(across: Across, call: OpCall) -> Any:
    if "other" in call.given:  # `max` and `min` of two tensors.
        return pointwise(call)
    lead = call.lead
    require(call["dim"] != [] or call.schema.name not in ("aten.any", "aten.all"))
    dims = axes_in(call["dim"], lead.ndim)
    require(len(set(dims)) == len(dims))
    if lead.split_axis not in dims:
        return reducing_dim(call)
    if isinstance(result := across(call, dims), Local):
        return result
    lead.keep_gradient_split()
    kept = [1 if axis in dims else length for axis, length in enumerate(lead.shape)]
    shape = kept if call["keepdim"] else [n for i, n in enumerate(kept) if i not in dims]
    return map_tensors(lambda each: each.reshape(shape), result)


def reduction(names: str) -> Callable[[Across], Rule]:
    return lambda across: rule_for(names)(partial(_reduce, across))


def _own_result(call: OpCall, **changes: Any) -> Any:
    return call.run(lambda *_: call.lead.split_axis, **changes)


def _stacked(call: OpCall, own: Tensor) -> Tensor:
    return call.communicator.stack(own, call.sizes, call.schema.name)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """16-bit floats are summed as float32, so that they are rounded only once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _count(call: OpCall, dims: list[int]) -> int:
    return prod(call.lead.shape[dim] for dim in dims)


@reduction("sum nansum")
def _sum(call: OpCall, dims: list[int]) -> Any:
    dtype = call["dtype"] or call.lead.dtype
    if _wide(dtype) == dtype:
        return Local(call, lambda *_: call.lead.split_axis, None)
    return call.total(_own_result(call, dtype=_wide(dtype))).to(dtype)


@reduction("mean")
def _mean(call: OpCall, dims: list[int]) -> Any:
    dtype = call["dtype"] or call.lead.dtype
    require(dtype.is_floating_point or dtype.is_complex)
    total = call.total(call.lead.held_rows().sum(dims, dtype=_wide(dtype)))
    return (total / _count(call, dims)).to(dtype)


@reduction("count_nonzero prod amax amin any _is_any_true all _is_all_true logsumexp")
def _twice(call: OpCall, dims: list[int]) -> Any:
    """The replicas' results are reduced again: by the same operator, or else by its kin."""
    name, own = call.schema.name.removeprefix("aten."), _own_result(call)
    kin = {"count_nonzero": "sum", "_is_any_true": "any", "_is_all_true": "all"}
    return getattr(torch, kin.get(name, name))(_stacked(call, own), 0).to(own.dtype)


@rule_for("bincount")
def bincount(call: OpCall) -> Any:
    """As for a confusion matrix. Replicas first agree on the number of bins."""
    values = call["self"]
    require(call.lead_name == "self" and values.ndim == 1 and call["weights"] is None)
    require(not values.is_floating_point() and values.dtype is not torch.bool)
    least, most = int(values.min()), int(values.max())
    require(least >= 0 and call["minlength"] >= 0)
    return call.total(call.run(lambda *_: 0, minlength=max(most + 1, call["minlength"])))


@reduction("linalg_vector_norm")
def _norm(call: OpCall, dims: list[int]) -> Any:
    norms = _stacked(call, _own_result(call))
    return torch.linalg.vector_norm(norms, call["ord"], 0) if call["ord"] else norms.sum(0)


@reduction("var std var_mean std_mean")
def _variance(call: OpCall, dims: list[int]) -> Any:
    """In two passes for accuracy."""
    name, dtype, count = call.schema.name, call.lead.dtype, _count(call, dims)
    freedom = count - (1 if call["correction"] is None else call["correction"])
    require(dtype.is_floating_point and freedom > 0)
    rows = call.lead.held_rows().to(_wide(dtype))
    mean = call.total(rows.sum(dims, keepdim=True)) / count
    variance = call.total((rows - mean).square_().sum(dims)) / freedom
    spread = (variance.sqrt() if "std" in name else variance).to(dtype)
    return (spread, mean.to(dtype)) if name.endswith("mean") else spread


@rule_for("histc")
def histc(call: OpCall) -> Any:
    require(call["min"] != call["max"])  # Or each replica would take its bins from its own rows.
    return Local(call, lambda *_: call.lead.split_axis, None)


@reduction("max min argmax argmin")
def _extreme(call: OpCall, dims: list[int]) -> Any:
    """Of equal values, the first wins."""
    name, lead = call.schema.name, call.lead
    choose = torch.max if name.endswith("max") else torch.min
    if call["dim"] is None and "arg" not in name:
        return choose(_stacked(call, _own_result(call)))
    rows = lead.own_rows()
    if not call.has_rows:
        rows = rows.new_zeros(call.own_shape(lead.shape, lead.split_axis))
    start = sum(call.sizes[: lead.communicator.rank])
    if call["dim"] is None:  # Positions count through the flattened tensor.
        require(lead.split_axis == 0)
        rows, start = rows.flatten(), start * prod(lead.shape[1:])
    values, positions = choose(rows, lead.split_axis)
    best, holders = choose(_stacked(call, values), 0)
    positions = _stacked(call, positions + start).gather(0, holders[None])
    return positions if "arg" in name else (best, positions)
