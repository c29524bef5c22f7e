"""Jobs that are started by their launcher's command line: `shoal run`, torchrun or mpiexec."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import cloudpickle

from shoal import ShoalError
from shoal.cluster.addresses import LOOPBACK, loopback_interface
from shoal.cluster.machine import usable_cores

T = TypeVar("T")

SHOAL_RUN = (sys.executable, "-m", "_shoal_command", "run")
_POLL_SECONDS = 0.01  # Also how precisely an exit is timed.
_STOP_SECONDS = 60.0
_CALL = b"""
import os, pathlib, pickle, sys, torch
with open("call", "rb") as file:
    sys.path[:] = pickle.load(file)
    fn = pickle.load(file)
pathlib.Path(f"result-{os.getpid()}").write_bytes(pickle.dumps(fn()))
"""


@dataclass(frozen=True)
class RunningJob:
    launcher: "subprocess.Popen[bytes]"
    folder: Path  # Its working directory.
    launched_at: float  # By `time.time`, which its workers can read too.

    def wait_until(self, is_done: Callable[[], bool], goal: str, seconds: float) -> None:
        """Raises `ShoalError`, with the job's output, if the job ends or `seconds` pass first."""
        deadline = time.monotonic() + seconds
        while True:
            status = self.launcher.poll()
            if is_done():
                return
            if status is not None or time.monotonic() > deadline:
                why = f"within {seconds:g} s" if status is None else f"(exit status {status})"
                output = (self.folder / "log").read_text(errors="replace")[-4000:]
                raise ShoalError(f"The job did not {goal} {why}:\n{output}")
            time.sleep(_POLL_SECONDS)

    def finish(self, seconds: float = 3600) -> None:
        self.wait_until(lambda: self.launcher.returncode == 0, "finish", seconds)


@contextmanager
def running(words: list[str], replicas: int, files: Mapping[str, bytes]) -> Iterator[RunningJob]:
    """Run a command in a private folder that holds `files`. Afterwards both are gone."""
    environment = os.environ | {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // replicas)),
        "GLOO_SOCKET_IFNAME": loopback_interface(),
        "CUDA_VISIBLE_DEVICES": "",
    }
    with tempfile.TemporaryDirectory(prefix="shoal-") as path:
        folder = Path(path)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        with (folder / "log").open("w") as log:
            launched_at = time.time()
            launcher = subprocess.Popen(
                words, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            yield RunningJob(launcher, folder, launched_at)
        finally:
            launcher.send_signal(signal.SIGINT)  # Killed, it could not stop its workers.
            try:
                launcher.wait(_STOP_SECONDS)
            finally:
                launcher.kill()


def call(commands: Iterable[list[str]], replicas: int, fn: Callable[[], T]) -> T:
    """Have each launcher's command run `fn`, which must return the same in every process."""
    files = {"call.py": _CALL, "call": pickle.dumps(sys.path) + cloudpickle.dumps(fn)}
    with ExitStack() as stack:
        jobs = [stack.enter_context(running([*c, "call.py"], replicas, files)) for c in commands]
        for job in jobs:
            job.finish()
        return cast(T, pickle.loads(next(jobs[0].folder.glob("result-*")).read_bytes()))


def launcher_words(name: str, replicas: int, restarts: int = 0) -> list[str]:
    """What comes before the script: `shoal run` for "Shoal", and torchrun for any other."""
    restarting = f"--max-restarts={restarts}"
    if name == "Shoal":
        return [*SHOAL_RUN, f"--replicas={replicas}", restarting]
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    # A job that never restarts can use the static rendezvous, which has the least to do.
    rendezvous = "c10d" if restarts else "static"
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={replicas}"]
    addresses = [f"--rdzv-endpoint={LOOPBACK}:{port}", f"--local-addr={LOOPBACK}"]
    return [*torchrun, restarting, f"--rdzv-backend={rendezvous}", *addresses]
