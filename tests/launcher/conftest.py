"""Launchers that are forked, on scripts that import no torch, so that a job starts in a moment."""

import multiprocessing
import os
import socket
import sys

import pytest

from shoal.cli import main
from tests.support.chaos import until
from tests.support.harness import DEADLINE, script
from tests.support.namespaces import move_to

# Like a script with a Checkpointer, this takes SIGTERM as a request to save, which takes a while.
PRELUDE = """
    import os, pathlib, signal, socket, sys, time
    here, rank = pathlib.Path(__file__).parent, int(os.environ.get("RANK", -1))
    restarts, stop = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", -1)), []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    print(f"replica {rank} of {os.environ.get('WORLD_SIZE')} after {restarts} restarts")
    def die():
        os.kill(os.getpid(), signal.SIGKILL)
    def work(saving=0.0):
        while not stop and not (here / "done").exists():
            time.sleep(0.01)
        if stop:
            time.sleep(saving)
            socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))
            print("saved")
            sys.exit(143)
"""


def _launch(words, log, host, streams, variables):
    os.environ.update(variables)
    if host is not None:
        move_to(host)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    for descriptor, path in streams.items():
        os.dup2(os.open(path, os.O_RDWR | os.O_NOCTTY), descriptor)
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.argv = ["shoal", "run", *map(str, words)]
    main()


class Launcher:
    def __init__(self, words, log, host, streams, variables):
        log.touch()
        self._log = log
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=_launch, args=(words, log, host, streams, variables))
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def says(self, phrase, times=1):
        until(lambda: self.output.count(phrase) >= times or not self.process.is_alive())
        assert self.output.count(phrase) >= times, self.output

    def send(self, how):
        os.kill(self.process.pid, how)

    def ends(self, code, *phrases):
        self.process.join(DEADLINE)
        assert self.process.exitcode == code, self.output
        assert all(phrase in self.output for phrase in phrases), self.output


@pytest.fixture
def start(tmp_path):
    """Starts `shoal run` with some options, on a script that follows the prelude.

    Its output goes to a log, but for the descriptors to which `streams` gives other paths.
    """
    launchers = []

    def start(text, options, host=None, streams=None, **variables):
        if isinstance(text, str):
            text = [script(tmp_path, f"{PRELUDE}    {text}\n", f"train{len(launchers)}.py")]
        log = tmp_path / f"log{len(launchers)}"
        launchers.append(Launcher([*options.split(), *text], log, host, streams or {}, variables))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.process.kill()
        launcher.process.join()
        launcher.process.close()


@pytest.fixture
def on(start):
    """Starts the launcher of one of `count` hosts, all of them on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def on(rank, count, text, options="", streams=None, **variables):
        hosts = ",".join(f"127.0.0.{number + 1}" for number in range(count))
        words = f"--hosts {hosts} --host-rank {rank} --port {port} {options}"
        return start(text, words, streams=streams, **variables)

    on.port = port
    return on
