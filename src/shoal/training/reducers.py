"""Reducers: the ways to get gradients averaged over replicas.

`Reducer` is the plain one, and also the interface. To add another, subclass it and return it from
`choose_reducer`. The step has already agreed with the other replicas on what is to be averaged.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, final

import torch
from torch import Tensor

from shoal.base import compat
from shoal.base.buckets import bucketed
from shoal.base.timeline import timed
from shoal.groups.background import Handle
from shoal.groups.group import Call, Group, Route
from shoal.training.checks import BACKWARD
from shoal.training.gradients import Selection, memory_order

BUCKET_BYTES = 2 << 20  # Small gradients are joined up to this size, and large ones cut to it.


def choose_reducer(group: Group) -> "Reducer":
    return BucketedReducer(group) if group.overlaps else Reducer(group)


class Reducer:
    """Averages all gradients in place, once the backward has ended."""

    starts_early = False  # Whether it wants `on_ready`, which costs a hook for each parameter.

    def __init__(self, group: Group) -> None:
        self._group = group

    def on_ready(self, parameter_id: int) -> None:
        """During a backward: the gradient of the parameter with this `id` is complete."""

    def status(self) -> int:
        """What the other replicas' reducers need to know of this one when the backward ends."""
        return 0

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
                by_route.setdefault(selection.table.route, []).extend(selection.parameters)
        for route, parameters in by_route.items():
            grads = list(map(_gradient, parameters))
            if route.fuse and self._group.try_all_reduce_many(call, grads, "mean"):
                continue
            if _share_memory(grads):
                for parameter in parameters:
                    parameter.grad = parameter.grad.detach().clone()  # type: ignore[union-attr]
                grads = list(map(_gradient, parameters))
            self._group.all_reduce_many(call, grads, "mean", route)


@final
class BucketedReducer(Reducer):
    """Sends gradients between hosts while the rest of the backward still runs.

    Which parameters a backward will reach is not known until it ends, so this assumes that it
    reaches the same as the last two did. Buckets carry copies, in a fixed order. Where the
    assumption fails, the copies are dropped and the plain reducer does the work.
    """

    starts_early = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._is_on = True
        self.reset()

    def reset(self) -> None:
        self._expected: list[tuple[int, ...]] = []  # Describes what the last backward reached.
        self._buckets: list[_Bucket] = []
        self._ready: set[int] = set()
        self._sent = 0  # Buckets, in this backward.
        self._is_outdated = False  # A gradient changed after its copy was sent.

    def on_ready(self, parameter_id: int) -> None:
        # A second call comes from reentrant checkpointing, or follows a backward that raised.
        self._is_outdated |= parameter_id in self._ready and bool(self._buckets)
        self._ready.add(parameter_id)
        while self._sent < len(self._buckets) and self._buckets[self._sent].ids <= self._ready:
            self._send_next()

    def status(self) -> int:
        return self._sent * 2 + self._is_outdated

    def after_backward(self, to_reduce: Sequence[Selection], statuses: Sequence[int]) -> None:
        is_outdated = any(status % 2 for status in statuses)
        dense = [
            (parameter, selection.table.route)
            for selection in to_reduce
            for parameter in selection.parameters
            if not _gradient(parameter).is_sparse
        ]
        wanted = set() if is_outdated else {id(parameter) for parameter, _ in dense}
        done = self._receive(max(statuses) // 2, wanted)
        rest = [
            Selection(table, [row for row in rows if id(table.parameters[row]) not in done])
            for table, rows in to_reduce
        ]
        self.reduce(BACKWARD, rest)

        self._ready, self._sent, self._is_outdated = set(), 0, False
        self._is_on &= not is_outdated
        reached = [(table.number, *rows) for table, rows in to_reduce] + [(len(dense),)]
        if not self._is_on or reached != self._expected:
            self._buckets = []
        elif not self._buckets:
            self._buckets = _plan(dense)
        self._expected = reached

    def _send_next(self) -> None:
        self._buckets[self._sent].send(self._group)
        self._sent += 1

    @timed("exchange", "the last buckets")
    def _receive(self, most_sent: int, wanted: set[int]) -> set[int]:
        """Take the results of the buckets that any replica sent. Returns whose those were."""
        while self._sent < most_sent:
            self._send_next()
        done = set()
        for bucket in self._buckets[: self._sent]:
            for transfer in bucket.transfers:
                transfer.wait()
            for parameter, part in zip(bucket.parameters, bucket.parts, strict=True):
                if id(parameter) in wanted:
                    grad = _gradient(parameter).detach()
                    grad.copy_(part.view(grad.shape))
                    done.add(id(parameter))
        return done


class _Bucket:
    def __init__(self, parameters: list[Tensor], route: Route) -> None:
        self.parameters = parameters
        self.ids = set(map(id, parameters))
        self.transfers: list[Handle] = []
        sizes = [parameter.numel() for parameter in parameters]
        self._route = route
        self._flat = parameters[0].new_empty(sum(sizes))
        self.parts = self._flat.split(sizes)

    @torch.no_grad()
    def send(self, group: Group) -> None:
        for parameter, part in zip(self.parameters, self.parts, strict=True):
            if parameter.grad is None:
                part.zero_()
            else:
                grad = _in_memory_order(parameter.grad.to_dense(), parameter)
                part.view(grad.shape).copy_(grad)
        chunks = self._flat.tensor_split(max(1, self._flat.nbytes // BUCKET_BYTES))
        self.transfers = [
            group.all_reduce_async(BACKWARD, [chunk], "mean", self._route) for chunk in chunks
        ]


def _plan(dense: Sequence[tuple[Tensor, Route]]) -> list[_Bucket]:
    buckets = bucketed(
        reversed(dense),  # The last layers' gradients are ready first.
        BUCKET_BYTES,
        nbytes=lambda item: item[0].nbytes if item[1].fuse else BUCKET_BYTES,
        key=lambda item: (item[0].dtype, item[1]),
    )
    return [_Bucket([parameter for parameter, _ in items], items[0][1]) for items in buckets]


def _gradient(parameter: Tensor) -> Tensor:
    grad: Any = parameter.grad
    return grad if parameter.is_contiguous() else _in_memory_order(grad, parameter)


def _in_memory_order(grad: Tensor, parameter: Tensor) -> Tensor:
    """A channels-last gradient is contiguous in this view, and so is averaged with no copy."""
    is_plain = grad.is_sparse or parameter.is_contiguous()
    return grad if is_plain else grad.permute(memory_order(parameter))


def _share_memory(grads: Sequence[Tensor]) -> bool:
    """Autograd can hand two parameters views of one tensor, as for `a.view(-1) + b.view(-1)`."""
    dense = [grad for grad in grads if not grad.is_sparse]
    if len(set(map(compat.storage_id, dense))) == len(dense):
        return False
    spans = sorted([(grad.data_ptr(), grad.nbytes) for grad in dense])
    return any(start + length > following for (start, length), (following, _) in pairwise(spans))
