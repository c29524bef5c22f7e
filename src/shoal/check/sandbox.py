"""A view of the machine's files in which a script may do anything, and nothing lasts.

In a mount namespace of its own, a process first makes every real mount read-only, so whatever the
rest of this module misses cannot be written. It then moves into a new root that has the same
paths, where each folder is an overlay: reads reach the real files, and changes go to a scratch
folder. Its children inherit that view, whatever language they are written in.
"""

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import Any

from shoal.check import mounts

# These stay read-only. Devices and sockets work there, which they would not through an overlay.
_SYSTEM = frozenset(map(Path, ["/dev", "/etc", "/run", "/snap", "/sys", "/usr", "/var/lib"]))
_COPIED_BYTES = 1 << 28  # The most that is copied up front for one folder.
_SEARCHED_ENTRIES = 10_000  # Of the working folder, for files that have another owner or group.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Where a sandbox's changes go. Hold it outside the sandbox."""
    scratch = Path(mkdtemp(prefix="shoal-check-")).resolve()
    try:
        yield scratch
    finally:
        for parent, names, _ in os.walk(scratch):
            for folder in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not folder.is_symlink():  # That could lead to one of the user's.
                        folder.chmod(0o700)  # An overlay leaves folders that nobody may open.
        shutil.rmtree(scratch, ignore_errors=True)


def enter_sandbox(scratch: Path, kept: Path) -> None:
    """From now on, this process and its children can change no real file outside `kept`.

    The process must have one thread. Raises `OSError` where the system does not allow this.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has mount namespaces")
    here, kept = Path.cwd(), kept.resolve()
    usual = (here, os.path.expanduser("~"), gettempdir())
    places = sorted({Path(each).resolve() for each in usual if os.path.isdir(each)})
    foreign = _foreign_paths(places, here)
    is_unprivileged = mounts.enter_namespace()
    points = mounts.mount_points()
    mounts.make_all_read_only()
    mounts.bind(scratch, scratch, is_writable=True)
    if not _holds_overlays(scratch):  # As NFS and a container's own overlay do not.
        mounts.mount_memory(scratch)
        _try_overlay(scratch)

    view = _View(scratch, points, foreign if is_unprivileged else [])
    view.rebuild(Path("/"))
    mounts.bind(Path("/proc"), view.of(Path("/proc")), is_writable=True)
    if (shared_memory := Path("/dev/shm").resolve()).is_dir():
        mounts.mount_memory(view.of(shared_memory))
        view.rebuild(shared_memory)
    for place in places:
        if os.statvfs(view.of(place)).f_flag & os.ST_RDONLY:  # Such as /usr/src/app.
            view.cover(place)
    mounts.bind(kept, view.of(kept), is_writable=True)
    mounts.mount_memory(view.of(scratch))  # An overlay cannot show its own changes' folder.
    os.chroot(view.of(Path("/")))
    os.chdir(here)


def move_across_overlays(rename: Callable[..., None], src: Any, dst: Any, **at: Any) -> None:
    """Around `os.rename`, which moves nothing between overlays, and no folder of real files."""
    try:
        rename(src, dst, **at)
    except OSError as error:
        if error.errno != errno.EXDEV or at:
            raise
        staging = mkdtemp(dir=os.path.dirname(os.fsdecode(dst).rstrip("/")) or ".")
        copy = os.path.join(staging, "copy")
        is_folder = os.path.isdir(src) and not os.path.islink(src)
        try:
            if is_folder:
                shutil.copytree(src, copy, symlinks=True)
            else:
                shutil.copy2(src, copy, follow_symlinks=False)
            rename(copy, dst)
        finally:
            shutil.rmtree(staging)
        shutil.rmtree(src) if is_folder else os.unlink(src)


class _View:
    """The new root, while it is being built. Methods take real paths."""

    def __init__(self, scratch: Path, mount_points: set[Path], foreign: list[Path]) -> None:
        self._scratch = scratch
        self._root = Path(mkdtemp(dir=scratch))
        self._foreign = foreign
        # An overlay would hide the mounts inside these, so each of their entries gets its own.
        self._divided = {parent for path in mount_points | _SYSTEM for parent in path.parents}

    def of(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def cover(self, folder: Path) -> None:
        """Show a folder in the view: writable if possible, and otherwise read-only."""
        layer = Path(mkdtemp(dir=self._scratch))
        (upper := layer / "upper").mkdir()
        try:
            if folder in self._divided:
                mounts.bind(upper, self.of(folder))
                self.rebuild(folder)
            else:
                self._copy_foreign(folder, upper)
                shutil.copymode(folder, upper)
                upper.chmod(upper.stat().st_mode | 0o700)
                mounts.mount_overlay(folder, upper, Path(mkdtemp(dir=layer)), self.of(folder))
        except OSError:
            mounts.bind(folder, self.of(folder))

    def rebuild(self, folder: Path) -> None:
        """Fill the view's empty `folder`, entry by entry. Files beyond a budget are read-only."""
        room = _COPIED_BYTES
        for path in sorted(folder.iterdir()):
            shown = self.of(path)
            with suppress(OSError):  # It has just gone, or the user cannot open it either.
                if path.is_symlink():
                    shown.symlink_to(path.readlink())
                elif path.is_dir():
                    shown.mkdir()
                    if path in _SYSTEM:
                        mounts.bind(path, shown)
                    elif path != Path("/proc"):
                        self.cover(path)
                elif (size := _size_if_readable(path)) <= room:
                    shutil.copy2(path, shown)
                    room -= int(size)
                else:
                    shown.touch()
                    mounts.bind(path, shown)

    def _copy_foreign(self, folder: Path, upper: Path) -> None:
        """An overlay copies what is about to change, but not if its owner or group is unknown."""
        room = _COPIED_BYTES
        for path in (each for each in self._foreign if folder in each.parents):
            copy = upper / path.relative_to(folder)
            with suppress(OSError):
                if path.is_dir():
                    copy.mkdir(parents=True, exist_ok=True)
                elif (size := _size_if_readable(path)) <= room:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, copy)
                    room -= int(size)


def _size_if_readable(path: Path) -> float:
    return path.stat().st_size if path.is_file() and os.access(path, os.R_OK) else float("inf")


def _foreign_paths(places: list[Path], here: Path) -> list[Path]:
    """What a script is likely to write in or to, but has another owner or group than it."""
    above = [path for place in places for path in (place, *place.parents)]
    inside = islice(_nearest_first(here), _SEARCHED_ENTRIES)
    found = []
    for path in (*above, *inside):
        with suppress(OSError):
            status = path.lstat()
            is_own = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
            if not is_own and (path in above or os.access(path, os.W_OK)):
                found.append(path)
    return found


def _nearest_first(top: Path) -> Iterator[Path]:
    folders = [top]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in (each for each in entries if not each.is_symlink()):
                yield Path(entry)
                if entry.is_dir():
                    folders.append(Path(entry))


def _holds_overlays(scratch: Path) -> bool:
    try:
        os.setxattr(scratch, "user.shoal", b"")  # That is how an overlay marks a replaced folder.
        _try_overlay(scratch)
    except OSError:
        return False
    return True


def _try_overlay(scratch: Path) -> None:
    mounts.mount_overlay(*(Path(mkdtemp(dir=scratch)) for _ in range(4)))
