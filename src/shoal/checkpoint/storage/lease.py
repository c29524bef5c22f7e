"""One writer for each folder, on any disk or store.

A note in the folder names the holder, which writes it again every few seconds. A newcomer gives way
while the holder lives. On one host it asks the system. From elsewhere it watches the note, and so
needs no common clock. The holder reads the note before it begins a step and before it commits one,
so of two that have both taken the folder, one stops.

File locks would not do: stores have none, and some mounts grant the same one to every host.
"""

import errno
import json
import logging
import os
import secrets
import socket
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, final

import psutil

from shoal.base import codec, environment
from shoal.base.errors import FolderTakenError
from shoal.checkpoint.storage.location import Location

log = logging.getLogger("shoal")

NAME = ".lock"
RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0  # A holder that renews nothing for so long has gone.
PATIENCE_SECONDS = 1.0  # For a holder that has been killed and has yet to go, or a note in part.
_SKEW_SECONDS = 900.0  # No two clocks differ by more, so an older note need not be watched.
_RELEASE_SECONDS = 3.0
_MOST_BYTES = 1 << 16

Holder = dict[str, Any]  # What a note says.


def this_process() -> Holder:
    """What another process needs, to find out whether this one `is_running`."""
    try:  # Containers may share a host's name, and yet not see one another.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        system = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except (OSError, AttributeError):
        system = ""
    started = psutil.Process().create_time()
    return {"host": socket.gethostname(), "system": system, "pid": os.getpid(), "started": started}


def is_running(holder: Holder) -> bool | None:
    """None if that cannot be told from this host."""
    own = this_process()
    if any(holder.get(key, own[key]) != own[key] for key in ("host", "system")):
        return None
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return process.create_time() == holder["started"] or None  # Ids are used again.
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, LookupError, TypeError, ValueError, OverflowError):
        return None


@final
class Lease:
    """A process's hold on a folder. Its checkpointers share it, and it ends with the last one."""

    def __init__(self, folder: Location) -> None:
        run, generation = environment.launched_generation()
        self._path = folder / NAME
        job = {"folder": str(folder), "run": run, "generation": generation}
        self._note = {"token": secrets.token_hex(8)} | this_process() | job
        self._release: weakref.finalize[..., Lease] | None = None

    @staticmethod
    def of(folder: Location) -> "Lease":
        """This process's, which may have yet to be taken. A forked child has none."""
        key = os.getpid(), folder.resolve()
        return _leases.get(key) or _leases.setdefault(key, Lease(key[1]))

    def hold(self) -> None:
        """Take the folder, unless it is still held. Raises `FolderTakenError` or `OSError`."""
        try:
            if not self._await_turn():
                self._path.unlink()  # It may be a link, or another user's.
                _write(self._path, self._note)
        except OSError as error:  # With no room, the save itself fails, and says so.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
        if self._release is None:
            stop = threading.Event()
            arguments = self._path, self._note, stop
            thread = threading.Thread(target=_keep, args=arguments, name="shoal-lease", daemon=True)
            with suppress(RuntimeError):  # The interpreter is exiting.
                thread.start()
                self._release = weakref.finalize(self, _release, thread, stop)

    def _await_turn(self) -> bool:
        """Return once no other job holds the folder: whether the note there is this one's."""
        start, first, has_told = time.monotonic(), None, False
        while (holder := _read(self._path)) is not None:
            if _is_same(holder, self._note):
                return True
            waited, first = time.monotonic() - start, first or holder
            lives = self._lives(holder, holder != first, waited)
            if lives is False:
                break
            named = holder or first  # A note is empty for a moment while it is renewed.
            who = f"process {named.get('pid', '?')} on {named.get('host', 'an unknown host')}"
            if lives and waited >= PATIENCE_SECONDS:
                raise FolderTakenError(
                    f"Another job ({who}) is saving to {self._path.parent}, so this one may not. "
                    "Give each job a folder of its own, or wait for that one to end. If you know "
                    f"that it has ended, delete {self._path}."
                )
            if waited >= PATIENCE_SECONDS and not has_told:
                has_told = True
                log.warning("shoal: waiting up to %g s to see if %s lives.", EXPIRY_SECONDS, who)
            time.sleep(0.05 if waited < PATIENCE_SECONDS else RENEWAL_SECONDS / 10)
        return False

    def _lives(self, holder: Holder, has_renewed: bool, waited: float) -> bool | None:
        """None if it is too early to tell."""
        own = self._note
        if not holder and not has_renewed:
            return None if waited < PATIENCE_SECONDS else False
        # Our own launcher has given up on it. If it wakes up, its next write is refused.
        is_replaced = holder.get("run") == own["run"] and self._release is None
        if own["run"] and is_replaced and holder.get("generation") != own["generation"]:
            return False
        runs = is_running(holder)
        if runs is False or (runs and holder["pid"] == own["pid"]):
            return False
        if runs and holder.get("folder") == own["folder"]:  # Or it was copied with its folder.
            return True
        renewed = holder.get("renewed")
        # Earlier releases renew nothing, so their silence says nothing.
        if has_renewed or not isinstance(renewed, float):
            return True
        return False if waited > EXPIRY_SECONDS or time.time() - renewed > _SKEW_SECONDS else None


_leases = weakref.WeakValueDictionary[tuple[int, Location], Lease]()


def release_all() -> None:
    for lease in list(_leases.values()):
        if lease._release is not None:
            lease._release()


def _keep(path: Location, note: Holder, stop: threading.Event) -> None:
    """Renew the note until `stop`, and then delete it; but never another job's."""
    is_last = False
    while not is_last:
        is_last = stop.wait(RENEWAL_SECONDS)
        with suppress(OSError):  # The next save reports a folder that fails.
            holder = _read(path)
            # A renewal that failed may have left it empty.
            if (holder == {} and not path.is_link()) or _is_same(holder, note):
                path.unlink() if is_last else _write(path, note)


def _release(thread: threading.Thread, stop: threading.Event) -> None:
    if thread.is_alive():  # It is not in a forked child, such as a loader's worker.
        stop.set()
        if thread is not threading.current_thread():  # Garbage is collected on any thread.
            thread.join(_RELEASE_SECONDS)


def _read(path: Location) -> Holder | None:
    """Empty if it is half written, or no note at all."""
    try:
        return dict(codec.parse(path.read_bytes(_MOST_BYTES)))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _write(path: Location, note: Holder) -> None:
    path.write_bytes(json.dumps(note | {"renewed": time.time()}).encode())


def _is_same(holder: Holder | None, note: Holder) -> bool:
    return holder is not None and holder.get("token") == note["token"]
