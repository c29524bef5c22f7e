"""Putting off SIGTERM and SIGUSR1 until the job has saved its work."""

import ctypes
import logging
import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

from shoal.base import environment

EXIT_CODE = 128 + signal.SIGTERM
# Schedulers end a job with the first. Slurm's users have it send the second, as an early warning.
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

log = logging.getLogger("shoal")


class Notice:
    """Tells its owner of the `SIGNALS`, which only start the grace period while a notice is open.

    Attributes:
        claim: A priority. Of several notices, only those with the highest report the signal.
    """

    def __init__(self) -> None:
        self.claim = 0.0
        self.pid = os.getpid()
        self.grace_seconds = environment.grace()
        self.signalled_at: float | None = None
        self.signal = signal.SIGTERM
        _handler.install(self)

    def close(self) -> None:
        _handler.notices.discard(self)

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
        previous = _handler.previous.get(self.signal)
        if self.signalled_at is not None and callable(previous):
            previous(self.signal, None)
        raise SystemExit(EXIT_CODE)


class _Handler:
    def __init__(self) -> None:
        self.notices: WeakSet[Notice] = WeakSet()
        self.previous: dict[int, Any] = {}

    def install(self, notice: Notice) -> None:
        self.notices.add(notice)
        try:
            for number in signals_to_put_off():
                if signal.getsignal(number) is not self:
                    self.previous[number] = signal.signal(number, self)
        except ValueError:
            log.warning("shoal: only a Checkpointer made on the main thread can save on SIGTERM.")

    def highest_claim(self) -> float:
        return max((notice.claim for notice in self.notices), default=0)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits its parent's notices, but will never save.
        notices = [each for each in self.notices if each.pid == os.getpid()]
        previous = self.previous[number]
        if notices:
            self._give(notices, signal.Signals(number))
        elif callable(previous):
            previous(number, frame)
        elif previous is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _give(self, notices: list[Notice], how: signal.Signals) -> None:
        if all(notice.signalled_at is None for notice in notices):
            _overlook_dead_workers()
            arguments = notices[0].grace_seconds, how
            threading.Thread(target=_expire, args=arguments, daemon=True).start()
        for notice in notices:
            if notice.signalled_at is None or how == signal.SIGTERM:
                notice.signal = how
            notice.signalled_at = notice.signalled_at or time.monotonic()


_handler = _Handler()


def signals_to_put_off() -> list[signal.Signals]:
    """SIGTERM; and SIGUSR1 unless the program has a use for it, which may be anything."""
    return [each for each in SIGNALS if each == signal.SIGTERM or not _has_foreign_handler(each)]


def _has_foreign_handler(number: int) -> bool:
    """Whether the program handles or ignores it: in Python, or in C as `faulthandler` does."""
    if (handler := signal.getsignal(number)) is not signal.SIG_DFL:
        return handler is not _handler
    handler_in_c = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )
    return handler_in_c(number) is not None


def _overlook_dead_workers() -> None:
    """The workers of a loader that Shoal was never given die of the same signal.

    torch's handler for SIGCHLD would raise at once, though this step has its batch already.
    """

    def quietly(number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):
            torchs(number, frame)

    if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
        torchs = handler
        signal.signal(signal.SIGCHLD, quietly)


def _expire(seconds: float, how: signal.Signals) -> None:
    time.sleep(seconds)
    log.error(
        "shoal: still running %g s after %s, so stopping now. Call `save` after every step, "
        "or allow more time with --grace or SHOAL_GRACE.",
        seconds,
        how.name,
    )
    os._exit(EXIT_CODE)
