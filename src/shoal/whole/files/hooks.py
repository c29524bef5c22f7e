"""The functions through which scripts reach files, and what stands in for each."""

import builtins
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NoReturn

from shoal.base.errors import ShoalError
from shoal.compat.files import (
    HDF5_OPENER,
    LIBRARY_LOADERS,
    SAVERS,
    TORCH_WRITER,
    rebind_log_files,
)
from shoal.whole.files import programs
from shoal.whole.files.journal import JournalEntry
from shoal.whole.files.patching import Function, patch
from shoal.whole.files.rules import Files, kind_of, sink

try:
    from shoal.whole.files._lookout import cover_new_libraries, watch

    HAS_LOOKOUT = True
except ImportError:
    HAS_LOOKOUT = False

_REPLACES = os.O_TRUNC | os.O_APPEND | os.O_EXCL
_os_open = os.open


def _open(files: Files, real: Function, file: Any, mode: Any = "r", *args: Any, **kw: Any) -> Any:
    if mode in ("rb", "r") and type(file) is str and files.is_latest_data.fullmatch(file):
        return real(file, mode, *args, **kw)
    if "r" in mode and not ("+" in mode and _rewrites(mode, sys._getframe(1))):
        if isinstance(file, (str, os.PathLike)) and kind_of(str(file)) in files.data:
            return real(file, mode, *args, **kw)
        return files.read(file, lambda path: real(path, mode, *args, **kw), needs_content=True)
    if len(args) < 6 and kw.get("opener") is None:
        kw["opener"] = lambda path, flags: _write(files, _os_open, path, flags, 0o666)
    opened = real(file, mode, *args, **kw)
    raw = getattr(getattr(opened, "buffer", opened), "raw", None)
    if raw is not None and not isinstance(file, int):
        raw.close = functools.partial(_close, files, raw, os.path.abspath(file))
    return opened


def _rewrites(mode: str, caller: FrameType) -> bool:
    """Whether `r+` is to read a file and write it back. Replicas share an array that they map."""
    return "b" not in mode or caller.f_globals.get("__name__") in ("zipfile", "tarfile", "dbm.dumb")


def _close(files: Files, raw: Any, path: Any) -> None:
    del raw.close
    raw.close()
    files.finish(path)


