"""Making, moving and removing a checkpoint so that it is never seen in part.

One rename does that, where there is one. Elsewhere the manifest is written last and deleted first,
and a folder without one is *unfinished*. A disk can also lose a manifest, or hold half of one, so
there a folder counts as unfinished only while a marker stands beside it.
"""

from collections.abc import Iterable

from shoal.base import codec
from shoal.checkpoint.format.files import MANIFEST, read_manifest
from shoal.checkpoint.storage.location import Location

_MARKER = ".unfinished-"


def is_unfinished(path: Location) -> bool:
    if path.is_remote:
        return not (path / MANIFEST).exists()
    if not _marker(path).exists():
        return False
    try:
        codec.parse(read_manifest(path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return True
    return False


def marked(names: Iterable[str]) -> list[str]:
    """From the names in a folder, those that a marker stands beside, or once did."""
    return [name.removeprefix(_MARKER) for name in names if name.startswith(_MARKER)]


def are_alike(first: Location, second: Location) -> bool:
    """Whether two checkpoints were written with the same bytes."""
    try:
        return read_manifest(first) == read_manifest(second)
    except (OSError, ValueError):
        return False


def begin(path: Location) -> None:
    """Make a folder that will be filled under its final name."""
    _mark(path)
    path.make_room()


def commit(path: Location, manifest: bytes | None) -> None:
    """Call this once the other files are flushed. A damaged checkpoint may have no `manifest`."""
    path.flush()
    if manifest is not None:
        (path / MANIFEST).write_bytes(manifest)
        (path / MANIFEST).flush()
        path.flush()
    unmark(path)


def move(path: Location, target: Location) -> None:
    """At every moment, one of the two is whole."""
    if not path.rename(target):
        names = dict(path.entries())
        try:
            manifest = read_manifest(path) if MANIFEST in names else None
        except ValueError:
            manifest = b""  # It stays damaged.
        begin(target)
        for name in names.keys() - {MANIFEST}:
            _copy(path / name, target / name, is_file=names[name])
        commit(target, manifest)
        dismantle(path)
    target.parent.flush()


def dismantle(path: Location) -> None:
    """Remove it where it stands."""
    _mark(path)
    if not path.is_link():
        (path / MANIFEST).unlink()
    path.delete()
    if path.is_remote or not path.exists():
        unmark(path)


def unmark(path: Location) -> None:
    if not path.is_remote:
        _marker(path).unlink()


def _mark(path: Location) -> None:
    if not path.is_remote:
        _marker(path).write_bytes(b"")
        path.parent.flush()


def _marker(path: Location) -> Location:
    return path.parent / f"{_MARKER}{path.name}"


def _copy(path: Location, target: Location, is_file: bool) -> None:
    if is_file:
        path.copy_to(target)
    else:
        target.make_room()
        for name, is_plain in list(path.entries()):
            _copy(path / name, target / name, is_plain)
    target.flush()
