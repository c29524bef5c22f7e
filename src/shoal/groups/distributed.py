"""A group of processes anywhere.

Checks and small tensors go by one direct exchange, large tensors by Gloo, and CUDA tensors by NCCL.
"""

import atexit
import os
import struct
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, NoReturn, final

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import compat
from shoal.base import environment
from shoal.base.errors import ReplicaLostError, ShoalError
from shoal.base.timeline import timed
from shoal.cluster.deadline import call_site, speaking_for
from shoal.cluster.rendezvous import all_gather_by_store
from shoal.cluster.signed_store import SignedStore
from shoal.groups.background import Handle
from shoal.groups.calls import Call, Op, named, with_layout
from shoal.groups.group import WIDER, Group, GroupSpec, Route, raise_closed, reduce_in_rank_order
from shoal.groups.mesh import Buffer, Mesh
from shoal.groups.missing_ranks import MissingRanks
from shoal.groups.nccl import Claim, Nccl, never_destroy
from shoal.groups.packing import PACK_BYTES, pack, unpack
from shoal.groups.plain import as_plain
from shoal.tensors.buckets import bucketed
from shoal.tensors.digests import bytes_of, memory_of
from shoal.tensors.host_copy import HostCopy

# Sending each member a copy takes one hop, where a ring takes two for each member. It is chosen
# while it sends little more than the ring would. For two members it sends the same.
_DIRECT_BYTES = 4 << 20
_DIRECT_EXTRA_BYTES = 64 << 10
_POLL = timedelta(seconds=0.25)
_CHECK_IN_SECONDS = 2.0  # How long the survivors of a broken connection get to check in.
_REDUCE_OPS = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_CLAIMS = named("calls on the GPU")
_CLAIM = struct.Struct("<QQ")  # A call's key, and the number of buckets before it.
_OUT_OF_ORDER = (
    "Replicas sent gradients and made this call in different orders",
    "A backward was cut short or left out on some of them. All must call `backward` equally "
    "often, and an error inside it must end the job.",
)
_NCCL_FAILED = (
    "NCCL failed in {}{}: {}. No replica is known to have died. Check the GPUs and the network "
    "between them; with NCCL_DEBUG=WARN, NCCL says more."
)
_UNREACHABLE = (
    "Replica {} could not connect to the others from {}: {}. Replicas must reach one another on "
    "any port. To use another network, pass `--interface` or set GLOO_SOCKET_IFNAME."
)


class _Connection(NamedTuple):
    mesh: Mesh
    gloo: dist.ProcessGroup
    missing_ranks: MissingRanks


