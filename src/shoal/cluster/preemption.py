"""Putting off SIGTERM until the job has saved its work."""

import logging
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

from shoal.base import environment

EXIT_CODE = 128 + signal.SIGTERM

log = logging.getLogger("shoal")


class Notice:
    """Tells its owner of SIGTERM, which only starts the grace period while a notice exists.

    Attributes:
        claim: A priority. Of several notices, only those with the highest report the signal.
    """

    def __init__(self) -> None:
        self.claim = 0
        self.pid = os.getpid()
        self.grace_seconds = environment.grace()
        self.signalled_at: float | None = None
        _handler.install(self)

    @property
    def is_given(self) -> bool:
        return self.signalled_at is not None and self.claim >= _handler.highest_claim()

    @property
    def is_pressing(self) -> bool:
        """Whether half of the grace period has gone."""
        since = self.signalled_at
        return since is not None and time.monotonic() - since > self.grace_seconds / 2

    def exit(self) -> NoReturn:
        """End the process, by way of any handler that the program had for SIGTERM."""
        if self.signalled_at is not None and callable(_handler.previous):
            _handler.previous(signal.SIGTERM, None)
        raise SystemExit(EXIT_CODE)


class _Handler:
    def __init__(self) -> None:
        self._notices: WeakSet[Notice] = WeakSet()
        self.previous: Any = signal.SIG_DFL

    def install(self, notice: Notice) -> None:
        self._notices.add(notice)
        if signal.getsignal(signal.SIGTERM) is self:
            return
        try:
            self.previous = signal.signal(signal.SIGTERM, self)
        except ValueError:
            log.warning("shoal: only a Checkpointer made on the main thread can save on SIGTERM.")

    def highest_claim(self) -> int:
        return max(notice.claim for notice in self._notices)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits its parent's notices, but will never save.
        notices = [each for each in self._notices if each.pid == os.getpid()]
        if notices:
            threading.Thread(target=_expire, args=[notices[0].grace_seconds], daemon=True).start()
            for notice in notices:
                notice.signalled_at = notice.signalled_at or time.monotonic()
        elif callable(self.previous):
            self.previous(number, frame)
        elif self.previous is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


_handler = _Handler()


def _expire(seconds: float) -> None:
    time.sleep(seconds)
    log.error(
        "shoal: still running %g s after SIGTERM, so stopping now. Call `save` after every step, "
        "or allow more time with --grace or SHOAL_GRACE.",
        seconds,
    )
    os._exit(EXIT_CODE)


def outlast_in_loader_worker() -> None:
    """Make this DataLoader worker ignore SIGTERM unless its parent sent it.

    A scheduler signals every process, and the worker's death would end the step before the save.
    """
    if signal.getsignal(signal.SIGTERM) is not _handler or not hasattr(signal, "sigwaitinfo"):
        return

    def await_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=await_the_parent, daemon=True).start()
