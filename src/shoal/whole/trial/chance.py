"""Finding where the rows lie in what a module draws at random, so that `draws.py` can slice it."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import torch

from shoal.whole.draws import FILLERS, FILLS
from shoal.whole.split.storage import Order, has_gaps, lies_in, order_of
from shoal.whole.trial.coupling import row_axes_of
from shoal.whole.trial.lengths import TWICE
from shoal.whole.trial.recorder import RESHAPING, Event, Value
from shoal.whole.trial.refusals import refuse


def find_draws(few: Sequence[Event], twice: Sequence[Event]) -> list[tuple[int, int, list[Order]]]:
    """For each `ndim` that a module draws: the rows' axis, and the orders that fit all such draws.

    A real call is not watched, so a draw's `ndim` is all that tells it from another. Each row's
    entries must lie together. They do not if a time-first tensor was flattened, where an axis
    has several *folds*, each with all the rows.
    """
    found: dict[int, int] = {}
    folds: dict[Any, float] = {}
    drawn: dict[int, list[torch.Tensor]] = {}

    def with_rows(small: Sequence[Value], large: Sequence[Value]) -> list[tuple[Value, int]]:
        pairs = zip(large, map(row_axes_of, small, large), strict=True)
        return [(value, axes[0]) for value, axes in pairs if axes]

    for small, large in zip(few, twice, strict=True):
        inputs = with_rows(small.inputs, large.inputs)
        for value, axis in with_rows(small.outputs, large.outputs):
            if value.shape[axis] == TWICE:
                count = 1.0
            elif large.name in RESHAPING and inputs:
                source, old_axis = inputs[0]
                outer = prod(source.shape[:old_axis]) / max(prod(value.shape[:axis]), 1)
                count = folds.get(source[:2], inf) * outer
            else:
                alike = [each for each, a in inputs if each.shape[a] == value.shape[axis]]
                count = max((folds.get(each[:2], inf) for each in alike), default=inf)
            folds[value[:2]] = count
            if large.is_random:
                require_a_fill(large)
                if count != 1 or found.setdefault(len(value.shape), axis) != axis:
                    raise refuse("draws at random for rows that lie in several ways")
                blank = torch.empty_strided(*value.view[1:], device="meta")
                if has_gaps(blank):
                    raise refuse("draws at random into a slice")
                drawn.setdefault(blank.ndim, []).append(blank)
    return [(ndim, found[ndim], _common_orders(blanks)) for ndim, blanks in drawn.items()]


def _common_orders(tensors: list[torch.Tensor]) -> list[Order]:
    orders = dict.fromkeys(map(order_of, tensors))
    return [order for order in orders if all(lies_in(tensor, order) for tensor in tensors)]


def require_a_fill(event: Event) -> None:
    """Given a tensor of means, `normal` has a kernel of its own."""
    is_fill = event.name in FILLS and event.written and event.inputs[0][:2] == event.written[0][:2]
    if not is_fill and event.name not in FILLERS:
        raise refuse(f"draws at random with `{event.name}`, which cannot be done for some rows")
