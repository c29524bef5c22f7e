"""A group of processes anywhere, on torch.distributed: Gloo, and NCCL for CUDA tensors."""

import atexit
import ctypes
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn, final

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.base import compat, environment
from shoal.base.buckets import bucketed
from shoal.base.digests import bytes_of
from shoal.base.errors import ReplicaLostError
from shoal.base.timeline import timed
from shoal.groups.group import (
    WIDER,
    Call,
    Group,
    GroupSpec,
    Op,
    Route,
    raise_closed,
    reduce_in_rank_order,
    with_layout,
)
from shoal.groups.missing_ranks import MissingRanks

# Every collective opens with an all-gather of fixed size: the call's key, a length and a payload.
# Small tensors travel as that payload, so that checking the call costs no second round trip.
_HEADER = struct.Struct("<QQ")
_PAYLOAD_BYTES = 496
_BUCKET_BYTES = 25 << 20  # Tensors are packed together up to this size.
_POLL = timedelta(seconds=0.25)
_CHECK_IN_SECONDS = 2.0  # How long the survivors of a broken connection get to check in.


@final
class DistributedGroup(Group):
    def __init__(self, spec: GroupSpec, store: dist.Store, address: str | None) -> None:
        super().__init__(spec)
        self._round = 0
        process_group = dist.ProcessGroup(store, self.rank, self.size)
        # Our own deadline must expire first, since it can name the replica.
        timeout = timedelta(seconds=2 * spec.timeout + 30)
        compat.attach_backends([process_group], store, address, timeout, spec.on_gpus)
        if environment.pause_file() and not spec.on_gpus:  # Ours stands still for the debugger.
            process_group.set_timeout(timeout + timedelta(days=1))
        self._connection: tuple[dist.ProcessGroup, MissingRanks] | None = (
            process_group,
            MissingRanks(store, self.rank, spec.processes),
        )
        atexit.register(self._disconnect)

    def _disconnect(self) -> None:
        atexit.unregister(self._disconnect)
        connection, self._connection = self._connection, None
        if connection is None:
            return
        process_group, missing_ranks = connection
        if not self._creator.is_running:  # Gloo's destructor would wait for the parent's threads.
            return _never_destroy(process_group)
        missing_ranks.leave(self._round)
        process_group.shutdown()

    @timed("waiting")
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        head = payload[:_PAYLOAD_BYTES].ljust(_PAYLOAD_BYTES)
        messages = self._gather_bytes(call, _HEADER.pack(call.key, len(payload)) + head)
        keys, lengths = zip(*map(_HEADER.unpack_from, messages), strict=True)
        if keys.count(call.key) < self.size:
            return None
        payloads = [message[_HEADER.size :] for message in messages]
        if max(lengths) > _PAYLOAD_BYTES:
            payloads = self._gather_bytes(call, payload.ljust(max(lengths)))
        return [padded[:length] for padded, length in zip(payloads, lengths, strict=True)]

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        call = with_layout(call, tensors)
        small = tensors[0].is_cpu and sum(t.nbytes for t in tensors) <= _PAYLOAD_BYTES
        payloads = self._all_gather_bytes(
            call, bytes_of(_packed(tensors)).clone().numpy().tobytes() if small else b""
        )
        if payloads is None:
            return False
        if payloads[0]:
            parts = [torch.frombuffer(bytearray(each), dtype=tensors[0].dtype) for each in payloads]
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
        if self._all_gather_bytes(with_layout(call, tensors, roots), b"") is None:
            return False
        streams: dict[tuple[int, bool], list[Tensor]] = {}
        for tensor, root in zip(tensors, roots, strict=True):
            streams.setdefault((root, tensor.is_cpu), []).append(bytes_of(tensor))
        for (root, _), stream in streams.items():
            for bucket in _buckets(stream):
                self._broadcast_bucket(call, bucket, root)
        return True

    def _broadcast_bucket(self, call: Call, bucket: list[Tensor], root: int) -> None:
        flat = _packed(bucket)
        self._run(call, flat, lambda group: group.broadcast(flat, root))
        if root != self.rank:
            _unpack(flat, bucket)

    def _combine(self, call: Call, flat: Tensor, op: Op, compress: bool) -> Tensor:
        if op in ("min", "max") and flat.is_floating_point():  # The backends may drop a NaN.
            mine = bytes_of(flat)
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            self._run(call, mine, lambda group: group.allgather(parts, mine))
            return reduce_in_rank_order([part.view(flat.dtype) for part in parts], op)
        wide = flat.to(torch.bfloat16 if compress else WIDER.get(flat.dtype, flat.dtype))
        kind = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
        self._run(call, wide, lambda group: group.allreduce(wide, kind))
        wide = wide.float() if compress else wide
        return wide.div_(self.size) if op == "mean" else wide

    def _gather_bytes(self, call: Call, data: bytes) -> list[bytes]:
        # Gloo's all-gather is a ring. Sending everyone a copy takes one hop, and a third as long.
        copies = torch.frombuffer(bytearray(data * self.size), dtype=torch.uint8)
        everyone = torch.empty_like(copies)
        self._run(call, copies, lambda group: group.alltoall_base(everyone, copies, [], []))
        return [row.tobytes() for row in everyone.numpy().reshape(self.size, -1)]

    def _run(self, call: Call, tensor: Tensor, start: Callable[[Any], dist.Work]) -> None:
        """Start a collective of `tensor` on the process group, and wait for it."""
        # Held here, because another thread may close the group meanwhile.
        process_group, missing_ranks = self._connection or raise_closed()
        work = start(process_group)
        if tensor.is_cuda:
            work.wait()  # This orders streams; it does not block.
            return
        self._round += 1
        try:
            self._wait(call, work, missing_ranks)
        except BaseException:
            # Destroying Gloo would wait for the abandoned work and hold up our exit, so leak it.
            _never_destroy(process_group)
            self._disconnect()
            raise

    def _wait(self, call: Call, work: dist.Work, missing_ranks: MissingRanks) -> None:
        start = time.monotonic()
        while not _succeeds(lambda: work.wait(_POLL)):
            if work.is_completed():
                if _succeeds(work.wait):
                    return
                self._raise_lost(call, missing_ranks)
            if self._connection is None:
                raise_closed()
            waited = time.monotonic() - start
            missing, departed = missing_ranks.find(self._round)
            if not work.is_completed():
                # If a member is lost in the middle of a transfer, all seem to have arrived.
                stuck = self._others() if waited > self._deadline.timeout else []
                self._check_deadline(call, waited, missing or stuck, departed)

    def _raise_lost(self, call: Call, missing_ranks: MissingRanks) -> NoReturn:
        """A connection broke, and Gloo does not say whose."""
        deadline = time.monotonic() + _CHECK_IN_SECONDS
        while True:
            missing, departed = missing_ranks.find(self._round)
            self._check_deadline(call, 0, missing, departed)
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        suspects = missing or [r for r in departed if r != self.rank] or self._others()
        self._check_deadline(call, 0, suspects, dict.fromkeys(suspects, "lost its connection"))
        raise ReplicaLostError(f"The connection broke in {call.text}.")

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]


def _never_destroy(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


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
