"""Collectives on GPUs, which the host only queues, and the thread that checks them meanwhile.

A host that waited for its peers before each collective would leave its GPU idle. So it queues the
collective at once, and *posts* the check, which a thread of ours then makes. If that fails, NCCL
is waiting for a collective that will never match, and the user's thread may be waiting for NCCL.
Aborting NCCL frees it, and its next call raises the failure.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from typing import Any, TypeVar, final

import torch.distributed as dist

from shoal.cluster.deadline import call_site, speaking_for
from shoal.groups.background import Handle
from shoal.groups.calls import Call

T = TypeVar("T")

_WATCH_SECONDS = 0.25
_POLL_SECONDS = 0.0005
_MOST_POSTED = 4096


@final
class Nccl:
    """`on_wait(call, seconds)` is told of a collective that is slow to end, and may raise.

    Gradient buckets have a communicator of their own, since a replica that lacks a gradient sends
    its bucket at another moment than the others do.
    """

    def __init__(
        self,
        main: dist.ProcessGroup,
        buckets: dist.ProcessGroup,
        on_wait: Callable[[Call, float], None],
    ) -> None:
        self.main = main
        self.buckets = buckets
        self.is_connected = (
            False  # A communicator's first collective blocks, and cannot be aborted.
        )
        self.failure: Exception | None = None
        self.is_failure_known = False  # To the user.
        self._on_wait = on_wait
        self._unfinished = deque[tuple[Call, dist.Work]]()
        self._moved_at = time.monotonic()  # When one last ended, or the first of them began.
        self._lock = threading.Lock()
        self._posted = Queue[tuple[Callable[[], Any], str, Handle] | None](_MOST_POSTED)
        self._latest: Handle | None = None
        self._thread = threading.Thread(target=self._serve, name="shoal-checks", daemon=True)
        self._thread.start()

    # ---- For the user's threads ----

    def start(self, call: Call, collective: Callable[[], dist.Work]) -> Handle:
        """Queue a collective. The handle's `wait` orders the current stream after it, no more."""
        self._forget_finished()
        work = self._unless_aborted(collective)
        self._unfinished.append((call, work))
        return Handle.of(then=partial(self._unless_aborted, work.wait))

    def _unless_aborted(self, step: Callable[[], T]) -> T:
        self.raise_failure()
        try:
            return step()
        except RuntimeError:
            self.raise_failure()  # It says why NCCL was aborted.
            raise

    def post(self, check: Callable[[], Any]) -> Handle:
        self.raise_failure()
        self._latest = handle = Handle(self.raise_failure)
        self._posted.put((check, call_site(), handle))
        return handle

    def settle(self) -> None:
        """Wait for the checks that were posted. Each ends by its group's deadline."""
        if self._latest is not None and threading.current_thread() is not self._thread:
            self._latest.wait()
        self.raise_failure()

    def drain(self) -> None:
        """Wait for the checks, and for the collectives themselves."""
        self.post(lambda: self.wait_until(lambda: not self._forget_finished())).wait()

    def raise_failure(self) -> None:
        if self.failure is not None:
            self.is_failure_known = True
            raise self.failure

    def close(self) -> None:
        """`shutdown` waits for unfinished collectives, which after a failure never end."""
        if self.failure is not None or self._forget_finished():
            self.abort()
        else:
            self.buckets.shutdown()
            self.main.shutdown()
        if threading.current_thread() is not self._thread:
            self._posted.put(None)
            self._thread.join(4 * _WATCH_SECONDS)

    def abort(self) -> None:
        # Aborting one communicator waits for the device, on which the other may be stuck.
        other = threading.Thread(target=self.buckets.abort, name="shoal-abort", daemon=True)
        with suppress(RuntimeError):  # The interpreter is shutting down.
            other.start()
        self.main.abort()
        self._unfinished.clear()
        other.join(_WATCH_SECONDS) if other.ident else self.buckets.abort()

    # ---- For the thread that checks ----

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait for the device without ever blocking on it, as it may be waiting for the dead."""
        while not is_done():
            self._watch()
            time.sleep(_POLL_SECONDS)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        try:
            task = self._posted.get(timeout=_WATCH_SECONDS)
        except Empty:
            task = self._watch, "", Handle()
        if task is None:
            return False
        check, site, handle = task
        try:
            if self.failure is None:
                with speaking_for(site):
                    handle.result = check()
        except Exception as error:
            self.failure = error
            self.abort()
        finally:
            handle.ended.set()
        return True

    def _watch(self) -> None:
        if oldest := self._forget_finished():
            self._on_wait(oldest, time.monotonic() - self._moved_at)

    def _forget_finished(self) -> Call | None:
        """Returns the oldest collective that has not ended."""
        with self._lock:
            count = len(self._unfinished)
            with suppress(IndexError):
                while self._unfinished[0][1].is_completed():
                    self._unfinished.popleft()
                if len(self._unfinished) < count:
                    self._moved_at = time.monotonic()
                return self._unfinished[0][0]
            self._moved_at = time.monotonic()
            return None
