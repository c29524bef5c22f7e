"""Operators that work along some axes, and treat every position on the others alike."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shoal.whole.split.communicator import sizes_within
from shoal.whole.split.rules.call import Call, Declined, Local, Rule, by_name, require, rules_for
from shoal.whole.split.rules.operand import Split
from shoal.whole.split.storage import Order, Storage, image_order


def axes_in(dim: int | Iterable[int] | None, ndim: int) -> list[int]:
    """The axes that a `dim` argument names. None, or an empty list, names them all."""
    dims = [dim] if isinstance(dim, int) else [*(dim or range(ndim))]
    require(all(-ndim <= each < ndim for each in dims))
    return [each % ndim for each in dims]


def along(
    find_dims: Callable[[Call], Any],
    whole: str = "",
    order: Callable[[Call], Order] = lambda _: None,
    reduces: bool = False,
) -> Rule:
    """For operands of equal rank, apart from the one named `whole`."""

    def rule(call: Call) -> Any:
        lead = call.lead
        dims = axes_in(find_dims(call), lead.ndim)
        require(lead.split_axis not in dims and call.lead_name != whole)

        def cuts(name: str, tensor: Tensor) -> int | None:
            if name == whole or not tensor.ndim or tensor.shape == (0,):  # `cat` skips the last.
                return None
            require(tensor.ndim == lead.ndim)
            return lead.split_axis

        dropped = dims if reduces and not call["keepdim"] else []
        axis = lead.split_axis - sum(dim < lead.split_axis for dim in dropped)
        return Local(call, cuts, axis, order(call))

    return rule


def _dim(call: Call) -> Any:
    return call["dim"]


along_dim = along(_dim)
reducing_dim = along(_dim, reduces=True)


def _image_order(call: Call) -> Order:
    return image_order(call.tensors, all)


def _padded(call: Call) -> range:
    widths = call["pad"] or call["padding"]
    require(widths)
    return range(-(len(widths) // 2), 0)


def gather(call: Call) -> Any:
    """With a plain table, the index may be split along `dim` too."""
    if call.lead_name == "index" and axes_in(call["dim"], call.lead.ndim) == [call.lead.split_axis]:
        return Local(call, by_name({"index": call.lead.split_axis}), call.lead.split_axis)
    require(not call["sparse_grad"])
    return along_dim(call)


def cat(call: Call) -> Any:
    """Along the split axis it can join what `chunk` cut, as replicas' rows then stay in order."""
    lead, pieces = call.lead, call["tensors"]
    if axes_in(call["dim"], lead.ndim) != [lead.split_axis]:
        return along(_dim, order=_image_order)(call)
    require(all(isinstance(each, Split) and each.split_axis == lead.split_axis for each in pieces))
    require(all(each.communicator.group is call.communicator.group for each in pieces))
    holders = [rank for each in pieces for rank, size in enumerate(each.split_sizes) if size]
    require(holders == sorted(holders))
    sizes = tuple(map(sum, zip(*(each.split_sizes for each in pieces), strict=True)))
    part = torch.cat([each.own_rows() for each in pieces], lead.split_axis)
    return lead.of_storage(
        Storage(part, lead.split_axis, sizes, call.communicator, _image_order(call))
    )


def stack(call: Call) -> Any:
    axis = call.lead.split_axis
    (dim,) = axes_in(call["dim"], call.lead.ndim + 1)
    return Local(call, lambda *_: axis, axis + (dim <= axis))


def repeat(call: Call) -> Any:
    axis = call.lead.split_axis - call.lead.ndim
    require(len(call["repeats"]) >= call.lead.ndim and call["repeats"][axis] == 1)
    return Local(call, lambda *_: axis, axis)


def slice_backward(call: Call) -> Any:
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


def _pad_rows(call: Call) -> Any:
    """The gradient of a slice that has only some of the rows."""
    lead, source, rank = call.lead, call.lead.selected_from, call.communicator.rank
    if source is None or (source.shape, source.axis) != (
        tuple(call["input_sizes"]),
        lead.split_axis,
    ):
        raise Declined
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(sum(source.sizes))
    require(step == 1 and sizes_within(source.sizes, start, stop) == call.sizes)
    before = sizes_within(source.sizes, 0, start)[rank]
    after = source.sizes[rank] - before - call.sizes[rank]
    widths = [0, 0] * (lead.ndim - 1 - lead.split_axis) + [before, after]
    part = torch.constant_pad_nd(lead.own_rows(), widths)
    return lead.of_storage(
        Storage(part, lead.split_axis, source.sizes, call.communicator), source.source
    )


def unfold_backward(call: Call) -> Any:
    axis, shape = call.lead.split_axis, call["input_sizes"]
    require(axis < len(shape) and axes_in(call["dim"], len(shape)) != [axis])
    return Local(call, lambda *_: axis, axis, input_sizes=call.own_shape(shape, axis))


RULES = {
    **rules_for(
        along_dim,
        """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
        topk cumsum cumprod cummax cummin logcumsumexp glu glu_backward
        scatter scatter_add scatter_reduce slice_scatter _fft_r2c _fft_c2r _fft_c2c linalg_cross""",
    ),
    **rules_for(reducing_dim, "kthvalue median mode aminmax"),
    **rules_for(along(_dim, order=Call.kept_order), "sort"),
    **rules_for(along(_dim, whole="index"), "index_copy index_fill"),
    **rules_for(along(lambda call: call["dims"], order=Call.kept_order), "flip roll"),
    **rules_for(along(lambda call: (-2, -1)), "tril triu"),
    **rules_for(
        along(_padded, order=_image_order),
        """constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
        reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
        replication_pad2d_backward reflection_pad3d replication_pad3d reflection_pad3d_backward
        replication_pad3d_backward""",
    ),
    **rules_for(gather, "gather"),
    **rules_for(cat, "cat"),
    **rules_for(stack, "stack"),
    **rules_for(repeat, "repeat"),
    **rules_for(slice_backward, "slice_backward select_backward"),
    **rules_for(unfold_backward, "unfold_backward"),
}
