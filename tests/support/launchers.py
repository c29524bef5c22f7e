"""`shoal run` and `shoal check` in a fraction of a second.

The launcher is forked from the tests' server, and so is its template. Neither imports torch again,
so a test that is about those imports, or about a variable that they read, uses `execute`.
"""

import atexit
import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from tempfile import NamedTemporaryFile
from unittest import mock

import torch

from shoal.cli import main
from shoal.launcher.workers import template, worker
from tests.support.chaos import until
from tests.support.harness import DEADLINE
from tests.support.namespaces import move_to


class _WarmTemplate(template.Template):
    def __init__(self, *_):
        self.variables, self.modules = mock.ANY, set()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        output, writing = os.pipe()
        if (pid := os.fork()) == 0:
            self._socket.close()
            _be_template(theirs.detach(), writing)
        theirs.close()
        os.close(writing)
        self._process = template.ForkedProcess(pid)
        self._process.stdout = open(output, "rb")  # noqa: SIM115

    def close(self):
        self._socket.close()
        self._process.send_signal(9)
        while self._process.poll() is None:
            time.sleep(0.001)


def _be_template(descriptor, output):
    """Each worker goes on from here too, and ends as an interpreter would."""
    code = 0
    try:
        os.setpgid(0, 0)
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # As its import would have.
        for finalizer in weakref.finalize._registry:  # They would remove the launcher's folders.
            finalizer.atexit = False
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, stream in enumerate([sys.stdout, sys.stderr], 1):
            os.dup2(output, number)
            stream.reconfigure(write_through=True, line_buffering=True)
        multiprocessing.set_start_method("fork", force=True)
        sys.argv = ["worker.py", "--template", str(descriptor)]
        worker.main()
    except SystemExit as request:
        code = request.code or 0
    except BaseException:
        code = traceback.format_exc()
    finally:
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else 1)


def _launch(command, words, log, host, streams, variables, is_warm):
    gc.freeze()
    os.environ.update({"OMP_NUM_THREADS": "1"} | variables)
    if host is not None:
        move_to(host)
    for descriptor, path in ({0: os.devnull, 1: log, 2: log} | streams).items():
        os.dup2(os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_APPEND), descriptor)
    if is_warm and command == "check":  # Each run has its own launcher, inside the sandbox.
        template.Template = _WarmTemplate
    elif is_warm and template.CAN_FORK:
        template._started_early.append(_WarmTemplate())
    sys.argv = ["shoal", command, *map(str, words)]
    main()


class Launcher:
    """Its output goes to `log`, but for the descriptors to which `streams` gives other paths."""

    def __init__(
        self, words, log, host=None, streams=None, is_warm=True, command="run", **variables
    ):
        self._log = log
        open(log, "w").close()
        arguments = command, words, log, host, streams or {}, variables, is_warm
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=_launch, args=arguments)
        self.process.start()

    @property
    def output(self):
        with open(self._log) as file:
            return file.read()

    def says(self, phrase, times=1):
        until(lambda: self.output.count(phrase) >= times or not self.process.is_alive())
        assert self.output.count(phrase) >= times, self.output

    def send(self, how):
        os.kill(self.process.pid, how)

    def ends(self, code, *phrases):
        self.process.join(DEADLINE)
        assert self.process.exitcode == code, self.output
        assert all(phrase in self.output for phrase in phrases), self.output

    def close(self):
        self.process.kill()
        self.process.join()
        self.process.close()


def shoal_run(*words, **variables):
    """Run `shoal run words...`, or another `command`, to its end. A `ShoalWarning` fails it."""
    with NamedTemporaryFile("r") as output, NamedTemporaryFile("r") as errors:
        launcher = Launcher(words, errors.name, streams={1: output.name}, **variables)
        try:
            launcher.process.join(DEADLINE)
            code = launcher.process.exitcode
        finally:
            launcher.close()
        done = subprocess.CompletedProcess(words, code, output.read(), errors.read())
    assert "ShoalWarning" not in done.stderr, done.stderr
    return done
