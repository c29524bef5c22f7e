"""The launcher's side of the chief's debugger: passing on what is typed at its prompt."""

import os
import select
import sys
from contextlib import suppress

from shoal.launcher.workers.worker_debugger import END_OF_INPUT


def has_terminal() -> bool:
    """Whether someone can type here, and would see a prompt."""
    return os.isatty(0) and sys.stdout is sys.__stdout__


class Keyboard:
    """The terminal is read only while the debugger asks, so a background job is never stopped."""

    def __init__(self) -> None:
        self.workers_end, self._own_end = os.pipe()
        self.is_asked = False

    def answer(self, output: int) -> None:
        """If the debugger has asked, send it a line. Return early if `output` can be read."""
        if not self.is_asked:
            return
        line = b""
        with suppress(OSError):  # The terminal has hung up.
            if 0 not in select.select([0, output], [], [])[0]:
                return
            line = os.read(0, 1 << 16)
        self.is_asked = False
        with suppress(BrokenPipeError):
            os.write(self._own_end, line.removesuffix(b"\n") + b"\n" if line else END_OF_INPUT)

    def close(self) -> None:
        self.is_asked = False
        os.close(self._own_end)
