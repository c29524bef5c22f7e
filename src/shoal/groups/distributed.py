"""A group of processes anywhere: checks and small tensors go by a `Mesh`, large ones by Gloo."""

import atexit
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import compat
from shoal.base import environment
from shoal.base.errors import ReplicaLostError, ShoalError
from shoal.base.timeline import timed
from shoal.cluster.rendezvous import all_gather_by_store
from shoal.cluster.signed_store import SignedStore
from shoal.groups.calls import Call, Op, with_layout
from shoal.groups.group import WIDER, Group, GroupSpec, Route, raise_closed, reduce_in_rank_order
from shoal.groups.mesh import Buffer, Mesh
from shoal.groups.missing_ranks import MissingRanks
from shoal.groups.packing import pack, plan_packs, unpack
from shoal.tensors.buckets import bucketed
from shoal.tensors.digests import bytes_of, memory_of

CHECK_IN_SECONDS = 2.0  # How long the survivors of a broken connection get to check in.

# Sending each member a copy takes one hop, where a ring takes two for each member. It is chosen
# while it sends little more than the ring would. For two members it sends the same.
_DIRECT_BYTES = 4 << 20
_DIRECT_EXTRA_BYTES = 64 << 10
_PIECE_BYTES = 2 << 20  # Of a stream. It is added up while it is still in the cache.
_POLL = timedelta(seconds=0.25)
_REDUCE_OPS = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_UNREACHABLE = (
    "Replica {} could not connect to the others from {}: {}. Replicas must reach one another on "
    "any port. To use another network, pass `--interface` or set GLOO_SOCKET_IFNAME."
)


