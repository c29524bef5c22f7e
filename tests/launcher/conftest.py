"""Launchers that are forked, on scripts that import no torch, so that a job starts in a moment."""

import pytest

from tests.support.harness import script
from tests.support.launchers import Launcher
from tests.support.ports import free_port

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


@pytest.fixture
def start(tmp_path):
    """Starts `shoal run` with some options, on a script that follows the prelude."""
    launchers = []

    def start(text, options, host=None, streams=None, **variables):
        if isinstance(text, str):
            text = [script(tmp_path, f"{PRELUDE}    {text}\n", f"train{len(launchers)}.py")]
        log = tmp_path / f"log{len(launchers)}"
        launchers.append(Launcher([*options.split(), *text], log, host, streams, **variables))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.close()


@pytest.fixture
def on(start):
    """Starts the launcher of one of `count` hosts, all of them on loopback."""
    port = free_port()

    def on(rank, count, text, options="", streams=None, **variables):
        hosts = ",".join(f"127.0.0.{number + 1}" for number in range(count))
        words = f"--hosts {hosts} --host-rank {rank} --port {port} {options}"
        return start(text, words, streams=streams, **variables)

    on.port = port
    return on
