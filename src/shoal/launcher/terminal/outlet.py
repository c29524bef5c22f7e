"""Writing to the launcher's own output, whose reader may be slow or may have stopped.

A blocked write cannot be taken back, so only a thread that nobody needs ever makes one.
"""

import os
import select
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import TextIO

_ROOM = 1 << 16  # Characters that may wait to be written before the workers are held up.
_LONGEST_BACKLOG = 1 << 24  # Text that cannot be held up is dropped beyond this.


class Outlet:
    """The text on its way to one pipe, file or terminal, in order."""

    def __init__(self) -> None:
        self._backlog: deque[tuple[TextIO, str]] = deque()
        self._length = 0
        self._changed = threading.Condition()

    def put(self, stream: TextIO, text: str) -> None:
        """Never waits."""
        with self._changed:
            if not text or self._length > _LONGEST_BACKLOG:
                return
            self._backlog.append((stream, text))
            self._length += len(text)
            if len(self._backlog) == 1:
                threading.Thread(target=self._write_all, name="shoal-outlet", daemon=True).start()

    def await_room(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._length < _ROOM, seconds)

    def await_empty(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._backlog, seconds)

    def _write_all(self) -> None:
        while True:
            stream, text = self._backlog[0]
            with suppress(Exception):  # A reader that went away must not hold up the job.
                _write(stream, text)
            with self._changed:
                self._backlog.popleft()
                self._length -= len(text)
                self._changed.notify_all()
                if not self._backlog:
                    return


_outlets: dict[object, Outlet] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_outlets.clear)  # Their threads stay behind.


def outlet_of(stream: TextIO) -> Outlet:
    """Streams that lead to one place share an outlet, which keeps their lines whole."""
    try:
        status = os.fstat(stream.fileno())
        place: object = status.st_dev, status.st_ino
    except (AttributeError, OSError, ValueError):
        place = None
    return _outlets.setdefault(place, Outlet())


def _write(stream: TextIO, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = text.encode(encoding, "replace")
    if stream not in (sys.__stdout__, sys.__stderr__):
        stream.write(data.decode(encoding))
        stream.flush()
        return
    # Past the stream's buffer: Python cannot exit while a blocked thread holds that buffer's lock.
    stream.flush()
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [])
