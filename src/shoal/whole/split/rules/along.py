"""Operators that work along some axes, and treat every position on the others alike."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shoal.whole.split.communicator import sizes_within
from shoal.whole.split.operand import Split
from shoal.whole.split.rules.call import Declined, Local, OpCall, by_name, require, rule_for
from shoal.whole.split.storage import Order, image_order


def axes_in(dim: int | Iterable[int] | None, ndim: int) -> list[int]:
    """The axes that a `dim` argument names. None, or an empty list, names them all."""
    dims = [dim] if isinstance(dim, int) else [*(dim or range(ndim))]
    require(all(-ndim <= each < ndim for each in dims))
    return [each % ndim for each in dims]


def along(
    call: OpCall, dims: Any, order: Order = None, whole: str = "", drops: bool = False
) -> Any:
    """For operands of equal rank, but for the one named `whole`. A reduction `drops` its `dims`."""
    lead, dims = call.lead, axes_in(dims, call.lead.ndim)
    require(lead.split_axis not in dims and call.lead_name != whole)

    def cuts(name: str, tensor: Tensor) -> int | None:
        if name == whole or not tensor.ndim or tensor.shape == (0,):  # `cat` skips the last.
            return None
        require(tensor.ndim == lead.ndim)
        return lead.split_axis

    dropped = sum(dim < lead.split_axis for dim in dims) if drops else 0
    return Local(call, cuts, lead.split_axis - dropped, order)


rule_for(
    """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    topk cumsum cumprod cummax cummin logcumsumexp glu glu_backward
    scatter scatter_add scatter_reduce slice_scatter _fft_r2c _fft_c2r _fft_c2c linalg_cross"""
)(lambda call: along(call, call["dim"]))
rule_for("sort")(lambda call: along(call, call["dim"], call.kept_order()))
rule_for("flip roll")(lambda call: along(call, call["dims"], call.kept_order()))
rule_for("index_copy index_fill")(lambda call: along(call, call["dim"], whole="index"))
rule_for("tril triu")(lambda call: along(call, (-2, -1)))


@rule_for("kthvalue median mode aminmax")
def reducing_dim(call: OpCall) -> Any:
    return along(call, call["dim"], drops=not call["keepdim"])


@rule_for("constant_pad_nd")
@rule_for("reflection_pad1d reflection_pad2d reflection_pad3d", backward=True)
@rule_for("replication_pad1d replication_pad2d replication_pad3d", backward=True)
def pad(call: OpCall) -> Any:
    require(widths := call["pad"] or call["padding"])
    return along(call, range(-(len(widths) // 2), 0), image_order(call.tensors, all))


@rule_for("gather")
def gather(call: OpCall) -> Any:
    """With a plain table, the index may be split along `dim` too."""
    if call.lead_name == "index" and axes_in(call["dim"], call.lead.ndim) == [call.lead.split_axis]:
        return Local(call, by_name({"index": call.lead.split_axis}), call.lead.split_axis)
    require(not call["sparse_grad"])
    return along(call, call["dim"])


@rule_for("cat")
def cat(call: OpCall) -> Any:
    """Along the split axis it can join what `chunk` cut, as replicas' rows then stay in order."""
    lead, pieces, order = call.lead, call["tensors"], image_order(call.tensors, all)
    if axes_in(call["dim"], lead.ndim) != [lead.split_axis]:
        return along(call, call["dim"], order)
    require(all(isinstance(each, Split) and each.split_axis == lead.split_axis for each in pieces))
    require(all(each.communicator.group is call.communicator.group for each in pieces))
    holders = [rank for each in pieces for rank, size in enumerate(each.split_sizes) if size]
    require(holders == sorted(holders))
    sizes = tuple(map(sum, zip(*(each.split_sizes for each in pieces), strict=True)))
    part = torch.cat([each.own_rows() for each in pieces], lead.split_axis)
    return lead.new_split(part, lead.split_axis, sizes, order)


@rule_for("stack")
def stack(call: OpCall) -> Any:
    axis = call.lead.split_axis
    (dim,) = axes_in(call["dim"], call.lead.ndim + 1)
    return Local(call, lambda *_: axis, axis + (dim <= axis))


@rule_for("repeat")
def repeat(call: OpCall) -> Any:
    axis = call.lead.split_axis - call.lead.ndim
    require(len(call["repeats"]) >= call.lead.ndim and call["repeats"][axis] == 1)
    return Local(call, lambda *_: axis, axis)


@rule_for("slice_backward select_backward")
def slice_backward(call: OpCall) -> Any:
    """The gradient of `select` or `slice`, which has the shape `input_sizes`."""
    lead, shape = call.lead, call["input_sizes"]
    (dim,) = axes_in(call["dim"], len(shape))
    axis = lead.split_axis + (len(shape) > lead.ndim and dim <= lead.split_axis)
    if axis == dim and shape[axis] != sum(call.sizes):
        return _pad_rows(call)
    changes: dict[str, Any] = {"input_sizes": call.own_shape(shape, axis)}
    if axis == dim:  # The slice has every row.
        changes |= {"start": 0, "end": call.own_length}
    return Local(call, lambda *_: lead.split_axis, axis, **changes)


def _pad_rows(call: OpCall) -> Any:
    """The gradient of a slice that has only some of the rows."""
    lead, source, rank = call.lead, call.lead.selected_from, call.communicator.rank
    if source is None or source[:2] != (tuple(call["input_sizes"]), lead.split_axis):
        raise Declined
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(sum(source.sizes))
    require(step == 1 and sizes_within(source.sizes, start, stop) == call.sizes)
    before = sizes_within(source.sizes, 0, start)[rank]
    after = source.sizes[rank] - before - call.sizes[rank]
    widths = [0, 0] * (lead.ndim - 1 - lead.split_axis) + [before, after]
    part = torch.constant_pad_nd(lead.own_rows(), widths)
    return lead.new_split(part, lead.split_axis, source.sizes, source=source.source)


@rule_for("unfold_backward")
def unfold_backward(call: OpCall) -> Any:
    axis, shape = call.lead.split_axis, call["input_sizes"]
    require(axis < len(shape) and axes_in(call["dim"], len(shape)) != [axis])
    return Local(call, lambda *_: axis, axis, input_sizes=call.own_shape(shape, axis))
