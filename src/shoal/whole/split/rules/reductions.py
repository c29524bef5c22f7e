"""Reductions. Over the split axis, replicas reduce their own rows and then combine the results."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from shoal.whole.split.rules.along import axes_in, reducing_dim
from shoal.whole.split.rules.call import Call, Local, Rule, require, rules_for
from shoal.whole.split.rules.gradients import keep_gradient_split
from shoal.whole.split.rules.pointwise import pointwise

# Given the call and the axes to reduce, a `Local` or the plain result, with those axes or not.
Across = Callable[[Call, list[int]], Any]


def reduction(across: Across) -> Rule:
    def rule(call: Call) -> Any:
        if "other" in call.given:  # `max` and `min` of two tensors.
            return pointwise(call)
        lead = call.lead
        require(call["dim"] != [] or call.schema.name not in ("aten.any", "aten.all"))
        dims = axes_in(call["dim"], lead.ndim)
        require(len(set(dims)) == len(dims))
        if lead.split_axis not in dims:
            return reducing_dim(call)
        kept = [1 if axis in dims else length for axis, length in enumerate(lead.shape)]
        shape = kept if call["keepdim"] else [n for i, n in enumerate(kept) if i not in dims]
        result = across(call, dims)
        if isinstance(result, Local):
            return result
        keep_gradient_split(lead)
        if isinstance(result, Tensor):
            return result.reshape(shape)
        return tuple(each.reshape(shape) for each in result)

    return rule


def _own_result(call: Call, **changes: Any) -> Any:
    return call.run(lambda *_: call.lead.split_axis, **changes)


def _stacked(call: Call, partial: Tensor) -> Tensor:
    return call.communicator.stack(partial, call.sizes, call.schema.name)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """16-bit floats are summed as float32, so that they are rounded only once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _count(call: Call, dims: list[int]) -> int:
    return prod(call.lead.shape[dim] for dim in dims)


def _sum(call: Call, dims: list[int]) -> Any:
    dtype = call["dtype"] or call.lead.dtype
    if _wide(dtype) == dtype:
        return Local(call, lambda *_: call.lead.split_axis, None)
    return call.total(_own_result(call, dtype=_wide(dtype))).to(dtype)


def _mean(call: Call, dims: list[int]) -> Any:
    dtype = call["dtype"] or call.lead.dtype
    require(dtype.is_floating_point or dtype.is_complex)
    total = call.total(call.lead.own_rows().sum(dims, dtype=_wide(dtype)))
    return (total / _count(call, dims)).to(dtype)


def _twice(combine: Callable[[Tensor, int], Tensor]) -> Across:
    def across(call: Call, dims: list[int]) -> Tensor:
        partial = _own_result(call)
        return combine(_stacked(call, partial), 0).to(partial.dtype)

    return across


def _norm(call: Call, dims: list[int]) -> Any:
    norms = _stacked(call, _own_result(call))
    return torch.linalg.vector_norm(norms, call["ord"], 0) if call["ord"] else norms.sum(0)


def _variance(call: Call, dims: list[int]) -> Any:
    """`var`, `std`, `var_mean` and `std_mean`, in two passes for accuracy."""
    name, dtype, count = call.schema.name, call.lead.dtype, _count(call, dims)
    freedom = count - (1 if call["correction"] is None else call["correction"])
    require(dtype.is_floating_point and freedom > 0)
    rows = call.lead.own_rows().to(_wide(dtype))
    mean = call.total(rows.sum(dims, keepdim=True)) / count
    variance = call.total((rows - mean).square_().sum(dims)) / freedom
    spread = (variance.sqrt() if "std" in name else variance).to(dtype)
    return (spread, mean.to(dtype)) if name.endswith("mean") else spread


def _extreme(call: Call, dims: list[int]) -> Any:
    """`max`, `min`, `argmax` and `argmin`. Of equal values, the first wins."""
    name, lead = call.schema.name, call.lead
    choose = torch.max if name.endswith("max") else torch.min
    if call["dim"] is None and "arg" not in name:
        return choose(_stacked(call, _own_result(call)))
    rows = (
        lead.own_rows()
        if call.has_rows
        else lead.own_rows().new_zeros(call.own_shape(lead.shape, lead.split_axis))
    )
    start = sum(call.sizes[: lead.communicator.rank])
    if call["dim"] is None:  # Positions count through the flattened tensor.
        require(lead.split_axis == 0)
        rows, start = rows.flatten(), start * prod(lead.shape[1:])
    values, positions = choose(rows, lead.split_axis)
    best, holders = choose(_stacked(call, values), 0)
    positions = _stacked(call, positions + start).gather(0, holders[None])
    return positions if "arg" in name else (best, positions)


RULES = {
    **rules_for(reduction(_sum), "sum nansum"),
    **rules_for(reduction(_mean), "mean"),
    **rules_for(reduction(_twice(torch.sum)), "count_nonzero"),
    **rules_for(reduction(_twice(torch.prod)), "prod"),
    **rules_for(reduction(_twice(torch.amax)), "amax"),
    **rules_for(reduction(_twice(torch.amin)), "amin"),
    **rules_for(reduction(_twice(torch.any)), "any _is_any_true"),
    **rules_for(reduction(_twice(torch.all)), "all _is_all_true"),
    **rules_for(reduction(_twice(torch.logsumexp)), "logsumexp"),
    **rules_for(reduction(_norm), "linalg_vector_norm"),
    **rules_for(reduction(_variance), "var std var_mean std_mean"),
    **rules_for(reduction(_extreme), "max min argmax argmin"),
}
