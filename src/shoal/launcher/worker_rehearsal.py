"""A rehearsal: finding out, without any effect, what a script does before it imports torch.

Libraries read variables as they load, so a process that already has torch suits only a script that
would have loaded it in the same way. This runs the script in a throwaway process, up to that
import. Python's audit events come *before* each action, so the rehearsal ends ahead of the first
one that is not known to be harmless, and nothing happens twice.

Like `worker.py`, this imports neither Shoal nor torch.
"""

import json
import os
import signal
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

_CPU_SECONDS = 1.0  # Beyond this, running the start twice costs about what a fork saves.
_WALL_SECONDS = 5

# Prefixes of the events that change nothing outside this process, nor how a library loads.
_HARMLESS = (
    *("array.", "builtins.id", "code.", "compile", "exec", "function.", "marshal.", "object."),
    *("glob.", "os.listdir", "os.scandir", "os.walk", "pathlib.", "pickle.", "socket.gethostname"),
    "sys._getframe",
)
# What the standard library can do, or wait for, without an event.
_UNAUDITED_CALLS = ("os.mkfifo", "os.mknod", "time.sleep", "_posixsubprocess.fork_exec")
_UNAUDITED_MODULES = {"_dbm", "_gdbm", "_posixshmem", "_tkinter", "readline"}
_NUMPYS_VARIABLES = {b"OPENBLAS_MAIN_FREE", b"GOTOBLAS_MAIN_FREE"}  # Set only while it loads.


def rehearse(run_script: Callable[[], None]) -> NoReturn:
    """If the script gets to its import of torch or Shoal, print where it finds modules by then."""
    report = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.dont_write_bytecode = True
    for call in _UNAUDITED_CALLS:
        module, function = call.split(".")
        setattr(import_module(module), function, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)  # Either signal ends the process.
    signal.alarm(_WALL_SECONDS)
    settings, has_arrived = _loader_settings(), False

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal has_arrived
        if has_arrived:
            return
        # A module is listed just before its code runs. A lazy one has another type.
        begun = [name for name in ("torch", "shoal") if type(sys.modules.get(name)) is ModuleType]
        if begun:
            has_arrived = True
            if _loader_settings() == settings and not _has_set_up_loggers():
                found = {"first": begun[0], "path": sys.path, "files": _module_files()}
                os.write(report, json.dumps(found).encode())
            _give_up()
        if not _is_harmless(event, arguments):
            _give_up()

    def audit_or_give_up(event: str, arguments: tuple[Any, ...]) -> None:
        try:
            audit(event, arguments)
        except Exception:  # The script could catch it, and go on unwatched.
            _give_up()

    sys.addaudithook(audit_or_give_up)
    try:
        run_script()
    finally:
        _give_up()


def _give_up(*_: object, **__: object) -> NoReturn:
    os._exit(0)


def _is_harmless(event: str, arguments: tuple[Any, ...]) -> bool:
    match event, arguments:
        case "open", (path, _, flags):  # Reading a pipe or a device would use up what it holds.
            is_special = os.path.exists(path) and not os.path.isfile(path)
            return not (is_special or flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC))
        case "import", (name, file, *_) if file is not None:  # Compiled code raises no events.
            is_known = name.partition(".")[0] in {"numpy", *sys.stdlib_module_names}
            return is_known and name not in _UNAUDITED_MODULES
        case "import", _:
            return True
        case "os.putenv", (name, value):
            return name in _NUMPYS_VARIABLES or os.environb.get(name) == value
        case "os.unsetenv", (name,):
            return name in _NUMPYS_VARIABLES or name not in os.environb
        case "ctypes.dlopen", (name,):  # `import ctypes` opens the interpreter itself.
            return name is None
    return event.startswith(_HARMLESS)


def _loader_settings() -> object:
    """What affects an import, and can change without an event."""
    hooks = sys.meta_path[:], sys.path_hooks[:], __import__
    streams = sys.stdout, sys.stderr  # Libraries give them to their loggers.
    # Of two filters the later one counts. NumPy's own come before torch's in any case.
    filters = [each for each in warnings.filters if "numpy" not in repr(each)]
    return os.sched_getaffinity(0), sys.getdlopenflags(), hooks, streams, filters


def _has_set_up_loggers() -> bool:
    """Whether the script has done what acts otherwise on loggers that an import has made before."""
    if (logging := sys.modules.get("logging")) is None:
        return False
    return (
        "logging.config" in sys.modules  # It switches off those that exist.
        or logging.getLoggerClass() is not logging.Logger
        or any(name.partition(".")[0] == "torch" for name in logging.root.manager.loggerDict)
    )


def _module_files() -> dict[str, str | None]:
    tops = {name: module for name, module in sys.modules.items() if "." not in name}
    return {name: getattr(module, "__file__", None) for name, module in tops.items()}
