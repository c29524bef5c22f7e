"""One writer for each folder of checkpoints on a disk.

The lock is the kernel's, so it ends with its process, however that ends. It is on a file and not on
the folder itself, because only a file's lock reaches other hosts of a network file system.
"""

import json
import os
import socket
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, final

from shoal.base import environment
from shoal.base.errors import FolderTakenError, warn

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

NAME = ".lock"
PATIENCE_SECONDS = 1.0  # For a holder that has been killed, and has yet to go.
_LOCKED_BYTE = 1 << 20  # Windows lets nobody read a locked byte, so it lies past the holder's note.


@final
class FolderLock:
    """A `Lock` for a disk."""

    def __init__(self, folder: Path) -> None:
        self.newest: int | None = None
        self._path = folder / NAME
        self._file: BinaryIO | None = None
        self._release: weakref.finalize[..., FolderLock] | None = None

    @staticmethod
    def of(folder: Path) -> "FolderLock":
        return _locks.setdefault(folder.resolve(), FolderLock(folder.resolve()))

    def hold(self) -> None:
        if self._file is not None and _is_at(self._file, self._path):
            return
        is_first_time = self._file is None
        self._let_go()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._try_to_take():
            holder = _holder(self._path)
            if time.monotonic() > deadline:
                raise FolderTakenError(
                    f"Another job ({describe(holder)}) is saving to {self._path.parent}, so this "
                    "one may not. Give each job a folder of its own, or wait for that one to end. "
                    f"If its host has gone down, delete {self._path}."
                )
            if is_first_time and is_earlier_generation(holder):
                self._path.unlink(missing_ok=True)  # If it wakes up, its next write is refused.
            else:
                time.sleep(0.05)

    def _try_to_take(self) -> bool:
        file, is_first_time = _open(self._path), self._file is None
        unsupported = None
        try:
            _lock(file, shared=False)
        except BlockingIOError:
            file.close()
            return False
        except OSError as error:
            unsupported = error.strerror or repr(error)
        if not _is_at(file, self._path):  # Its holder has just left, and deleted it.
            file.close()
            return False
        self._file, self._release = file, weakref.finalize(self, _release, file, self._path)
        with suppress(OSError):  # The note only improves another job's error.
            file.truncate(0)
            file.write(json.dumps(this_process()).encode())
        if unsupported and is_first_time:
            warn(
                f"{self._path.parent} cannot be locked ({unsupported}), so a second job "
                "that saves there is noticed only once it has written. Give each job a folder of "
                "its own, or mount the file system with locks."
            )
        return True

    def _let_go(self) -> None:
        """Close the file, but leave it there: it is not, or no longer, this process's."""
        if self._file is not None and self._release is not None:
            self._release.detach()
            self._file.close()
            self._release = None


_locks = weakref.WeakValueDictionary[Path, FolderLock]()


def other_writer(folder: Path) -> str | None:
    if folder.resolve() in _locks or not is_in_use(folder / NAME):
        return None
    holder = _holder(folder / NAME)
    return None if is_earlier_generation(holder) else describe(holder)


def mark_in_use(file: BinaryIO) -> None:
    """Show other processes, if the file system can, that this one has it open and is alive."""
    with suppress(OSError):
        _lock(file, shared=False)


def is_in_use(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            _lock(file, shared=True)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _open(path: Path) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)

    try:
        return open(path, "a+b", buffering=0, opener=opener)
    except PermissionError:
        if not path.exists():
            raise
        return path.open("rb")  # Another user's job left it, in a folder that both may write to.


def _lock(file: BinaryIO, shared: bool) -> None:
    """Raises `BlockingIOError` if another process has it. Windows has no shared locks."""
    if sys.platform == "win32":
        file.seek(_LOCKED_BYTE)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(*error.args) from None
        file.seek(0)
    else:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return not file.closed and os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _release(file: BinaryIO, path: Path) -> None:
    with suppress(OSError), file:
        if _is_at(file, path):
            path.unlink()


def this_process() -> dict[str, Any]:
    run, generation = environment.launched_generation()
    return {"host": socket.gethostname(), "pid": os.getpid(), "run": run, "generation": generation}


def _holder(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def describe(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid', '?')} on {holder.get('host', 'an unknown host')}"


def is_earlier_generation(holder: dict[str, Any]) -> bool:
    """Whether our own launcher has given up on it. A host that froze still holds its locks."""
    run, generation = environment.launched_generation()
    return bool(run) and holder.get("run") == run and holder.get("generation") != generation


def _forget_in_child() -> None:
    """A forked child shares its parent's locks, and a loader's worker may outlive the job."""
    for lock in list(_locks.values()):
        lock._let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
