"""Other programs that a script starts, into which Shoal cannot see.

One that the script waits for is run once on each host, and the other replicas get its outcome.
One that runs beside the script cannot be shared, so the files that its command names are watched.
"""

import os
import re
import subprocess
from contextlib import suppress
from stat import S_ISREG
from typing import Any
from weakref import WeakKeyDictionary

from shoal.whole.files.patching import Function
from shoal.whole.files.rules import Files

_PER_PROCESS = re.compile(r"\$\{?\w*RANK|\$\$")  # A shell fills these in.
_WORD = re.compile(r"""[^\s;&|<>()='"]+""")
_NO_FILE = (None, subprocess.PIPE, subprocess.STDOUT, subprocess.DEVNULL)

# The version of each file that a running program's command names, from when it started.
_named = WeakKeyDictionary[Any, dict[str, tuple[int, int] | None]]()


def _command(args: Any, options: dict[str, Any]) -> str:
    """All that tells this run from another; or "" if each replica has to make its own."""
    streams = [options.get(name) for name in ("stdin", "stdout", "stderr")]
    if options.get("pass_fds") or any(stream not in _NO_FILE for stream in streams):
        return ""
    variables = sorted((options.get("env") or {}).items() - os.environ.items(), key=str)
    details = [*filter(None, (options.get("cwd"), variables, options.get("input")))]
    return "" if _PER_PROCESS.search(str(args)) else f"{args} {details or ''}".strip()


def _for_status(files: Files, real: Function, *args: Any, **kw: Any) -> Any:
    return files.run(_command(args[0] if args else kw, kw), lambda: real(*args, **kw))


def _run(
    files: Files, real: Function, args: Any, *more: Any, check: bool = False, **kw: Any
) -> Any:
    def outcome() -> list[Any]:
        done = real(args, *more, **kw)
        return [done.returncode, _as_json(done.stdout), _as_json(done.stderr)]

    status, *outputs = files.run(_command(args, kw), outcome)
    done = subprocess.CompletedProcess(args, status, *map(_from_json, outputs))
    if check:
        done.check_returncode()
    return done


def _as_json(output: bytes | str | None) -> Any:
    return [output.decode("latin-1")] if isinstance(output, bytes) else output


def _from_json(output: Any) -> Any:
    return output[0].encode("latin-1") if isinstance(output, list) else output


def _start(files: Files, real: Function, process: Any, args: Any, *more: Any, **kw: Any) -> None:
    parts = args if isinstance(args, (list, tuple)) else [args]
    words = {word for part in map(str, parts) for word in (part, *_WORD.findall(part))}
    paths = sorted(os.path.join(os.fsdecode(kw.get("cwd") or ""), word) for word in words)
    _named[process] = {path: _version(path) for path in paths}
    real(process, args, *more, **kw)


def _wait(files: Files, real: Function, process: Any, *args: Any, **kw: Any) -> Any:
    status = real(process, *args, **kw)
    for path, version in _named.pop(process, {}).items():
        if _version(path) not in (None, version):
            files.note_unseen_write(path, "another program")
    return status


def _version(path: str, stat: Function = os.stat) -> tuple[int, int] | None:
    """A regular file's. The real `stat` is bound here, since this look is not the script's."""
    with suppress(OSError, ValueError):
        found = stat(path)
        return (found.st_mtime_ns, found.st_size) if S_ISREG(found.st_mode) else None
    return None


HOOKS: dict[Function, str] = {
    _for_status: "os.system subprocess.call",
    _run: "subprocess.run",
    _start: "subprocess.Popen.__init__",
    _wait: "subprocess.Popen.wait",
}
