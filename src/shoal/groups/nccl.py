"""Collectives on GPUs, which the host only queues, and the thread that checks them meanwhile.

A host that waited for its peers before each collective would leave its GPU idle. So it queues the
collective at once, and *posts* the check, which a thread of ours then makes. If that fails, NCCL
is waiting for a collective that will never match, and the user's thread may be waiting for NCCL.
Aborting NCCL frees it, and its next call raises the failure.

There is one communicator, as in DDP. Two may deadlock unless every GPU runs all of their
collectives in one order, and then the second gains nothing.
"""

import ctypes
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, Queue
from typing import Any, NamedTuple, NoReturn, TypeVar, final

import torch
import torch.distributed as dist

from shoal.cluster.deadline import call_site, speaking_for
from shoal.groups.background import Handle
from shoal.groups.calls import Call

T = TypeVar("T")

_WATCH_SECONDS = 0.25
_POLL_SECONDS = 0.0005
_MOST_POSTED = 4096
_LEAVE_SECONDS = 10.0  # For NCCL to abort, or to shut down.
_STUCK = "shoal: NCCL did not stop after this error, so the process exits."


class Claim(NamedTuple):
    """A call that was queued on trust that every member makes it."""

    call: Call
    buckets: int  # How many buckets of gradients were sent before it.
    site: str


@dataclass
class _Running:
    """A collective that may not have ended. Torch's work is not kept, as that keeps its output."""

    call: Call
    has_ended: Callable[[], bool] = bool  # Not while it is being queued.
    result: Any = None  # A future, which torch's watchdog completes: with 0 on success.

    def has_failed(self) -> bool:
        return self.result is not None and self.result.done() and bool(self.result.value())


