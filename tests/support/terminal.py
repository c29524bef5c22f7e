"""Running a command on a pseudo-terminal, and reading what a user would see there."""

import os
import pty
import re
import select
import subprocess
import termios
from contextlib import contextmanager, suppress

from tests.support.harness import DEADLINE, command


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self.written = b""

    @property
    def lines(self):
        """The screen, after carriage returns and erasures."""
        text = re.sub(r"\x1b\[\?7[hl]", "", self.written.decode(errors="replace"))
        shown = []
        for line in text.removesuffix("\n").split("\n"):
            shown.append("")
            for part in line.rpartition("\r\x1b[K")[2].split("\r"):
                shown[-1] = part + shown[-1][len(part) :]
        return shown

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read_until(self, is_done):
        while not is_done(self.lines):
            assert self._read(), self.lines

    def read_to_end(self):
        while self._read():
            pass
        return self.lines

    def _read(self):
        assert select.select([self._descriptor], [], [], DEADLINE)[0], self.lines
        chunk = b""
        with suppress(OSError):  # How Linux says that the other side has closed.
            chunk = os.read(self._descriptor, 1 << 16)
        self.written += chunk
        return chunk


@contextmanager
def on_terminal(*words, columns=100):
    """Run `python -m words...`, which must succeed."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    process = subprocess.Popen(command(*words), stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        yield Terminal(ours)
        assert process.wait(DEADLINE) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
