"""The signals that end a launcher."""

import signal
import threading
from typing import Self


class Interrupted(BaseException):
    """The launcher got a signal, which the workers are to get too."""

    def __init__(self, how: signal.Signals) -> None:
        self.how = how


class DeferredSigterm:
    """Inside `with`, SIGTERM is only noted, so that the launcher outlasts the workers' save.

    A handler that the program has installed stays in charge.
    """

    def __init__(self) -> None:
        self.has_come = False
        self._previous: signal.Handlers | None = None

    def __enter__(self) -> Self:
        handler = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and isinstance(handler, signal.Handlers):
            self._previous = handler
            signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)

    def check(self) -> None:
        if self.has_come:
            raise Interrupted(signal.SIGTERM)

    def _note(self, number: int, frame: object) -> None:
        self.has_come = True
