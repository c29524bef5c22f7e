"""`shoal run`."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from shoal.launch.agent import Interrupted, Plan, run_job


def run(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT [ARGS]...", help="The script, and its own arguments."),
    ] = None,
    replicas: Annotated[int, typer.Option("-n", "--replicas", help="Processes to start.")] = 1,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT names a module, as in `python -m`.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(
            help="Seconds that a replica waits for another. [default: SHOAL_TIMEOUT or 1800]"
        ),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Where replicas meet; 0 picks a free port.")
    ] = 0,
) -> None:
    """Run a training script on several processes."""
    if not command:
        raise ValueError("Say which script to run: `shoal run -n 2 train.py`.")
    _check_target(command[0], module)
    plan = Plan(["-m", *command] if module else command, replicas, timeout, port)
    for how in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if how != signal.SIGHUP or signal.getsignal(how) != signal.SIG_IGN:  # Respect `nohup`.
            signal.signal(how, _interrupt)
    try:
        report = run_job(plan)
    except Interrupted as interruption:
        print(f"shoal: stopped by {interruption.how.name}.", file=sys.stderr)
        raise typer.Exit(128 + interruption.how) from None
    if report is not None:
        print(f"shoal: {report}", file=sys.stderr)
        raise typer.Exit(report.exit_code)


def _interrupt(number: int, frame: object) -> NoReturn:
    raise Interrupted(signal.Signals(number))


def _check_target(target: str, is_module: bool) -> None:
    if is_module:
        sys.path.insert(0, os.getcwd())
        package = target.partition(".")[0]  # Looking deeper would run the user's code here.
        found = package.isidentifier() and find_spec(package) is not None
        del sys.path[0]
        if not found or target.endswith(".py"):
            raise ValueError(f"There is no module `{target}`. To run a file, leave out -m.")
    elif Path(target).name.startswith("python") and not target.endswith(".py"):
        raise ValueError(f"Leave out `{target}`: `shoal run -n 2 train.py`.")
    elif not Path(target).is_file():
        raise ValueError(
            f"There is no script `{target}` (looking from {os.getcwd()}). Check the path, "
            "or add -m to run a module."
        )
