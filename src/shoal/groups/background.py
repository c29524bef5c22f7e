"""Running collectives on another thread, and waiting for them later."""

import atexit
import threading
from collections.abc import Callable
from queue import Queue
from typing import Any, final

_CLOSE_SECONDS = 1.0


@final
class Completion:
    """The outcome of a collective that may still be running. `then` ends each wait for it."""

    def __init__(self, then: Callable[[], object] = tuple) -> None:
        self.ended = threading.Event()
        self.result: Any = None
        self.error: Exception | None = None
        self._then = then

    @classmethod
    def of(cls, result: Any = None, then: Callable[[], object] = tuple) -> "Completion":
        """That of one which needs no more of the host's time."""
        completion = cls(then)
        completion.run(lambda: result)
        return completion

    def run(self, collective: Callable[[], object]) -> None:
        """Run `collective` on this thread, and keep what it raises for `wait`."""
        try:
            self.result = collective()
        except Exception as error:
            self.error = error
        self.ended.set()

    def wait(self) -> Any:
        """Block until the collective has ended, and return or raise what it did.

        This needs no timeout, because the collective ends by its group's deadline.
        """
        self.ended.wait()
        if self.error is not None:
            raise self.error
        self._then()
        return self.result


def returns_within(seconds: float, task: Callable[[], object], name: str) -> bool:
    """Run `task`, which cannot be interrupted, on a thread that is left behind if it takes long."""
    thread = threading.Thread(target=task, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down.
        task()
        return True
    thread.join(seconds)
    return not thread.is_alive()


@final
class TaskQueue:
    """Runs tasks in order, on a thread that starts with the first. Tasks must not raise.

    A `ThreadPoolExecutor` would keep a failed process from exiting until its collective timed out.
    """

    def __init__(self, name: str) -> None:
        self.tasks: Queue[Callable[[], object] | None] = Queue()
        self.thread: threading.Thread | None = None
        self._name = name
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            self.tasks.put(task)
            if self.thread is None:
                self.thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self.thread.start()
                # A thread that is still inside torch when Python finalises aborts the process.
                atexit.register(self.close)

    def close(self) -> None:
        """End the thread after the tasks that it has, and wait a moment for that."""
        atexit.unregister(self.close)
        if (thread := self.thread) is not None:
            self.tasks.put(None)
            if thread is not threading.current_thread():
                thread.join(_CLOSE_SECONDS)

    def _serve(self) -> None:
        while True:
            if task := self.tasks.get():
                task()
            self.tasks.task_done()
            with self._lock:
                if task is None and self.tasks.empty():
                    self.thread = None
                    return
            del task  # It holds tensors, and the next may be long in coming.
