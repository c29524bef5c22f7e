"""The template's own side: import torch once, then fork a worker at each request.

`template.py` is the launcher's side.
"""

import gc
import json
import os
import signal
import socket
import sys
import time
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

_LONGEST_MESSAGE = 1 << 20
_THREADS = "OMP_NUM_THREADS"

_variables = dict(os.environ)
_variables_read: set[str] = set()  # By the imports.
_modules_at_start = {*sys.modules, "__mp_main__"}


def serve(descriptor: int) -> list[str]:
    """Answer the launcher until it hangs up. Returns only in a new worker, with its arguments."""
    with socket.socket(fileno=descriptor) as launcher:
        while True:
            message, descriptors, _, _ = socket.recv_fds(launcher, _LONGEST_MESSAGE, 3)
            if not message:
                os._exit(0)
            request = json.loads(message)
            if "module" in request:
                _import_ahead(request["module"])
                continue
            # An empty request only asks whether the imports are done.
            pid = _fork_orphan() if request and _would_import_the_same(request) else None
            if pid == 0:
                _become_worker(request, descriptors)
                return list(request["arguments"])
            for each in descriptors:
                os.close(each)
            launcher.send(json.dumps(pid).encode())


def _import_ahead(module: str) -> None:
    """Exits if that leaves something that workers could not share, such as a CUDA context."""
    usual, descriptors = type(os.environ), os.listdir("/proc/self/fd")

    def note(environ: Any, name: str) -> str:
        _variables_read.add(name)
        return usual.__getitem__(environ, name)

    os.environ.__class__ = type(usual.__name__, (usual,), {"__getitem__": note})
    gc.disable()  # It would find next to nothing.
    import_module(module)
    if "triton" not in sys.modules:  # Which reports at exit what was never collected.
        gc.freeze()  # Or each worker's collector would touch, and so copy, all these pages.
    gc.enable()
    os.environ.__class__ = usual
    if (pid := os.fork()) == 0:  # A pool that is ready for forks, as NumPy's is, ends its threads.
        os._exit(0)
    os.waitpid(pid, 0)
    if os.listdir("/proc/self/fd") != descriptors or len(os.listdir("/proc/self/task")) > 1:
        os._exit(1)


def _would_import_the_same(request: dict[str, Any]) -> bool:
    """Not if it has other variables than the imports have read, or, say, its own `queue.py`."""

    def origin(name: str, folders: list[str]) -> str | None:
        return getattr(PathFinder.find_spec(name, folders + sys.path), "origin", None)

    if any(request["variables"].get(name) != _variables.get(name) for name in _variables_read):
        return False
    imported = (name for name in sys.modules.keys() - _modules_at_start if "." not in name)
    return all(origin(name, request["folders"]) == origin(name, []) for name in imported)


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


def _become_worker(request: dict[str, Any], descriptors: list[int]) -> None:
    """Take on all that a new process would have been started with."""
    os.setpgid(0, request["group"])
    variables = request["variables"]
    for standard, output in enumerate(descriptors[:2], 1):
        os.dup2(output, standard)
        os.close(output)
    variables |= zip(request["inherited"], map(str, descriptors[2:]), strict=True)
    for name in _variables.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update(variables.items() - _variables.items())  # What the imports have set stays.
    for number, is_ignored in request["ignores"]:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if is_ignored != (signal.getsignal(number) is signal.SIG_IGN):
            signal.signal(number, signal.SIG_IGN if is_ignored else usual)
    if variables.get(_THREADS) != _variables.get(_THREADS):  # The job has been resized.
        sys.modules["torch"].set_num_threads(int(variables[_THREADS]))
    # Python's own generator is seeded anew by every fork.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
