"""Running a group's blocking collectives in order, without blocking those who call ahead."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import final

from torch import Tensor

from shoal.backend.work import Work
from shoal.groups.background import TaskQueue
from shoal.groups.group import Group

COUNTER_BYTES = 64  # A cache line for each rank.

# A second thread competes with training for the core, so an asynchronous call first waits out the
# ordinary jitter of a step. It spins for the first part of that, and then sleeps between polls.
_GRACE_SECONDS = 0.01
_POLL_SECONDS = 0.001


@final
class Dispatcher:
    """Runs tasks in the order of their calls: on the caller's thread if that is safe.

    An asynchronous call must return even if the other ranks are busy elsewhere, perhaps waiting
    for this one in another group. So ranks count their calls in shared memory. A task that all
    have issued is sure to end, and runs at once; any other is left to a background thread.
    """

    def __init__(self, group: Group, counters: memoryview) -> None:
        self.group = group
        self._issued = counters.cast("q")[:: COUNTER_BYTES // 8]
        self._lock = threading.Lock()
        self._queue = TaskQueue("shoal-backend")

    def submit(
        self, task: Callable[[], None], outputs: list[Tensor], blocking: bool, prompt: bool = True
    ) -> Work:
        """Start `task`. It is `prompt` if it waits for nothing but the other ranks' calls."""
        with self._lock:
            self._issued[self.group.rank] += 1
            is_idle = not self._queue.tasks.unfinished_tasks
            if is_idle and (blocking or (prompt and self._all_arrive())):
                task()
                return Work(outputs)
            if self._queue.thread is not threading.current_thread():
                work = Work(outputs, is_pending=True)
                self._queue.submit(partial(work.run, task))
                return work
        # The call comes from a future's callback, as in DDP's communication hooks. It goes ahead
        # of the backlog, as it does on a rank where that future was complete from the start.
        task()
        return Work(outputs)

    def drain(self) -> None:
        """Wait for the backlog, each task of which has a deadline of its own."""
        if self._queue.thread is not threading.current_thread():
            self._queue.tasks.join()

    def close(self) -> None:
        self.group.close()
        self._queue.close()

    def _all_arrive(self) -> bool:
        turn, start = self._issued[self.group.rank], time.monotonic()
        while min(self._issued) < turn:
            waited = time.monotonic() - start
            if waited > _GRACE_SECONDS:
                return False
            if waited < _POLL_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_POLL_SECONDS / 20)
        return True
