"""Operators in which each element of the result comes from the same element of the operands."""

from typing import Any

import torch

from shoal.base.nests import map_tensors
from shoal.whole import draws
from shoal.whole.split import folds
from shoal.whole.split.rules.call import Cuts, Local, OpCall, by_name, require, rule_for
from shoal.whole.split.storage import dense_strides, has_gaps, order_of


def broadcasting(call: OpCall) -> tuple[Cuts, int]:
    """How to cut operands that are lined up at their last axes, and the axis counted from there."""
    axis = call.lead.split_axis - call.lead.ndim
    return lambda _, t: axis if t.ndim >= -axis and t.shape[axis] != 1 else None, axis


@rule_for("""copy fill zero where complex polar floor_divide lerp threshold hardswish
    hardswish_backward hardsigmoid_backward hardtanh_backward elu_backward leaky_relu_backward
    softplus_backward softshrink_backward hardshrink_backward mish_backward gelu leaky_relu
    _prelu_kernel _prelu_kernel_backward native_dropout_backward log_sigmoid_backward""")
def pointwise(call: OpCall) -> Any:
    """It also serves those that torch tags as pointwise."""
    if call.schema.has_out:  # It would be resized if it did not fit.
        inputs = [tensor.shape for tensor in call.tensors[:-1]]
        require(inputs and torch.broadcast_shapes(*inputs) == call.lead.shape)
    cuts, axis = broadcasting(call)
    return Local(call, cuts, axis, call.kept_order(), takes_empty=True)


@rule_for("masked_fill")
def masked_fill(call: OpCall) -> Any:
    """Unlike other pointwise operators, it gives a contiguous result."""
    return Local(call, *broadcasting(call), takes_empty=True)


@rule_for("bucketize isin _fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
@rule_for("fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask")
def with_tables(call: OpCall) -> Any:
    """The first operand is looked up in the others, or scaled by them along an `axis`."""
    name, lead = call.schema.arguments[0], call.lead
    require(call.lead_name == name)
    require(call["axis"] is None or call["axis"] % lead.ndim != lead.split_axis)
    return Local(call, by_name({name: lead.split_axis}), lead.split_axis)


@rule_for("log_sigmoid_forward")
def log_sigmoid(call: OpCall) -> Any:
    """Its second result is for the backward, and is empty on a GPU."""
    axis, order = call.lead.split_axis, call.kept_order()
    result, buffer = call.run(lambda *_: axis)
    return call.split(result, axis, order), call.split(buffer, axis) if buffer.numel() else buffer


@rule_for("_to_copy empty_like zeros_like ones_like full_like")
def convert(call: OpCall) -> Any:
    if str(call["device"]) == "meta":  # Autograd works out shapes in this way.
        lead = call.lead
        blank = torch.empty_strided(lead.shape, lead.stride(), dtype=lead.dtype, device="meta")
        return call.op(**call.given | {"self": blank})
    _require_dense(call)
    return pointwise(call)


@rule_for("new_empty new_zeros new_ones new_full new_empty_strided")
def new(call: OpCall) -> Any:
    """`new_zeros` and the like. The result is split if it seems to have the same rows."""
    _require_dense(call)
    lead, shape = call.lead, call["size"]
    source = lead.selected_from
    if source is not None and source.shape == tuple(shape) and "stride" not in call.given:
        own = [*shape]
        own[source.axis] = source.sizes[call.communicator.rank]
        part = call.op(**call.given | {"self": lead.held_rows(), "size": own})
        return lead.new_split(part, source.axis, source.sizes, source=source.source)
    axes = [axis for axis, length in enumerate(shape) if length == sum(call.sizes)]
    order = None
    if "stride" in call.given:
        order = order_of(torch.empty_strided(shape, call["stride"], device="meta"))
        axes = axes if dense_strides(shape, order) == tuple(call["stride"]) else []
    if not axes or 0 in shape:
        return call.op(**call.given | {"self": lead.held_rows()})
    axis = lead.split_axis if lead.split_axis in axes else axes[0]
    changes: dict[str, Any] = {"size": call.own_shape(shape, axis)}
    if "stride" in call.given:
        changes["stride"] = dense_strides(changes["size"], order)
    return call.split(call.op(**call.given | changes | {"self": lead.held_rows()}), axis, order)


def _require_dense(call: OpCall) -> None:
    require(call["layout"] in (None, torch.strided) and str(call["device"]) != "meta")


@rule_for("rand_like randn_like randint_like native_dropout")
@rule_for("bernoulli uniform normal random exponential")
def random(call: OpCall) -> Any:
    """Draw for the whole batch, as one process would, and keep this replica's rows.

    The draws do not depend on the operand's values, so ones stand in for the others' rows.
    """
    _require_dense(call)
    lead, communicator = call.lead, call.communicator
    require(len(call.tensors) == 1)
    order = order_of(lead)
    if call.schema.written and lead.geometry.folds > 1:
        unfolded = folds.unfolded(lead, lead.split_axis, lead.geometry.folds)
        call.op(**call.given | {call.lead_name: unfolded})
        return lead
    if call.schema.written:
        require(not has_gaps(torch.empty_strided(lead.shape, lead.stride(), device="meta")))
        part = draws.DrawnRows(lead.split_axis, lead.split_sizes, communicator.rank, order)
        options = {name: value for name, value in call.given.items() if name != call.lead_name}
        draws.fill(call.op, lead.own_rows(), part, **options)
        return lead
    strides = dense_strides(lead.shape, order)
    whole = torch.empty_strided(lead.shape, strides, dtype=lead.dtype, device=lead.device).fill_(1)
    communicator.own(whole, lead.split_axis, lead.split_sizes).copy_(lead.own_rows())
    where = lead.split_axis, lead.split_sizes
    return map_tensors(
        lambda drawn: lead.new_split(
            communicator.own(drawn, *where).clone(), *where, order_of(drawn)
        ),
        call.op(**call.given | {call.lead_name: whole}),
    )


@rule_for("equal")
def equal(call: OpCall) -> bool:
    if call["self"].shape != call["other"].shape:
        return False
    axis = call.lead.split_axis
    differs = not call.run(lambda *_: axis) and call.has_rows
    return not any(call.communicator.share_counts(differs, call.schema.name))
