"""Running the user's script for a check: quietly, with a deadline, and leaving nothing behind."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, NoReturn

from shoal.check.records import Run, read_logs
from shoal.check.sandbox import enter_sandbox, scratch_folder
from shoal.check.verdict import Judgement, judge, not_judged
from shoal.cluster.machine import usable_cores
from shoal.launcher.options import LaunchOptions
from shoal.launcher.supervisor import Interrupted, run_job

_TAIL_BYTES = 1500
_STOP_SECONDS = 15.0  # For a launcher to end its workers.
_SANDBOX_ERRORS = (
    "Read-only file system",
    "Value too large for defined",
    "cross-device link",
    "resource busy",
)


class UserScript(NamedTuple):
    command: Sequence[str]  # A script or `-m module`, with its arguments.
    timeout: float  # Of each run.
    is_sandboxed: bool


class _NoSandboxError(Exception):
    """The system allows none, so the script has not been started."""


def check_script(script: UserScript, size: int, steps: int, run_on: float) -> Judgement:
    """This is for the main thread of a process of its own."""
    signal.signal(signal.SIGTERM, _interrupt)
    # The order of a sum must not differ between runs.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
    with TemporaryDirectory(prefix="shoal-check-") as folder:
        try:
            return judge(lambda run: _execute(script, run), Path(folder), size, steps, run_on)
        except _NoSandboxError as error:
            return not_judged(_NO_SANDBOX.format(error))


def _interrupt(number: int, frame: object) -> NoReturn:
    raise Interrupted(signal.Signals(number))


def _execute(script: UserScript, run: Run) -> str:
    """Each run's launcher is a child, since a process cannot leave a sandbox."""
    where = "one process" if run.size == 1 else f"{run.size} replicas"
    how = {"control": " again", "unchanged": ", as `shoal run` would"}.get(run.role, "")
    how += ", without autocast" * (not run.allows_autocast)
    print(f"shoal: running on {where}{how}.", file=sys.stderr)
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)
    with answers, sender, scratch_folder() as scratch:
        launcher = context.Process(target=_launch, args=(script, run, scratch, sender))
        launcher.start()
        try:
            ready = wait([answers, launcher.sentinel], script.timeout + run.run_on)
        finally:
            launcher.terminate()
            launcher.join(_STOP_SECONDS)
            launcher.kill()
        if not ready:
            taken = min(len(log.steps) for log in read_logs(run))
            return (
                f"had taken {taken} of {run.steps} optimizer steps after {script.timeout:g} s. If "
                f"it is only slow, raise --timeout.{_tail(run)}"
            )
        report = answers.recv() if answers.poll() else "its launcher ended without a word."
    if isinstance(report, Exception):
        raise report
    if not report:
        return ""
    failure = f"did not get through: {report}" + ("" if "\n" in report else _tail(run))
    is_ours = script.is_sandboxed and any(words in failure for words in _SANDBOX_ERRORS)
    return failure + _NOT_WRITABLE * is_ours


def _launch(script: UserScript, run: Run, scratch: Path, answers: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # `run_job` sees to it.
    for how in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):  # And the parent to these.
        signal.signal(how, lambda *_: None)
    try:
        if script.is_sandboxed:
            enter_sandbox(scratch, kept=run.folder)
    except OSError as error:
        return answers.send(_NoSandboxError(str(error)))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if run.role != "unchanged":  # The order of a set of strings must not differ between runs.
        os.environ.setdefault("PYTHONHASHSEED", "0")
    word = run._replace(is_sandboxed=script.is_sandboxed).as_word()
    plan = LaunchOptions(["-m", "shoal.check.probe", word, *script.command], run.size, grace=0)
    with (
        suppress(Interrupted),
        _output(run).open("w", encoding="utf-8", buffering=1) as file,
        redirect_stdout(file),
        redirect_stderr(file),
    ):
        report = run_job(plan)
        file.flush()
        answers.send("" if report is None else str(report))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)  # No worker outlives its launcher.


def _output(run: Run) -> Path:
    return run.folder / f"output-{run.role}.txt"


def _tail(run: Run) -> str:
    text = ""
    with suppress(FileNotFoundError), _output(run).open("rb") as file:
        file.seek(max(0, _output(run).stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace").rstrip()
    return f"\nIts last output was:\n{text}" if text else ""


_NO_SANDBOX = (
    "The script was not run, because the check cannot keep it from changing your files here ({}). "
    "That takes Linux 5.12 or later, with user namespaces allowed. In Docker, add `--cap-add "
    "SYS_ADMIN --security-opt apparmor=unconfined`; on Ubuntu, run `sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0`. Or check a copy of the project with "
    "`shoal check --no-sandbox`, which lets the script write and delete as it usually does."
)
_NOT_WRITABLE = (
    "\nThe check's sandbox may be the cause: a few places cannot be changed in it. Have the script "
    "write to a new folder inside the working folder."
)
