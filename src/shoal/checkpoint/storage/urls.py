"""From the folder that a user gives to where that is."""

import os
import re
from pathlib import Path

import fsspec

from shoal.checkpoint.storage.disk import DiskPath
from shoal.checkpoint.storage.driver import without_credentials
from shoal.checkpoint.storage.location import Location
from shoal.checkpoint.storage.object_store import ObjectPath

_ON_DISK = re.compile(r"^(file|local)://(localhost(?=/))?")
_FLATTENED_URL = re.compile(r"(\w{2,}):/")


def locate(folder: str | os.PathLike[str], timeout: float) -> Location:
    """Raises `ValueError` if it is no folder, or `CheckpointError` for its driver."""
    text = _ON_DISK.sub("", os.fspath(folder))
    # With half of the job's patience, those who wait for this process are told the cause.
    return _in_store(text, timeout / 2) if "://" in text else _on_disk(text)


def _on_disk(text: str) -> DiskPath:
    path = Path(text).expanduser().absolute()
    if not text or path.is_file():
        raise ValueError(f"{text!r} is not a folder. Give one such as 'checkpoints', or a URL.")
    url = _FLATTENED_URL.match(text)
    if url and url[1] in fsspec.available_protocols() and not path.exists():
        raise ValueError(
            f"The folder begins with '{url[0]}', which is what `Path` makes of a URL. Give the URL "
            f"as a string: '{url[1]}://...'."
        )
    return DiskPath(path)


def _in_store(url: str, timeout: float) -> ObjectPath:
    protocol, _, rest = url.partition("://")
    if "::" in protocol or "://" in without_credentials(url).partition("://")[2]:
        raise ValueError(
            "The folder is a chain of URLs, and a cache or an archive would hide what other "
            "processes write. Give the store's own URL, such as 's3://bucket/run'."
        )
    if not rest.strip("/"):
        raise ValueError(f"{url!r} is not a folder. Give one such as '{protocol}://bucket/run'.")
    return ObjectPath.of(url, timeout)
