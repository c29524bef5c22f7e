"""How operators run on shards. One that has no rule gathers: slow, but never wrong.

A view exchanges nothing, and neither does an elementwise operator, whose result is a shard too. A
norm exchanges one number. Anything else gives a plain tensor, and if it writes to a shard, each
replica keeps its rows of what was written.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.compat.dispatch import Operator, Schema, schema_of
from shoal.compat.sharding import is_shard
from shoal.whole.split.rules.call import Declined, map_argument, require, tensors_among
from shoal.whole.split.storage import Window, look_through

Given = dict[str, Any]  # An operator's arguments, by name.
Rule = Callable[[Operator, Schema, Given], Any]

# Besides those that torch tags as pointwise.
_ELEMENTWISE = """copy fill zero where lerp masked_fill floor_divide _to_copy record_stream
    empty_like zeros_like ones_like full_like"""
_OVER_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_NOT_ELEMENTWISE = ("_foreach_max", "_foreach_powsum", "_foreach_mm")


def dispatch(op: Operator, args: Sequence[Any], kwargs: Given) -> Any:
    schema = schema_of(op)
    given = dict(zip(schema.arguments, args, strict=False), **kwargs)
    memories = [shard.shard_memory for shard in written_shards(schema, given)]
    for memory in memories:
        memory.begin_write()
    if memories and not memories[0].is_lent:
        for operand in tensors_among(given.values()):
            if operand.ndim and not is_shard(operand):
                memories[0].home.expect_alike(f"an operand of {schema.name}", operand)
    return _run(op, schema, given)


def written_shards(schema: Schema, given: Given) -> list[Any]:
    return [*filter(is_shard, tensors_among(map(given.get, schema.written)))]


def needs_no_values(schema: Schema) -> bool:
    name = schema.name.removeprefix("aten.")
    return name.endswith("_like") or name.startswith("new_") or name == "is_same_size"


def window_of(tensor: Tensor) -> Window:
    return Window(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _run(op: Operator, schema: Schema, given: Given) -> Any:
    try:
        return _rule_for(op)(op, schema, given)
    except Declined:
        pass
    return _on_wholes(op, schema, given)


@cache
def _rule_for(op: Operator) -> Rule:
    schema = schema_of(op)
    name = schema.name.removeprefix("aten.")
    if schema.is_view or schema.changes_shape:
        return _view
    if name in _RULES:
        return _RULES[name]
    if name.startswith(_OVER_LISTS):
        return _one_at_a_time if name in _NOT_ELEMENTWISE else _elementwise_over_lists
    is_elementwise = schema.is_pointwise or name.removesuffix("_") in _ELEMENTWISE.split()
    return _elementwise if is_elementwise and not schema.is_random else _on_wholes


def _call(op: Operator, schema: Schema, given: Given) -> Any:
    args = [given[name] for name in schema.positional if name in given]
    kwargs = {name: value for name, value in given.items() if name not in schema.positional}
    return compat.dispatch.call_as_usual(op, args, kwargs)


def _on_wholes(op: Operator, schema: Schema, given: Given) -> Any:
    bases: dict[Any, Tensor] = {}  # By memory, so that aliases stay aliases.
    wholes: dict[int, Tensor] = {}

    def whole(value: Any) -> Any:
        if not is_shard(value):
            return value
        if needs_no_values(schema):
            layout = value.shape, value.stride()
            return torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
        if (memory := value.shard_memory) not in bases:
            bases[memory] = memory.gather(schema.name)
        view = look_through(bases[memory], value.dtype, window_of(value))
        return wholes.setdefault(id(value), view)

    result = _call(op, schema, {name: map_argument(whole, each) for name, each in given.items()})
    originals = {}
    for shard in written_shards(schema, given):
        if wholes[id(shard)].shape != shard.shape:
            raise ShoalError(f"{schema.name} would resize a sharded tensor. Leave out `out=`.")
        if not shard.shard_memory.is_lent:
            shard.shard_memory.keep(bases[shard.shard_memory])
        originals[id(wholes[id(shard)])] = shard
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


def _view(op: Operator, schema: Schema, given: Given) -> Any:
    """It is tried on a tensor without data, to learn where it lies in the same memory."""
    shard, *others = given.values()
    if op is torch.ops.aten.set_.source_Tensor and is_shard(shard):
        shard.data = others[0]
        return shard
    require(is_shard(shard))
    memory = shard.shard_memory
    if schema.name in ("aten.set_", "aten.resize_", "aten.resize_as_"):
        raise ShoalError(f"{schema.name} cannot move a sharded tensor. Assign to its `.data`.")
    require(not tensors_among(others))
    blank = torch.empty(memory.shape, dtype=memory.dtype, device="meta")
    blank = look_through(blank, shard.dtype, window_of(shard))
    found = _call(op, schema, given | {schema.arguments[0]: blank})
    require(not any(each.is_conj() or each.is_neg() for each in tensors_among([found])))
    if schema.changes_shape:
        compat.dispatch.replace_wrapper(shard, shard.view_through(found))
        return shard
    return map_argument(shard.view_through, found)


# ---- Elementwise operators ----


def _lead(operands: Sequence[Any], written: Sequence[Any]) -> Any:
    """The shard whose rows all `operands` can be cut to; None if there is none among them."""
    tensors: list[Any] = tensors_among(operands)
    if not (shards := [*filter(is_shard, tensors)]):
        return None
    lead = shards[0]
    require(all(each.is_in_rows and each.shape == lead.shape for each in shards))
    require(all(map(is_shard, written)))
    for tensor in tensors:
        if tensor.ndim and not is_shard(tensor):
            # In the per-replica loop each replica has its own, so the result must be whole.
            require(written and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__)
            require(tensor.layout is torch.strided)
    return lead


def _rows(lead: Any, value: Any) -> Any:
    if is_shard(value):
        return value.shard_memory.rows()
    if lead is None or not isinstance(value, Tensor) or not value.ndim:
        return value
    return lead.shard_memory.home.own(value.expand(lead.shape))


def _elementwise(op: Operator, schema: Schema, given: Given) -> Any:
    written = tensors_among(map(given.get, schema.written))
    lead = _lead([*given.values()], written)
    require(given.get("device") in (None, lead.device))
    require(given.get("layout") in (None, torch.strided))
    result = _call(op, schema, {name: _rows(lead, value) for name, value in given.items()})
    if written:
        return result if result is None else written[0] if len(written) == 1 else (*written,)
    return (*map(lead.with_rows, result),) if type(result) is tuple else lead.with_rows(result)


def _lists(given: Given) -> Given:
    return {name: each for name, each in given.items() if isinstance(each, list) and each}


def _elementwise_over_lists(op: Operator, schema: Schema, given: Given) -> Any:
    lists = _lists(given)
    require(not any(map(is_shard, given.values())))
    written = [lists[name] for name in schema.written if name in lists]
    try:
        leads = [
            _lead(operands, [each[index] for each in written])
            for index, operands in enumerate(zip(*lists.values(), strict=True))
        ]
    except Declined:
        return _one_at_a_time(op, schema, given)
    own = {name: [*map(_rows, leads, values)] for name, values in lists.items()}
    results = _call(op, schema, given | own)
    return results and [
        each if lead is None else lead.with_rows(each)
        for lead, each in zip(leads, results, strict=True)
    ]


def _one_at_a_time(op: Operator, schema: Schema, given: Given) -> Any:
    """To gather the lists at once would take the memory of the whole model."""
    lists = _lists(given)
    length = len(next(iter(lists.values())))
    require(length > 1 and "scalars" not in given.keys() - lists.keys())
    calls = (given | {name: each[i : i + 1] for name, each in lists.items()} for i in range(length))
    results = [_run(op, schema, each) for each in calls]
    return None if results[0] is None else [each for (each,) in results]


# ---- Operators that exchange one number for each tensor ----


def _norms(tensors: list[Any], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    shards = [*filter(is_shard, tensors)]
    require(shards and order > 0 and all(each.is_in_rows for each in shards))
    require(all(each.is_floating_point() and each.numel() for each in shards))
    norm = partial(torch.linalg.vector_norm, ord=order)
    partials = []
    for shard in shards:  # 16-bit floats are summed as float32, to be rounded only once.
        rows = shard.shard_memory.rows()
        wide = torch.promote_types(dtype or rows.dtype, torch.float32)
        partials.append(norm(rows if len(rows) else rows.new_zeros(1), dtype=wide))
    stacked = shards[0].shard_memory.home.stack(torch.stack(partials), "the norm")
    totals = iter(norm(stacked, dim=0))
    return [
        next(totals).to(dtype or each.dtype, copy=True)
        if is_shard(each)
        else norm(each, dtype=dtype)
        for each in tensors
    ]


def _norm_of_each(op: Operator, schema: Schema, given: Given) -> Any:
    try:
        return _norms(given["self"], given.get("ord", 2), given.get("dtype"))
    except Declined:
        return _one_at_a_time(op, schema, given)


def _norm(op: Operator, schema: Schema, given: Given) -> Any:
    require(given.get("dim") is None and not given.get("keepdim") and not schema.has_out)
    return _norms([given["self"]], given.get("ord", 2), given.get("dtype"))[0]


def _unscale(op: Operator, schema: Schema, given: Given) -> None:
    """`GradScaler` must skip a step on every replica, if any has found an infinity."""
    shards = [*filter(is_shard, given["self"])]
    require(all(each.is_in_rows for each in shards))
    _call(op, schema, given | {"self": [_rows(None, each) for each in given["self"]]})
    found = given["found_inf"]
    found.copy_(shards[0].shard_memory.home.stack(found, "unscaling").amax(0))


def _new_strided(op: Operator, schema: Schema, given: Given) -> Any:
    """Autograd makes a `.grad` so, when it cannot take over the tensor that it has."""
    shard = given["self"]
    require(shard.fills_memory and tuple(given["size"]) == shard.shape)
    require(tuple(given["stride"]) == shard.stride())
    require(given.get("device") in (None, shard.device))
    return torch.empty_like(shard, dtype=given.get("dtype"))


_RULES: dict[str, Rule] = {
    "linalg_vector_norm": _norm,
    "_foreach_norm": _norm_of_each,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "new_empty_strided": _new_strided,
    "is_pinned": lambda *_: False,
}
