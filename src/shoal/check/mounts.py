"""Linux's calls for mounts and their namespaces, which Python's `os` lacks. All raise `OSError`."""

import ctypes
import os
import re
from contextlib import ExitStack
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1


def enter_namespace() -> bool:
    """Give this process, which has one thread, mounts that no other sees or changes.

    Returns whether that took a user namespace, as it does for anyone but root. The process keeps
    its user and group there, and all others are unknown.
    """
    user, group, is_unprivileged = os.geteuid(), os.getegid(), False
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        is_unprivileged = True
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    return is_unprivileged


def mount_points() -> set[Path]:
    rows = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escape = re.compile(rb"\\([0-7]{3})")  # As of a space.
    names = (escape.sub(lambda code: bytes([int(code[1], 8)]), row.split()[4]) for row in rows)
    return {Path(os.fsdecode(name)) for name in names}


def make_all_read_only() -> None:
    _set_attributes(Path("/"), _AT_RECURSIVE, _MOUNT_ATTR_RDONLY, 0)


def bind(source: Path, target: Path, is_writable: bool = False) -> None:
    """Show `source`, with the mounts inside it, at `target` too."""
    _call("mount", bytes(source), bytes(target), None, _MS_BIND | _MS_REC, None)
    if is_writable:
        _set_attributes(target, 0, 0, _MOUNT_ATTR_RDONLY)


def mount_memory(target: Path) -> None:
    _call("mount", b"tmpfs", bytes(target), b"tmpfs", 0, None)


def mount_overlay(lower: Path, upper: Path, work: Path, target: Path) -> None:
    """Show `lower` at `target`, with all changes going to `upper`."""
    options = ["userxattr", "volatile"]  # Needs no privilege; never waits for the disk.
    with ExitStack() as stack:
        for name, folder in {"lowerdir": lower, "upperdir": upper, "workdir": work}.items():
            descriptor = os.open(folder, os.O_PATH)  # Its name could have a comma or a colon.
            stack.callback(os.close, descriptor)
            options.append(f"{name}=/proc/self/fd/{descriptor}")
        _call("mount", b"overlay", bytes(target), b"overlay", 0, ",".join(options).encode())


def _set_attributes(target: Path, flags: int, to_set: int, to_clear: int) -> None:
    change = bytes((ctypes.c_uint64 * 4)(to_set, to_clear, 0, 0))
    _call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, bytes(target), flags, change, len(change))


def _call(name: str, *arguments: bytes | int | None) -> None:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*words):
        number = ctypes.get_errno()
        raise OSError(number, f"{name.replace('syscall', 'mount_setattr')}: {os.strerror(number)}")
