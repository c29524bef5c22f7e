"""The functions through which scripts reach files, and what stands in for each."""

import builtins
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from shoal.base.compat_files import HDF5_OPENER, SAFETENSORS_WRITERS, TORCH_WRITER, rebind_log_files
from shoal.base.errors import ShoalError
from shoal.whole.files.journal import Entry
from shoal.whole.files.rules import Files, kind_of, sink

Function = Callable[..., Any]

_REPLACES = os.O_TRUNC | os.O_APPEND | os.O_EXCL
_os_open = os.open


def _open(files: Files, real: Function, file: Any, mode: Any = "r", *args: Any, **kw: Any) -> Any:
    if "r" in mode:
        if isinstance(file, (str, os.PathLike)) and kind_of(str(file)) in files.data:
            return real(file, mode, *args, **kw)
        return files.read(file, lambda path: real(path, mode, *args, **kw), needs_content=True)
    if len(args) < 6 and kw.get("opener") is None:
        kw["opener"] = lambda path, flags: _descriptor(files, _os_open, path, flags, 0o666)
    return real(file, mode, *args, **kw)


def _descriptor(files: Files, real: Function, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
    if not flags & _REPLACES or kw.get("dir_fd") is not None:
        return real(path, flags, *args, **kw)

    def instead(theirs: Entry) -> int:
        if flags & os.O_RDWR and flags & os.O_APPEND:
            _refuse(theirs, "in the mode 'a+'", "Open it with 'r' to read, and with 'a' to append")
        return sink()

    return files.change("open", path, lambda path: real(path, flags, *args, **kw), instead)


def _look(files: Files, real: Function, path: Any = ".", **kw: Any) -> Any:
    if kw.get("dir_fd") is not None or kind_of(str(path)) in files.data:
        return real(path, **kw)
    return files.read(path, lambda path: real(path, **kw))


def _load(files: Files, real: Function, filename: Any, *args: Any, **kw: Any) -> Any:
    if kind_of(str(filename)) in files.data:
        return real(filename, *args, **kw)
    return files.read(filename, lambda path: real(path, *args, **kw), needs_content=True)


def _change(files: Files, real: Function, *args: Any, **kw: Any) -> Any:
    path, *rest = args or [kw.pop("path" if "path" in kw else "name")]
    if kw.get("dir_fd") is not None:
        return real(path, *rest, **kw)
    return files.change(real.__name__, path, lambda path: real(path, *rest, **kw), _nothing)


def _rename(files: Files, real: Function, src: Any, dst: Any, **kw: Any) -> Any:
    if any(value is not None for value in kw.values()):
        return real(src, dst, **kw)
    return files.rename("rename", src, dst, real, _nothing)


def _link(files: Files, real: Function, src: Any, dst: Any, *args: Any, **kw: Any) -> Any:
    return files.change("link", dst, lambda path: real(src, path, *args, **kw), _nothing)


def _torch_save(files: Files, real: Function, file: Any) -> Any:
    """All replicas still pickle, since reading a split tensor takes them all."""
    return files.change("save", file, real, lambda _: real(os.devnull))


def _save_file(files: Files, real: Function, tensors: Any, file: Any, *args: Any, **kw: Any) -> Any:
    return files.change("save", file, lambda path: real(tensors, path, *args, **kw), _nothing)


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


def _nothing(theirs: Entry) -> None:
    return None


def _refuse(theirs: Entry, how: str, repair: str) -> NoReturn:
    raise ShoalError(
        f"Several replicas open {theirs.path} {how}, so each would write to it, and Shoal cannot "
        f"make that happen once. Write it under `if shoal.get_strategy().is_chief:`. {repair}."
    )


_HOOKS: dict[Function, str] = {
    _open: "builtins.open io.open",
    _descriptor: "os.open",
    _look: "os.stat os.lstat os.listdir os.scandir",
    _load: "safetensors.safe_open safetensors.torch.safe_open safetensors.numpy.safe_open",
    _change: "os.mkdir os.makedirs os.remove os.unlink os.rmdir os.removedirs os.truncate os.chmod "
    "os.utime shutil.rmtree",
    _rename: "os.rename os.replace",
    _link: "os.link os.symlink",
    _torch_save: TORCH_WRITER,
    _save_file: SAFETENSORS_WRITERS,
    _connect: "sqlite3.connect",
    _hdf5: HDF5_OPENER,
}


class _StandIn(functools.partial[Any]):
    """Like a builtin, and unlike a function, it is no method when a class holds it."""

    def __get__(self, instance: object, owner: object = None) -> "_StandIn":
        return self

    def __reduce__(self) -> Any:
        real = self.args[1]
        return pkgutil.resolve_name, (f"{real.__module__}:{real.__name__}",)


def install(files: Files, undo: ExitStack) -> None:
    """Put the stand-ins in place, until `undo` is closed."""
    stand_ins: dict[int, _StandIn] = {}

    def replace(holder: Any, name: str, real: Function) -> None:
        setattr(holder, name, stand_ins[id(real)])
        undo.callback(setattr, holder, name, real)

    for hook, targets in _HOOKS.items():
        for module, _, name in (target.rpartition(".") for target in targets.split()):
            if module.startswith("h5py") and "h5py" not in sys.modules:
                continue  # Importing it is slow.
            with suppress(ImportError, AttributeError):
                real = getattr(holder := pkgutil.resolve_name(module), name)
                stand_in = stand_ins.setdefault(id(real), _StandIn(hook, files, real))
                attributes = () if isinstance(real, type) else ("__dict__",)
                functools.update_wrapper(stand_in, real, updated=attributes)
                replace(holder, name, real)
                for able in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
                    if real in able:
                        able.add(stand_in)
                        undo.callback(able.discard, stand_in)
    script = sys.modules["__main__"]
    for name, value in [*vars(script).items()]:  # As after `from os import remove`.
        if id(value) in stand_ins:
            replace(script, name, value)
    rebind_log_files(builtins.open)
    undo.callback(rebind_log_files, builtins.open.__wrapped__)  # type: ignore[attr-defined]
