"""The template: a process that imports torch once, and from which workers are forked.

A worker is forked only if the script's preamble and the template agree that the script could not
tell the difference. Otherwise, and after any mishap, it is a new interpreter. This module imports
no torch, so that the `shoal` command can start a template before it does.
"""

import atexit
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from shoal.cluster.machine import usable_cores
from shoal.launcher.workers.preamble import Preamble, read_preamble

CAN_FORK = sys.platform == "linux"

_WORKER = (sys.executable, "-u", "-P", str(Path(__file__).with_name("worker.py")))
_IMPORT_SECONDS = 300.0  # A network file system can be very slow.
_POLL_MILLISECONDS = 50
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_LAUNCHERS_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1")

_adoption_lock = threading.Lock()
_started_early: list["Template"] = []


class Start(NamedTuple):
    """All that a worker's process starts with."""

    arguments: list[str]  # Of `worker.py`.
    variables: dict[str, str]
    outputs: Sequence[int]  # Its standard output and error.
    inherited: dict[str, int]  # Other descriptors, by the variable that is to hold the number.
    group: int

    def afresh(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [*_WORKER, *self.arguments],
            env=self.variables | {name: str(each) for name, each in self.inherited.items()},
            stdin=subprocess.DEVNULL,
            stdout=self.outputs[0],
            stderr=self.outputs[1],
            pass_fds=list(self.inherited.values()),
            process_group=self.group,
        )


class ForkedProcess:
    """A child that this process has adopted, with the methods of `Popen` that a launcher uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._exit_code: int | None = None

    def poll(self) -> int | None:
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored. `Popen` says 0 then too.
                pid, status = self.pid, 0
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code

    def send_signal(self, how: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, how)


Child = subprocess.Popen[bytes] | ForkedProcess


def import_variables(processes: int, profile: Path | None = None) -> dict[str, str]:
    """The variables that all of a host's processes share, and that torch and Shoal load under."""
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // max(1, processes)))}
    return {**threads, **os.environ, **({"SHOAL_PROFILE": str(profile)} if profile else {})}


def start_early(command: Sequence[str], processes: int) -> None:
    """Start a template for the job that is likely to come, which a `Starter` then takes over."""
    if CAN_FORK and (modules := read_preamble(command).modules):
        _started_early.append(template := Template(import_variables(processes), command))
        template.preload(*modules)
        atexit.register(template.close)


class Starter:
    """Starts a job's processes, and keeps the template from one generation to the next."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self.template: Template | None = None
        self._is_stopping = is_stopping
        self._folders: list[str] = []

    def prepare(
        self, command: Sequence[str], preamble: Preamble, variables: dict[str, str]
    ) -> None:
        """Call this before each generation, with the variables that its processes share."""
        self._folders, is_needed = preamble.folders, CAN_FORK and bool(preamble.modules)
        if _started_early:
            self.template = _started_early.pop()
            if self.template.variables != variables:
                self.close()
        if self.template and (self.template.was_killed or not is_needed):
            self.close()
        if is_needed:
            self.template = self.template or Template(variables, command)
            self.template.preload(*preamble.modules)

    def start(self, start: Start) -> Child:
        forked = self.template and self.template.fork(start, self._folders, self._is_stopping)
        return forked or start.afresh()

    def close(self) -> None:
        if self.template:
            self.template.close()
        self.template = None


class Template:
    """It starts to import at once. It ends when closed, or when this process does."""

    def __init__(self, variables: dict[str, str], title: Sequence[str]) -> None:
        """`title` is for `ps`, which shows a forked worker with the template's command line."""
        self.variables = variables
        self.modules: set[str] = set()  # That it has been asked to import.
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_IMPORT_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [*_WORKER, "--template", str(theirs.fileno()), *title],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.preload("torch")

    @property
    def was_killed(self) -> bool:
        """Whether someone else has ended it, as a scheduler does that signals every process."""
        return self._socket.fileno() >= 0 and (self._process.poll() or 0) < 0

    def preload(self, *modules: str) -> None:
        """Have it import these, without waiting for that."""
        for module in modules:
            if module not in self.modules:
                self.modules.add(module)
                with suppress(OSError):
                    self._socket.send(json.dumps({"module": module}).encode())

    def fork(
        self, start: Start, folders: list[str], is_stopping: Callable[[], bool]
    ) -> ForkedProcess | None:
        """A worker, as a child of this process; or None if it has to start afresh."""
        numbers = [getattr(signal, name) for name in _LAUNCHERS_SIGNALS]
        ignores = [(each, signal.getsignal(each) is signal.SIG_IGN) for each in numbers]
        request = json.dumps(start._asdict() | {"ignores": ignores, "folders": folders})
        descriptors = [*start.outputs, *start.inherited.values()]
        try:
            self._await_imports(is_stopping)
            with _adopting_orphans():
                socket.send_fds(self._socket, [request.encode()], descriptors)
                pid = json.loads(self._socket.recv(64))
            if pid is not None:  # This raises unless the worker is our child now.
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except (OSError, ValueError):
            self.close()
            return None
        return None if pid is None else ForkedProcess(pid)

    def close(self) -> None:
        self._socket.close()
        with self._process:
            self._process.kill()

    def _await_imports(self, is_stopping: Callable[[], bool]) -> None:
        """Raises `OSError` if they fail or print: workers are to show that for themselves."""
        self._socket.send(b"{}")
        assert self._process.stdout is not None
        output, poller = self._process.stdout.fileno(), select.poll()
        for descriptor in (output, self._socket.fileno()):
            poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + _IMPORT_SECONDS
        while not (ready := dict(poller.poll(_POLL_MILLISECONDS))):
            if is_stopping() or time.monotonic() > deadline:
                raise TimeoutError
        if output in ready or not self._socket.recv(64):
            raise BrokenPipeError


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Meanwhile, a descendant whose parent exits becomes this process's child, and stays so."""
    prctl, previous = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_int()
    with _adoption_lock:
        prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(previous))
        if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
            raise OSError(ctypes.get_errno(), "This process cannot adopt another.")
        try:
            yield
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(previous.value))
