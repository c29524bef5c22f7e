"""The template: a process that imports torch once, and from which workers are forked.

A worker is forked only if its rehearsal (`worker_rehearsal.py`) and the template agree that the
script could not tell the difference. Otherwise, and after any mishap, it is a new interpreter.
This module imports no torch, so that `head_start.py` can use it.
"""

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from shoal.cluster.machine import usable_cores

WORKER = (sys.executable, "-u", "-P", str(Path(__file__).with_name("worker.py")))
CAN_FORK = sys.platform == "linux"

_REHEARSAL_SECONDS = 10.0
_IMPORT_SECONDS = 300.0  # A network file system can be very slow.
_POLL_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_LAUNCHERS_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1")

_adoption_lock = threading.Lock()


class Start(NamedTuple):
    """All that a worker's process starts with."""

    arguments: list[str]  # Of `worker.py`.
    variables: dict[str, str]
    outputs: Sequence[int]  # Its standard output and error.
    inherited: dict[str, int]  # Other descriptors, by the variable that is to hold the number.
    group: int

    def afresh(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [*WORKER, *self.arguments],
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

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def send_signal(self, how: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, how)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def import_variables(processes: int, profile: Path | None = None) -> dict[str, str]:
    """The variables that all of a host's processes share, and that torch and Shoal load under."""
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    return {**threads, **os.environ, **({"SHOAL_PROFILE": str(profile)} if profile else {})}


def rehearse(command: Sequence[str], variables: Sequence[Mapping[str, str]]) -> list[Any]:
    """For each process, what the template needs to know of it; or None if it cannot be forked."""
    with ExitStack() as stack:
        rehearsals = []
        for each in variables:
            process = subprocess.Popen(
                [*WORKER, "--rehearse", *command],
                env=each,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            rehearsals.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline = time.monotonic() + _REHEARSAL_SECONDS
        return [_report_of(process, deadline) for process in rehearsals]


def _report_of(rehearsal: "subprocess.Popen[bytes]", deadline: float) -> Any:
    with suppress(subprocess.TimeoutExpired, ValueError):
        return json.loads(rehearsal.communicate(timeout=max(0.1, deadline - time.monotonic()))[0])
    return None


class Template:
    """It starts to import at once. It ends when closed, or when this process does."""

    def __init__(self, variables: dict[str, str], title: Sequence[str]) -> None:
        """`title` is for `ps`, which shows a forked worker with the template's command line."""
        self.variables = variables
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*WORKER, "--template", str(theirs.fileno()), *title],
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
        with suppress(OSError):
            self._socket.send(json.dumps({"modules": modules}).encode())

    def fork(
        self, start: Start, rehearsal: Any, is_stopping: Callable[[], bool], notes: str = os.devnull
    ) -> ForkedProcess | None:
        """A worker, as a child of this process; or None if it has to start afresh.

        It adds a line to the file `notes` for each module that this could have imported for it.
        """
        numbers = [getattr(signal, name) for name in _LAUNCHERS_SIGNALS]
        request = {
            "arguments": start.arguments,
            "variables": start.variables,
            "inherited": list(start.inherited),
            "group": start.group,
            "ignores": [(each, signal.getsignal(each) is signal.SIG_IGN) for each in numbers],
            "rehearsal": {"path": rehearsal["path"], "files": rehearsal["files"]},
            "notes": notes,
        }
        descriptors = [*start.outputs, *start.inherited.values()]
        try:
            self._await_imports(is_stopping)
            with _adopting_orphans():
                socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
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
        self._socket.settimeout(_IMPORT_SECONDS)
        self._socket.send(b"{}")
        assert self._process.stdout is not None
        output, poller = self._process.stdout.fileno(), select.poll()
        for descriptor in (output, self._socket.fileno()):
            poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + _IMPORT_SECONDS
        while not (ready := dict(poller.poll(1000 * _POLL_SECONDS))):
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