def _write(files: Files, real: Function, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
    def do(path: Any) -> Any:
        return real(path, flags, *args, **kw)

    if not flags & os.O_RDWR or flags & (os.O_TRUNC | os.O_EXCL):
        return files.change("open", path, do, lambda _: sink())
    copy = files.read(path, lambda path: files.stand_in(path, flags & os.O_APPEND))
    try:
        return files.change("open", path, do, lambda _: os.dup(copy))
    finally:
        os.close(copy)


def _descriptor(files: Files, real: Function, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
    is_made = flags & os.O_CREAT and flags & os.O_WRONLY  # As by `Path.touch`.
    if kw.get("dir_fd") is None and (flags & _REPLACES or is_made):
        return _write(files, real, path, flags, *args, **kw)
    return _look(files, real, path, flags, *args, **kw)


def _look(files: Files, real: Function, path: Any = ".", *args: Any, **kw: Any) -> Any:
    if kw.get("dir_fd") is not None or kind_of(str(path)) in files.data:
        return real(path, *args, **kw)
    return files.read(path, lambda path: real(path, *args, **kw))


def _load(files: Files, real: Function, filename: Any, *args: Any, **kw: Any) -> Any:
    if kind_of(str(filename)) in files.data:
        return real(filename, *args, **kw)
    return files.read(filename, lambda path: real(path, *args, **kw), needs_content=True)


def _change(files: Files, real: Function, *args: Any, **kw: Any) -> Any:
    path, *rest = args or [kw.pop("path" if "path" in kw else "name")]
    if kw.get("dir_fd") is not None:
        return real(path, *rest, **kw)
    return files.change(real.__name__, path, lambda path: real(path, *rest, **kw))


def _rename(files: Files, real: Function, src: Any, dst: Any, **kw: Any) -> Any:
    if any(value is not None for value in kw.values()):
        return real(src, dst, **kw)
    src, source = files.locate(src)
    return files.change("rename", dst, functools.partial(real, src), source=source)


def _link(files: Files, real: Function, src: Any, dst: Any, *args: Any, **kw: Any) -> Any:
    return files.change("link", dst, lambda path: real(src, path, *args, **kw))


@contextmanager
def _torch_save(files: Files, real: Function, file: Any) -> Iterator[Any]:
    """All replicas still pickle, since reading a split tensor takes them all."""
    with files.change("save", file, real, lambda _: real(os.devnull)) as writer:
        yield writer
    files.finish(file)


def _save_file(files: Files, real: Function, *args: Any, **kw: Any) -> Any:
    if len(args) < 2:
        return real(*args, **kw)
    thing, file, *rest = args
    return files.change("save", file, lambda path: real(thing, path, *rest, **kw))


def _save_image(files: Files, real: Function, filename: Any, *args: Any, **kw: Any) -> Any:
    return files.change("save", filename, lambda path: real(path, *args, **kw), lambda _: True)


def _connect(files: Files, real: Function, database: Any, *args: Any, **kw: Any) -> Any:
    if str(database) == "" or any(word in str(database) for word in ("memory", "mode=ro")):
        return real(database, *args, **kw)
    repair = "To only read it, connect to 'file:NAME?mode=ro' with `uri=True`"
    refuse = functools.partial(_refuse, how="with SQLite", repair=repair)
    return files.change("connect", database, lambda path: real(path, *args, **kw), refuse)


def _hdf5(files: Files, real: Function, name: Any, mode: Any, *args: Any, **kw: Any) -> Any:
    if mode == "r":
        return _load(files, real, name, mode, *args, **kw)
    refuse = functools.partial(_refuse, how="with h5py", repair="To only read it, use the mode 'r'")
    return files.change("hdf5", name, lambda path: real(path, mode, *args, **kw), refuse)


def _load_library(files: Files, real: Function, *args: Any, **kw: Any) -> Any:
    library = real(*args, **kw)
    cover_new_libraries()
    return library


def _refuse(theirs: JournalEntry, how: str, repair: str) -> NoReturn:
    raise ShoalError(
        f"Several replicas open {theirs.path} {how}, so each would write to it, and Shoal cannot "
        f"make that happen once. Write it under `if shoal.get_strategy().is_chief:`. {repair}."
    )


_HOOKS: dict[Function, str] = {
    _open: "builtins.open io.open",
    _descriptor: "os.open",
    _look: "os.stat os.lstat os.listdir os.scandir os.access os.readlink os.chdir",
    _load: "safetensors.safe_open safetensors.torch.safe_open safetensors.numpy.safe_open "
    "cv2.imread",
    _change: "os.mkdir os.makedirs os.remove os.unlink os.rmdir os.removedirs os.truncate os.chmod "
    "os.utime shutil.rmtree",
    _rename: "os.rename os.replace",
    _link: "os.link os.symlink",
    _torch_save: TORCH_WRITER,
    _save_file: f"{SAVERS} tokenizers.Tokenizer.save pyarrow.parquet.write_table "
    "pandas.io.parquet.to_parquet",
    _save_image: "cv2.imwrite",
    _connect: "sqlite3.connect",
    _hdf5: HDF5_OPENER,
}


def install(files: Files, undo: ExitStack) -> None:
    """Put the stand-ins in place, until `undo` is closed."""
    patch(_HOOKS | programs.HOOKS, files, undo)
    rebind_log_files(builtins.open)
    undo.callback(rebind_log_files, builtins.open.__wrapped__)  # type: ignore[attr-defined]
    if HAS_LOOKOUT and threading.current_thread() is threading.main_thread():
        patch({_load_library: LIBRARY_LOADERS}, files, undo)
        watch(functools.partial(files.note_unseen_write, writer="compiled code"))
        undo.callback(watch, None)
