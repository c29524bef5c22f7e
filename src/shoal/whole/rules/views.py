"""Views of split tensors: one rule for all of them, which goes by strides.

In memory a tensor is a run of blocks, each of which has all the rows. A replica's part has the
same blocks, with only its own rows. A view stays split if one of its axes steps through several
rows of a block, and every other axis either stays within one such step or jumps by whole blocks.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.base.compat_dispatch import Operator, schema_of
from shoal.base.errors import ShoalError
from shoal.whole.communicator import Sizes, sizes_within
from shoal.whole.rules.operand import Split
from shoal.whole.rules.storage import Window

aten = torch.ops.aten


class Rows(NamedTuple):
    """How a storage is divided."""

    nbytes: int
    row_bytes: int
    sizes: Sizes
    rank: int


class Placement(NamedTuple):
    """The arguments of `Split.make_view`."""

    dtype: torch.dtype
    window: Window
    own: Window
    axis: int
    sizes: Sizes


def alias(tensor: Split) -> Tensor:
    return tensor.as_whole("aten.alias") if tensor.memory.has_plain_aliases else detach(tensor)


def detach(tensor: Split) -> Split:
    where = tensor.whole_window, tensor.own_window, tensor.axis, tensor.sizes
    return tensor.make_view(tensor.dtype, *where)


def view(op: Operator, tensor: Split, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `op(tensor, *args, **kwargs)` gives: split views if they all can be, else plain ones."""
    try:
        found = _find_placements(op, tensor, args, kwargs)
    except RuntimeError:
        if op is not aten.view.default or tensor.is_contiguous():
            raise
        # Strides are our estimate of what one process would have, where this view may be possible.
        twin: Any = tensor.contiguous()
        copied = view(op, twin, args, kwargs)
        tensor.memory.is_frozen = twin.memory.is_frozen = True
        return copied
    if found is None:
        return op(tensor.as_whole(schema_of(op).name), *args, **kwargs)
    tensor.memory.lay_out()
    if isinstance(found, list):
        return [_realise(tensor, each) for each in found]
    result = _realise(tensor, found)
    is_slice = op is aten.slice.Tensor and isinstance(result, Split)
    if is_slice and result.shape[tensor.axis] != tensor.shape[tensor.axis]:
        result.selected_from = tensor.as_source()
    return result


def change_shape(op: Operator, tensor: Split, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For the likes of `squeeze_` and `transpose_`."""
    name = schema_of(op).name
    if op is aten.resize_.default and list(args[0]) == list(tensor.shape):
        return tensor
    is_supported = name not in ("aten.set_", "aten.resize_", "aten.resize_as_")
    found = _find_placements(op, tensor, args, kwargs) if is_supported else None
    if not isinstance(found, Placement):
        raise ShoalError(
            f"{name} cannot change the shape or memory of a tensor that is split among replicas, "
            f"here one of shape {tuple(tensor.shape)}. Use an operation that returns a new tensor."
        )
    tensor.memory.lay_out()
    tensor.become(tensor.make_view(*found))
    return tensor


def _realise(tensor: Split, found: Placement | Tensor) -> Any:
    if isinstance(found, Placement):
        return tensor.make_view(*found)
    with torch.inference_mode(tensor.is_inference()):
        return torch.empty_like(found, device=tensor.device)


def _find_placements(op: Operator, tensor: Split, args: Any, kwargs: dict[str, Any]) -> Any:
    memory = tensor.memory
    rows = Rows(memory.nbytes, memory.row_bytes, memory.sizes, tensor.communicator.rank)
    frozen = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
    return _placements(op, tensor.dtype, tensor.whole_window, rows, frozen, tuple(kwargs.items()))


@lru_cache(maxsize=4096)
def _placements(
    op: Operator, dtype: torch.dtype, window: Window, rows: Rows, args: Any, kwargs: Any
) -> Any:
    """Try the view on a tensor without data. The result is None unless all of it can be placed."""
    memory = torch.empty(-(-rows.nbytes // dtype.itemsize), dtype=dtype, device="meta")
    views = op(memory.as_strided(*window), *args, **dict(kwargs))
    if isinstance(views, Tensor):
        return _place(views, rows)
    found = [_place(each, rows) for each in views]
    return None if any(each is None for each in found) else found


def _place(view: Tensor, rows: Rows) -> Placement | Tensor | None:
    """Where this replica's rows of a view lie. An empty view needs no place, and is returned."""
    if not view.numel():
        return view
    row, misalignment = divmod(rows.row_bytes, view.itemsize)
    if misalignment or view.is_conj() or view.is_neg():
        return None
    block, own_block = row * sum(rows.sizes), row * rows.sizes[rows.rank]
    window = Window(tuple(view.shape), view.stride(), int(view.storage_offset()))
    steps = list(enumerate(zip(window.shape, window.strides, strict=True)))
    inside = [(stride, n, i) for i, (n, stride) in steps if n > 1 and stride % block]
    if not inside:
        return None
    step, length, axis = max(inside)
    blocks_before, offset = divmod(window.offset, block)
    first, start = divmod(offset, step)
    reach = sum((n - 1) * stride for stride, n, i in inside if i != axis)
    if start + reach >= step or any(size * row % step for size in rows.sizes):
        return None
    held = tuple(size * row // step for size in rows.sizes)  # In steps, as `first` is.
    if length * step <= row or first + length > sum(held):
        return None
    sizes = sizes_within(held, first, first + length)
    skipped = sizes_within(held, 0, first)[rows.rank]
    own = Window(
        tuple(sizes[rows.rank] if i == axis else n for i, (n, _) in steps),
        tuple(s if s % block else s // block * own_block for s in window.strides),
        blocks_before * own_block + skipped * step + start,
    )
    return Placement(view.dtype, window, own, axis, sizes)
