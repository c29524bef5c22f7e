"""`optimizer.step(closure)`, in which forward and backward run inside the step."""

from collections.abc import Callable
from typing import Any

from shoal.base import compat
from shoal.groups.group import Group
from shoal.groups.reductions import weighted_mean
from shoal.training.loss_weights import LossWeights
from shoal.training.optimizers import TrackedOptimizer


def is_given(args: Any, kwargs: Any) -> bool:
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))


def wrap(
    args: Any,
    kwargs: Any,
    tracked: TrackedOptimizer,
    agree: Callable[[TrackedOptimizer], None],
    group: Group,
    weights: LossWeights,
) -> tuple[Any, Any]:
    """The step's arguments, with a closure that gives the whole batch's gradients and loss."""
    closure = args[1] if len(args) > 1 else kwargs["closure"]
    stated = weights.stated  # A `weigh` before the step holds for every evaluation.

    @compat.eager
    def evaluate() -> Any:
        if stated is not None:
            weights.on_weigh(stated)
        loss = closure()
        agree(tracked)
        parts = weights.for_mean().parts
        if not any(table.loss_is_summed for table, _ in tracked.selections):
            return weighted_mean(group, loss, parts)
        counted = tuple(map(bool, parts))
        return loss if loss is None else weighted_mean(group, loss, counted) * sum(counted)

    if len(args) > 1:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, kwargs | {"closure": evaluate}
