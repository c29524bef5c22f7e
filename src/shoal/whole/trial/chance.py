"""Finding where the rows lie in what a module draws at random, so that `draws.py` can slice it."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

import torch

from shoal.whole.draws import FILLERS, FILLS
from shoal.whole.split.storage import Order, has_gaps, lies_in, order_of
from shoal.whole.trial.coupling import row_axes_of
from shoal.whole.trial.recorder import Event, Value
from shoal.whole.trial.refusals import refuse

_RESHAPING = ("view", "unsafe_view", "reshape_alias")


class Draws(NamedTuple):
    axes: dict[int, int]  # The rows' axis in the drawn tensors, by their `ndim`.
    orders: dict[int, Order]  # In memory, for each `ndim` whose draws all have one.


def find_draws(few: Sequence[Event], twice: Sequence[Event], rows: int) -> Draws:
    """What two runs show of a module's draws. The second had this many `rows`.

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
        inputs = with_rows(*([value for _, value in each.inputs] for each in (small, large)))
        for value, axis in with_rows(small.outputs, large.outputs):
            if value.shape[axis] == rows:
                count = 1.0
            elif large.name in _RESHAPING and inputs:
                source, old_axis = inputs[0]
                outer = prod(source.shape[:old_axis]) / max(prod(value.shape[:axis]), 1)
                count = folds.get(source[:2], inf) * outer
            else:
                alike = [each for each, a in inputs if each.shape[a] == value.shape[axis]]
                count = max((folds.get(each[:2], inf) for each in alike), default=inf)
            folds[value[:2]] = count
            if large.is_random:
                _require_a_fill(large)
                if count != 1 or found.setdefault(len(value.shape), axis) != axis:
                    raise refuse("draws at random for rows that lie in several ways")
                blank = torch.empty_strided(*value.view[1:], device="meta")
                if has_gaps(blank):
                    raise refuse("draws at random into a slice")
                drawn.setdefault(blank.ndim, []).append(blank)
    orders = {
        ndim: order
        for ndim, blanks in drawn.items()
        for order in dict.fromkeys(map(order_of, blanks))
        if all(lies_in(blank, order) for blank in blanks)
    }
    return Draws(found, orders)


def _require_a_fill(event: Event) -> None:
    """Given a tensor of means, `normal` has a kernel of its own."""
    is_fill = event.name in FILLS and event.written and event.inputs[0][1] == event.written[0]
    if not is_fill and event.name not in FILLERS:
        raise refuse(f"draws at random with `{event.name}`, which cannot be done for some rows")
