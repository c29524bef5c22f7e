"""Views of split tensors: one rule for all of them, which goes by strides.

In memory a tensor is a run of blocks, each of which has all the rows. A replica's part has the
same blocks, with only its own rows. A view stays split if one of its axes steps through several
rows of a block, and every other axis either stays within one such step or jumps by whole blocks.
If that one axis runs on through several whole blocks, those are its folds.
"""

from typing import Any

import torch
from torch import Tensor

from shoal.base.errors import ShoalError
from shoal.compat.dispatch import Operator, schema_of
from shoal.whole.split.communicator import sizes_within
from shoal.whole.split.operand import RowSource, Split
from shoal.whole.split.storage import Geometry, Rows, Window

aten = torch.ops.aten

_SLICING = aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default


def _recipe(op: Operator, tensor: Split, found: Any) -> Any:
    """For an operator's views of its first argument: split ones if they all can be, else plain."""
    schema, axis = schema_of(op), tensor.split_axis
    first = found[0] if isinstance(found, list) and found else found
    is_slice = op in _SLICING and isinstance(first, Geometry)
    selects_rows = is_slice and first.window.shape[axis] != tensor.shape[axis]

    def make_views(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if found is None:
            return op(base.as_whole(schema.name), *args[1:], **kwargs)
        base.split_memory.lay_out()
        source = base.as_source() if selects_rows else None
        if isinstance(found, list):
            return [_realise(base, each, source) for each in found]
        result = _realise(base, found, source)
        if schema.changes_shape:
            base.become(result)
            return base
        return result

    return make_views


def alias(tensor: Split) -> Tensor:
    if tensor.split_memory.has_plain_aliases:
        return tensor.as_whole("aten.alias")
    return tensor.make_view(tensor.geometry)


def view(op: Operator, tensor: Split, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A recipe for `op(tensor, *args, **kwargs)`, or else its result."""
    try:
        return _recipe(op, tensor, _find_geometries(op, tensor, args, kwargs))
    except RuntimeError:
        if op is not aten.view.default or tensor.is_contiguous():
            raise
    # Strides are our estimate of what one process would have, where this view may be possible.
    twin: Any = tensor.contiguous()
    copied = view(op, twin, args, kwargs)((twin, *args), kwargs)
    tensor.split_memory.is_frozen = twin.split_memory.is_frozen = True
    return copied


def change_shape(op: Operator, tensor: Split, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For the likes of `squeeze_` and `transpose_`."""
    name = schema_of(op).name
    if op is aten.resize_.default and list(args[0]) == list(tensor.shape):
        return tensor
    if op is aten.set_.source_Tensor:  # As reversible networks restore an input that they freed.
        tensor.data = args[0]
        return tensor
    is_supported = name not in ("aten.set_", "aten.resize_", "aten.resize_as_")
    found = _find_geometries(op, tensor, args, kwargs) if is_supported else None
    if not isinstance(found, Geometry):
        raise ShoalError(
            f"{name} cannot change the shape or memory of a tensor that is split among replicas, "
            f"here one of shape {tuple(tensor.shape)}. Use an operation that returns a new tensor."
        )
    return _recipe(op, tensor, found)


def _realise(tensor: Split, found: Geometry | Tensor, source: RowSource | None) -> Any:
    if isinstance(found, Geometry):
        view = tensor.make_view(found)
        view.selected_from = source or view.selected_from
        return view
    with torch.inference_mode(tensor.is_inference()):
        return torch.empty_like(found, device=tensor.device)


def _find_geometries(op: Operator, tensor: Split, args: Any, kwargs: dict[str, Any]) -> Any:
    """Try the view on a tensor without data. The result is None unless all of it can be placed."""
    dtype, window, rows = tensor.dtype, tensor.geometry.window, tensor.geometry.rows
    memory = torch.empty(-(-rows.nbytes // dtype.itemsize), dtype=dtype, device="meta")
    views = op(memory.as_strided(*window), *args, **kwargs)
    if isinstance(views, Tensor):
        return _place(views, rows)
    found = [_place(each, rows) for each in views]
    return None if any(each is None for each in found) else found


def _place(view: Tensor, rows: Rows) -> Geometry | Tensor | None:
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
    folds = 1 if first or length % sum(held) else length // sum(held)
    if length * step <= row or first + length > sum(held) * folds:
        return None
    sizes = tuple(size * folds for size in sizes_within(held, first, first + length))
    skipped = sizes_within(held, 0, first)[rows.rank]
    own = Window(
        tuple(sizes[rows.rank] if i == axis else n for i, (n, _) in steps),
        tuple(s if s % block else s // block * own_block for s in window.strides),
        blocks_before * own_block + skipped * step + start,
    )
    return Geometry(view.dtype, window, own, axis, sizes, rows, folds)
