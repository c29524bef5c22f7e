"""Running one function on each of a process's replicas.

The first replica runs on the caller's own thread, where debuggers and Ctrl-C reach it. Each other
has a thread that waits a moment for the next function before it ends.
"""

import ctypes
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, final

from shoal.base.forks import Creator
from shoal.cluster.deadline import Deadline
from shoal.compat.threads import enter_thread_modes, thread_modes
from shoal.groups.thread_barrier import RETURN, Aborted, ThreadBarrier
from shoal.replicas.context import Scopes, Work, WorkerContext, state
from shoal.tensors.cuda_streams import Stream, current_streams, on_streams

_IDLE_SECONDS = 1.0
_UNWIND_SECONDS = 10.0  # For a replica that is inside a long call of C when another fails.


@final
class ReplicaRunner:
    """`barriers` is a stack whose top the replicas' groups use. Each `run` pushes its own."""

    def __init__(
        self, worker: WorkerContext, barriers: list[ThreadBarrier], concurrent: bool, timeout: float
    ) -> None:
        self._barriers = barriers
        self._creator = Creator()
        self.is_concurrent = concurrent
        self._new_pool = lambda: _ThreadPool(worker, concurrent, timeout)
        self._idle: dict[int, _ThreadPool] = {}  # By depth: a merge function may call `run` again.

    @property
    def is_running(self) -> bool:
        return bool(self._barriers)

    def run(self, work: Work) -> list[Any]:
        """`work(index)` for each local replica. The first failure is raised once all end."""
        self._creator.require("`run` with several replicas")
        depth = len(self._barriers)
        pool = self._idle.pop(depth, None)
        if pool is None or not pool.claim():
            pool = self._new_pool()
        self._barriers.append(pool.barrier)
        try:
            results = pool.run(work)
        finally:
            self._barriers.pop()
        self._idle[depth] = pool
        return results

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].stop(Aborted())


class _ThreadPool:
    """A thread for each replica but the first. They end when a run fails, or none comes."""

    def __init__(self, worker: WorkerContext, concurrent: bool, timeout: float) -> None:
        # The caller keeps the deadline for all: only it knows when it waits for another process.
        size, deadline = worker.count, Deadline(0, [[replica] for replica in worker.ids], timeout)
        self.barrier = ThreadBarrier(size, [deadline, *[None] * (size - 1)], turns=not concurrent)
        self._worker = worker
        self._concurrent = concurrent
        self._task: tuple[Work, Scopes, Any, list[Stream]] | None = None
        self._busy = threading.Lock()  # Held by the caller during a run, or for good once retired.
        self._busy.acquire()
        self._in_user_code: set[int] = set()  # The idents of such threads.
        self._threads = [
            threading.Thread(target=self._serve, args=(i,), name=f"shoal-replica-{i}", daemon=True)
            for i in range(1, size)
        ]
        for thread in self._threads:
            thread.start()

    def claim(self) -> bool:
        """Reserve the threads for a run. False if they have retired."""
        return self._busy.acquire(blocking=False)

    def run(self, work: Work) -> list[Any]:
        barrier = self.barrier
        self._task = work, state.scopes, thread_modes(), current_streams(self._worker.devices)
        try:
            if self._concurrent:
                for index in range(1, barrier.size):
                    barrier.wake(index)
            own = self._worker.run_as(0, work, state.scopes)
            results = barrier.all_gather_object(0, RETURN, own)
            assert results is not None
        except BaseException as error:
            self.stop(error)
        else:
            self._task = None
            self._busy.release()
            return results
        assert barrier.failure is not None
        raise barrier.failure

    def stop(self, reason: BaseException) -> None:
        """End the threads. One that is waiting ends by itself; one that computes is interrupted."""
        self.barrier.abort(reason)
        deadline = time.monotonic() + _UNWIND_SECONDS
        for thread in self._threads:
            thread.join(0.05)
            if thread.ident in self._in_user_code:
                ident, kind = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Aborted)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, kind)
            with suppress(RuntimeError):
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self, index: int) -> None:
        barrier = self.barrier
        try:
            while True:
                if barrier.wait(index, _IDLE_SECONDS):
                    barrier.arrive(index, RETURN, self._run_task(index))
                elif self.claim():  # No run is on, and now none can begin: retire.
                    barrier.abort(Aborted())
        except Aborted:
            pass
        except BaseException as error:
            if barrier.failure is None:
                error.add_note(f"(on replica {self._worker.ids[index]})")
            barrier.abort(error)

    def _run_task(self, index: int) -> Any:
        assert self._task is not None
        work, scopes, modes, streams = self._task
        self._in_user_code.add(ident := threading.get_ident())
        try:
            if not streams and modes == thread_modes():
                return self._worker.run_as(index, work, scopes)
            with ExitStack() as stack:
                enter_thread_modes(stack, modes)
                stack.enter_context(on_streams(streams))  # On which the caller made the arguments.
                return self._worker.run_as(index, work, scopes)
        finally:
            self._in_user_code.discard(ident)
