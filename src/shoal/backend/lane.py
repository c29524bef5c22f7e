"""Running a group's blocking collectives in order, without blocking those who call ahead."""

import atexit
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, final

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.backend.work import Finished, Pending

COUNTER_BYTES = 64  # A cache line for each rank.

# A second thread competes with training for the core, so an asynchronous call first waits out the
# ordinary jitter of a step. It polls hard for the first part of that, and then naps.
_GRACE_SECONDS = 0.01
_POLL_SECONDS = 0.001
_EXIT_SECONDS = 1.0


class Task(NamedTuple):
    """A collective that is ready to run, and the tensors that it will fill."""

    run: Callable[[], object]
    outputs: list[Tensor]


@final
class Lane:
    """Runs tasks in the order of their calls: on the caller's thread if that is safe.

    An asynchronous call must return even if the other ranks are busy elsewhere, perhaps waiting
    for this one in another group. So ranks count their calls in shared memory. A task that all
    have issued is sure to end, and runs at once; any other is left to a background thread.
    """

    def __init__(self, rank: int, counters: mmap.mmap) -> None:
        self._rank = rank
        self._issued = memoryview(counters).cast("q")[:: COUNTER_BYTES // 8]
        self._lock = threading.Lock()
        self._backlog: deque[tuple[Task, Pending]] = deque()
        self._thread: threading.Thread | None = None  # Set while there is a backlog.
        atexit.register(self._settle)

    def submit(self, task: Task, blocking: bool, prompt: bool = True) -> dist.Work:
        """Start `task`. It is `prompt` if it waits for nothing but the other ranks' calls."""
        with self._lock:
            self._issued[self._rank] += 1
            if self._thread is None and (blocking or (prompt and self._all_arrive())):
                task.run()
                return Finished(task.outputs)
            if self._thread is not threading.current_thread():
                return self._defer(task)
        # The call comes from a future's callback, as in DDP's communication hooks. It goes ahead
        # of the backlog, as it does on a rank where that future was complete from the start.
        task.run()
        return Finished(task.outputs)

    def drain(self, seconds: float | None = None) -> None:
        """Wait for the backlog, each task of which has a deadline of its own."""
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(seconds)

    def close(self) -> None:
        self.drain()
        atexit.unregister(self._settle)

    def _settle(self) -> None:
        # A thread that is still inside torch when Python finalises aborts the process.
        self.drain(_EXIT_SECONDS)

    def _all_arrive(self) -> bool:
        turn, start = self._issued[self._rank], time.monotonic()
        while min(self._issued) < turn:
            waited = time.monotonic() - start
            if waited > _GRACE_SECONDS:
                return False
            if waited < _POLL_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_POLL_SECONDS / 20)
        return True

    def _defer(self, task: Task) -> Pending:
        work = Pending(task.outputs)
        self._backlog.append((task, work))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="shoal-backend", daemon=True)
            self._thread.start()
        return work

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._thread = None
                    return
                task, work = self._backlog.popleft()
            try:
                with torch.inference_mode():  # The one mode that may write to any tensor.
                    task.run()
            except Exception as error:
                work.end(error)
            else:
                work.end(None)
