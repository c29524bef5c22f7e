"""Checkpoints on a mounted file system, which may lack `rename`, `chmod` or `fsync`."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, final

from shoal.base.errors import CheckpointError
from shoal.checkpoint.storage.location import Location, Write

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


@final
@dataclass(frozen=True)
class DiskPath(Location):
    path: Path
    is_remote = False

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "DiskPath":
        return DiskPath(self.path.parent)

    def __truediv__(self, name: str) -> "DiskPath":
        return DiskPath(self.path / name)

    def resolve(self) -> "DiskPath":
        return DiskPath(self.path.resolve())

    def is_link(self) -> bool:
        return self.path.is_symlink()

    def identity(self) -> str:
        status = self.path.stat()
        return f"{status.st_ino} {status.st_ctime_ns}"

    def entries(self) -> Iterator[tuple[str, bool]]:
        try:
            entries = os.scandir(self.path)
        except FileNotFoundError:
            self._require_no_dangling_link()
            return
        with entries:
            yield from ((entry.name, entry.is_file(follow_symlinks=False)) for entry in entries)

    def size(self) -> int:
        status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device might never end.
            raise OSError(f"{self.name} is not a plain file")
        return status.st_size

    def _read_all(self) -> bytes:
        return self.path.read_bytes()

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def make_folder(self) -> None:
        self._require_no_dangling_link()
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for each in missing:
            DiskPath(each.parent).flush()

    def claim(self) -> bool:
        try:
            self.path.mkdir()
        except FileExistsError:
            return False
        return True

    def write_bytes(self, data: bytes) -> None:
        self.path.write_bytes(data)

    @contextmanager
    def create(self) -> Iterator[Write]:
        with self.path.open("wb") as file:
            yield file.write

    def flush(self) -> None:
        # Windows cannot open a folder, and flushes only a file that is open for writing.
        is_folder = self.path.is_dir()
        if sys.platform == "win32" and is_folder:
            return
        descriptor = os.open(self.path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:  # Mounts have many ways to say that they flush no folders.
            if error.errno == errno.EIO or not (is_folder or error.errno in _UNSUPPORTED):
                raise
        finally:
            os.close(descriptor)

    def rename(self, target: "DiskPath") -> bool:
        try:
            self.path.rename(target.path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
        return True

    def unlink(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self.path.unlink()

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            self.path.unlink()  # It was a file, or a link.

    def _require_no_dangling_link(self) -> None:
        for each in (self.path, *self.path.parents):
            if os.path.islink(each) and not os.path.exists(each):
                raise CheckpointError(
                    f"{each} is a link to {each.readlink()}, which does not exist. Mount that "
                    "disk or mend the link; or, to start afresh, make the folder that it names."
                )
