"""Matrix products. One that sums over rows, as a weight's gradient does, sums over replicas."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from shoal.compat.dispatch import Schema
from shoal.data.splitting import share_sizes
from shoal.whole.split.operand import Split
from shoal.whole.split.rules.call import Local, OpCall, Rule, by_name, require, rule_for

aten = torch.ops.aten

# For each product that can write its result: the one that returns it, and its factors' names.
WRITING = {
    "aten.mm": (aten.mm, "self", "mat2"),
    "aten.bmm": (aten.bmm, "self", "mat2"),
    "aten.addmm": (aten.mm, "mat1", "mat2"),
    "aten.baddbmm": (aten.bmm, "batch1", "batch2"),
}

_UNEVEN = 1.25  # The largest share of a chunk, as a multiple of an even one.
_WIDENING = 4  # A product this many times as large as its factor repays moving that factor.
_GROUPS_ALIGNMENT = 16  # Bytes. `grouped_mm` pads its result's rows to this, and needs them so.


def product(result: str, **factors: str) -> Rule:
    """For a product whose axes are lettered as in `einsum`, perhaps added to a broadcast `self`."""

    def rule(call: OpCall) -> Any:
        lead, has_addend = call.lead, "self" not in factors
        require(all(call[name].ndim == len(letters) for name, letters in factors.items()))
        letters = factors.get(call.lead_name, result[-lead.ndim :])
        require(len(letters) == lead.ndim)
        letter = letters[lead.split_axis]
        axes = {name: each.index(letter) for name, each in factors.items() if letter in each}
        if letter not in result:
            if not has_addend:
                return Local(call, by_name(axes), None)
            require(lead.is_floating_point())  # For integers, `beta` is rounded.
            total = call.total(call.run(by_name(axes), self=lead.held_rows().new_zeros(()), beta=0))
            return total.add(call["self"], alpha=call["beta"]) if call["beta"] else total
        lengths = {a: call[name].shape[i] for name in factors for i, a in enumerate(factors[name])}
        if prod(lengths[a] for a in result) >= _WIDENING * lead.numel() and _is_uneven_chunk(lead):
            return _on_even_shares(call)
        axis = result.index(letter) - len(result)
        if has_addend and call["self"].ndim >= -axis and call["self"].shape[axis] != 1:
            axes["self"] = axis
        recipe = Local(call, by_name(axes), axis)
        gathers = any(isinstance(call[name], Split) for name in factors if name not in axes)
        return partial(_spreading, recipe) if gathers else recipe

    return rule


rule_for("mm")(product("ij", self="ik", mat2="kj"))
rule_for("bmm")(product("bij", self="bik", mat2="bkj"))
rule_for("mv")(product("i", self="ik", vec="k"))
rule_for("dot")(product("", self="k", tensor="k"))
rule_for("addmm")(product("ij", mat1="ik", mat2="kj"))
rule_for("baddbmm")(product("bij", batch1="bik", batch2="bkj"))


def _spreading(recipe: Local, args: Any, kwargs: Any) -> Any:
    """To compare all pairs of rows, one side must be gathered. That keeps the result divided."""
    result = recipe(args, kwargs)
    result.communicator.spread_bytes += result.nbytes
    return result


def _is_uneven_chunk(tensor: Split) -> bool:
    """Whether it was cut from a matrix, as a loop over chunks of tokens does to save memory.

    Anything with more axes may be given them back, and for that its shares must stay whole rows.
    """
    sizes, source = tensor.split_sizes, tensor.selected_from
    is_chunk = source is not None and len(source.shape) == 2
    return is_chunk and max(sizes) > _UNEVEN * max(share_sizes(sum(sizes), len(sizes)))


def _on_even_shares(call: OpCall) -> Any:
    """A chunk mostly lies on one replica, for whose loss all the others would wait."""
    lead, communicator = call.lead, call.communicator
    axis, sizes = lead.split_axis, share_sizes(sum(call.sizes), communicator.size)
    own = communicator.own(lead.for_reading(call.schema.name), axis, sizes)
    result = call.op(**call.given | {call.lead_name: lead.new_split(own, axis, sizes)})
    communicator.spread_bytes += result.nbytes
    return result


def write_product(schema: Schema, given: dict[str, Any]) -> Tensor:
    """For `addmm_` and `out=`, whose target need not be divided as the factors are, or at all."""
    multiply, *names = WRITING[schema.name.removesuffix("_")]
    target, (left, right) = given[schema.written[0]], map(given.__getitem__, names)
    splits = [each for each in (left, right) if isinstance(each, Split)]
    require(splits and target.is_floating_point() and given.get("beta", 1) == 1)
    require(left.ndim == right.ndim and target.shape == (*left.shape[:-1], right.shape[-1]))
    require(target.dtype == given.get("out_dtype", left.dtype))
    lead = max(splits, key=Tensor.numel)
    is_summed = lead.split_axis == lead.ndim - (1 if lead is left else 2)
    # All replicas need all of a plain target. To gather the factor instead may well move less.
    require(is_summed or isinstance(target, Split) or target.numel() <= lead.numel())
    result = multiply(left, right, *[given["out_dtype"]] if "out_dtype" in given else [])
    if "self" in names:
        return target.copy_(result)  # type: ignore[no-any-return]
    return torch.add(given["self"], result, alpha=given.get("alpha", 1), out=target)


@rule_for("_grouped_mm")
def grouped(call: OpCall) -> Any:
    """Entries in groups that end at `offs`, each with its own matrix; or those matrices' gradient.

    A replica has a run of the entries, and so the part of each group that falls in that run.
    """
    left, right, lead = call["self"], call["mat2"], call.lead
    require(left.ndim == 2 and call["offs"] is not None and call["bias"] is None)
    is_summed = right.ndim == 2
    axes = {"self": 1, "mat2": 0} if is_summed else {"self": 0}
    require(axes.get(call.lead_name) == lead.split_axis and min(call.sizes) > 0)
    require(right.shape[-1] * right.itemsize % _GROUPS_ALIGNMENT == 0)
    parts = {name: call.part(call[name], axes.get(name)) for name in ("self", "mat2", "offs")}
    start = sum(call.sizes[: call.communicator.rank])
    parts["offs"] = (parts["offs"] - start).clamp_(0, call.own_length)
    result = call.op(**call.given | parts)
    return call.total(result) if is_summed else call.split(result, 0)
