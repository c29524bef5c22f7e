"""A group of processes that each have a GPU of their own, whose CUDA tensors go by NCCL.

A host that waited for its peers before each collective would leave its GPU idle. So it queues the
collective at once, and *posts* the check, which a thread of ours then makes. If that fails, NCCL
is waiting for a collective that will never match, and the user's thread may be waiting for NCCL.
Aborting NCCL frees it, and its next call raises the failure.

There is one communicator, as in DDP. Two may deadlock unless every GPU runs all of their
collectives in one order, and then the second gains nothing.
"""

import atexit
import os
import struct
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, Queue
from typing import Any, NamedTuple, NoReturn, final

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import compat
from shoal.base.errors import ReplicaLostError
from shoal.base.timeline import timed
from shoal.cluster.deadline import call_site, speaking_for
from shoal.cluster.signed_store import SignedStore
from shoal.groups.background import Completion, returns_within
from shoal.groups.calls import Call, Op, named, with_layout
from shoal.groups.distributed import CHECK_IN_SECONDS, DistributedGroup, never_destroy
from shoal.groups.group import GroupSpec, Route
from shoal.groups.packing import for_transport, pack, unpack
from shoal.tensors.digests import bytes_of
from shoal.tensors.host_copy import HostCopy

_WATCH_SECONDS = 0.25
_POLL_SECONDS = 0.0005
_MOST_POSTED = 4096
_LEAVE_SECONDS = 10.0  # For NCCL to abort, or to shut down.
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
_STUCK = "shoal: NCCL did not stop after this error, so the process exits."


class _Claim(NamedTuple):
    """A call that was queued on trust that every member makes it."""

    call: Call
    buckets: int  # How many buckets of gradients were sent before it.
    site: str


@dataclass
class _Queued:
    """A collective that may not have ended. Torch's work is not kept, as that keeps its output."""

    call: Call
    has_ended: Callable[[], bool] = bool  # Not while it is being queued.
    result: Any = None  # A future, which torch's watchdog completes: with 0 on success.

    def has_failed(self) -> bool:
        return self.result is not None and self.result.done() and bool(self.result.value())


