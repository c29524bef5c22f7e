"""Reading a ragged batch from a call's arguments.

A guess at their divisions may be wrong. It is used only if a trial finds that the module treats
each argument so, and if `measure` finds that this call's values fit.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal import compat
from shoal.whole.divisions.batch import Batch, Level, level_of_rows
from shoal.whole.divisions.division import Axis, Division, Misfit, Total, Unread, on_host, require
from shoal.whole.divisions.documents import Blocks, Positions, is_square
from shoal.whole.divisions.lists import Items, Listed
from shoal.whole.divisions.numbering import Offsets, Pointers
from shoal.whole.plan import Divisions, likeliest

Marks = dict[int, Division]  # The divisions of some leaves, by their positions.
Finder = Callable[[Sequence[Any]], Iterator[Marks]]


def measure(
    divisions: Divisions, leaves: Sequence[Any], measured: dict[Hashable, Any] | None = None
) -> Batch | None:
    """The batch, if all arguments agree on one of several rows. Every replica calls this.

    Each layer of a model is given the same mask or edges, so what was `measured` is not read again.
    """
    divided = [(each, leaf) for each, leaf in zip(divisions, leaves, strict=True) if each]
    marks, totals = [pair for pair in divided if pair[0].between], dict[int, int]()
    for division, leaf in divided:
        if any(totals.setdefault(k, n) != n for k, n in division.totals(leaf).items()):
            return None
    if measured is None or not all(isinstance(leaf, Tensor) for _, leaf in marks):
        return _read(marks, totals)
    key = *totals.items(), *((d, id(x), x.is_inference() or compat.version(x)) for d, x in marks)
    if key not in measured:
        measured[key] = _read(marks, totals), marks  # Holding them keeps their `id`s theirs.
    return measured[key][0]  # type: ignore[no-any-return]


def _read(marks: list[tuple[Division, Any]], totals: dict[int, int]) -> Batch | None:
    levels: dict[int, Level] = {}
    with suppress(Misfit):
        for division, leaf in sorted(marks, key=lambda mark: getattr(mark[0], "target", 0)):
            for number, level in division.levels(leaf, totals, levels).items():
                known = levels.setdefault(number, level)
                require(level.total == totals[number])
                require(known is level or np.array_equal(known.owners, level.owners))
                require(totals.setdefault(0, len(level.counts)) == len(level.counts) > 1)
        require(levels and len(levels) == len(totals) - 1)
        return [level_of_rows(totals[0]), *(levels[number] for number in sorted(levels))]
    return None


def guess_divisions(find_marks: Finder, leaves: Sequence[Any]) -> Iterator[Divisions]:
    """The likeliest first. Every replica calls this."""
    for marks in find_marks(leaves):
        if batch := _measure_some(marks, leaves):
            # Beside tokens or nodes, most tensors are of those. Beside bags, they are of rows.
            levels = [*range(1, len(batch)), 0] if find_marks is of_lead else [*range(len(batch))]
            options = [_options(leaf, batch, levels) for leaf in leaves]
            yield from likeliest([[marks[i]] if i in marks else x for i, x in enumerate(options)])


def _options(leaf: Any, batch: Batch, levels: list[int]) -> list[Division | None]:
    """Any other argument belongs to a level if it has as many entries, unless by chance."""
    if type(leaf) is int:
        is_longest = [Unread()] if leaf == batch[1].counts.max() else []
        return [*is_longest, *(Total(n) for n in levels if leaf == batch[n].total), None]
    sizes = [*enumerate(leaf.shape if isinstance(leaf, Tensor) else ())]
    return [*(Axis(a, n) for n in levels for a, size in sizes if size == batch[n].total), None]


def _measure_some(marks: Marks, leaves: Sequence[Any]) -> Batch | None:
    return measure((*marks.values(),), [leaves[index] for index in marks])


def of_lead(leaves: Sequence[Any]) -> Iterator[Marks]:
    """Tokens or nodes, which are the first long axis of the first tensor, or of the first float."""
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim}
    floats = [index for index, leaf in tensors.items() if leaf.is_floating_point()]
    for lead in dict.fromkeys([*tensors][:1] + floats[:1]):
        axis = int(len(tensors[lead]) == 1 < tensors[lead].ndim)
        marks: Marks = {lead: Axis(axis, 1)}
        total, edges = tensors[lead].shape[axis], dict[int, int]()  # Levels, by their totals.
        for are_edges in False, True:
            for index in [index for index in tensors if index not in marks and total > 1]:
                leaf = tensors[index]
                kinds = _as_edges(leaf, edges, marks) if are_edges else _as_mark(leaf, total)
                fitting = (kind for kind in kinds if _measure_some(marks | {index: kind}, leaves))
                if found := next(fitting, None):
                    marks[index] = found
                    if isinstance(found, Pointers) and are_edges:
                        edges[leaf.shape[found.axis]] = found.level
        yield marks


def _as_mark(leaf: Tensor, total: int) -> Iterator[Division]:
    if is_square(leaf) and leaf.shape[-1] == total:
        corner = leaf[(0,) * (leaf.ndim - 2)][-1]  # What the last token sees.
        yield Blocks(1, corner[0].item(), corner[-1].item())
    elif _has_numbers(leaf) and leaf.numel() == leaf.shape[-1] == total:
        yield from (Positions(leaf.ndim - 1, 1), Pointers(leaf.ndim - 1, 1))
    elif _has_numbers(leaf) and leaf.ndim == 1:
        yield Offsets((1,), has_last=True)


def _as_edges(leaf: Tensor, levels: dict[int, int], marks: Marks) -> Iterator[Division]:
    """A vector of one end of each edge says too little to find the graphs by."""
    has_both_ends = leaf.ndim == 2 and 2 in leaf.shape
    if _has_numbers(leaf) and (has_both_ends or (leaf.ndim == 1 and len(marks) > 1)):
        axis = int(has_both_ends and len(leaf) == 2)
        yield Pointers(axis, levels.get(leaf.shape[axis], len(levels) + 2), target=1)


def of_bags(leaves: Sequence[Any]) -> Iterator[Marks]:
    """Ids, offsets and weights for some tables, in one order. Ids or offsets may be stacked."""
    numbers = {i: x for i, x in enumerate(leaves) if _has_numbers(x) and x.ndim < 3 and x.numel()}
    offsets = {i: x for i, x in numbers.items() if len(numbers) > 1 and _rises(on_host(x))}
    vectors = sum(leaf.shape[:-1].numel() for leaf in offsets.values())
    others = [index for index in numbers if index not in offsets]
    ids = [i for i in others if numbers[i].ndim == 1 or len(numbers[i]) == vectors][:vectors]
    levels = [n for n, i in enumerate(ids, 1) for _ in range(numbers[i].shape[:-1].numel())]
    if not vectors or len(levels) != vectors:
        return
    marks: Marks = {i: Axis(numbers[i].ndim - 1, level) for level, i in enumerate(ids, 1)}
    unweighted = [*ids]
    for index, leaf in enumerate(leaves):
        is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
        if alike := [i for i in unweighted if is_float and leaves[i].shape == leaf.shape]:
            marks[index] = marks[alike[0]]
            unweighted.remove(alike[0])
    for has_last in True, False:
        rest = iter(levels)
        of = {i: tuple(next(rest) for _ in range(x.shape[:-1].numel())) for i, x in offsets.items()}
        yield marks | {index: Offsets(each, has_last) for index, each in of.items()}


def of_lists(leaves: Sequence[Any]) -> Iterator[Marks]:
    lists = [index for index, leaf in enumerate(leaves) if type(leaf) is Listed]
    yield {index: Items(level) for level, index in enumerate(lists, 1)}


def _rises(numbers: Any) -> bool:
    return bool((numbers[..., 0] == 0).all() and (np.diff(numbers) >= 0).all() and numbers.any())


def _has_numbers(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0 and leaf.dtype in (torch.int32, torch.int64)