class DistributedGroup(Group):
    """It listens on `host`. Gloo does so too, unless the user has named interfaces for it."""

    def __init__(
        self, spec: GroupSpec, store: SignedStore, host: str, gloo_host: str | None
    ) -> None:
        super().__init__(spec)
        self._reaches = attrgetter("is_cpu")
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._round = 0
        self._stores: list[SignedStore] = []  # Gloo's reference does not keep one alive.
        # Our own deadline must expire first, since it can name the replica. And while a debugger
        # has the chief, that deadline stands still.
        timeout = timedelta(seconds=2 * spec.timeout + 30)
        self._patience = timeout + timedelta(days=bool(environment.pause_file()))
        meet = partial(all_gather_by_store, store.within("mesh"), 0, deadline=self._deadline)
        try:
            self._mesh = Mesh(self.rank, host, store.key, meet, spec.timeout)
        except OSError as error:
            raise ShoalError(_UNREACHABLE.format(self.members[self.rank][0], host, error)) from None
        # Before Gloo, which waits for all members: so nobody asks for a key that is not yet set.
        self._missing_ranks = MissingRanks(store, self.rank, spec.processes)
        gloo = self._form(store.within("gloo"), gloo_host, timeout, has_nccl=False)
        gloo.set_timeout(self._patience)
        self._gloo: dist.ProcessGroup | None = gloo
        atexit.register(self.close)

    def _form(
        self, store: SignedStore, host: str | None, timeout: timedelta, has_nccl: bool
    ) -> dist.ProcessGroup:
        self._stores.append(store)
        group = dist.ProcessGroup(store.unsigned(), self.rank, self.size)
        for_nccl = store.unsigned() if has_nccl else None
        compat.distributed.attach_backends([group], store, host, timeout, for_nccl)
        return group

    def rounds(self, is_exact: bool = False) -> int:
        if is_exact:
            self._await_checks()
        return self._round

    def _disconnect(self) -> None:
        atexit.unregister(self.close)
        self._stores.clear()
        self._hang_up()

    def _hang_up(self) -> None:
        gloo, self._gloo = self._gloo, None
        if gloo is None:
            return
        if self._creator.is_running:
            self._missing_ranks.leave(self._round)
            gloo.shutdown()
        else:  # Gloo's destructor would wait for the parent's threads.
            never_destroy(gloo)
        self._mesh.close(hangs_up=self._creator.is_running)

    # ---- Collectives ----

    @timed("waiting")
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        payloads = self._exchange(call, payload)
        return None if payloads is None else [*map(bytes, payloads)]

    def _agree(self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int] = ()) -> None:
        """Raise unless all are about to send such tensors."""
        self.all_gather_bytes(with_layout(call, tensors, roots))

    @timed("exchange")
    def _reduce(self, call: Call, tensors: list[Tensor], op: Op, route: Route | None) -> None:
        if route is None and self._goes_direct(tensors):
            # The tensors travel with the call's key, so checking it costs no second round.
            total = self._combine_directly(with_layout(call, tensors), pack(tensors), op)
            return unpack(total, tensors)
        if route is None:
            self._agree(call, tensors)
        for indices in plan_packs(tensors, lambda _: None):
            flat = pack(parts := [tensors[i] for i in indices])
            unpack(self._combine(call, flat, op, self._on_the_wire(flat, route or Route())), parts)

    @timed("exchange")
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None:
        self._agree(call, tensors, roots)
        self._broadcast_bytes(call, [*map(bytes_of, tensors)], roots)

    def _broadcast_bytes(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None:
        for indices in plan_packs(tensors, lambda i: (roots[i], tensors[i].is_cpu)):
            flat, root = pack(parts := [tensors[i] for i in indices]), roots[indices[0]]
            self._run(call, flat, methodcaller("broadcast", flat, root))
            if root != self.rank:
                unpack(flat, parts)

    def _on_the_wire(self, flat: Tensor, route: Route) -> torch.dtype:
        if flat.is_floating_point() and route.compress and self.spans_hosts:
            return torch.bfloat16
        keeps = flat.is_floating_point() and not route.widen
        return flat.dtype if keeps else WIDER.get(flat.dtype, flat.dtype)

    def _combine(self, call: Call, flat: Tensor, op: Op, dtype: torch.dtype) -> Tensor:
        wide = flat.to(dtype)
        if self._goes_direct([wide]):
            return self._combine_directly(call, wide, op)
        if op in ("min", "max") and wide.is_floating_point():  # The backends may drop a NaN.
            mine = bytes_of(wide)
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            self._run(call, mine, methodcaller("allgather", parts, mine))
            return reduce_in_rank_order([part.view(dtype) for part in parts], op)
        divides_first = op == "mean" and dtype is torch.float16  # Its sum may overflow.
        wide = wide.div_(self.size) if divides_first else wide
        self._run(
            call, wide, methodcaller("allreduce", wide, _REDUCE_OPS.get(op, dist.ReduceOp.SUM))
        )
        if op != "mean" or divides_first:
            return wide
        return wide.to(torch.promote_types(dtype, flat.dtype)).div_(self.size)

    def _goes_direct(self, tensors: list[Tensor]) -> bool:
        nbytes = sum(tensor.nbytes for tensor in tensors)
        extra = nbytes * (self.size - 1) * (self.size - 2) // self.size
        return tensors[0].is_cpu and nbytes <= _DIRECT_BYTES and extra <= _DIRECT_EXTRA_BYTES

    def _combine_directly(self, call: Call, flat: Tensor, op: Op) -> Tensor:
        """The result, which may be `flat` itself."""
        payloads = self._exchange(call, memory_of(flat))
        if payloads is None or len(set(map(len, payloads))) > 1:
            self._mismatch(call)
        if not flat.numel():
            return flat
        parts = [
            flat if rank == self.rank else torch.frombuffer(payload, dtype=flat.dtype)
            for rank, payload in enumerate(payloads)
        ]
        if self.size == 2 and op in ("sum", "mean") and self.rank:
            parts.reverse()  # Addition commutes, so the result can be made in place.
        return reduce_in_rank_order(parts, op, reuse_first=True)

    @timed("exchange")
    def mean_of_two(self, call: Call, output: Tensor, tensors: Sequence[Tensor]) -> None:
        """In a group of two, fill `output` with the means of flat `tensors`, laid end to end.

        They are only read, so they are sent from where they lie and without a pause, while the
        other's arrive straight in `output`. That spares two of an all-reduce's passes over memory.
        """
        most = _PIECE_BYTES // output.itemsize
        pieces = [each for t in tensors for each in (t.split(most) if t.numel() > most else [t])]

        def rooms() -> Iterator[memoryview]:
            start = 0
            for mine in bucketed(pieces, most, nbytes=Tensor.numel, overfill=False):
                theirs = output[start : (start := start + sum(map(Tensor.numel, mine)))]
                yield memory_of(theirs, is_writable=True)
                theirs.add_(pack(mine)).mul_(0.5)

        if not self._exchange(with_layout(call, [output]), b"", [*map(memory_of, pieces)], rooms()):
            self._mismatch(call)

    # ---- Rounds, and waiting for them ----

    def _exchange(self, call: Call, payload: Buffer, *stream: Any) -> list[Buffer] | None:
        """Every member's payload, until the next round; None if they are in different calls."""
        with self._in_round():
            on_wait = partial(self._on_wait, call, time.monotonic())
            try:
                keys, payloads = zip(
                    *self._mesh.all_gather(call.key, payload, on_wait, *stream), strict=True
                )
            except (OSError, ValueError):  # Another thread may have closed the sockets.
                self._raise_lost(call)
        return [*payloads] if keys.count(call.key) == self.size else None

    def _run(self, call: Call, tensor: Tensor, start: Callable[[Any], dist.Work]) -> None:
        """Start a collective of `tensor` on a process group, and have later work wait for it."""
        with self._in_round() as gloo:
            work, began = start(gloo), time.monotonic()
            while not work.is_completed():
                with suppress(RuntimeError):  # It raises alike for a timeout and for a failure.
                    work.wait(_POLL)
                    return
                if not work.is_completed():
                    self._on_wait(call, began, work.is_completed)
            try:
                work.wait()
            except RuntimeError:
                self._raise_lost(call)

    @contextmanager
    def _in_round(self) -> Iterator[dist.ProcessGroup]:
        self._await_checks()  # Those that were posted come first.
        if (gloo := self._gloo) is None:  # Another thread may close it meanwhile.
            raise_closed()
        self._round += 1
        try:
            yield gloo
        except BaseException:
            # Destroying Gloo would wait for any abandoned work and hold up our exit, so leak it.
            never_destroy(gloo)
            self._hang_up()
            raise

    def _await_checks(self) -> None:
        """Only on NCCL are there any."""

    def _find_missing(self) -> tuple[list[int], dict[int, str]]:
        found = self._missing_ranks.find(self._round)
        return raise_closed() if self._gloo is None else found

    def _on_wait(self, call: Call, began: float, has_moved: Callable[[], object]) -> None:
        waited = time.monotonic() - began
        missing, departed = self._find_missing()
        if not has_moved():  # While we asked. A member may send its part, and then exit.
            # If a member is lost in the middle of a transfer, all seem to have arrived.
            stuck = self._others if waited > self.timeout else []
            self._check_deadline(call, waited, missing or stuck, departed)

    def _raise_lost(self, call: Call) -> NoReturn:
        """A connection broke, perhaps only because its other end had lost a third member."""
        deadline = time.monotonic() + CHECK_IN_SECONDS
        while True:
            missing, departed = self._find_missing()
            self._check_deadline(call, 0, missing, departed)
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        suspects = missing or [r for r in departed if r != self.rank] or self._others
        self._check_deadline(call, 0, suspects, dict.fromkeys(suspects, "lost its connection"))
        raise ReplicaLostError(f"The connection broke in {call.text}.")


def never_destroy(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
