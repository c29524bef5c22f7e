"""The template's own side: import torch once, then fork a worker at each request.

`template.py` is the launcher's side. Like `worker.py`, this file is loaded by its path.
"""

import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

LATER_MODULES = ("shoal", "torch._dynamo")  # Imported only once workers have shown it to be safe.

_LONGEST_MESSAGE = 1 << 20
_THREADS = "OMP_NUM_THREADS"


def serve(descriptor: int) -> list[str]:
    """Answer the launcher until it hangs up. Returns only in a new worker, with its arguments."""
    with socket.socket(fileno=descriptor) as launcher:
        imports = _Imports()
        while True:
            message, descriptors, _, _ = socket.recv_fds(launcher, _LONGEST_MESSAGE, 3)
            if not message:
                os._exit(0)
            request = json.loads(message)
            if "modules" in request:
                imports.add(request["modules"])
                continue
            pid = None  # An empty request only asks whether the imports are done.
            if request and imports.suit(request["variables"], **request["rehearsal"]):
                pid = _fork_orphan()
            if pid == 0:
                _become_worker(request, descriptors, imports.variables)
                return list(request["arguments"])
            for each in descriptors:
                os.close(each)
            launcher.send(json.dumps(pid).encode())


class _Imports:
    """The modules that are imported ahead, and what they took from their surroundings."""

    def __init__(self) -> None:
        self.variables = dict(os.environ)
        self._read: set[str] = set()
        self._at_start = set(sys.modules)

    def add(self, modules: list[str]) -> None:
        """Exits if they leave something that workers could not share, such as a CUDA context."""
        usual, read, descriptors = type(os.environ), self._read, os.listdir("/proc/self/fd")

        def note(environ: Any, name: str) -> str:
            read.add(name)
            return usual.__getitem__(environ, name)

        os.environ.__class__ = type(usual.__name__, (usual,), {"__getitem__": note})
        gc.disable()  # It would find next to nothing.
        for name in modules:
            import_module(name)
        if "triton" not in sys.modules:  # Which reports at exit what was never collected.
            gc.freeze()  # Or each worker's collector would touch, and so copy, all these pages.
        gc.enable()
        os.environ.__class__ = usual
        if os.listdir("/proc/self/fd") != descriptors or _has_lasting_threads():
            os._exit(1)

    def suit(self, variables: dict[str, str], path: list[str], files: dict[str, str]) -> bool:
        """Whether a script with these variables, path and modules would have imported the same."""
        if any(variables.get(name) != self.variables.get(name) for name in self._read):
            return False
        for name in sys.modules.keys() - self._at_start - {"__mp_main__"}:
            if "." in name:
                continue
            if name in files and files[name] != getattr(sys.modules[name], "__file__", None):
                return False
            if _origin(name, path) != _origin(name, sys.path):  # The script may have a `queue.py`.
                return False
        return True


def _origin(name: str, path: list[str]) -> str | None:
    return getattr(PathFinder.find_spec(name, path), "origin", None)


def _has_lasting_threads() -> bool:
    """A pool that is ready for forks, as NumPy's is, ends its threads before one."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) > 1


def _fork_orphan() -> int:
    """Like `os.fork`, but by way of a process that exits, so that the launcher adopts the child."""
    launcher, (reading, writing) = os.getppid(), os.pipe()
    with open(reading, "rb", buffering=0) as answer:
        if (go_between := os.fork()) == 0:
            go_between = os.getpid()
            if pid := os.fork():
                os.write(writing, b"%d" % pid)
                os._exit(0)
            os.close(writing)
            while os.getppid() == go_between:
                time.sleep(0.001)
            if os.getppid() != launcher:  # Nobody would learn how this worker ends.
                os._exit(1)
            return 0
        os.close(writing)
        os.waitpid(go_between, 0)
        return int(answer.read(32))


def _become_worker(request: dict[str, Any], descriptors: list[int], old: dict[str, str]) -> None:
    """Take on all that a new process would have been started with."""
    os.setpgid(0, request["group"])
    variables = request["variables"]
    for standard, output in enumerate(descriptors[:2], 1):
        os.dup2(output, standard)
        os.close(output)
    variables |= zip(request["inherited"], map(str, descriptors[2:]), strict=True)
    for name in old.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update(variables.items() - old.items())  # What the imports have set stays.
    for number, is_ignored in request["ignores"]:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if is_ignored != (signal.getsignal(number) is signal.SIG_IGN):
            signal.signal(number, signal.SIG_IGN if is_ignored else usual)
    if variables.get(_THREADS) != old.get(_THREADS):  # The job has been resized.
        sys.modules["torch"].set_num_threads(int(variables[_THREADS]))
    # Python's own generator is seeded anew by every fork.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    # The variables that hold descriptors are gone by the time that the script starts.
    given = {name: os.environ[name] for name in os.environ.keys() - request["inherited"]}
    sys.meta_path.insert(0, _ImportWatch(request["notes"], given))


class _ImportWatch:
    """An import hook that notes each of `LATER_MODULES` that loads as it would in the template."""

    def __init__(self, notes: str, variables: dict[str, str]) -> None:
        self._notes = notes
        self._variables = variables

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name not in LATER_MODULES:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_note(module: ModuleType) -> None:
                # `logging.config` switches off the loggers of modules that are already loaded.
                is_unchanged = os.environ == self._variables and "logging.config" not in sys.modules
                execute(module)
                if is_unchanged:
                    with suppress(OSError), open(self._notes, "a") as notes:
                        notes.write(f"{name} {self._variables.get('RANK')}\n")

            loader.exec_module = execute_and_note
        return spec
