"""Files that a launcher shares with its workers, out of reach of a full disk and of cleaners."""

import ctypes
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import final

_MFD_CLOEXEC = 1


@final
class MemoryFile:
    """An empty file in this process's memory. Until it is closed, children can open its `path`.

    Where the system would not let them, as on macOS, it is a temporary file.
    """

    def __init__(self) -> None:
        self._is_in_memory = False
        with suppress(OSError, AttributeError):
            if _children_can_open_descriptors():
                # Python has this call only if it was built for a recent C library.
                self._descriptor = ctypes.CDLL(None).memfd_create(b"shoal-launcher", _MFD_CLOEXEC)
                self._is_in_memory = self._descriptor >= 0
        if self._is_in_memory:
            self.path = Path("/proc/self/fd").resolve() / str(self._descriptor)
        else:
            self._descriptor, name = tempfile.mkstemp(prefix="shoal-")
            self.path = Path(name)

    def read(self) -> bytes:
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return file.read()

    def touch(self) -> None:
        os.utime(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
        if not self._is_in_memory:
            self.path.unlink(missing_ok=True)


def _children_can_open_descriptors() -> bool:
    """Linux hides those of a process that has changed its user, or has more privileges."""
    user, status = os.geteuid(), Path("/proc/self/status").read_bytes()
    is_privileged = user != 0 and not re.search(rb"^CapPrm:\s+0+$", status, re.MULTILINE)
    return os.stat("/proc/self/fd").st_uid == user and not is_privileged
