"""Calling an fsspec driver: with a deadline, past its cache, and never echoing a credential."""

import errno
import os
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar, final
from urllib.parse import unquote

import fsspec

from shoal.base.errors import CheckpointError
from shoal.checkpoint.storage.location import ObjectStoreError

T = TypeVar("T")

_BRIEF_SECONDS = 3.0
_PASSWORD = re.compile(r"(?<=://)[^/:@]*:(?![0-9]+/)(.*)@")  # It may hold slashes, unlike a port.
_QUERY = re.compile(r"\?(.*=.*)")
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")
_SHORTEST_SECRET = 6  # Anything shorter would match ordinary words.


def without_credentials(url: str) -> str:
    return _QUERY.sub("", _PASSWORD.sub("", url))


@final
class Driver:
    """The file system behind a URL. Raises `ValueError` or `CheckpointError` if there is none.

    Attributes:
        root: The URL, as that file system spells it.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        shown, protocol = without_credentials(url), url.partition("://")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except ValueError:
            raise ValueError(
                f"{shown!r} is not a folder: fsspec has no driver for `{protocol}://`. Give a "
                "path, or a URL such as 's3://bucket/run'."
            ) from None
        except ImportError as error:
            raise CheckpointError(
                f"{shown} needs a driver that cannot be imported ({error.__cause__}). {error}."
            ) from None
        try:
            self.fs, self.root = self._run(lambda: fsspec.url_to_fs(url, skip_instance_cache=True))
        except OSError as error:
            raise CheckpointError(
                f"{shown} cannot be opened: {error}. Check the URL and the credentials."
            ) from None

    def call(self, request: Callable[[Any], T], *, briefly: bool = False) -> T:
        """`request(fs)`. Raises `FileNotFoundError`, `FileExistsError` or `ObjectStoreError`.

        Args:
            briefly: For tidying up, which is not worth a long wait.
        """

        def uncached() -> T:
            self.fs.invalidate_cache()  # A cached listing would hide other processes' writes.
            return request(self.fs)

        return self._run(uncached, briefly)

    def _run(self, work: Callable[[], T], briefly: bool = False) -> T:
        """On a thread that can be left behind, since drivers have no common way to time out."""
        results: list[T] = []
        failures: list[OSError] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                failures.append(self._translate(error))

        timeout = min(self._timeout, _BRIEF_SECONDS) if briefly else self._timeout
        thread = threading.Thread(target=run, name="shoal-object-store", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # The interpreter is exiting.
            raise self._translate(error) from None
        thread.join(timeout)
        if failures:
            raise failures.pop()  # Left there, it would keep its callers alive, and so the lease.
        if not results:
            raise ObjectStoreError(f"no answer within {timeout:g} s, half of SHOAL_TIMEOUT")
        return results[0]

    def _translate(self, error: Exception) -> OSError:
        """Each driver has errors of its own, and any of them may quote a credential."""
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object")
        if isinstance(error, FileExistsError):
            return FileExistsError(errno.EEXIST, "The object exists")
        return ObjectStoreError(self._redact(f"{type(error).__name__}: {error}"))

    def _redact(self, text: str) -> str:
        others = [v.strip() for name, v in os.environ.items() if _SECRET_VARIABLE.search(name)]
        if query := _QUERY.search(self._url):
            others += [query[1], *(pair.partition("=")[2] for pair in query[1].split("&"))]
        secrets = {each for each in others if len(each) >= _SHORTEST_SECRET}
        if password := _PASSWORD.search(self._url):  # A driver may take it for a path.
            secrets |= set(filter(None, password[1].split("/")))
        for secret in sorted(secrets | {*map(unquote, secrets)}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text.rstrip(".")
