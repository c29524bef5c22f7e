"""A group of processes on one host, which talk through shared memory and the C kernel."""

import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base import timeline
from shoal.cluster.machine import usable_cores
from shoal.groups import _kernel
from shoal.groups.calls import Call, Op, all_reduce_call
from shoal.groups.group import Group, GroupSpec, raise_closed
from shoal.groups.staging import through_the_host

# Numbered as in kernel/combine.h.
_OPS = {"sum": 0, "mean": 1, "min": 2, "max": 3}
_DTYPES = {
    getattr(torch, name): code
    for code, name in enumerate(
        "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 bool".split()  # noqa: SIM905
    )
}

# Waking from sleep costs tens of microseconds, so a replica with a core to itself polls through the
# ordinary jitter of a step. One that shares a core sleeps at once, to let the latecomer run.
_SPIN_SECONDS = 0.005

_exchanging = timeline.timed("exchange", waited_ns=attrgetter("_channel.waited_ns"))

_kernel.configure(compat.DLPACK_FUNCTIONS, Tensor, nn.Parameter, Tensor.is_neg, compat.mark_changed)


def _plan(tensor: Tensor, op: Op) -> tuple[Call, int, int]:
    call = all_reduce_call(op, tensor.dtype, tensor.shape)
    return call, call.key, _OPS[op]


@final
class SharedMemoryGroup(Group):
    def __init__(self, spec: GroupSpec, region: mmap.mmap, may_spin: bool) -> None:
        super().__init__(spec)
        self._processes = spec.processes
        this = weakref.proxy(self)
        spin = _SPIN_SECONDS if may_spin and self.size <= usable_cores() else 0.0
        self._channel = _kernel.Channel(
            region,
            self.rank,
            self.size,
            spin,
            lambda seconds: this._on_wait(seconds),
            lambda: this._mismatch(this._channel.call),
            _plan,
        )
        if not timeline.IS_ON:  # A small all-reduce takes no longer than a call in Python would.
            self.try_all_reduce = self._channel.try_all_reduce
        self._finalizer = weakref.finalize(self, self._channel.leave)

    @property
    def host(self) -> Group:
        return self

    def rounds(self, is_exact: bool = False) -> int:
        return self._channel.round

    def _disconnect(self) -> None:
        self._finalizer.detach()
        self._channel.leave()

    def checksum(self, tensors: Sequence[Tensor]) -> int:
        if not all(map(_is_dense_on_cpu, tensors)):
            return super().checksum(tensors)
        plain = [
            *map(Tensor.contiguous, map(Tensor.resolve_neg, map(Tensor.resolve_conj, tensors)))
        ]
        return _kernel.checksum(*_spans(plain))

    def persistent_checksum(self, tensors: Sequence[Tensor]) -> Callable[[], int]:
        return partial(_kernel.checksum, *_spans(tensors))

    @timeline.timed("exchange")  # Callers have just gathered, so nobody is waited for here.
    def try_all_reduce_many(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        self._channel.call = call
        return self._channel.try_reduce(call.key, _OPS[op], tensors)

    @timeline.timed("waiting")
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        self._channel.call = call
        limit = _kernel.PAYLOAD_BYTES
        payloads = chunks = self._channel.all_gather(call.key, payload[:limit])
        while payloads and chunks and limit in map(len, chunks):  # More follows a full chunk.
            payload = payload[limit:]
            chunks = self._channel.all_gather(call.key, payload[:limit])
            payloads = chunks and [*map(bytes.__add__, payloads, chunks)]
        return payloads

    @_exchanging
    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        self._channel.call = call
        reduce = partial(self._channel.reduce, call.key, _DTYPES[tensors[0].dtype], _OPS[op])
        return through_the_host(tensors, lambda staged: reduce(*_spans(staged)))

    @_exchanging
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        self._channel.call = call
        broadcast = partial(self._channel.broadcast, call.key)
        return through_the_host(tensors, lambda staged: broadcast(*_spans(staged, roots)))

    @_exchanging
    def reduce_scatter_into(self, call: Call, output: Tensor, tensor: Tensor, op: Op) -> None:
        if not (tensor.is_cpu and tensor.dtype in _DTYPES):
            return super().reduce_scatter_into(call, output, tensor, op)
        self._require_usable()
        self._channel.call = call
        spans = _spans([output, tensor])
        if not self._channel.reduce_scatter(call.key, _DTYPES[tensor.dtype], _OPS[op], *spans):
            self._mismatch(call)

    def persistent_broadcast(
        self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int]
    ) -> Callable[[], None]:
        if not all(tensor.is_cpu for tensor in tensors):
            return super().persistent_broadcast(call, tensors, roots)
        spans = tuple(_spans(tensors, roots))
        return lambda: self._broadcast_again(call, tensors, spans)

    @_exchanging
    def _broadcast_again(self, call: Call, tensors: Sequence[Tensor], spans: Sequence[int]) -> None:
        self._channel.call = call
        if not self._channel.broadcast(call.key, *spans):
            self._mismatch(call)
        compat.mark_changed(tensors)

    def _on_wait(self, seconds: float) -> None:
        if seconds < 0:
            self._require_usable()
            raise_closed()
        # Read departures before arrivals: a member that arrives and then leaves is not lost.
        departed = {r: "died" for r in self._channel.missing() if self._processes[r].has_died()}
        departed |= dict.fromkeys(self._channel.departed(), "left the job")
        self._check_deadline(self._channel.call, seconds, self._channel.missing(), departed)


def _is_dense_on_cpu(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided


def _spans(tensors: Sequence[Tensor], *columns: Sequence[int]) -> Iterator[int]:
    """Each tensor's address and length, and its entry in any further column."""
    addresses, lengths = map(Tensor.data_ptr, tensors), map(attrgetter("nbytes"), tensors)
    return chain.from_iterable(zip(addresses, lengths, *columns, strict=True))
