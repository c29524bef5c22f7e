"""Choosing how an operator runs on split tensors, and running it on whole ones as a last resort."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from shoal.base.errors import ShoalError
from shoal.compat.dispatch import Operator, Schema, accumulating_leaf, call_as_usual, schema_of
from shoal.step.samples import Held
from shoal.whole.split.operand import Split
from shoal.whole.split.rules import pointwise, products, views
from shoal.whole.split.rules.call import RULES, Declined, OpCall, Rule, map_argument, tensors_among

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]

aten = torch.ops.aten

# What autograd makes a leaf's `.grad` with.
_ACCUMULATING = {"aten.detach", "aten.clone", "aten.new_empty_strided", "aten.add"}
_MOST_OPERANDS = 128  # A running sum may go unread for a whole epoch. It keeps the latest.
_MOST_REMEMBERED = 2048  # Recipes, for each operator.
_NUMBERS = frozenset([int, float, bool])


@cache
def handler_for(op: Operator) -> Handler:
    schema = schema_of(op)
    handler = _choose_handler(op, schema)
    if schema.name not in _ACCUMULATING:
        return handler

    def keeping_grads_plain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaf = accumulating_leaf()
        if leaf is None or isinstance(leaf, Split):
            return handler(args, kwargs)
        return _run_whole(op, schema, args, kwargs, "a plain tensor's gradient")

    return keeping_grads_plain


def _choose_handler(op: Operator, schema: Schema) -> Handler:
    if (decompose := schema.decomposition) is not None:  # It gets here under `inference_mode`.
        return lambda args, kwargs: decompose(*args, **kwargs)
    if op is aten.detach.default:
        return lambda args, kwargs: args[0].make_view(args[0].geometry)
    if op is aten.alias.default:
        return lambda args, kwargs: views.alias(args[0])
    if op is aten.is_same_size.default:
        return lambda args, kwargs: args[0].shape == args[1].shape
    if op is aten.is_pinned.default:  # Its answer must not depend on a replica's share.
        return lambda args, kwargs: False
    if schema.is_view or schema.changes_shape:
        return _remembering(partial(_run_view, op, schema))
    rule = RULES.get(name := schema.name.removesuffix("_"))
    if rule is None and schema.is_pointwise and not schema.is_random:
        rule = pointwise.pointwise
    if rule is None or (schema.has_out and rule is not pointwise.pointwise):
        handler: Handler = partial(_run_whole, op, schema)
    else:
        handler = partial(_handing_on_operands, _remembering(partial(_run_rule, op, schema, rule)))
    if schema.written and name in products.WRITING:
        return partial(_write_product, schema, handler)
    return partial(_copy, handler) if op is aten.copy_.default else handler


def _remembering(decide: Handler) -> Handler:
    """`decide` gives the operator's result, or a *recipe*: a handler for all calls like this one.

    Calls are alike if their tensors differ only in their values, and the other arguments are equal.
    A training loop makes such calls at every step. A recipe keeps none of its operands.
    """
    known: dict[Hashable, Handler] = {}

    def handler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = _describe((*args, *kwargs, *kwargs.values()) if kwargs else args)
        if (recipe := known.get(key)) is None:
            if not callable(recipe := decide(args, kwargs)):
                return recipe
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known[key] = recipe
        return recipe(args, kwargs)

    return handler


def _describe(values: Iterable[Any]) -> Hashable:
    found: list[Hashable] = []
    for value in values:
        if type(value) in _NUMBERS:  # The commonest, and `isinstance` is slow to rule out a tensor.
            found.append(value)
        elif isinstance(value, Split):
            found += value.geometry, value.split_memory.whole is None
        elif isinstance(value, (list, tuple)):
            found.append(_describe(value))
        elif isinstance(value, Tensor):
            is_strided = value.layout is torch.strided
            found.append((value.shape, value.stride(), value.dtype) if is_strided else value.layout)
        else:
            found.append(value)
    return tuple(found)


def _handing_on_operands(handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A split result takes over its inputs' plain operands, and gains this operator's own."""
    held: Held = {}
    for each in tensors_among((*args, *kwargs.values())):
        if isinstance(each, Split):
            samples = each.communicator.samples
            held |= each.plain_operands
    outer = samples.held  # Not empty if a rule is running this operator as one of its steps.
    samples.held = held = held | outer
    try:
        result = handler(args, kwargs)
    finally:
        samples.held = outer
    if unused := [*filter(itemgetter(1), held.items())][-_MOST_OPERANDS:]:
        for each in tensors_among([result]):
            if isinstance(each, Split):
                each.plain_operands.clear()
                each.plain_operands.update(unused)
    return result


def _copy(handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`matmul` cannot tell that it wrote to a view of its `out`, and copies that view to `out`."""
    spans = [
        (each.split_memory, each.dtype, each.storage_offset(), each.numel())
        for each in args[:2]
        if isinstance(each, Split) and each.is_contiguous()
    ]
    return args[0] if len(spans) == 2 and spans[0] == spans[1] else handler(args, kwargs)


def _write_product(schema: Schema, otherwise: Handler, args: Any, kwargs: Any) -> Any:
    with suppress(Declined):
        given = dict(zip(schema.arguments, args, strict=False), **kwargs)
        return products.write_product(schema, given)
    return otherwise(args, kwargs)


def _run_view(op: Operator, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], Split):
        if schema.changes_shape:
            return views.change_shape(op, args[0], args[1:], kwargs)
        if schema.name.startswith("aten.") and not tensors_among(args[1:]):
            return views.view(op, args[0], args[1:], kwargs)
    return _run_whole(op, schema, args, kwargs)


def _run_rule(op: Operator, schema: Schema, rule: Rule, args: Any, kwargs: Any) -> Any:
    with suppress(Declined):
        return rule(OpCall(op, schema, dict(zip(schema.arguments, args, strict=False), **kwargs)))
    return _run_whole(op, schema, args, kwargs)


def _run_whole(op: Operator, schema: Schema, args: Any, kwargs: Any, reason: str = "") -> Any:
    """Every replica does all the work. A tensor that is written, or aliased, stays whole."""
    reason = reason or schema.name
    given = dict(zip(schema.arguments, args, strict=False), **kwargs)
    # `det` and `solve` go by strides, and their gradients count on having seen the same ones.
    needs_alias = schema.is_view or schema.changes_shape or schema.name.startswith("aten._linalg")
    wholes: dict[int, Tensor] = {}
    written = [t for t in tensors_among(map(given.get, schema.written)) if isinstance(t, Split)]
    for tensor in written:
        tensor.split_memory.note_write(reason)
        wholes[id(tensor)] = tensor.as_whole(reason)

    def whole(value: Any) -> Any:
        if not isinstance(value, Split):
            return value
        if id(value) not in wholes:
            wholes[id(value)] = value.as_whole(reason) if needs_alias else value.for_reading(reason)
        return wholes[id(value)]

    keywords = {name: map_argument(whole, value) for name, value in kwargs.items()}
    result = call_as_usual(op, [map_argument(whole, value) for value in args], keywords)
    for tensor in written:
        if (shape := wholes[id(tensor)].shape) != tensor.shape:
            raise ShoalError(
                f"{reason} would resize a tensor that is split among replicas, from "
                f"{tuple(tensor.shape)} to {tuple(shape)}. Leave out `out=`, and use the result."
            )
    originals = {id(wholes[id(tensor)]): tensor for tensor in written}
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)
