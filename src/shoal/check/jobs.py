"""Running the user's script for a check: quietly, with a deadline, and leaving nothing behind."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from shoal.check.records import Run, read_logs
from shoal.check.verdict import Verdict, judge
from shoal.cluster.machine import usable_cores
from shoal.launcher.plan import Plan
from shoal.launcher.supervisor import Interrupted, run_job

_TAIL_BYTES = 1500


def check_script(command: Sequence[str], size: int, steps: int, timeout: float) -> Verdict:
    """Judge a script or `-m module`. This is for the main thread of a process of its own."""
    # The order of a set of strings, and of a sum, must not differ between runs.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
    with TemporaryDirectory(prefix="shoal-check-") as folder:
        return judge(partial(_execute, command, timeout), Path(folder), size, steps)


def _execute(command: Sequence[str], timeout: float, run: Run) -> str:
    where = "one process" if run.size == 1 else f"{run.size} replicas"
    how = " again" * (run.role == "control") + ", without autocast" * (not run.allows_autocast)
    print(f"shoal: running on {where}{how}.", file=sys.stderr)
    plan = Plan(["-m", "shoal.check.probe", *map(str, run), *command], run.size, grace=0)
    output = run.folder / "output.txt"
    try:
        with (
            output.open("w", encoding="utf-8") as file,
            redirect_stdout(file),
            redirect_stderr(file),
            _deadline(timeout),
        ):
            report = run_job(plan)
    except Interrupted as interruption:
        if interruption.how != signal.SIGALRM:
            raise
        taken = min(len(log.steps) for log in read_logs(run))
        return (
            f"had taken {taken} of {run.steps} optimizer steps after {timeout:g} s. If it is only "
            f"slow, raise --timeout.{_tail(output)}"
        )
    if report is None:
        return ""
    has_traceback = "\n" in str(report)
    return f"did not get through: {report}{'' if has_traceback else _tail(output)}"


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def interrupt(number: int, frame: object) -> NoReturn:
        raise Interrupted(signal.SIGALRM)

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _tail(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace").rstrip()
    return f"\nIts last output was:\n{text}" if text else ""
