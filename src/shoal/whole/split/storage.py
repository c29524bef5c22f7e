"""The memory that a split tensor shares with its views."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.whole.split.communicator import Communicator, Sizes

Order = tuple[int, ...] | None  # Axes from the outermost in memory inwards. None is contiguous.


class Window(NamedTuple):
    """Where a view lies in its memory, counted in its own elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Rows(NamedTuple):
    """How a storage is divided."""

    nbytes: int
    row_bytes: int  # The distance in memory from one row to the next.
    sizes: Sizes
    rank: int


@dataclass(frozen=True, slots=True, eq=False)
class Geometry:
    """All about a split tensor but its values.

    Whatever makes one remembers it, so its identity is enough for a key, and is quick to hash.
    """

    dtype: torch.dtype
    window: Window
    own: Window | None  # Its rows within the storage's `part`. None for all of that.
    axis: int
    sizes: Sizes
    rows: Rows
    folds: int = 1  # See `folds.py`.


@lru_cache(maxsize=4096)
def filling(
    own_shape: torch.Size,
    dtype: torch.dtype,
    axis: int,
    sizes: Sizes,
    order: Order,
    rank: int,
    folds: int = 1,
) -> Geometry:
    """The geometry of a tensor that fills its storage."""
    shape = (*own_shape[:axis], sum(sizes), *own_shape[axis + 1 :])
    strides = dense_strides(shape, order)
    in_a_fold = tuple(size // folds for size in sizes)
    rows = Rows(prod(shape) * dtype.itemsize, strides[axis] * dtype.itemsize, in_a_fold, rank)
    own = Window((*own_shape,), dense_strides(own_shape, order), 0) if folds > 1 else None
    return Geometry(dtype, Window(shape, strides, 0), own, axis, sizes, rows, folds)


def order_of(tensor: Tensor) -> Order:
    """As `empty_like` would lay it out. Of two axes with one stride, the longer is outside."""
    if tensor.is_contiguous():  # An image of one channel may be channels-last as well.
        return image_order([tensor], all) if tensor.ndim > 3 else None
    strides = tensor.stride()
    moving = [axis for axis in range(tensor.ndim) if strides[axis]]  # Expanded axes stay put.
    ranked = iter(sorted(moving, key=lambda axis: (-strides[axis], -tensor.shape[axis])))
    return tuple(next(ranked) if strides[axis] else axis for axis in range(tensor.ndim))


def image_order(tensors: Sequence[Tensor], enough: Callable[[Iterable[bool]], bool]) -> Order:
    """Channels last if `any` or `all` of the tensors are, as operators differ; else contiguous."""
    is_last = enough(map(_is_channels_last, tensors))
    return (0, *range(2, tensors[0].ndim), 1) if is_last else None


def _is_channels_last(tensor: Tensor) -> bool:
    """As torch's kernels decide it: by all the strides, even those of a 1x1 kernel's weight."""
    if tensor.ndim not in (4, 5) or not tensor.numel() or not tensor.stride(1):
        return False
    least = 0
    for axis in 1, *range(tensor.ndim - 1, 1, -1):
        if tensor.stride(axis) < least:
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return tensor.stride(0) >= least != tensor.stride(1)


def lies_in(tensor: Tensor, order: Order) -> bool:
    return (tensor if order is None else tensor.permute(order)).is_contiguous()


def has_gaps(tensor: Tensor) -> bool:
    """Or repeats. Torch has another way to draw for such a tensor."""
    return not lies_in(tensor, order_of(tensor))


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def in_order(tensor: Tensor, order: Order) -> Tensor:
    """The tensor, or a copy of it, without gaps or repeats and with its axes in that order."""
    tensor = tensor.resolve_conj().resolve_neg()
    if order is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(_inverse(order))


def copy_in_order(tensor: Tensor, order: Order) -> Tensor:
    """A copy that is no view, and has that order even in its axes of length 1."""
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)


def pick_rows(tensor: Tensor, axis: int | None, rows: Sequence[int], order: Order) -> Tensor:
    """A detached copy of those rows, laid out as a batch of them would be. With no axis, all."""
    if axis is None:
        return tensor.detach()
    index = torch.tensor(rows, device=tensor.device)
    return copy_in_order(tensor.detach().index_select(axis, index), order)


def gather_in_order(
    part: Tensor, axis: int, sizes: Sizes, order: Order, communicator: Communicator, reason: str
) -> Tensor:
    if order is None:
        return communicator.gather(part, axis, sizes, reason)
    whole = communicator.gather(part.permute(order), order.index(axis), sizes, reason)
    return whole.permute(_inverse(order))


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@dataclass(slots=True, eq=False)
class Storage:
    """Stands for a dense tensor, of which this replica holds `part`.

    When something needs an alias that no part can give, such as `x[0]`, it gets a `whole` on every
    replica, for good. From then on `part` is a view of that, and writes are done by all.
    """

    part: Tensor
    axis: int
    sizes: Sizes
    communicator: Communicator
    order: Order = None
    whole: Tensor | None = None
    is_laid_out: bool = False
    is_written: bool = False
    is_frozen: bool = False  # A copy stands in for a view of it, and would miss a write.
    has_plain_aliases: bool = False  # Whether `alias` gives plain tensors.

    def lay_out(self) -> None:
        """Put `part` in the whole's order. That waits until it matters, as it may cost a copy."""
        if self.is_laid_out:
            return
        part = self.part
        is_lazy = part.is_conj() or part.is_neg()
        if self.order or is_lazy or part.storage_offset() or not part.is_contiguous():
            with torch.inference_mode(part.is_inference()):
                part = in_order(part, self.order)
                self.part = part.clone() if part.storage_offset() else part
        self.is_laid_out = True

    def make_whole(self, reason: str) -> Tensor:
        if self.whole is None:
            where = self.axis, self.sizes
            with torch.inference_mode(self.part.is_inference()):
                whole = gather_in_order(self.part, *where, self.order, self.communicator, reason)
                self.whole, self.part = whole, self.communicator.own(whole, *where)
            self.is_laid_out = True
        return self.whole

    def note_write(self, reason: str) -> None:
        """Call this before a write. A module that kept `part` for its backward then notices."""
        if self.is_frozen:
            raise ShoalError(
                f"{reason} would change a tensor that is split among replicas, of which `view` "
                "had to make a copy. Use `reshape` there, or `clone()` the tensor before this."
            )
        self.is_written = True
        compat.mark_changed([self.part])


def look_through(memory: Tensor, dtype: torch.dtype, window: Window) -> Tensor:
    """A view of a dense tensor's memory, perhaps as another dtype."""
    shape, strides, offset = window
    if dtype == memory.dtype:
        return memory.as_strided(shape, strides, int(memory.storage_offset()) + offset)
    start, misalignment = divmod(int(memory.storage_offset()) * memory.itemsize, dtype.itemsize)
    if misalignment:
        raise ShoalError(f"This tensor's memory is not aligned for {dtype}. `clone()` it first.")
    view = memory.new_empty(0, dtype=dtype)
    return view.set_(memory.untyped_storage(), start + offset, shape, strides)
