"""Reducers: the ways to get gradients averaged over replicas.

`Reducer` is the plain one, and also the interface. To add another, subclass it as
`bucketed_reducer.py` does, and return it from `choose_reducer` there. The step has already agreed
with the other replicas on what is to be averaged.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from shoal import compat
from shoal.groups.calls import Call
from shoal.groups.group import Group, Route
from shoal.step.gradients import Selection, gradient_of
from shoal.step.messages import BACKWARD


class Reducer:
    """Averages all gradients in place, once the backward has ended."""

    starts_early = False  # Whether it wants `on_ready`, which costs a hook for each parameter.

    def __init__(self, group: Group) -> None:
        self._group = group

    def on_reached(self, parameters: Sequence[Tensor]) -> None:
        """A backward has come to their model, for the first time since it was last averaged."""

    def on_ready(self, parameter_id: int) -> None:
        """During a backward: the gradient of the parameter with this `id` is complete."""

    def on_gpu_call(self) -> None:
        """During a backward: every replica is about to queue another collective on NCCL."""

    def status(self) -> int:
        """What the other replicas' reducers need to know of this one when the backward ends."""
        return 0

    def is_as_planned(self) -> bool:
        """Whether it would do the same, whatever the others' statuses, unless one `is_outdated`."""
        return False

    def is_outdated(self, status: int) -> bool:
        """Whether a reducer with this status needs all to send their gradients again."""
        return False

    def route_of(self, selection: Selection) -> Route:
        return selection.table.route

    def after_backward(self, to_reduce: Sequence[Selection], statuses: Sequence[int]) -> None:
        """Replace these gradients by their means, and end anything that `on_ready` began."""
        self.reduce(BACKWARD, to_reduce)

    def reset(self) -> None:
        """Drop whatever was kept from earlier backwards."""

    def reduce(self, call: Call, to_reduce: Sequence[Selection]) -> None:
        """Replace these gradients by their means, at once."""
        if self._group.size == 1:
            return
        by_route: dict[Route, list[Tensor]] = {}
        for selection in to_reduce:
            if selection.rows:
                by_route.setdefault(self.route_of(selection), []).extend(selection.parameters)
        for route, parameters in by_route.items():
            grads = list(map(gradient_of, parameters))
            if route.fuse and self._group.try_all_reduce_many(call, grads, "mean"):
                continue
            if _share_memory(grads):
                for parameter in parameters:
                    parameter.grad = parameter.grad.detach().clone()  # type: ignore[union-attr]
                grads = list(map(gradient_of, parameters))
            self._group.all_reduce_many(call, grads, "mean", route)


def _share_memory(grads: Sequence[Tensor]) -> bool:
    """Autograd can hand two parameters views of one tensor, as for `a.view(-1) + b.view(-1)`."""
    dense = [grad for grad in grads if not grad.is_sparse]
    if len(set(map(compat.storage_id, dense))) == len(dense):
        return False
    spans = sorted([(grad.data_ptr(), grad.nbytes) for grad in dense])
    return any(start + length > following for (start, length), (following, _) in pairwise(spans))
