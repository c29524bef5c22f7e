"""Sending gradients between hosts while the rest of the backward still runs.

Which parameters a backward will reach is not known until it ends, so this is a bet that it reaches
the same as the last two. Buckets carry copies, in a fixed order and on lanes of their own. If the
bet turns out wrong the copies are dropped, and the ordinary exchange takes over.
"""

from collections.abc import Sequence

from shoal.algorithms.synchronous.gradients import Gradient, Marks
from shoal.base import compat
from shoal.base.timeline import timed
from shoal.groups.background import Handle
from shoal.groups.group import Group, named

Due = list[tuple[Gradient, int]]

_BUCKET_BYTES = 2 << 20  # Small gradients are joined up to this size, and large ones cut to it.
_CALL = named("backward()")


class _Bucket:
    def __init__(self, gradients: list[Gradient]) -> None:
        self.gradients = gradients
        self.route = gradients[0].marks.route
        sizes = [gradient.parameter.numel() for gradient in gradients]
        self.flat = gradients[0].parameter.new_empty(sum(sizes))
        self.parts = self.flat.split(sizes)
        self.transfers: list[Handle] = []


class Overlap:
    def __init__(self, group: Group) -> None:
        self.sent = 0  # Buckets, in this backward.
        self.is_spoiled = False  # A gradient changed after its copy was sent.
        self._is_on = True
        self._last: list[Gradient] = []
        self._buckets: list[_Bucket] = []
        self._ready: set[Marks] = set()
        self._group = group

    @compat.uncompiled
    def on_accumulated(self, marks: Marks) -> None:
        # This also catches what a backward that raised has left behind.
        self.is_spoiled |= marks in self._ready and bool(self._buckets)
        self._ready.add(marks)
        while self.sent < len(self._buckets):
            if not all(g.marks in self._ready for g in self._buckets[self.sent].gradients):
                break
            self._send_next()

    @timed("exchange", "the last buckets")
    def finish(self, due: Due, most_sent: int, spoiled: bool) -> Due:
        """Take the buckets' results, and return what is still to be exchanged."""
        while self.sent < most_sent:
            self._send_next()
        dense = [gradient for gradient, layout in due if not layout]
        wanted, done = set() if spoiled else set(dense), set()
        for bucket in self._buckets[: self.sent]:
            for transfer in bucket.transfers:
                transfer.wait()  # The lanes keep the deadline.
            for gradient, part in zip(bucket.gradients, bucket.parts, strict=True):
                if gradient in wanted:
                    target = gradient.offer(0).detach()
                    target.copy_(part.view(target.shape))
                    gradient.mark_settled()
                    done.add(gradient)

        self._ready, self.sent, self.is_spoiled = set(), 0, False
        self._is_on &= not spoiled
        if not self._is_on or dense != self._last:
            self._buckets = []
        elif not self._buckets:
            self._buckets = _plan(dense)
        self._last = dense
        return [pair for pair in due if pair[0] not in done]

    def _send_next(self) -> None:
        bucket = self._buckets[self.sent]
        for gradient, part in zip(bucket.gradients, bucket.parts, strict=True):
            snapshot = gradient.snapshot()
            part.view(snapshot.shape).copy_(snapshot)
        bucket.transfers = []
        for parcel in bucket.flat.tensor_split(max(1, bucket.flat.nbytes // _BUCKET_BYTES)):
            handle = self._group.all_reduce_async(_CALL, [parcel], "mean", bucket.route)
            bucket.transfers.append(handle)
        self.sent += 1


def _plan(gradients: Sequence[Gradient]) -> list[_Bucket]:
    groups: list[list[Gradient]] = []
    room, kind = 0, None
    for gradient in reversed(gradients):  # Later layers' gradients come first.
        route, parameter = gradient.marks.route, gradient.parameter
        if room <= 0 or kind != (route, parameter.dtype):
            groups.append([])
            room, kind = _BUCKET_BYTES * route.fuse, (route, parameter.dtype)
        groups[-1].append(gradient)
        room -= parameter.nbytes
    return [_Bucket(group) for group in groups]
