"""Operators in which each element of the result comes from the same element of the operands."""

from typing import Any

import torch
from torch import Tensor

from shoal.whole import draws
from shoal.whole.split.rules.call import Call, Cuts, Local, by_name, require, rules_for
from shoal.whole.split.storage import Storage, dense_strides, has_gaps, order_of


def broadcasting(call: Call) -> tuple[Cuts, int]:
    """How to cut operands that are lined up at their last axes, and the axis counted from there."""
    axis = call.lead.split_axis - call.lead.ndim
    return lambda _, t: axis if t.ndim >= -axis and t.shape[axis] != 1 else None, axis


def pointwise(call: Call) -> Any:
    if call.schema.has_out:  # It would be resized if it did not fit.
        inputs = [tensor.shape for tensor in call.tensors[:-1]]
        require(inputs and torch.broadcast_shapes(*inputs) == call.lead.shape)
    cuts, axis = broadcasting(call)
    return Local(call, cuts, axis, call.kept_order(), takes_empty=True)


def masked_fill(call: Call) -> Any:
    """Unlike other pointwise operators, it gives a contiguous result."""
    return Local(call, *broadcasting(call), takes_empty=True)


def with_tables(call: Call) -> Any:
    """The first operand is looked up in the others, or scaled by them along an `axis`."""
    name, lead = call.schema.arguments[0], call.lead
    require(
        call.lead_name == name
        and (call["axis"] is None or call["axis"] % lead.ndim != lead.split_axis)
    )
    return Local(call, by_name({name: lead.split_axis}), lead.split_axis)


def log_sigmoid(call: Call) -> Any:
    """Its second result is for the backward, and is empty on a GPU."""
    axis, order = call.lead.split_axis, call.kept_order()
    result, buffer = call.run(lambda *_: axis)
    return call.split(result, axis, order), call.split(buffer, axis) if buffer.numel() else buffer


def convert(call: Call) -> Any:
    if str(call["device"]) == "meta":  # Autograd works out shapes in this way.
        lead = call.lead
        blank = torch.empty_strided(lead.shape, lead.stride(), dtype=lead.dtype, device="meta")
        return call.op(**call.given | {"self": blank})
    _require_dense(call)
    return pointwise(call)


def new(call: Call) -> Any:
    """`new_zeros` and the like. The result is split if it seems to have the same rows."""
    _require_dense(call)
    lead, shape = call.lead, call["size"]
    source = lead.selected_from
    if source is not None and source.shape == tuple(shape) and "stride" not in call.given:
        own = [*shape]
        own[source.axis] = source.sizes[call.communicator.rank]
        part = call.op(**call.given | {"self": lead.own_rows(), "size": own})
        storage = Storage(part, source.axis, source.sizes, call.communicator)
        return lead.of_storage(storage, source.source)
    axes = [axis for axis, length in enumerate(shape) if length == sum(call.sizes)]
    order = None
    if "stride" in call.given:
        order = order_of(torch.empty_strided(shape, call["stride"], device="meta"))
        axes = axes if dense_strides(shape, order) == tuple(call["stride"]) else []
    if not axes or 0 in shape:
        return _new_plain(call)
    axis = lead.split_axis if lead.split_axis in axes else axes[0]
    changes: dict[str, Any] = {"size": call.own_shape(shape, axis)}
    if "stride" in call.given:
        changes["stride"] = dense_strides(changes["size"], order)
    return call.split(call.op(**call.given | changes | {"self": lead.own_rows()}), axis, order)


def _new_plain(call: Call) -> Any:
    return call.op(**call.given | {"self": call.lead.own_rows()})


def _require_dense(call: Call) -> None:
    require(call["layout"] in (None, torch.strided) and str(call["device"]) != "meta")


def random(call: Call) -> Any:
    """Draw for the whole batch, as one process would, and keep this replica's rows.

    The draws do not depend on the operand's values, so ones stand in for the others' rows.
    """
    _require_dense(call)
    lead, communicator = call.lead, call.communicator
    require(len(call.tensors) == 1)
    order = order_of(lead)
    if call.schema.written:
        require(not has_gaps(torch.empty_strided(lead.shape, lead.stride(), device="meta")))
        part = draws.Part(lead.split_axis, lead.split_sizes, communicator.rank, order)
        options = {name: value for name, value in call.given.items() if name != call.lead_name}
        draws.fill(call.op, lead.own_rows(), part, **options)
        return lead
    strides = dense_strides(lead.shape, order)
    whole = torch.empty_strided(lead.shape, strides, dtype=lead.dtype, device=lead.device).fill_(1)
    communicator.own(whole, lead.split_axis, lead.split_sizes).copy_(lead.own_rows())
    drawn = call.op(**call.given | {call.lead_name: whole})

    def keep(result: Tensor) -> Tensor:
        own = communicator.own(result, lead.split_axis, lead.split_sizes)
        where = lead.split_axis, lead.split_sizes, communicator, order_of(result)
        return lead.of_storage(Storage(own.clone(), *where))

    return keep(drawn) if isinstance(drawn, Tensor) else tuple(map(keep, drawn))


def equal(call: Call) -> bool:
    if call["self"].shape != call["other"].shape:
        return False
    axis = call.lead.split_axis
    differs = not call.run(lambda *_: axis) and call.has_rows
    return not any(call.communicator.share_counts(differs, call.schema.name))


RULES = {
    # Those that torch tags as pointwise need no entry.
    **rules_for(
        pointwise,
        """copy fill zero where complex polar floor_divide lerp threshold hardswish
        hardswish_backward hardsigmoid_backward hardtanh_backward elu_backward leaky_relu_backward
        softplus_backward softshrink_backward hardshrink_backward mish_backward gelu leaky_relu
        _prelu_kernel _prelu_kernel_backward native_dropout_backward log_sigmoid_backward""",
    ),
    **rules_for(
        with_tables,
        """bucketize isin fake_quantize_per_tensor_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        fake_quantize_per_channel_affine_cachemask""",
    ),
    **rules_for(masked_fill, "masked_fill"),
    **rules_for(log_sigmoid, "log_sigmoid_forward"),
    **rules_for(convert, "_to_copy empty_like zeros_like ones_like full_like"),
    **rules_for(new, "new_empty new_zeros new_ones new_full new_empty_strided"),
    **rules_for(equal, "equal"),
}

RANDOM_RULES = rules_for(
    random,
    """rand_like randn_like randint_like bernoulli uniform normal random exponential
    native_dropout""",
)
