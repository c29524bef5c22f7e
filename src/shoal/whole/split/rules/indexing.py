"""Indexing by tensors. A selection of rows stays split if it keeps the rows in their order.

Each replica then holds what was selected from its own rows, so the shares may be very uneven. Rows
in any other order, as after a sort, are gathered first, and what is picked is divided anew.
"""

from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.data.splitting import share_sizes
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.operand import Split
from shoal.whole.split.rules.along import axes_in
from shoal.whole.split.rules.call import OpCall, require, rule_for
from shoal.whole.split.storage import Order, dense_strides, order_of

aten = torch.ops.aten

Indices = list[Tensor | None]


class Picked(NamedTuple):
    """This replica's part of `x[indices]`, which is `rows[indices]`."""

    rows: Tensor | None  # None for all of `x`, since any row may be picked here.
    indices: Indices
    axis: int  # The result's split axis, counted from its last, as broadcasting does.
    sizes: Sizes


@rule_for("index")
def index(call: OpCall) -> Any:
    found = _select(call)
    rows = call["self"] if found.rows is None else found.rows
    rows = call.part(rows, None) if isinstance(rows, Split) else rows
    order = order_picked(call["self"], call["indices"])
    return _split(call, call.op(rows, found.indices), found.axis, found.sizes, order)


def order_picked(tensor: Tensor, indices: Indices) -> Order:
    """How `tensor[indices]` lies in memory, which a later dropout goes by. A miniature shows it."""
    if (order := order_of(tensor)) in (None, (*range(tensor.ndim),)):
        return None

    def miniature(each: Tensor, order: Order) -> Tensor:
        shape = [min(length, 2) for length in each.shape]
        made = torch.empty_strided(
            shape, dense_strides(shape, order), dtype=each.dtype, device="cpu"
        )
        return made.fill_(_is_mask(each))

    small = [each if each is None else miniature(each, order_of(each)) for each in indices]
    return order_of(aten.index(miniature(tensor, order), small))


@rule_for("index_put")
def index_put(call: OpCall) -> Any:
    target, values = call["self"], call["values"]
    if not isinstance(target, Split):
        require(call["accumulate"] and not any(map(_is_mask, call["indices"])))
        call.follow(next((each for each in call["indices"] if isinstance(each, Split)), None))
    found = _select(call)
    require(found.rows is not None or call["accumulate"])
    values = _broadcast_part(call, values, found.axis, found.sizes)
    if found.rows is None:  # As for the gradient of a table: every replica may add to any row.
        added = torch.zeros(target.shape, dtype=target.dtype, device=target.device)
        aten.index_put_(added, found.indices, values, True)
        total = call.communicator.total(added, call.schema.name)
        return target.add_(total) if call.schema.written else target + total
    changes = {"self": found.rows, "indices": found.indices, "values": values}
    result = call.op(**call.given | changes)
    return call.split(result, target.split_axis, order_of(target))


@rule_for("index_select")
def index_select(call: OpCall) -> Any:
    return aten.index(call["self"], _as_indices(call)).contiguous()


@rule_for("index_add")
def index_add(call: OpCall) -> Any:
    target, source, indices = call["self"], call["source"], _as_indices(call)
    shape = [*target.shape]
    shape[call["dim"]] = len(call["index"])
    require(source.shape == tuple(shape) and source.dtype == target.dtype)
    put = aten.index_put_ if call.schema.written else aten.index_put
    return put(target, indices, source if call["alpha"] == 1 else source * call["alpha"], True)


def _as_indices(call: OpCall) -> Indices:
    require(call["index"].ndim == 1 and not _is_mask(call["index"]))
    (dim,) = axes_in(call["dim"], call["self"].ndim)
    return [*[None] * dim, call["index"]]


@rule_for("masked_select")
def masked_select(call: OpCall) -> Any:
    require(call.lead.split_axis == 0 and call.lead.ndim == max(each.ndim for each in call.tensors))
    axis = -call.lead.ndim
    result = call.op(*(_broadcast_part(call, each, axis, call.sizes) for each in call.tensors))
    return _split(call, result, 0, call.communicator.share_counts(len(result), call.schema.name))


@rule_for("masked_scatter")
def masked_scatter(call: OpCall) -> Any:
    target, source = call["self"], call["source"]
    call.follow(target if isinstance(target, Split) else call["mask"])
    require(call.lead.split_axis == 0 and call.lead.shape == target.shape)
    require(torch.broadcast_shapes(call["mask"].shape, target.shape) == target.shape)
    rows = call.part(target, 0)
    mask = _broadcast_part(call, call["mask"], -target.ndim, call.sizes)
    counts = call.communicator.share_counts(int(mask.expand_as(rows).sum()), call.schema.name)
    require(source.numel() >= sum(counts))
    own = call.part(source.reshape(-1)[: sum(counts)], 0, counts)
    return call.split(call.op(rows, mask, own), 0)


