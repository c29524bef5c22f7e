"""Rows that lie in folds, as a time-first tensor's do once it has been flattened.

Flattening `(time, rows, words)` gives one axis with all the rows for each time in turn. Each such
run is a *fold*, and a replica holds its share of every fold. `sizes` then counts all its entries.

That makes no difference to an operator that treats all entries alike, so `Local` runs on what a
replica holds. Everything else goes by `own_rows`, and so gets consecutive entries, by gathering.
"""

from torch import Tensor

from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.storage import Geometry, Order, Storage, filling, gather_in_order


def _in_each(sizes: Sizes, folds: int) -> Sizes:
    return tuple(size // folds for size in sizes)


def unfolded(tensor: Tensor, axis: int, folds: int) -> Tensor:
    """A view that has the folds along `axis`, and the rows along the next."""
    return tensor.unflatten(axis, (folds, tensor.shape[axis] // folds))  # type: ignore[no-any-return]


def held(whole: Tensor, axis: int, sizes: Sizes, folds: int, communicator: Communicator) -> Tensor:
    """This replica's part of a plain tensor. It is a copy if there are several folds."""
    if folds == 1:
        return communicator.own(whole, axis, sizes)
    own = communicator.own(unfolded(whole, axis, folds), axis + 1, _in_each(sizes, folds))
    return own.flatten(axis, axis + 1)


def gather(
    part: Tensor,
    axis: int,
    sizes: Sizes,
    order: Order,
    communicator: Communicator,
    folds: int,
    reason: str,
) -> Tensor:
    where = axis + 1, _in_each(sizes, folds), _unfolded_order(order, axis), communicator
    return gather_in_order(unfolded(part, axis, folds), *where, reason).flatten(axis, axis + 1)


def _unfolded_order(order: Order, axis: int) -> Order:
    if order is None:
        return None
    moved = [each + (each > axis) for each in order]
    moved.insert(order.index(axis) + 1, axis + 1)
    return (*moved,)


def store(
    part: Tensor, axis: int, sizes: Sizes, communicator: Communicator, order: Order, folds: int
) -> tuple[Storage, Geometry]:
    """The memory for a new tensor, and its place there. Only views have folds, never memory."""
    where = axis + 1, _in_each(sizes, folds), communicator, _unfolded_order(order, axis)
    memory = Storage(unfolded(part, axis, folds), *where)
    memory.lay_out()
    return memory, filling(part.shape, part.dtype, axis, sizes, order, communicator.rank, folds)
