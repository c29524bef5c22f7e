"""Files that a launcher shares with its workers, out of reach of a full disk and of cleaners."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.groups.regions import create_memfd


@contextmanager
def memory_file() -> Iterator[Path]:
    """The path of an empty file in this process's memory, which its children can open too.

    Where the system would not let them, as on macOS, it is a temporary file.
    """
    descriptor = -1
    with suppress(OSError, AttributeError):
        if _children_can_open_descriptors():
            descriptor = create_memfd("shoal-launcher")
    if descriptor >= 0:
        with open(descriptor, "rb"):
            yield Path("/proc/self/fd").resolve() / str(descriptor)
    else:
        with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
            (path := Path(folder, "file")).touch()
            yield path


def _children_can_open_descriptors() -> bool:
    """Linux hides those of a process that has changed its user, or has more privileges."""
    user, status = os.geteuid(), Path("/proc/self/status").read_bytes()
    is_privileged = user != 0 and not re.search(rb"^CapPrm:\s+0+$", status, re.MULTILINE)
    return os.stat("/proc/self/fd").st_uid == user and not is_privileged
