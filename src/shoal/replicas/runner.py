"""Running one function on each of a process's replicas.

The first replica runs on the caller's own thread, where debuggers and Ctrl-C reach it. Each other
has a thread that waits a moment for the next function before it ends.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from shoal.base import compat
from shoal.cluster.deadline import Deadline
from shoal.groups.table import RETURN, Aborted, Table
from shoal.replicas.context import ReplicaContext, Site, state

_IDLE_SECONDS = 1.0
_UNWIND_SECONDS = 10.0  # For a replica that is inside a long call of C when another fails.

Work = Callable[[int], Any]


class Team:
    def __init__(self, site: Site, tables: list[Table], concurrent: bool, timeout: float) -> None:
        self._site = site
        self._tables = tables
        self._concurrent = concurrent
        self._timeout = timeout
        self._shifts: dict[int, _Shift] = {}  # By depth: a merge function may call `run` again.

    def run(self, work: Work, in_run: bool = True) -> list[Any]:
        """`work(index)` for each local replica. The first failure is raised once all end."""
        site = self._site
        if len(site.contexts) == 1:
            return [_perform(site.contexts[0], work, in_run, state.scopes)]
        depth = len(self._tables)
        shift = self._shifts.pop(depth, None)
        if shift is None or not shift.claim():
            shift = _Shift(site, self._concurrent, self._timeout)
        self._tables.append(shift.table)
        try:
            results = shift.run(work, in_run)
        finally:
            self._tables.pop()
        self._shifts[depth] = shift
        return results


class _Shift:
    """A set of threads, which serves until it fails or has nothing to do."""

    def __init__(self, site: Site, concurrent: bool, timeout: float) -> None:
        size = len(site.contexts)
        # The caller keeps the deadline for all: only it knows when it waits for another process.
        patience = Deadline(0, [[replica] for replica in site.ids], timeout)
        self.table = Table(size, [patience, *[None] * (size - 1)], turns=not concurrent)
        self._contexts = site.contexts
        self._concurrent = concurrent
        self._task: tuple[Work, bool, Any, Any] | None = None
        self._busy = threading.Lock()  # Held by the caller during a run, or for good once retired.
        self._busy.acquire()
        self._at_work: set[int] = set()  # The idents of threads that are in the user's code.
        self._threads = [
            threading.Thread(target=self._serve, args=(i,), name=f"shoal-replica-{i}", daemon=True)
            for i in range(1, size)
        ]
        for thread in self._threads:
            thread.start()

    def claim(self) -> bool:
        return self._busy.acquire(blocking=False)

    def run(self, work: Work, in_run: bool) -> list[Any]:
        table = self.table
        self._task = work, in_run, state.scopes, compat.thread_modes()
        try:
            if self._concurrent:
                for index in range(1, table.size):
                    table.wake(index)
            result = _perform(self._contexts[0], work, in_run, state.scopes)
            results = table.swap(0, RETURN, result)
            assert results is not None
        except BaseException as error:
            table.abort(error)
        else:
            self._task = None
            self._busy.release()
            return results
        self._unwind()
        assert table.failure is not None
        raise table.failure

    def _serve(self, index: int) -> None:
        table = self.table
        try:
            while True:
                if table.wait(index, _IDLE_SECONDS):
                    table.offer(index, RETURN, self._perform(index))
                elif self.claim():
                    table.abort(Aborted())
        except Aborted:
            pass
        except BaseException as error:
            if table.failure is None:
                error.add_note(f"(on replica {self._contexts[index].replica_id})")
            table.abort(error)

    def _perform(self, index: int) -> Any:
        assert self._task is not None
        work, in_run, scopes, modes = self._task
        self._at_work.add(ident := threading.get_ident())
        try:
            if modes == compat.thread_modes():
                return _perform(self._contexts[index], work, in_run, scopes)
            with ExitStack() as stack:
                compat.enter_thread_modes(stack, modes)
                return _perform(self._contexts[index], work, in_run, scopes)
        finally:
            self._at_work.discard(ident)

    def _unwind(self) -> None:
        deadline = time.monotonic() + _UNWIND_SECONDS
        for thread in self._threads:
            thread.join(0.05)  # One that was waiting ends by itself. One that computes is told to.
            if thread.ident in self._at_work:
                ident, kind = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Aborted)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, kind)
            with suppress(RuntimeError):
                thread.join(max(0, deadline - time.monotonic()))


def _perform(replica: ReplicaContext, work: Work, in_run: bool, scopes: Sequence[Any]) -> Any:
    before = state.site, state.replica, state.in_run, state.scopes
    grad_enabled = torch.is_grad_enabled()
    own = [("replica", f"replica_{replica.replica_id}")] if replica.replica_id else []
    state.site, state.replica, state.in_run = replica._site, replica, in_run
    state.scopes = (*scopes, *own)
    try:
        if replica.device.type == "cuda":
            with torch.cuda.device(replica.device):
                return work(replica._index)
        return work(replica._index)
    finally:
        state.site, state.replica, state.in_run, state.scopes = before
        if torch.is_grad_enabled() != grad_enabled:
            torch.set_grad_enabled(grad_enabled)