@final
class Nccl:
    """The callbacks are the group's, which knows the other members.

    `compare(claims)` raises unless all made those calls. `on_wait(call, seconds)` is told of a
    collective that is slow to end, and may raise. `on_error(call, detail)` names one that failed.
    """

    def __init__(
        self,
        communicator: dist.ProcessGroup,
        compare: Callable[[list[Claim]], None],
        on_wait: Callable[[Call, float], None],
        on_error: Callable[[Call, str], NoReturn],
    ) -> None:
        self.device: torch.device | None = None  # Set by the first collective, which connects.
        self.failure: Exception | None = None
        self.is_failure_known = False  # To the user.
        self._communicator = communicator
        self._compare, self._on_wait, self._on_error = compare, on_wait, on_error
        self._running = deque[_Running]()
        self._moved_at = time.monotonic()  # When one last ended, or the first of them began.
        self._lock = threading.Lock()
        self._inside = threading.Lock()  # Held by a thread that is in a call of NCCL.
        self._claims: list[Claim] = []
        self._posting = threading.RLock()
        self._posted = Queue[tuple[Callable[[], Any], str, Handle] | None](_MOST_POSTED)
        self._latest: Handle | None = None
        self._thread = threading.Thread(target=self._serve, name="shoal-checks", daemon=True)
        self._thread.start()

    # ---- For the user's threads ----

    def start(self, call: Call, device: torch.device, queue: Callable[[Any], dist.Work]) -> Handle:
        """Queue a collective. The handle's `wait` orders the current stream after it, no more.

        The first of each kind and size may block until all members make it: NCCL connects then.
        """
        self._forget_finished()
        self.device, running = device, _Running(call)
        self._running.append(running)
        try:
            work: Any = self._enter(call, partial(queue, self._communicator))
        except BaseException:
            running.has_ended = lambda: True
            raise
        running.result = work.get_future_result()
        running.has_ended = work.is_completed

        def wait() -> None:
            self._enter(call, work.wait)
            running.has_ended = torch.cuda.current_stream(device).record_event().query

        return Handle.of(then=wait)

    def _enter(self, call: Call, step: Callable[[], T]) -> T:
        self.raise_failure()
        try:
            with self._inside:
                return step()
        except dist.DistBackendError as error:
            self.raise_failure()  # It says why NCCL was aborted.
            self._attempt(partial(self._on_error, call, str(error)))
            self.raise_failure()
            raise

    def claim(self, call: Call, buckets: int) -> None:
        """Have this call compared, in one round with all others up to the next check."""
        self.raise_failure()
        with self._posting:
            self._claims.append(Claim(call, buckets, call_site()))

    def post(self, check: Callable[[], Any]) -> Handle:
        self.raise_failure()
        with self._posting:
            self._post_claims()
            return self._put(check, call_site())

    def _post_claims(self) -> None:
        with self._posting:
            if claims := self._claims:
                self._claims = []
                self._put(partial(self._compare, claims), claims[0].site)

    def _put(self, check: Callable[[], Any], site: str) -> Handle:
        self._latest = handle = Handle(self.raise_failure)
        self._posted.put((check, site, handle))
        return handle

    def settle(self) -> None:
        """Wait for the checks that were posted. Each ends by its group's deadline."""
        if threading.current_thread() is not self._thread:
            self._post_claims()
            if self._latest is not None:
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
        """`shutdown` waits for unfinished collectives, and for the host's other members."""
        if self.failure is None:  # Otherwise it has been aborted.
            is_cut_short = self._forget_finished()
            _returns_soon(self._abort if is_cut_short else self._communicator.shutdown)
        if threading.current_thread() is not self._thread:
            self._posted.put(None)
            self._thread.join(_LEAVE_SECONDS + 1)

    # ---- For the thread that checks ----

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait for the device without ever blocking on it, as it may be waiting for the dead."""
        while not is_done():
            self.raise_failure()
            self._watch()
            time.sleep(_POLL_SECONDS)

    def require_no_error(self) -> None:
        """For a wait for other members, who may themselves be waiting for a failed collective."""
        self.raise_failure()
        if threading.current_thread() is self._thread:
            oldest = self._forget_finished()
            if oldest and oldest.has_failed():
                self._on_error(oldest.call, "torch has logged the cause")

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        try:
            task = self._posted.get(timeout=_WATCH_SECONDS)
        except Empty:
            self._post_claims()  # The user's thread may be stuck behind one that does not match.
            task = self._watch, "", Handle()
        if task is None:
            return False
        check, site, handle = task
        if self.failure is None:
            with speaking_for(site):
                handle.result = self._attempt(partial(self._on_device, check))
        handle.ended.set()
        return True

    def _on_device(self, check: Callable[[], T]) -> T:
        if self.device is not None:  # Or a query of an event would open a context on GPU 0.
            torch.cuda.set_device(self.device)
        return check()

    def _watch(self) -> None:
        self.require_no_error()
        if oldest := self._forget_finished():
            self._on_wait(oldest.call, time.monotonic() - self._moved_at)

    # ---- For both ----

    def _attempt(self, check: Callable[[], T]) -> T | None:
        """If `check` raises, free whoever waits for NCCL; or if that cannot be done, exit."""
        try:
            return check()
        except Exception as error:
            with self._lock:
                if self.failure is not None:
                    return None
                self.failure = error
            if not _returns_soon(self._abort):
                traceback.print_exception(error)
                print(_STUCK, file=sys.stderr, flush=True)
                os._exit(1)
            return None

    def _abort(self) -> None:
        """NCCL does not promise that this returns, or that it frees a thread that is connecting."""
        never_destroy(self._communicator)  # After an error, its destructor sleeps for a minute.
        self._communicator.abort()
        with self._inside:
            self._running.clear()

    def _forget_finished(self) -> _Running | None:
        """Returns the oldest collective that has not succeeded. A failed work counts as ended."""
        with self._lock, suppress(IndexError):
            while (oldest := self._running[0]).has_ended() and not oldest.has_failed():
                self._running.popleft()
                self._moved_at = time.monotonic()
            return oldest
        self._moved_at = time.monotonic()
        return None


def never_destroy(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _returns_soon(leave: Callable[[], None]) -> bool:
    """Run `leave` on a thread of its own, which is left behind if it takes long."""
    thread = threading.Thread(target=leave, name="shoal-leaving-nccl", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down.
        leave()
        return True
    thread.join(_LEAVE_SECONDS)
    return not thread.is_alive()
