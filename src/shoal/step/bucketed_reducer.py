"""The reducer that sends gradients while the rest of the backward still runs."""

import threading
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import methodcaller
from typing import Any, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.timeline import timed
from shoal.groups.background import Completion
from shoal.groups.calls import Op, named
from shoal.groups.distributed import DistributedGroup
from shoal.groups.group import Group, Route
from shoal.groups.messages import all_gather_json
from shoal.groups.packing import for_transport
from shoal.step.gradients import Rows, average, memory_order
from shoal.step.messages import BACKWARD
from shoal.tensors.buckets import bucketed

BUCKET_BYTES = 2 << 20  # On CPUs, small gradients are joined up to this size, and large ones cut.
GPU_BUCKET_BYTES = 25 << 20  # As in DDP. The first is smaller, so that it leaves sooner.

_PLANNING = named("planning the buckets of gradients")
_CALLS = 1 << 32  # In a status: calls * _CALLS + buckets * 2 + whether one is outdated.


def is_outdated(status: int) -> bool:
    """Whether a reducer with this status needs all to send their gradients again."""
    return bool(status % 2)


@final
class BucketedReducer:
    """For NCCL, and between hosts.

    Which parameters a backward will reach is not known until it ends, so this assumes that it
    reaches the same as the last two did. Their gradients are copied into buckets, which leave in a
    fixed order, are averaged in place, and then become `.grad`. Until then `.grad` is untouched, so
    where the assumption fails the buckets are dropped, and `average` does the work. Between
    two processes nothing is copied: gradients leave from `.grad`, and their means fill the buckets.

    On NCCL all collectives must have one order, and a backward may have others, such as
    BatchNorm's. So each bucket has a *turn*: it leaves after that many of those, and before the
    next. A replica that lacks one of its gradients by then sends it without.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._is_on = True
        self._lock = threading.Lock()
        self._buckets: list[_Bucket] = []
        self._in_buckets: set[int] = set()  # The `id`s of their parameters.
        self._stream: Any = None  # The CUDA stream on which gradients are computed.
        self._connected: set[object] = set()  # The kinds of bucket that NCCL has carried.
        self.reset()

    def reset(self) -> None:
        """Drop whatever was kept from earlier backwards."""
        self._expected: list[tuple[int, ...]] = []  # Describes what the last backward reached.
        self._buckets, self._is_steady = [], False
        self._had_gradients: set[int] = set()  # The user may hold those, so they stay `.grad`.
        self._begin_backward()

    def _begin_backward(self) -> None:
        self._calls = 0  # Other collectives on NCCL.
        self._ready: dict[int, int] = {}  # For each parameter's `id`, the calls that came before.
        self._sent = 0  # Buckets.
        # Gradients that were sent unready, or are being read in place, and so must not change.
        self._watched: list[tuple[Tensor, Tensor | None, int]] = []
        self._is_outdated = False  # A gradient changed after its copy was sent.

    def on_reached(self, parameters: Sequence[Tensor]) -> None:
        """A backward has come to their model, for the first time since it was last averaged."""
        self._had_gradients.update([id(p) for p in parameters if p.grad is not None])
        if self._group.on_nccl and parameters and parameters[0].is_cuda:
            self._stream = torch.cuda.current_stream(parameters[0].device)

    def on_ready(self, parameter_id: int) -> None:
        """The gradient of the parameter with this `id` is complete."""
        with self._lock:
            # A second call comes from reentrant checkpointing, or follows a backward that raised.
            self._is_outdated |= parameter_id in self._ready and bool(self._buckets)
            self._ready[parameter_id] = self._calls
            # A CPU parameter's hook runs on another thread, which must not call NCCL out of turn.
            if self._group.on_nccl and parameter_id not in self._in_buckets:
                return
            while (bucket := self._next_in_turn()) and self._is_ready(bucket):
                self._send_next()

    def on_gpu_call(self) -> None:
        """In this backward, every replica is about to queue another collective on NCCL."""
        with self._lock:
            while self._next_in_turn():
                with torch.cuda.stream(self._stream):  # FSDP calls from streams of its own.
                    self._send_next()
            self._calls += 1

    def _next_in_turn(self) -> "_Bucket | None":
        has_one = self._sent < len(self._buckets) and self._buckets[self._sent].turn <= self._calls
        return self._buckets[self._sent] if has_one else None

    def _is_ready(self, bucket: "_Bucket") -> bool:
        return self._ready.keys() >= bucket.ids

    def _offered(self) -> int:
        """How many buckets have been sent, or wait only for their turn."""
        return self._sent + len([*takewhile(self._is_ready, self._buckets[self._sent :])])

    def status(self) -> int:
        """What the other replicas' reducers need to know of this one when the backward ends."""
        is_late = any(p.grad is not was or _version(was) != then for p, was, then in self._watched)
        return self._calls * _CALLS + self._offered() * 2 + (self._is_outdated or is_late)

    def is_as_planned(self) -> bool:
        """Whether it would do the same, whatever the others' statuses, unless one is outdated."""
        is_complete = self._offered() == len(self._buckets) and not self._watched
        return self._is_steady and is_complete and not self._is_outdated

    def after_backward(self, selected: Rows, statuses: Sequence[int]) -> None:
        """Replace these gradients by their means, and end what `on_ready` began."""
        must_resend = any(map(is_outdated, statuses))
        dense = [
            (parameter, table.route)
            for table, rows in selected.items()
            for parameter in map(table.parameters.__getitem__, rows)
            if not parameter.grad.is_sparse  # type: ignore[union-attr]
            if id(parameter) not in table.mostly_zero  # Most of it need not travel at all.
            if (parameter.is_cuda if self._group.on_nccl else parameter.is_cpu)
        ]
        ids = [id(parameter) for parameter, _ in dense]
        wanted = set() if must_resend else set(ids)
        done = self._receive(max(status % _CALLS for status in statuses) // 2, wanted)
        average(self._group, BACKWARD, selected, done)
        self._had_gradients.clear()

        calls, ready = max(statuses) // _CALLS, self._ready
        self._begin_backward()
        reached = [(t.number, *rows) for t, rows in selected.items()] + [(calls, *ids)]
        self._is_on &= not (must_resend and reached == self._expected)
        if not self._is_on or reached != self._expected:
            self._buckets, self._is_steady = [], False
        elif not self._is_steady:
            self._buckets = _plan(dense[::-1], self._group)  # Last layers are ready first.
            self._is_steady = True
            if self._group.on_nccl and self._buckets:
                self._prepare_nccl(ready)
        self._expected = reached

    def _prepare_nccl(self, ready: dict[int, int]) -> None:
        """Agree on each bucket's turn, and send one of each kind while all replicas are here.

        NCCL connects at the first collective of a size, and blocks until all make it. A replica
        that lacks a gradient would not: it is waiting for the blocked one's message.
        """
        self._in_buckets = {each for bucket in self._buckets for each in bucket.ids}
        mine = [max(ready.get(each, 0) for each in bucket.ids) for bucket in self._buckets]
        latest = map(max, zip(*all_gather_json(self._group, _PLANNING, mine), strict=True))
        for bucket, turn in zip(self._buckets, accumulate(latest, max), strict=True):
            bucket.turn = turn
            if bucket.kind not in self._connected:
                self._connected.add(bucket.kind)
                bucket.send(self._group)
                bucket.receive(set(), set())

    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        at_risk = [p for p in bucket.parameters if bucket.is_in_place or id(p) not in self._ready]
        self._watched += [(p, p.grad, _version(p.grad)) for p in at_risk]
        bucket.send(self._group)
        self._sent += 1

    @timed("exchange", "the last buckets")
    def _receive(self, most_sent: int, wanted: set[int]) -> set[int]:
        """Take the results of the buckets that any replica sent. Returns whose those were."""
        while self._sent < most_sent:
            self._send_next()
        done: set[int] = set()
        for bucket in self._buckets[: self._sent]:
            bucket.receive(wanted, self._had_gradients)
            done |= bucket.ids & wanted
        return done


class _Bucket:
    def __init__(self, parameters: list[Tensor], route: Route, group: Group) -> None:
        self.ids = set(map(id, parameters))
        self.turn = 0
        self.parameters = parameters
        self._route = route
        *offsets, self._length = accumulate([p.numel() for p in parameters], initial=0)
        self._layouts = [
            (p.shape, _strides(p), at) for p, at in zip(parameters, offsets, strict=True)
        ]
        self.kind = self._length, parameters[0].dtype, route
        is_pair = type(group) is DistributedGroup and group.size == 2
        is_wide = parameters[0].dtype in (torch.float32, torch.float64)
        self.is_in_place = is_pair and is_wide and not route.compress  # It reads `.grad` itself.
        self._transfers: list[Completion] = []
        self._allocate()

    def _allocate(self) -> None:
        self._flat = self.parameters[0].new_empty(self._length)
        self._parts = [self._flat.as_strided(*layout) for layout in self._layouts]
        count = 1 if self._flat.is_cuda else max(1, self._flat.nbytes // BUCKET_BYTES)
        self._chunks = self._flat.tensor_split(count)
        self._users = compat.storage_users(self._flat)

    @torch.no_grad()
    def send(self, group: Group) -> None:
        if compat.storage_users(self._flat) > self._users:
            self._allocate()  # An earlier gradient is still in use, and keeps the old memory.
        grads = [parameter.grad for parameter in self.parameters]
        dense = [
            part.new_zeros(()).expand_as(part) if grad is None else grad.to_dense()
            for part, grad in zip(self._parts, grads, strict=True)
        ]
        if self.is_in_place:
            flats = [*map(_flat_like, self._parts, dense)]
            mean = methodcaller("mean_of_two", BACKWARD, self._flat, flats)
            self._transfers = [group.on_lane(mean)]
            return
        # Dividing while copying saves a pass over memory, and by a power of two changes no bit.
        divides = self._flat.is_cpu and self._flat.itemsize > 2 and group.size.bit_count() == 1
        if divides:
            for part, grad in zip(self._parts, dense, strict=True):
                torch.mul(grad, 1 / group.size, out=part)
        else:
            compat.copy_each(self._parts, dense)
        op: Op = "sum" if divides else "mean"
        self._transfers = [
            group.all_reduce_async(BACKWARD, [chunk], op, self._route) for chunk in self._chunks
        ]

    @torch.no_grad()
    def receive(self, wanted: set[int], had_gradients: set[int]) -> None:
        while self._transfers:
            self._transfers.pop(0).wait()
        targets, sources = [], []
        for parameter, part in zip(self.parameters, self._parts, strict=True):
            if id(parameter) not in wanted or (grad := parameter.grad) is None:
                continue
            if id(parameter) in had_gradients or grad.requires_grad or grad.dtype != part.dtype:
                targets.append(grad.detach())
                sources.append(part)
            else:
                parameter.grad = part.data  # Unlike a view, it counts only its own changes.
        if targets:
            compat.copy_each(targets, sources)


def _flat_like(part: Tensor, grad: Tensor) -> Tensor:
    """`grad`'s elements, with `part`'s order and dtype. It is a view, unless they differ."""
    grad = grad if part.is_contiguous() else grad.permute(memory_order(part))
    return for_transport(grad.to(part.dtype)).view(-1)


def _version(grad: Tensor | None) -> int:
    return 0 if grad is None else compat.version(grad)


def _strides(parameter: Tensor) -> tuple[int, ...]:
    """Dense, and in the parameter's order: fused optimizers need a gradient laid out like it."""
    if parameter.is_contiguous():
        return torch.empty(parameter.shape, device="meta").stride()
    return torch.empty_permuted(parameter.shape, memory_order(parameter), device="meta").stride()


def _plan(dense: list[tuple[Tensor, Route]], group: Group) -> list[_Bucket]:
    def cut(items: list[tuple[Tensor, Route]], size: int) -> list[list[tuple[Tensor, Route]]]:
        return [
            *bucketed(
                items,
                size,
                nbytes=lambda item: item[0].nbytes if item[1].fuse else size,
                key=lambda item: (item[0].dtype, item[0].device, item[1]),
            )
        ]

    buckets = cut(dense, BUCKET_BYTES)
    if group.on_nccl and buckets:
        buckets[1:] = cut(dense[len(buckets[0]) :], GPU_BUCKET_BYTES)
    elif buckets and sum(parameter.nbytes for parameter, _ in buckets[-1]) <= BUCKET_BYTES:
        del buckets[-1]  # Nothing overlaps with the last, and handing it to a thread takes time.
    return [_Bucket([parameter for parameter, _ in items], items[0][1], group) for items in buckets]
