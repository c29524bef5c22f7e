"""A group of processes anywhere, on torch.distributed: Gloo, and NCCL for CUDA tensors."""

import atexit
import ctypes
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn, final

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.base import compat
from shoal.base.buckets import bucketed
from shoal.base.digests import bytes_of
from shoal.base.errors import ReplicaLostError
from shoal.base.timeline import timed
from shoal.cluster.deadline import Deadline
from shoal.cluster.machine import Process
from shoal.groups.group import WIDER, Call, Group, Op, Route, layout_key, reduce_in_rank_order
from shoal.groups.missing_ranks import MissingRanks

# Every collective opens with a swap of one envelope each: the key, then a note. Small
# tensors travel in the note, so that checking them costs no second round trip.
_HEADER = struct.Struct("<QQ")
_NOTE_BYTES = 496
_BUCKET_BYTES = 25 << 20  # Tensors are packed together up to this size.
_NAP = timedelta(seconds=0.25)
_ROLL_CALL_SECONDS = 2.0  # How long the survivors of a broken connection get to sign in.


@final
class DistributedGroup(Group):
    transport = "gloo"

    def __init__(
        self,
        rank: int,
        processes: Sequence[Process],
        store: dist.Store,
        address: str | None,
        patience: Deadline,
    ) -> None:
        super().__init__(rank, len(processes))
        self._store = store
        self._patience = patience
        self.members = patience.members
        self._missing_ranks = MissingRanks(store, rank, processes)
        self._round = 0
        self._pid = os.getpid()
        # Ours must expire first, since it can name the replica.
        self._backend_timeout = timedelta(seconds=2 * patience.timeout + 30)
        self._gloo = compat.gloo_backend(
            dist.PrefixStore("gloo", store), rank, self.size, address, self._backend_timeout
        )
        self._nccl: Any = None
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._gloo is not None and os.getpid() == self._pid:
            self._missing_ranks.leave(self._round)
            if self._nccl is not None:
                self._nccl.shutdown()
            self._gloo = self._nccl = None

    @timed("waiting")
    def _all_gather_bytes(self, call: Call, note: bytes) -> list[bytes] | None:
        envelope = _HEADER.pack(call.key, len(note)) + note[:_NOTE_BYTES].ljust(_NOTE_BYTES)
        envelopes = self._gather_bytes(call, envelope)
        keys, lengths = zip(*map(_HEADER.unpack_from, envelopes), strict=True)
        if keys.count(call.key) < self.size:
            return None
        notes = [envelope[_HEADER.size :] for envelope in envelopes]
        if max(lengths) > _NOTE_BYTES:
            notes = self._gather_bytes(call, note.ljust(max(lengths)))
        return [padded[:length] for padded, length in zip(notes, lengths, strict=True)]

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        call = Call(layout_key(call, tensors), call.text)
        small = tensors[0].is_cpu and sum(t.nbytes for t in tensors) <= _NOTE_BYTES
        notes = self._all_gather_bytes(
            call, bytes_of(_packed(tensors)).numpy().tobytes() if small else b""
        )
        if notes is None:
            return False
        if notes[0]:
            parts = [torch.frombuffer(bytearray(note), dtype=tensors[0].dtype) for note in notes]
            _unpack(reduce_in_rank_order(parts, op), tensors)
        else:
            self._reduce_agreed(call, tensors, op, Route())
        return True

    @timed("exchange")
    def _reduce_agreed(self, call: Call, tensors: list[Tensor], op: Op, route: Route) -> None:
        compress = route.compress and self.spans_hosts and tensors[0].is_floating_point()
        for bucket in _buckets(tensors):
            _unpack(self._combine(call, _packed(bucket), op, compress), bucket)

    @timed("exchange")
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        if self._all_gather_bytes(Call(layout_key(call, tensors, roots), call.text), b"") is None:
            return False
        streams: dict[tuple[int, bool], list[Tensor]] = {}
        for tensor, root in zip(tensors, roots, strict=True):
            streams.setdefault((root, tensor.is_cpu), []).append(bytes_of(tensor))
        for (root, _), stream in streams.items():
            for bucket in _buckets(stream):
                flat = _packed(bucket)
                self._run(call, flat, "broadcast", flat, root)
                if root != self.rank:
                    _unpack(flat, bucket)
        return True

    def _combine(self, call: Call, flat: Tensor, op: Op, compress: bool) -> Tensor:
        if op in ("min", "max") and flat.is_floating_point():  # The backends may drop a NaN.
            parts = self._all_gather(call, bytes_of(flat))
            return reduce_in_rank_order([part.view(flat.dtype) for part in parts], op)
        wide = flat.to(torch.bfloat16 if compress else WIDER.get(flat.dtype, flat.dtype))
        kind = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
        self._run(call, wide, "allreduce", wide, kind)
        wide = wide.float() if compress else wide
        return wide.div_(self.size) if op == "mean" else wide

    def _gather_bytes(self, call: Call, data: bytes) -> list[bytes]:
        # Gloo's all-gather is a ring. Sending everyone a copy takes one hop, and a third as long.
        copies = torch.frombuffer(bytearray(data * self.size), dtype=torch.uint8)
        everyone = torch.empty_like(copies)
        self._run(call, copies, "alltoall_base", everyone, copies, [], [])
        return [row.tobytes() for row in everyone.numpy().reshape(self.size, -1)]

    def _all_gather(self, call: Call, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._run(call, tensor, "allgather", parts, tensor)
        return parts

    def _run(self, call: Call, tensor: Tensor, collective: str, *args: Any) -> None:
        """Run a collective on the backend for `tensor`'s device."""
        if self._gloo is None:
            raise ReplicaLostError("This replica has left its group, after an earlier error.")
        if tensor.is_cuda:
            if self._nccl is None:
                store = dist.PrefixStore("nccl", self._store)
                self._nccl = compat.nccl_backend(store, self.rank, self.size, self._backend_timeout)
            getattr(self._nccl, collective)(*args).wait()  # This orders streams; it does not block.
            return
        self._round += 1
        gloo = self._gloo  # Another thread may close the group meanwhile.
        work = getattr(gloo, collective)(*args)
        try:
            self._await(call, work)
        except BaseException:
            # Destroying the backend would wait for the abandoned work, and hold up our exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
            self.close()
            raise

    def _await(self, call: Call, work: Any) -> None:
        start = time.monotonic()
        while not _succeeds(lambda: work.wait(_NAP)):
            if work.is_completed():
                if _succeeds(work.wait):
                    return
                break
            waited = self._as_judged(time.monotonic() - start, self._patience.timeout)
            missing, fates = self._missing_ranks.take(self._round)
            if not work.is_completed():
                # All have signed if one was lost in the middle of the transfer.
                stuck = waited > self._patience.timeout and self._others()
                self._patience.check(call.text, waited, missing or stuck or [], fates)
        else:
            return
        self._name_the_lost(call)

    def _name_the_lost(self, call: Call) -> NoReturn:
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while True:
            missing, fates = self._missing_ranks.take(self._round)
            self._patience.check(call.text, 0, missing, fates)
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        suspects = missing or [r for r in fates if r != self.rank] or self._others()
        self._patience.check(call.text, 0, suspects, dict.fromkeys(suspects, "lost its connection"))
        raise ReplicaLostError(f"The connection broke in {call.text}.")

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]


def _succeeds(wait: Callable[[], object]) -> bool:
    try:
        wait()
    except RuntimeError:
        return False
    return True


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filled = [tensor for tensor in tensors if tensor.numel()]
    return bucketed(filled, _BUCKET_BYTES, nbytes=lambda tensor: tensor.nbytes, overfill=False)


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.view(-1) for t in tensors]) if len(tensors) > 1 else tensors[0].view(-1)


def _unpack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    if flat.data_ptr() != tensors[0].data_ptr():
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.view(-1).copy_(part)