@final
class NcclGroup(DistributedGroup):
    def __init__(
        self, spec: GroupSpec, store: SignedStore, host: str, gloo_host: str | None
    ) -> None:
        super().__init__(spec, store, host, gloo_host)
        atexit.unregister(self.close)  # `_at_exit` takes its place.
        self.on_nccl = self.overlaps = True
        self._reaches = lambda tensor: tensor.is_cuda or tensor.is_cpu
        self._nccl: Any = self._form(store.within("main"), gloo_host, self._patience, has_nccl=True)
        self._inside = threading.Lock()  # Held by a thread that is in a call of NCCL.
        self._device: torch.device | None = None  # Set by the first collective, which connects.
        self._buckets_sent = 0
        self._lock = threading.Lock()  # For the next three.
        self._queued = deque[_Queued]()
        self._moved_at = time.monotonic()  # When one last ended, or the first of them began.
        self._failure: Exception | None = None
        self._is_failure_known = False  # To the user.
        self._posting = threading.RLock()  # For the next three.
        self._claims: list[_Claim] = []
        self._posted = Queue[tuple[Callable[[], Any], str, Completion] | None](_MOST_POSTED)
        self._latest = Completion.of()
        self._checker = threading.Thread(target=self._serve, name="shoal-checks", daemon=True)
        self._checker.start()
        atexit.register(self._at_exit)

    # ---- Collectives ----

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op, route: Route | None) -> None:
        if route is not None and tensors[0].is_cuda:  # Without one, `_agree` sees to this.
            self.before_gpu_call()
        super()._reduce(call, tensors, op, route)

    def all_reduce_async(
        self, call: Call, tensors: Sequence[Tensor], op: Op, route: Route | None = None
    ) -> Completion:
        """NCCL takes means of contiguous CUDA tensors, on which all have agreed."""
        if route is None or op != "mean" or not tensors[0].is_cuda:
            return super().all_reduce_async(call, tensors, op, route)
        self._require_usable()
        flat = pack(parts := [*map(for_transport, tensors)])
        # As in DDP. NCCL's own mean cannot be taken inside an NVSwitch, and so is slower there.
        sent = flat.div_(self.size).to(self._on_the_wire(flat, route))
        self._buckets_sent += 1
        wait = self._queue(call, sent.device, lambda group: group.allreduce(sent))

        def finish() -> None:
            wait()
            unpack(sent, parts)

        return Completion.of(then=finish)

    @timed("exchange")
    def all_gather_into(self, call: Call, output: Tensor, tensor: Tensor) -> None:
        if not tensor.is_cuda:
            return super().all_gather_into(call, output, tensor)
        self._agree(call, [tensor])
        self._all_gather(call, bytes_of(output), bytes_of(tensor))

    def _all_gather(self, call: Call, whole: Tensor, mine: Tensor) -> None:
        self._run(call, mine, lambda group: compat.distributed.all_gather_flat(group, whole, mine))

    @timed("exchange")
    def reduce_scatter_into(self, call: Call, output: Tensor, tensor: Tensor, op: Op) -> None:
        if not (tensor.is_cuda and op in ("sum", "mean")):
            return super().reduce_scatter_into(call, output, tensor, op)
        self._agree(call, [tensor])
        kind = dist.ReduceOp.AVG if op == "mean" else dist.ReduceOp.SUM  # As in FSDP.
        scatter = compat.distributed.reduce_scatter_flat
        self._run(call, tensor, lambda group: scatter(group, output, tensor, kind))

    def _broadcast_bytes(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None:
        """Several members' bytes go in one all-gather, unless most of it would be padding."""
        by_root: list[list[Tensor]] = [[] for _ in range(self.size)]
        for tensor, root in zip(tensors, roots, strict=True):
            by_root[root].append(tensor)
        lengths = [sum(map(len, parts)) for parts in by_root]
        is_wasteful = self.size * max(lengths) > 2 * sum(lengths) + 2**20
        if is_wasteful or self.size - lengths.count(0) < 2 or any(t.is_cpu for t in tensors):
            return super()._broadcast_bytes(call, tensors, roots)
        rows = tensors[0].new_empty(self.size, max(lengths))
        if mine := by_root[self.rank]:
            torch.cat(mine, out=rows[self.rank, : lengths[self.rank]])
        self._all_gather(call, rows, rows[self.rank])
        for root in self._others:
            if lengths[root]:
                unpack(rows[root, : lengths[root]], by_root[root])

    def _run(self, call: Call, tensor: Tensor, start: Callable[[Any], dist.Work]) -> None:
        if tensor.is_cpu:
            return super()._run(call, tensor, start)
        self._queue(call, tensor.device, start)()

    def _queue(
        self, call: Call, device: torch.device, start: Callable[[Any], dist.Work]
    ) -> Callable[[], None]:
        """Queue a collective. The function that this returns orders the current stream after it.

        The first of each kind and size may block until all members make it: NCCL connects then.
        """
        self._forget_finished()
        self._device = device
        self._queued.append(queued := _Queued(call))
        try:
            work = self._enter(call, partial(start, self._nccl))
        except BaseException:
            queued.has_ended = lambda: True
            raise
        queued.result, queued.has_ended = work.get_future_result(), work.is_completed

        def wait() -> None:
            self._enter(call, work.wait)
            queued.has_ended = torch.cuda.current_stream(device).record_event().query

        return wait

    def _enter(self, call: Call, step: Callable[[], Any]) -> Any:
        self._raise_failure()
        try:
            with self._inside:
                return step()
        except dist.DistBackendError as error:
            self._raise_failure()  # It says why NCCL was aborted.
            with self._aborting_on_error():
                self._explain(call, str(error))
            self._raise_failure()

    # ---- Posting checks ----

    def _agree(self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int] = ()) -> None:
        """A call on the GPU is compared later, in one round with all up to the next check."""
        self._require_usable()
        on_gpu = [tensor.is_cuda for tensor in tensors]
        call = with_layout(call, tensors, [*roots, *on_gpu])
        if any(on_gpu):
            self.before_gpu_call()
            call = call._replace(text=f"{call.text} on the GPU")
        if any(on_gpu) and self._device is not None:  # The first collective cannot be aborted.
            with self._posting:
                self._claims.append(_Claim(call, self._buckets_sent, call_site()))
        else:
            self.all_gather_bytes(call)

    def post(self, check: Callable[[], Any], needs: Sequence[HostCopy] = ()) -> Completion:
        def when_ready() -> Any:
            self._wait_until(lambda: all(map(HostCopy.is_ready, needs)))
            return check()

        self._require_usable()
        self._raise_failure()
        with self._posting:
            self._post_claims()
            return self._put(when_ready, call_site())

    def _post_claims(self) -> None:
        with self._posting:
            if claims := self._claims:
                self._claims = []
                self._put(partial(self._compare, claims), claims[0].site)

    def _put(self, check: Callable[[], Any], site: str) -> Completion:
        self._latest = completion = Completion(self._raise_failure)
        self._posted.put((check, site, completion))
        return completion

    def _await_checks(self) -> None:
        """Each ends by the group's deadline. Once that is closed, no thread would make them."""
        if self._is_closed:
            return
        if threading.current_thread() is not self._checker:
            self._post_claims()
            self._latest.wait()
        self._raise_failure()

    def settle(self) -> None:
        if not (self._is_closed or self._is_failure_known):
            self.post(partial(self._wait_until, lambda: not self._forget_finished())).wait()

    # ---- The thread that checks ----

    def _serve(self) -> None:
        while self._serve_one():  # A call of its own, so that an idle thread keeps no check alive.
            pass

    def _serve_one(self) -> bool:
        try:
            task = self._posted.get(timeout=_WATCH_SECONDS)
        except Empty:
            self._post_claims()  # The user's thread may be stuck behind one that does not match.
            task = self._watch, "", Completion()
        if task is None:
            return False
        check, site, completion = task
        if self._failure is None:
            with speaking_for(site), self._aborting_on_error():
                if self._device is not None:  # Or querying an event would open a context on GPU 0.
                    torch.cuda.set_device(self._device)
                completion.result = check()
        completion.ended.set()
        return True

    def _compare(self, claims: list[_Claim]) -> None:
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

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait for the device without ever blocking on it, as it may be waiting for the dead."""
        while not is_done():
            self._watch()
            time.sleep(_POLL_SECONDS)

    def _watch(self) -> None:
        """Within a host NCCL does not notice a death. But one that left may have finished first."""
        oldest = self._require_no_error()
        if oldest and (waited := time.monotonic() - self._moved_at) > CHECK_IN_SECONDS:
            fates = self._find_gone()
            self._check_deadline(oldest.call, waited, [*fates] or self._others, fates)

    def _on_wait(self, call: Call, began: float, has_moved: Callable[[], object]) -> None:
        self._require_no_error()  # The others may themselves be waiting for a failed collective.
        super()._on_wait(call, began, has_moved)

    def _forget_finished(self) -> _Queued | None:
        """Returns the oldest collective that has not succeeded. A failed work counts as ended."""
        with self._lock, suppress(IndexError):
            while (oldest := self._queued[0]).has_ended() and not oldest.has_failed():
                self._queued.popleft()
                self._moved_at = time.monotonic()
            return oldest
        self._moved_at = time.monotonic()
        return None

    # ---- Failing and leaving ----

    def _raise_failure(self) -> None:
        if self._failure is not None:
            self._is_failure_known = True
            raise self._failure

    def _require_no_error(self) -> _Queued | None:
        """On the checking thread, this returns the oldest collective that is still running."""
        self._raise_failure()
        oldest = self._forget_finished() if threading.current_thread() is self._checker else None
        if oldest and oldest.has_failed():
            self._explain(oldest.call, "torch has logged the cause")
        return oldest

    def _explain(self, call: Call, detail: str) -> NoReturn:
        """Raise for an error of NCCL's, and blame a member that is gone if there is one."""
        deadline = time.monotonic() + CHECK_IN_SECONDS
        while not (fates := self._find_gone()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._check_deadline(call, 0, [*fates], fates)
        raise ReplicaLostError(_NCCL_FAILED.format(call.text, call_site(), detail.strip(" .\n")))

    def _find_gone(self) -> dict[int, str]:
        """What became of the members that have hung up."""
        gone = [] if self._gloo is None else self._mesh.hung_up()
        known = self._missing_ranks.find(self._round + 1)[1] if gone else {}
        return {rank: known.get(rank, "lost its connection") for rank in gone}

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        """Keep the first error and free whoever waits for NCCL; or if that cannot be done, exit."""
        try:
            yield
        except Exception as error:
            with self._lock:
                is_first, self._failure = self._failure is None, self._failure or error
            if is_first and not returns_within(_LEAVE_SECONDS, self._abort, "shoal-leaving-nccl"):
                traceback.print_exception(error)
                print(_STUCK, file=sys.stderr, flush=True)
                os._exit(1)

    def _abort(self) -> None:
        """NCCL does not promise that this returns, or that it frees a thread that is connecting."""
        never_destroy(self._nccl)  # After an error, its destructor sleeps for a minute.
        self._nccl.abort()
        with self._inside:
            self._queued.clear()

    def _at_exit(self) -> None:
        """A job must not exit with 0 while a check is unread."""
        try:
            if not hasattr(sys, "last_value") and self._creator.is_running:
                self.settle()
        except Exception:
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)  # Nothing else that an exit handler does can change the status.
        self.close()

    def _disconnect(self) -> None:
        atexit.unregister(self._at_exit)
        super()._disconnect()
        if not self._creator.is_running:
            return never_destroy(self._nccl)
        if self._failure is None:  # Otherwise it has been aborted.
            # `shutdown` waits for unfinished collectives, and for the host's other members.
            leave = self._abort if self._forget_finished() else self._nccl.shutdown
            returns_within(_LEAVE_SECONDS, leave, "shoal-leaving-nccl")
        if threading.current_thread() is not self._checker:
            self._posted.put(None)
            self._checker.join(_LEAVE_SECONDS + 1)
            self._nccl = None