@final
class DistributedGroup(Group):
    """It listens on `host`. Gloo does so too, unless the user has named interfaces for it.

    `is_late` says that it forms during training, when other threads use the store too.
    """

    def __init__(
        self, spec: GroupSpec, store: SignedStore, host: str, gloo_host: str | None, is_late: bool
    ) -> None:
        super().__init__(spec)
        self._round = 0
        self._buckets_sent = 0
        self._stores: list[SignedStore] = []  # Gloo's reference does not keep one alive.
        # Our own deadline must expire first, since it can name the replica.
        timeout = timedelta(seconds=2 * spec.timeout + 30)

        # While a debugger has the chief, that deadline stands still.
        patience = timeout + timedelta(days=bool(environment.pause_file()))

        def process_group(name: str, on_gpu: bool) -> dist.ProcessGroup:
            # Gloo locks its connection to the store while it waits for the other members. Two
            # groups that shared one would deadlock if members formed them in different orders.
            self._stores.append(signed := (store.clone() if is_late else store).within(name))
            group = dist.ProcessGroup(plain := signed.unsigned(), *place)
            limit, for_nccl = (patience, plain) if on_gpu else (timeout, None)
            compat.distributed.attach_backends([group], signed, gloo_host, limit, for_nccl)
            return group

        place = self.rank, self.size
        meet = partial(all_gather_by_store, store.within("mesh"), 0, deadline=self._deadline)
        try:
            mesh = Mesh(self.rank, host, store.key, meet, spec.timeout)
        except OSError as error:
            raise ShoalError(_UNREACHABLE.format(self.members[self.rank][0], host, error)) from None
        # Before Gloo, which waits for all members: so nobody asks for a key that is not yet set.
        missing_ranks = MissingRanks(store, self.rank, spec.processes)
        gloo = process_group("gloo", on_gpu=False)
        gloo.set_timeout(patience)
        self._connection: _Connection | None = _Connection(mesh, gloo, missing_ranks)
        self._nccl: Nccl | None = None
        if spec.on_gpus and dist.is_nccl_available():
            callbacks = self._compare_claims, self._on_device_wait, self._on_device_error
            self._nccl = Nccl(process_group("main", on_gpu=True), *callbacks)
            self.on_nccl = self.overlaps = True
        atexit.register(self._at_exit)

    def rounds(self, is_exact: bool = False) -> int:
        if is_exact and self._nccl is not None:
            self._nccl.settle()
        return self._round

    # ---- Leaving ----

    def settle(self) -> None:
        if self._nccl is not None and not self._nccl.is_failure_known:
            self._nccl.drain()

    def _at_exit(self) -> None:
        """A job must not exit with 0 while a check is unread."""
        is_done = not hasattr(sys, "last_value") and self._creator.is_running
        try:
            if is_done:
                self.settle()
        except Exception:
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)  # Nothing else that an exit handler does can change the status.
        self._disconnect()

    def _disconnect(self) -> None:
        atexit.unregister(self._at_exit)
        self._stores.clear()
        self._hang_up()
        nccl, self._nccl = self._nccl, None
        if nccl is not None:
            nccl.close() if self._creator.is_running else never_destroy(nccl)

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        if self._creator.is_running:
            connection.missing_ranks.leave(self._round)
            connection.gloo.shutdown()
        else:  # Gloo's destructor would wait for the parent's threads.
            never_destroy(connection.gloo)
        connection.mesh.close(hangs_up=self._creator.is_running)

    # ---- Checks ----

    def post(self, check: Callable[[], Any], needs: Sequence[HostCopy] = ()) -> Handle:
        if (nccl := self._nccl) is None:
            return super().post(check)

        def when_ready() -> Any:
            nccl.wait_until(lambda: all(map(HostCopy.is_ready, needs)))
            return check()

        return nccl.post(when_ready)

    @timed("waiting")
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        payloads = self._exchange(call, payload)
        return None if payloads is None else [*map(bytes, payloads)]

    def _agree(self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int] = ()) -> bool:
        """Whether all are about to send such tensors. For NCCL, that is only taken on trust."""
        on_gpu = [tensor.is_cuda for tensor in tensors]
        call = with_layout(call, tensors, [*roots, *on_gpu * self.on_nccl])
        if (nccl := self._nccl) is None or not any(on_gpu):
            return self._all_gather_bytes(call, b"") is not None
        self.before_gpu_call()
        call = call._replace(text=f"{call.text} on the GPU")
        if nccl.device is None:  # The first collective cannot be aborted.
            self.all_gather_bytes(call)
        else:
            nccl.claim(call, self._buckets_sent)
        return True

    def _compare_claims(self, claims: list[Claim]) -> None:
        """Each member brings as many as it has queued, so some may need a further round."""
        while claims:
            mine = b"".join([_CLAIM.pack(claim.call.key, claim.buckets) for claim in claims])
            with speaking_for(claims[0].site):
                everyone = self.all_gather_bytes(_CLAIMS._replace(text=claims[0].call.text), mine)
            columns = [*zip(*map(_CLAIM.iter_unpack, everyone), strict=False)]
            for (call, buckets, site), column in zip(claims, columns, strict=False):
                if len(set(column)) > 1:
                    with speaking_for(site):
                        if len({key for key, _ in column}) > 1:
                            self._mismatch(call)
                        self.raise_mismatch(f"{buckets} buckets, then {call.text}", *_OUT_OF_ORDER)
            del claims[: len(columns)]

    # ---- Collectives ----

    @timed("exchange")
    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        if tensors[0].is_cpu and self._goes_direct(sum(tensor.nbytes for tensor in tensors)):
            # The tensors travel with the call's key, so checking it costs no second round.
            flat = pack(tensors)
            agreed = self._reduce_directly(with_layout(call, tensors), flat, op)
            if agreed:
                unpack(flat, tensors)
            return agreed
        if not self._agree(call, tensors):
            return False
        self._reduce_agreed(call, tensors, op, Route())
        return True

    @timed("exchange")
    def _reduce_agreed(self, call: Call, tensors: list[Tensor], op: Op, route: Route) -> None:
        if self.on_nccl and tensors[0].is_cuda:
            self.before_gpu_call()
        for bucket in _buckets(tensors):
            flat = pack(bucket)
            unpack(self._combine(call, flat, op, self._on_the_wire(flat, route)), bucket)

    def all_reduce_async(
        self, call: Call, tensors: Sequence[Tensor], op: Op, route: Route | None = None
    ) -> Handle:
        """On NCCL this takes means of contiguous CUDA tensors, on which all have agreed."""
        nccl = self._nccl
        if nccl is None or route is None or op != "mean" or not tensors[0].is_cuda:
            return super().all_reduce_async(call, tensors, op, route)
        self._require_usable()
        flat = pack([*map(as_plain, tensors)])
        # As in DDP. NCCL's own mean cannot be taken inside an NVSwitch, and so is slower there.
        sent = flat.div_(self.size).to(self._on_the_wire(flat, route))
        self._buckets_sent += 1
        work = nccl.start(call, sent.device, lambda group: group.allreduce(sent))

        def finish() -> None:
            work.wait()
            unpack(sent, [*map(as_plain, tensors)])

        return Handle.of(then=finish)

    @timed("exchange")
    def all_gather_into(self, call: Call, output: Tensor, tensor: Tensor) -> None:
        if not (self.on_nccl and tensor.is_cuda):
            return super().all_gather_into(call, output, tensor)
        self._require_usable()
        self._agree(call, [tensor])
        self._all_gather(call, bytes_of(output), bytes_of(tensor))

    def _all_gather(self, call: Call, whole: Tensor, mine: Tensor) -> None:
        self._run(call, mine, lambda group: compat.distributed.all_gather_flat(group, whole, mine))

    @timed("exchange")
    def reduce_scatter_into(self, call: Call, output: Tensor, tensor: Tensor, op: Op) -> None:
        if not (self.on_nccl and tensor.is_cuda and op in ("sum", "mean")):
            return super().reduce_scatter_into(call, output, tensor, op)
        self._require_usable()
        self._agree(call, [tensor])
        kind = dist.ReduceOp.AVG if op == "mean" else dist.ReduceOp.SUM  # As in FSDP.
        scatter = compat.distributed.reduce_scatter_flat
        self._run(call, tensor, lambda group: scatter(group, output, tensor, kind))

    @timed("exchange")
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool:
        if not self._agree(call, tensors, roots):
            return False
        streams: dict[tuple[int, bool], list[Tensor]] = {}
        for tensor, root in zip(tensors, roots, strict=True):
            streams.setdefault((root, self.on_nccl and tensor.is_cuda), []).append(bytes_of(tensor))
        on_gpu = [streams.get((root, True), []) for root in range(self.size)]
        if self._gather_padded(call, on_gpu):
            streams = {key: stream for key, stream in streams.items() if not key[1]}
        for (root, _), stream in streams.items():
            for bucket in _buckets(stream):
                self._broadcast_bucket(call, bucket, root)
        return True

    def _gather_padded(self, call: Call, streams: list[list[Tensor]]) -> bool:
        """Send every member's bytes in one collective, unless most of it would be padding."""
        lengths = [sum(map(len, stream)) for stream in streams]
        if self.size - lengths.count(0) < 2 or self.size * max(lengths) > 2 * sum(lengths) + 2**20:
            return False
        rows = next(filter(None, streams))[0].new_empty(self.size, max(lengths))
        if mine := streams[self.rank]:
            torch.cat(mine, out=rows[self.rank, : lengths[self.rank]])
        self._all_gather(call, rows, rows[self.rank])
        for root, (stream, length) in enumerate(zip(streams, lengths, strict=True)):
            if length and root != self.rank:
                unpack(rows[root, :length], stream)
        return True

    def _broadcast_bucket(self, call: Call, bucket: list[Tensor], root: int) -> None:
        flat = pack([*map(self._reachable, bucket)])
        self._run(call, flat, lambda group: group.broadcast(flat, root))
        if root != self.rank:
            unpack(flat, bucket)

    def _on_the_wire(self, flat: Tensor, route: Route) -> torch.dtype:
        if flat.is_floating_point() and route.compress and self.spans_hosts:
            return torch.bfloat16
        keeps = flat.is_floating_point() and not route.widen
        return flat.dtype if keeps else WIDER.get(flat.dtype, flat.dtype)

    def _reachable(self, tensor: Tensor) -> Tensor:
        """Without NCCL, a GPU's tensors go through the host."""
        return tensor if self.on_nccl and tensor.is_cuda else tensor.cpu()

    def _combine(self, call: Call, flat: Tensor, op: Op, dtype: torch.dtype) -> Tensor:
        wide = self._reachable(flat).to(dtype)
        if wide.is_cpu and self._goes_direct(wide.nbytes):
            return wide if self._reduce_directly(call, wide, op) else self._mismatch(call)
        if op in ("min", "max") and wide.is_floating_point():  # The backends may drop a NaN.
            mine = bytes_of(wide)
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            self._run(call, mine, lambda group: group.allgather(parts, mine))
            return reduce_in_rank_order([part.view(dtype) for part in parts], op)
        divides_first = op == "mean" and dtype is torch.float16  # Its sum may overflow.
        wide = wide.div_(self.size) if divides_first else wide
        kind = _REDUCE_OPS.get(op, dist.ReduceOp.SUM)
        self._run(call, wide, lambda group: group.allreduce(wide, kind))
        if op != "mean" or divides_first:
            return wide
        return wide.to(torch.promote_types(dtype, flat.dtype)).div_(self.size)

    def _goes_direct(self, nbytes: int) -> bool:
        extra = nbytes * (self.size - 1) * (self.size - 2) // self.size
        return nbytes <= _DIRECT_BYTES and extra <= _DIRECT_EXTRA_BYTES

    def _reduce_directly(self, call: Call, flat: Tensor, op: Op) -> bool:
        payloads = self._exchange(call, memory_of(flat))
        if payloads is None or len(set(map(len, payloads))) > 1:
            return False
        if flat.numel():
            parts = [
                flat if rank == self.rank else torch.frombuffer(payload, dtype=flat.dtype)
                for rank, payload in enumerate(payloads)
            ]
            if self.size == 2 and op in ("sum", "mean") and self.rank:
                parts.reverse()  # Addition commutes, so the result can be made in place.
            unpack(reduce_in_rank_order(parts, op, reuse_first=True), [flat])
        return True

    # ---- Rounds, and waiting for them ----

    def _exchange(self, call: Call, payload: Buffer) -> list[Buffer] | None:
        """Every member's payload; None if they are in different calls."""
        with self._in_round() as (mesh, _, missing_ranks):
            on_wait = partial(self._on_wait, call, missing_ranks, time.monotonic())
            try:
                keys, payloads = mesh.all_gather(call.key, payload, on_wait)
            except (OSError, ValueError):  # Another thread may have closed the sockets.
                self._raise_lost(call, missing_ranks)
        return payloads if keys.count(call.key) == self.size else None

    def _run(self, call: Call, tensor: Tensor, start: Callable[[Any], dist.Work]) -> None:
        """Start a collective of `tensor` on a process group, and have later work wait for it."""
        if (nccl := self._nccl) is None or not tensor.is_cuda:
            with self._in_round() as (_, gloo, missing_ranks):
                return self._wait(call, start(gloo), missing_ranks)
        nccl.start(call, tensor.device, start).wait()

    @contextmanager
    def _in_round(self) -> Iterator[_Connection]:
        if self._nccl is not None:
            self._nccl.settle()  # Checks that were posted come first.
        connection = self._connection or raise_closed()  # Another thread may close it meanwhile.
        self._round += 1
        try:
            yield connection
        except BaseException:
            # Destroying Gloo would wait for any abandoned work and hold up our exit, so leak it.
            never_destroy(connection.gloo)
            self._hang_up()
            raise

    def _wait(self, call: Call, work: dist.Work, missing_ranks: MissingRanks) -> None:
        start = time.monotonic()
        while not _succeeds(lambda: work.wait(_POLL)):
            if work.is_completed():
                if _succeeds(work.wait):
                    return
                self._raise_lost(call, missing_ranks)
            self._on_wait(call, missing_ranks, start, work.is_completed)

    def _on_wait(
        self,
        call: Call,
        missing_ranks: MissingRanks,
        start: float,
        has_moved: Callable[[], object],
    ) -> None:
        if self._nccl is not None:
            self._nccl.require_no_error()
        if self._connection is None:
            raise_closed()
        waited = time.monotonic() - start
        missing, departed = missing_ranks.find(self._round)
        if not has_moved():  # While we asked. A member may send its part, and then exit.
            # If a member is lost in the middle of a transfer, all seem to have arrived.
            stuck = self._others() if waited > self._deadline.timeout else []
            self._check_deadline(call, waited, missing or stuck, departed)

    def _on_device_wait(self, call: Call, waited: float) -> None:
        """Within a host NCCL does not notice a death. But one that left may have finished first."""
        if waited > _CHECK_IN_SECONDS:
            fates = self._find_gone()
            self._check_deadline(call, waited, [*fates] or self._others(), fates)

    def _on_device_error(self, call: Call, detail: str) -> NoReturn:
        deadline = time.monotonic() + _CHECK_IN_SECONDS
        while not (fates := self._find_gone()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._check_deadline(call, 0, [*fates], fates)
        raise ReplicaLostError(_NCCL_FAILED.format(call.text, call_site(), detail.strip(" .\n")))

    def _find_gone(self) -> dict[int, str]:
        """What became of the members that have hung up."""
        if (connection := self._connection) is None or not (gone := connection.mesh.hung_up()):
            return {}
        known = connection.missing_ranks.find(self._round + 1)[1]
        return {rank: known.get(rank, "lost its connection") for rank in gone}

    def _raise_lost(self, call: Call, missing_ranks: MissingRanks) -> NoReturn:
        """A connection broke, perhaps only because its other end had lost a third member."""
        if self._connection is None:
            raise_closed()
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


def _succeeds(wait: Callable[[], object]) -> bool:
    try:
        wait()
    except RuntimeError:
        return False
    return True


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filled = [tensor for tensor in tensors if tensor.numel()]
    return bucketed(filled, PACK_BYTES, nbytes=lambda tensor: tensor.nbytes, overfill=False)
