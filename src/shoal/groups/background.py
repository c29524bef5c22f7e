"""Running collectives on another thread, and waiting for them later."""

import atexit
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import final

_EXIT_SECONDS = 1.0


@final
class Handle:
    """The outcome of a collective that may still be running."""

    def __init__(self) -> None:
        self.ended = threading.Event()
        self.error: Exception | None = None

    def run(self, collective: Callable[[], object]) -> None:
        """Run `collective` on this thread, and keep what it raises for `wait`."""
        try:
            collective()
        except Exception as error:
            self.error = error
        self.ended.set()

    def wait(self) -> None:
        """Block until the collective has ended, and raise what it raised.

        This needs no timeout, because the collective ends by its group's deadline.
        """
        self.ended.wait()
        if self.error is not None:
            raise self.error


@final
class TaskQueue:
    """Runs tasks in order, on a thread that starts with the first. Tasks must not raise.

    A `ThreadPoolExecutor` would keep a failed process from exiting until its collective timed out.
    """

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._submitted = self._finished = 0
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)

    @property
    def is_idle(self) -> bool:
        return self._finished == self._submitted

    def submit(self, task: Callable[[], object]) -> None:
        self._submitted += 1
        self._tasks.put(task)
        if self._submitted == 1:
            self.thread.start()
            # A thread that is still inside torch when Python finalises aborts the process.
            atexit.register(self.close)

    def close(self, seconds: float | None = _EXIT_SECONDS) -> None:
        """End the thread after the tasks that it has, and wait up to `seconds` for that."""
        self._tasks.put(None)
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(seconds)
        atexit.unregister(self.close)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It holds tensors, and the next may be long in coming.
            self._finished += 1
