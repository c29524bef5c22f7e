"""One writer for each folder on an object store, where no lock ends with its process.

A note in the folder names the holder. A newcomer gives way only to one that it can see is alive,
which means on its own host. Otherwise it takes over, so a job that was killed never locks out its
restart; and a holder that is still alive finds out before it commits another step, and stops.
"""

import json
import logging
import os
import socket
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, final

import psutil

from shoal.base.errors import FolderTakenError
from shoal.checkpoint import lock

if TYPE_CHECKING:
    from shoal.checkpoint.object_store import ObjectPath

log = logging.getLogger("shoal")


@final
class Lease:
    """A `Lock` for an object store."""

    def __init__(self, folder: "ObjectPath") -> None:
        self.newest: int | None = None
        self._path = folder / lock.NAME
        self._note = lock.this_process() | {"started": psutil.Process().create_time()}
        self._release: weakref.finalize[..., Lease] | None = None

    @staticmethod
    def of(folder: "ObjectPath") -> "Lease":
        return _leases.setdefault(folder, Lease(folder))

    def hold(self) -> None:
        deadline = time.monotonic() + lock.PATIENCE_SECONDS
        while (holder := _holder(self._path)) != self._note:
            if not self._gives_way_to(holder):
                self._take_from(holder)
                break
            if time.monotonic() > deadline:
                raise FolderTakenError(
                    f"Another job ({lock.describe(holder)}) is saving to {self._path.parent}, so "
                    "this one may not. Give each job a folder of its own, or wait for that one to "
                    "end."
                )
            time.sleep(0.1)
        if self._release is None:
            self._release = weakref.finalize(self, _release, self._path, self._note)

    def _gives_way_to(self, holder: dict[str, Any]) -> bool:
        if self._release is not None:  # It was ours, so they came later.
            return bool(holder) and (not _is_here(holder) or _is_running_here(holder))
        return _is_running_here(holder) and not lock.is_earlier_generation(holder)

    def _take_from(self, holder: dict[str, Any]) -> None:
        self._path.write_bytes(json.dumps(self._note).encode())
        if holder and not _is_here(holder) and not lock.is_earlier_generation(holder):
            log.warning(
                "shoal: taking over %s from %s. If that job still runs, its next save will fail.",
                self._path.parent,
                lock.describe(holder),
            )


_leases: "weakref.WeakValueDictionary[ObjectPath, Lease]" = weakref.WeakValueDictionary()


def other_writer(folder: "ObjectPath") -> str | None:
    with suppress(OSError):
        holder = _holder(folder / lock.NAME)
        if _is_running_here(holder) and not lock.is_earlier_generation(holder):
            return lock.describe(holder)
    return None


def release_all() -> None:
    for lease in list(_leases.values()):
        if lease._release is not None:
            lease._release()


def _holder(path: "ObjectPath") -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _is_here(holder: dict[str, Any]) -> bool:
    return holder.get("host") == socket.gethostname()


def _is_running_here(holder: dict[str, Any]) -> bool:
    """Whether it is another process of this host, and not one that has been given the same id."""
    with suppress(psutil.Error, LookupError, TypeError, ValueError):
        if _is_here(holder) and holder["pid"] != os.getpid():
            process = psutil.Process(holder["pid"])
            is_same: bool = process.create_time() == holder["started"]
            return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _release(path: "ObjectPath", note: dict[str, Any]) -> None:
    def delete(fs: Any) -> None:
        if json.loads(fs.cat_file(path.key)) == note:
            fs.rm_file(path.key)

    if note["pid"] == os.getpid():  # A loader's worker is forked with a copy of the lease.
        with suppress(OSError):
            path.driver.call(delete, briefly=True)