@rule_for("masked_scatter_backward")
def masked_scatter_backward(call: OpCall) -> Any:
    selected = call["grad_output"].masked_select(call["mask"])
    unused = prod(call["sizes"]) - len(selected)
    padded = torch.constant_pad_nd(selected, (0, unused)) if unused else selected
    return padded.view(call["sizes"])


def _split(call: OpCall, part: Tensor, axis: int, sizes: Sizes, order: Order = None) -> Tensor:
    source = call.lead.as_source() if call.lead is call["self"] else None
    return call.lead.new_split(part, axis % part.ndim, sizes, order, source)


def _select(call: OpCall) -> Picked:
    tensor, indices = call["self"], call["indices"]
    starts = [0, *accumulate(each.ndim if _is_mask(each) else 1 for each in indices)]
    used = [i for i, each in enumerate(indices) if each is not None]
    require(used and starts[-1] <= tensor.ndim and all(starts[i] < starts[i + 1] for i in used))
    indexed = {axis: i for i in used for axis in range(starts[i], starts[i + 1])}
    others = [axis for axis in range(tensor.ndim) if axis not in indexed]
    # The indices' axes take the place of the indexed ones if those are adjacent, or else go first.
    are_adjacent = used[-1] - used[0] == len(used) - 1
    after = [axis for axis in others if axis > min(indexed) or not are_adjacent]
    index_ndim = max(1 if _is_mask(indices[i]) else indices[i].ndim for i in used)

    if isinstance(tensor, Split):
        call.follow(tensor)
        axis = tensor.split_axis
    elif _is_mask(call.lead):
        axis = starts[used[0]] + call.lead.split_axis
    else:  # A plain table, looked up by split indices.
        along = call.lead.split_axis - call.lead.ndim
        own = _cut_indices(call, along, call.sizes)
        return Picked(None, own, along - len(after), call.sizes)

    if axis in others:
        whole = [each if each is None else call.part(each, None) for each in indices]
        place = others.index(axis) - len(others) - (0 if axis in after else index_ndim)
        return Picked(call.part(tensor, axis), whole, place, call.sizes)
    position = indexed[axis]
    if _is_mask(indices[position]):
        mask, dim = indices[position], axis - starts[position]
        require(len(used) == 1 and prod(mask.shape[:dim]) == 1)  # As with one packed row.
        own, along = [*indices], -1
        own[position] = part = call.part(mask, dim)
        if isinstance(mask, Split):
            sizes = call.communicator.share_counts(int(part.sum()), call.schema.name)
        else:
            sizes = tuple(int(each.sum()) for each in mask.split(call.sizes, dim))
        return Picked(call.part(tensor, axis), own, along - len(after), sizes)
    found = _by_row_numbers(call, position)
    return found._replace(axis=found.axis - len(after))


def _by_row_numbers(call: OpCall, position: int) -> Picked:
    """As in `x[torch.arange(len(x)), y]`. Its axis is counted among those of the indices."""
    numbers, total = call["indices"][position], sum(call.sizes)
    require(not isinstance(numbers, Split) and 1 < numbers.numel() == max(numbers.shape))
    require(bool(((numbers >= -total) & (numbers < total)).all()))
    numbers = numbers % total
    ends = numbers.new_tensor([*accumulate(call.sizes)])
    owners = torch.bucketize(numbers.flatten().contiguous(), ends, right=True)
    along = numbers.shape.index(numbers.numel()) - numbers.ndim
    if (owners.diff() < 0).any():  # A row comes after one of a later replica.
        times, rest = divmod(numbers.numel(), total)
        require(times)  # A few rows are hardly worth dividing.
        # Shares like the source's still fit it once the entries have been put back in order.
        alike = tuple(size * times for size in call.sizes)
        sizes = share_sizes(numbers.numel(), len(ends)) if rest or 0 in alike else alike
        return Picked(None, _cut_indices(call, along, sizes), along, sizes)
    sizes = tuple(owners.bincount(minlength=len(ends)).tolist())
    own = _cut_indices(call, along, sizes)
    own[position] = call.part(numbers, along, sizes) - sum(call.sizes[: call.communicator.rank])
    return Picked(call.part(call.lead, call.lead.split_axis), own, along, sizes)


def _cut_indices(call: OpCall, axis: int, sizes: Sizes) -> Indices:
    indices = call["indices"]
    require(not any(map(_is_mask, indices)))
    return [each if each is None else _broadcast_part(call, each, axis, sizes) for each in indices]


def _broadcast_part(call: OpCall, tensor: Tensor, axis: int, sizes: Sizes) -> Tensor:
    has_axis = tensor.ndim >= -axis and tensor.shape[axis] != 1
    return call.part(tensor, axis if has_axis else None, sizes)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
