"""Checkpoints at an fsspec URL."""

import errno
import posixpath
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, final

from fsspec.spec import AbstractBufferedFile

from shoal.base.errors import CheckpointError
from shoal.checkpoint.storage.driver import Driver, T, without_credentials
from shoal.checkpoint.storage.location import Location, ObjectStoreError, Write

_BLOCK_BYTES = 32 << 20  # What one request moves, so that no deadline depends on the model.
_BLOCKS_AT_ONCE = 8  # Of a download. A cloud's store limits the speed of each connection.
# These drivers return once the server has made a copy. Azure's returns when it has begun.
_FINISH_COPIES = {"s3", "s3a", "gs", "gcs", "memory"}


@final
@dataclass(frozen=True)
class ObjectPath(Location):
    """No path is ever given to a call that would expand `*` or `[` in it, as `rm` and `copy` do."""

    url: str
    key: str = field(compare=False, repr=False)  # The driver's spelling.
    driver: Driver = field(compare=False, repr=False)
    is_remote = True

    @classmethod
    def of(cls, url: str, timeout: float) -> "ObjectPath":
        driver = Driver(url, timeout)
        protocol, _, rest = without_credentials(url).partition("://")
        return cls(f"{protocol}://{rest.rstrip('/')}", driver.root.rstrip("/"), driver)

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(self.url.rpartition("/")[0], posixpath.dirname(self.key), self.driver)

    def __truediv__(self, name: str) -> "ObjectPath":
        return ObjectPath(f"{self.url}/{name}", f"{self.key}/{name}", self.driver)

    def identity(self) -> str:
        info = self._call("info")  # Unlike `exists`, it does not take a failure for absence.
        return repr(sorted((key, str(value)) for key, value in info.items() if key != "atime"))

    def entries(self) -> Iterator[tuple[str, bool]]:
        try:
            listed = self._call("ls", detail=True)
        except FileNotFoundError:
            self._require_bucket()
            return
        for entry in listed:
            key = entry["name"].rstrip("/")
            if key.lstrip("/") != self.key.lstrip("/"):  # Consoles make an object for a folder.
                yield posixpath.basename(key), entry["type"] != "directory"

    def size(self) -> int:
        return int(self._call("info")["size"])

    def _read_all(self) -> bytes:
        return bytes(self._call("cat_file"))

    def open(self) -> BinaryIO:
        size = self.size()
        with ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                starts = range(0, size, _BLOCK_BYTES)
                for first in range(0, len(starts), _BLOCKS_AT_ONCE):
                    file.writelines(self._blocks(starts[first : first + _BLOCKS_AT_ONCE], size))
                file.seek(0)
            except (FileNotFoundError, ObjectStoreError):
                raise
            except OSError as error:
                raise ObjectStoreError(
                    f"{self.name} could not be downloaded to {tempfile.gettempdir()} ({error}). "
                    "Set TMPDIR to a folder with room for one checkpoint"
                ) from None
            on_failure.pop_all()
        return file

    def _blocks(self, starts: range, size: int) -> list[bytes]:
        """The drivers of cloud stores ask for them all at once, and others in turn."""
        ends = [min(size, start + _BLOCK_BYTES) for start in starts]

        def fetch(fs: Any) -> list[bytes]:
            blocks: list[bytes] = fs.cat_ranges([self.key] * len(ends), list(starts), ends)
            for block in blocks:
                if isinstance(block, Exception):
                    raise block
            return blocks

        return self._request(fetch)

    def make_folder(self) -> None:
        if self._has_folders:
            self._call("makedirs", exist_ok=True)
        elif not self.exists():
            self._require_bucket()  # Some servers would make it, under a misspelt name.
            (self / ".keep").write_bytes(b"")

    def make_room(self) -> None:
        if self._has_folders:
            self.make_folder()

    def claim(self) -> bool:
        # Servers have many ways to say that it exists, or that they have no conditional create.
        with suppress(FileExistsError, ObjectStoreError):
            self._call("pipe_file", token := secrets.token_bytes(8), mode="create")
        try:
            return self._read_all() == token
        except FileNotFoundError:
            return True

    def write_bytes(self, data: bytes) -> None:
        self._call("pipe_file", data)

    @contextmanager
    def create(self) -> Iterator[Write]:
        def send(block: bytes) -> None:
            self.driver.call(lambda _: file.write(block))

        def write(data: bytes | memoryview) -> None:
            for start in range(0, len(data), _BLOCK_BYTES):
                # A copy, because a call that has timed out may outlive the tensor.
                send(bytes(data[start : start + _BLOCK_BYTES]))

        file = self._call("open", "wb")
        try:
            yield write
        except BaseException:
            if isinstance(file, AbstractBufferedFile):
                file.closed = True  # Or the garbage collector would publish what there is of it.
                with suppress(OSError):
                    self.driver.call(lambda _: file.discard(), briefly=True)
            raise
        self.driver.call(lambda _: file.close())

    def flush(self) -> None:
        """A store has already done so when it acknowledges a write."""

    def copy_to(self, target: "ObjectPath") -> None:
        if self.url.partition("://")[0] in _FINISH_COPIES:
            with suppress(ObjectStoreError):  # Not every server can do it.
                self._call("cp_file", target.key)
                return
        super().copy_to(target)

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file")

    def delete(self) -> None:
        entries = list(self.entries())
        for name, is_file in entries:
            (self / name).unlink() if is_file else (self / name).delete()
        with suppress(FileNotFoundError):
            if self._call("info")["type"] != "directory":
                return self.unlink()
            # It outlives its files, also in a hierarchical bucket. Or another process wrote there.
            with suppress(FileExistsError, ObjectStoreError):
                self._call("rmdir")
                if not self._has_folders:
                    self.unlink()  # Azure's folders are objects, which its `rmdir` leaves.

    @property
    def _has_folders(self) -> bool:
        """As SFTP has. Otherwise a key starts with its bucket, and no folder has to be made."""
        return bool(self.driver.fs.root_marker) or self.key.startswith("/")

    def _require_bucket(self) -> None:
        """Drivers report a missing bucket just as they do an empty folder."""
        if self._has_folders:
            return
        bucket = self.key.partition("/")[0]

        def look(fs: Any) -> None:
            try:
                fs.info(bucket)
            except FileNotFoundError:
                fs.ls(bucket)  # gcsfs says so of an empty one too, if it may only list that.
            except Exception as error:
                if not _is_forbidden(error):  # A user's rights may be for one prefix only.
                    raise

        try:
            self.driver.call(look)
        except FileNotFoundError:
            raise CheckpointError(
                f"The bucket of {self} does not exist. Check its name and the store's address, or "
                "make it: Shoal makes no buckets."
            ) from None

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        return self._request(lambda fs: getattr(fs, method)(self.key, *args, **options))

    def _request(self, request: Callable[[Any], T]) -> T:
        try:
            return self.driver.call(request)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, error.strerror, self.url) from None


def _is_forbidden(error: Exception) -> bool:
    """HTTP's 403, as s3fs, gcsfs and adlfs raise it."""
    return (
        isinstance(error, PermissionError)
        or str(error).startswith("Forbidden")
        or getattr(error, "status_code", None) == 403
    )
