"""Sending gradients between hosts while the rest of the backward still runs.

Which parameters a backward will reach is not known until it ends, so this is a bet that it reaches
the same as the last two. Buckets carry copies, in a fixed order and on a lane of their own. If the
bet turns out wrong the copies are dropped, and the ordinary exchange takes over.
"""

import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

import torch
from torch import Tensor

from shoal.algorithms.synchronous.gradients import Gradient, Marks
from shoal.base import compat
from shoal.groups.group import Group, Route, named

Due = list[tuple[Gradient, int]]
_Parcel = tuple[Tensor, Route, Future[Tensor]]

_BUCKET_BYTES = 2 << 20
_CALL = named("backward()")


class Overlap:
    def __init__(self, lane: Group) -> None:
        self.is_spoiled = False  # A gradient changed after its copy was sent.
        self._is_on = True
        self._last: list[Gradient] = []
        self._buckets: list[list[Gradient]] = []
        self._ready: set[Marks] = set()
        self._results: list[Future[Tensor]] = []
        self._parcels: SimpleQueue[_Parcel | None] = SimpleQueue()
        threading.Thread(
            target=_send, args=(lane, self._parcels), name="shoal-lane", daemon=True
        ).start()
        weakref.finalize(self, self._parcels.put, None)

    @property
    def sent(self) -> int:
        return len(self._results)

    @compat.uncompiled
    def on_accumulated(self, marks: Marks) -> None:
        # This also catches what a backward that raised has left behind.
        if marks in self._ready:
            self.is_spoiled |= bool(self._buckets)
        self._ready.add(marks)
        for bucket in self._buckets[self.sent :]:
            if not all(gradient.marks in self._ready for gradient in bucket):
                break
            self._launch(bucket)

    def finish(self, due: Due, most_sent: int, spoiled: bool) -> Due:
        """Take the buckets' results, and return what is still to be exchanged."""
        for bucket in self._buckets[self.sent : most_sent]:
            self._launch(bucket)
        dense = [gradient for gradient, layout in due if not layout]
        wanted = set() if spoiled else set(dense)
        done = set()
        for bucket, result in zip(self._buckets, self._results, strict=False):
            parts = result.result().split([gradient.parameter.numel() for gradient in bucket])
            for gradient, part in zip(bucket, parts, strict=True):
                if gradient in wanted:
                    target = gradient.offer(0).detach()
                    target.copy_(part.view(target.shape))
                    gradient.mark_settled()
                    done.add(gradient)
        self._ready, self._results, self.is_spoiled = set(), [], False
        self._is_on &= not spoiled
        self._plan(dense if self._is_on and dense == self._last else [])
        self._last = dense
        return [pair for pair in due if pair[0] not in done]

    def _launch(self, bucket: Sequence[Gradient]) -> None:
        result: Future[Tensor] = Future()
        flat = torch.cat([gradient.snapshot().reshape(-1) for gradient in bucket])
        self._parcels.put((flat, bucket[0].marks.route, result))
        self._results.append(result)

    def _plan(self, gradients: Sequence[Gradient]) -> None:
        self._buckets, room, kind = [], 0, None
        for gradient in reversed(gradients):  # Later layers' gradients come first.
            route, parameter = gradient.marks.route, gradient.parameter
            if room <= 0 or kind != (route, parameter.dtype):
                self._buckets.append([])
                room, kind = _BUCKET_BYTES * route.fuse, (route, parameter.dtype)
            self._buckets[-1].append(gradient)
            room -= parameter.nbytes


def _send(lane: Group, parcels: SimpleQueue[_Parcel | None]) -> None:
    while parcel := parcels.get():
        flat, route, result = parcel
        try:
            lane.reduce(_CALL, [flat], "mean", route)
            result.set_result(flat)
        except Exception as error:
            result.set_exception(error)
        del parcel, flat, result
