"""How a worker tells `shoal run` that its standard output repeats the chief's from here on.

The message is a marker in the output itself, so it cannot overtake the lines that came before it.
"""

import os
import sys
from contextlib import suppress

from shoal.base import environment

MARKER = b"\0shoal: the rest repeats the chief's output\0"
_STDOUT = 1


def identify(descriptor: int) -> str:
    """A name for the pipe or file behind a descriptor, which is the same in every process."""
    status = os.fstat(descriptor)
    return f"{status.st_dev}:{status.st_ino}"


def announce() -> None:
    """Write the marker, if standard output is the very pipe that a launcher watches for it.

    So it reaches no other launcher, nor a file to which the script has redirected its output.
    """
    with suppress(OSError, ValueError):  # The script may have closed its output.
        if identify(_STDOUT) == environment.watched_pipe():
            for stream in filter(None, (sys.stdout, sys.__stdout__)):
                getattr(stream, "flush", lambda: None)()
            os.write(_STDOUT, MARKER + b"\n")
