"""One generation of worker processes on this host, none of which can outlive the launcher."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from shoal.base import duplicate_output
from shoal.launcher.failures import Failure
from shoal.launcher.keyboard import Keyboard, has_terminal
from shoal.launcher.memory_file import MemoryFile
from shoal.launcher.output import STREAMS, relay
from shoal.launcher.starter import Starter
from shoal.launcher.template import ForkedProcess, Start
from shoal.launcher.worker_debugger import DESCRIPTOR_VARIABLE

# The keeper leads the workers' process group, which their children inherit. Its input closes when
# the launcher ends, however that happens, and it then kills the whole group.
_KEEPER = "trap '' HUP INT QUIT TERM USR1 TTIN TTOU; read -r _; kill -s KILL 0"


class WorkerProcesses:
    """The replicas' processes; or with `is_ps`, the `ps` tasks, whose ranks are their indices."""

    def __init__(
        self,
        starter: Starter,
        new_file: Callable[[], MemoryFile],
        is_ps: bool = False,
        all_output: bool = True,
    ) -> None:
        self._starter = starter
        self._new_file = new_file
        self._is_ps = is_ps
        self._all_output = all_output
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._workers: dict[int, subprocess.Popen[bytes] | ForkedProcess] = {}
        self._failure_files: dict[int, MemoryFile] = {}
        self._relays: list[threading.Thread] = []
        self._ending = threading.Event()
        self._keyboard: Keyboard | None = None

    @property
    def is_debugging(self) -> bool:
        """Whether the chief is here, and waits at its debugger's prompt."""
        return self._keyboard is not None and self._keyboard.is_asked

    def start(self, rank: int, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Start a script or `-m module` as `rank`."""
        failure_file = self._failure_files[rank] = self._new_file()
        label, is_chief = f"[{self.name(rank)}] ", rank == 0 and not self._is_ps
        keyboard, inherited = None, {}
        if is_chief and has_terminal():
            keyboard = self._keyboard = Keyboard()
            inherited = {DESCRIPTOR_VARIABLE: keyboard.workers_end}
        relays = [
            relay(name, label, is_chief, self._ending, keyboard if name == "stdout" else None)
            for name in STREAMS
        ]
        outputs, threads = zip(*relays, strict=True)
        self._relays += threads
        watched = "" if is_chief or self._all_output else duplicate_output.identify(outputs[0])
        variables = {**variables, "SHOAL_WATCHED_PIPE": watched}
        arguments = [str(failure_file.path), *command]
        start = Start(arguments, variables, outputs, inherited, self._keeper.pid)
        try:
            self._workers[rank] = self._starter.start(self.name(rank), start)
        finally:
            for descriptor in (*outputs, *inherited.values()):
                os.close(descriptor)

    def exit_codes(self) -> dict[int, int | None]:
        return {rank: worker.poll() for rank, worker in self._workers.items()}

    def failures(self) -> list[Failure]:
        """Who has raised or ended badly so far. One that raised may still be on its way out."""
        found = []
        for rank, code in self.exit_codes().items():
            written = self._failure_files[rank].read()
            if written.endswith(b"\n"):  # It is whole.
                raised = json.loads(written)
                found.append(Failure(rank, 1, **raised, is_ps=self._is_ps))
            elif code:
                found.append(Failure(rank, code, is_ps=self._is_ps))
        return found

    def kill(self, rank: int) -> None:
        if rank in self._workers:
            self._workers[rank].kill()

    def send(self, how: signal.Signals) -> None:
        self._ending.set()
        for worker in self._workers.values():
            worker.send_signal(how)
            worker.send_signal(signal.SIGCONT)  # A stopped process handles no other signal.

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while None in self.exit_codes().values() and time.monotonic() < deadline:
            time.sleep(0.01)

    def stop(self, how: signal.Signals, grace_seconds: float) -> None:
        """Ask the workers to end, and then kill whatever is left of them and their children."""
        try:
            self.send(how)
            self.wait(grace_seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            for process in (*self._workers.values(), self._keeper):
                process.kill()  # In case it left the group.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            assert self._keeper.stdin is not None
            self._keeper.stdin.close()
            deadline = time.monotonic() + 5
            for thread in self._relays:
                thread.join(max(0, deadline - time.monotonic()))

    def name(self, rank: int) -> str:
        return f"ps {rank}" if self._is_ps else str(rank)
