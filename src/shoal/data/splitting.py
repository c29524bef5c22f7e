"""The fields of a batch, and cutting it into shares."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from shoal.base.nests import children, rebuild
from shoal.state.contents import ATOMS, MOST_SETTINGS

ARRAYS = (Tensor, np.ndarray)
_DEEPEST_FIELD = 4


def fields_of(
    node: Any, path: tuple[Any, ...] = (), is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """A sample or batch, and the containers and leaves in it. Long lists are only begun."""
    yield path, node
    is_array = isinstance(node, ARRAYS) or hasattr(type(node), "__array_interface__")
    if is_array or isinstance(node, (PurePath, *ATOMS)) or is_leaf(node):
        return
    named: Iterable[tuple[Any, Any]] = getattr(node, "__dict__", {}).items()
    if isinstance(node, Mapping):
        named = node.items()
    elif (items := children(node)) is not None:
        named = islice(enumerate(items), MOST_SETTINGS // 4)
    for name, child in islice(named, MOST_SETTINGS if len(path) < _DEEPEST_FIELD else 0):
        yield from fields_of(child, (*path, name), is_leaf)


@lru_cache(maxsize=1024)
def share_sizes(rows: int, replicas: int) -> tuple[int, ...]:
    """Sizes that add up to `rows` and differ by at most one, larger first."""
    smaller, larger_count = divmod(rows, replicas)
    return tuple(smaller + (replica < larger_count) for replica in range(replicas))


def share_of(rows: int, replicas: int, replica: int) -> slice:
    smaller, larger_count = divmod(rows, replicas)
    start = replica * smaller + min(replica, larger_count)
    return slice(start, start + smaller + (replica < larger_count))


def without_rows(one: Any, two: Any) -> Any:
    """An empty batch, from a batch of one sample and one of two: whatever grew holds the rows."""
    if isinstance(one, ARRAYS):
        grown = [axis for axis, size in enumerate(one.shape) if size != two.shape[axis]]
        return _cut(one, slice(0, 0), grown[0]) if grown else one
    ones, twos = children(one), children(two)
    if ones is None or twos is None:
        return one
    return rebuild(one, [] if len(ones) != len(twos) else [*map(without_rows, ones, twos)])


def _cut(column: Any, rows: slice, axis: int = 0) -> Any:
    if isinstance(column, Tensor) and column.is_sparse:
        return column.narrow_copy(axis, rows.start, rows.stop - rows.start)
    part = column[(slice(None),) * axis + (rows,)] if axis else column[rows]
    # An empty view would keep the whole batch alive, and pass for one of its other parts.
    return part.clone() if isinstance(part, Tensor) and rows.start == rows.stop else part


def _is_column(node: Any) -> bool:
    """Whether `node` holds one item a row, as opposed to the fields of a batch."""
    if isinstance(node, ARRAYS):
        return node.ndim > 0
    if isinstance(node, list):
        return all(isinstance(item, (str, bytes, int, float)) for item in node)
    return type(node) is tuple and all(isinstance(item, (str, bytes)) for item in node)


def column_lengths(batch: Any) -> list[int | None]:
    """The rows in each field of a ready-made batch; None for a field that is a lone number."""
    if _is_column(batch):
        return [len(batch)]
    if isinstance(batch, (*ARRAYS, np.generic, int, float)):
        return [None]
    return [length for item in children(batch) or () for length in column_lengths(item)]


def count_rows(batch: Any) -> int:
    """The rows in a ready-made batch that is to be split. Raises if it cannot be."""
    lengths = column_lengths(batch)
    if len(set(lengths)) != 1 or lengths[0] is None:
        found = ", ".join("a scalar" if n is None else f"{n} rows" for n in lengths) or "no tensors"
        raise ValueError(
            f"This batch cannot be split by rows: it holds {found}. Pass a DataLoader with a "
            "`batch_size`, or build each worker's data with `distribute_datasets_from_function`."
        )
    return lengths[0]


def take_rows(batch: Any, rows: slice) -> Any:
    """Some rows of a ready-made batch, in the same containers."""
    if _is_column(batch):
        return _cut(batch, rows)
    items = children(batch)
    return batch if items is None else rebuild(batch, [take_rows(item, rows) for item in items])
