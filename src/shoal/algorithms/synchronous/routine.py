"""Following many gradients at once, for as long as each step is like the one before.

Asking every `Gradient` what has become of it takes several Python calls a tensor, which is most of
the cost of a small step. So after an exchange a `Routine` answers for them all, with loops that run
in C. It vouches only for the usual course of a step, and otherwise hands back to the gradients.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter, call, is_

import torch
from torch import Tensor

from shoal.algorithms.synchronous.gradients import Gradient, State
from shoal.base import compat
from shoal.groups.group import Call, Group

_grad, _layout, _pending = attrgetter("grad"), attrgetter("layout"), attrgetter("pending")


def is_routine(due: Sequence[tuple[Gradient, int]]) -> bool:
    """Whether these are dense, and travel in one call."""
    return (
        len({gradient.marks.route for gradient, _ in due}) == 1
        and due[0][0].marks.route.fuse
        and not any(layout for _, layout in due)
    )


class Routine:
    """A backward that reached `due`, out of all `tracked`, and was reported as `codes`."""

    def __init__(self, tracked: Sequence[Gradient], due: Sequence[Gradient], codes: bytes) -> None:
        self.codes = codes
        self._due = due
        self._parameters = [gradient.parameter for gradient in due]
        self._marks = [gradient.marks for gradient in tracked]
        reached = set(due)
        self._pending = [gradient in reached for gradient in tracked]
        self._permuted = [index for index, gradient in enumerate(due) if gradient.order]
        self._layouts = [torch.strided] * len(due)
        # What `Gradient.remember` would have noted, until `hand_back`.
        self._seen: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []
        self._vouched: State | None = None
        # The optimizer's gradients, its parameters that have none, and what it reports.
        self._step: tuple[Sequence[Gradient], list[Tensor], bytes | None] = (), [], None

    def repeats(self) -> list[Tensor] | None:
        """The gradients, if this backward has reached the same ones and all are dense."""
        if list(map(_pending, self._marks)) != self._pending:
            return None
        grads = list(map(_grad, self._parameters))
        try:
            return grads if list(map(_layout, grads)) == self._layouts else None
        except AttributeError:  # A hook has dropped one.
            return None

    def average(self, group: Group, doing: Call, grads: list[Tensor]) -> bool:
        """False, with nothing done, if the transport has no short cut for these."""
        offered = grads.copy()
        for index in self._permuted:
            offered[index] = self._due[index].offer(0)
        if group.size > 1 and not group.try_all_reduce_many(doing, offered, "mean"):
            return False
        for marks in self._marks:
            marks.pending = False
        self._seen = list(map(weakref.ref, grads))
        self._versions = list(map(compat.version, grads))
        self._vouched = State.SETTLED
        return True

    def codes_before_step(self, gradients: Sequence[Gradient]) -> bytes | None:
        """Those of an optimizer's gradients, if it has all of ours and none has been touched."""
        if self._vouched is None or any(map(_pending, self._marks)):
            return None
        if self._step[0] is not gradients:
            due = set(self._due)
            codes = bytes([State.SETTLED if g in due else State.ABSENT for g in gradients])
            others = [gradient.parameter for gradient in gradients if gradient not in due]
            self._step = gradients, others, codes if due <= set(gradients) else None
        _, others, known = self._step
        grads = list(map(_grad, self._parameters))
        try:
            versions = list(map(compat.version, grads))
        except AttributeError:
            return None
        is_untouched = versions == self._versions and all(map(is_, grads, map(call, self._seen)))
        has_others = others and any(grad is not None for grad in map(_grad, others))
        return known if is_untouched and not has_others else None

    def stepped(self) -> None:
        self._vouched = None

    def hand_back(self) -> None:
        """Bring each `Gradient` up to date. Call this before asking or telling any of them."""
        for gradient, seen, version in zip(self._due, self._seen, self._versions, strict=False):
            gradient.recall(self._vouched, seen, version)
        self._seen, self._vouched = [], None
