"""Dropping a worker's standard output once it repeats the chief's."""

import os
import sys
from contextlib import suppress

from shoal.base import environment

_STDOUT = 1


def identify(descriptor: int) -> str:
    """A name for the pipe or file behind a descriptor, which is the same in every process."""
    status = os.fstat(descriptor)
    return f"{status.st_dev}:{status.st_ino}"


def announce() -> None:
    """Drop it from here on, if it goes to the very pipe that `shoal run` has named for that."""
    with suppress(OSError, ValueError):  # The script may have closed its output.
        if identify(_STDOUT) == environment.watched_pipe():
            for stream in filter(None, (sys.stdout, sys.__stdout__)):
                getattr(stream, "flush", lambda: None)()
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), _STDOUT)
