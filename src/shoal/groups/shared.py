"""A group of processes on one host, which talk through shared memory and the C kernel."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import final

import torch
from torch import Tensor, nn

from shoal.base import compat, timeline
from shoal.base.errors import ReplicaLostError
from shoal.cluster.deadline import Deadline
from shoal.cluster.machine import Process, usable_cores
from shoal.groups import _kernel
from shoal.groups.group import Call, Group, Op, all_reduce_call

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

_kernel.configure(
    compat.DLPACK_FUNCTIONS,
    Tensor,
    nn.Parameter,
    Tensor.is_neg,
    compat.mark_changed,
)


def _plan(tensor: Tensor, op: Op) -> tuple[Call, int, int]:
    call = all_reduce_call(op, tensor.dtype, tensor.shape)
    return call, call.key, _OPS[op]


@final
class SharedMemoryGroup(Group):
    transport = "shm"

    def __init__(
        self,
        rank: int,
        processes: Sequence[Process],
        region: mmap.mmap,
        patience: Deadline,
        may_spin: bool = True,
    ) -> None:
        super().__init__(rank, len(processes))
        self._processes = processes
        self._patience = patience
        self.members = patience.members
        this = weakref.proxy(self)
        spin = _SPIN_SECONDS if may_spin and self.size <= usable_cores() else 0.0
        self._channel = _kernel.Channel(
            region,
            rank,
            self.size,
            spin,
            lambda seconds: this._on_wait(seconds),
            lambda: this._mismatch(this._channel.call),
            _plan,
        )
        if not timeline.IS_ON:  # A small all-reduce takes no longer than a call in Python would.
            self.try_all_reduce = self._channel.try_all_reduce
        weakref.finalize(self, _leave, self._channel, os.getpid())

    @property
    def host(self) -> Group:
        return self

    def close(self) -> None:
        self._channel.leave()

    @timeline.timed("exchange")  # It follows a meeting, which has taken the wait.
    def try_all_reduce_many(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        self._channel.call = call
        return self._channel.try_reduce(call.key, _OPS[op], tensors)

    @timeline.timed("waiting")
    def _all_gather_bytes(self, call: Call, note: bytes) -> list[bytes] | None:
        self._channel.call = call
        limit = _kernel.NOTE_BYTES
        notes = pieces = self._channel.meet(call.key, note[:limit])
        while notes and pieces and limit in map(len, pieces):  # A full piece has a sequel.
            note = note[limit:]
            pieces = self._channel.meet(call.key, note[:limit])
            notes = pieces and [*map(bytes.__add__, notes, pieces)]
        return notes

    @_exchanging
    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        staged = tensors if tensors[0].is_cpu else [tensor.cpu() for tensor in tensors]
        self._channel.call = call
        agreed = self._channel.reduce(call.key, _DTYPES[staged[0].dtype], _OPS[op], *_spans(staged))
        return agreed and (staged is tensors or _copy_back(tensors, staged))

    @_exchanging
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        staged = [tensor if tensor.is_cpu else tensor.cpu() for tensor in tensors]
        self._channel.call = call
        return self._channel.spread(call.key, *_spans(staged, roots)) and _copy_back(
            tensors, staged
        )

    def persistent_broadcast(
        self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int]
    ) -> Callable[[], None]:
        if not all(tensor.is_cpu for tensor in tensors):
            return super().persistent_broadcast(call, tensors, roots)
        spans = tuple(_spans(tensors, roots))
        return lambda: self._spread_again(call, tensors, spans)

    @_exchanging
    def _spread_again(self, call: Call, tensors: Sequence[Tensor], spans: Sequence[int]) -> None:
        self._channel.call = call
        if not self._channel.spread(call.key, *spans):
            self._mismatch(call)
        compat.mark_changed(tensors)

    def _on_wait(self, seconds: float) -> None:
        if seconds < 0:
            raise ReplicaLostError("This replica has left its group, after an earlier error.")
        # Fates first: a member that arrives and then leaves must not be taken for lost.
        fates = {r: "died" for r in self._channel.missing() if self._processes[r].has_died()}
        fates |= dict.fromkeys(self._channel.departed(), "left the job")
        seconds = self._as_judged(seconds, self._patience.timeout)
        self._patience.check(self._channel.call.text, seconds, self._channel.missing(), fates)


def _leave(channel: _kernel.Channel, pid: int) -> None:
    if os.getpid() == pid:  # A forked child speaks for nobody.
        channel.leave()


def _spans(tensors: Sequence[Tensor], *columns: Sequence[int]) -> Iterator[int]:
    """Each tensor's address and length, and its entry in any further column."""
    addresses, lengths = map(Tensor.data_ptr, tensors), map(attrgetter("nbytes"), tensors)
    return chain.from_iterable(zip(addresses, lengths, *columns, strict=True))


def _copy_back(tensors: list[Tensor], staged: list[Tensor]) -> bool:
    for tensor, copy in zip(tensors, staged, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)
    return True
