"""`shoal check`."""

import math
import sys
import textwrap
from typing import Annotated

import typer

from shoal.base import environment
from shoal.base.arguments import require_whole_number
from shoal.check.jobs import UserScript, check_script
from shoal.cli.run import check_target, raise_on_signals
from shoal.launcher.supervisor import Interrupted


def check(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT [ARGS]...", help="The script, and its own arguments."),
    ] = None,
    replicas: Annotated[
        int, typer.Option("-n", "--replicas", help="Processes to compare with one.")
    ] = 3,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="SCRIPT names a module, as in `python -m`.")
    ] = False,
    steps: Annotated[int, typer.Option(help="Optimizer steps to compare.")] = 4,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long each run of the script may take.")
    ] = 600,
    run_on: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="How long the last run goes on after --steps, to meet errors."
        ),
    ] = 10,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="Let the script change your real files.")
    ] = False,
) -> None:
    """See whether a script trains on several processes as it does on one.

    Exits with 0 if it does, 1 if it does not, and 2 if that could not be judged.
    """
    if not command:
        raise ValueError("Say which script to check: `shoal check -n 3 train.py`.")
    require_whole_number("The number of replicas to compare with one", replicas, 2)
    require_whole_number("--steps", steps, 1)
    environment.timeout(timeout)
    if not 0 <= run_on < math.inf:
        raise ValueError(f"--run-on must be 0 or more seconds, not {run_on:g}. Try 10.")
    check_target(command[0], module, "check")
    raise_on_signals()
    script = UserScript(
        ["-m", *command] if module else command, timeout, is_sandboxed=not no_sandbox
    )
    try:
        verdict = check_script(script, replicas, steps, run_on)
    except Interrupted as interruption:
        print(f"shoal: stopped by {interruption.how.name}.", file=sys.stderr)
        raise typer.Exit(128 + interruption.how) from None
    for paragraph in verdict.paragraphs:
        is_laid_out = "\n" in paragraph  # As a traceback is.
        print(paragraph if is_laid_out else textwrap.fill(paragraph, 100, break_on_hyphens=False))
    raise typer.Exit(verdict.exit_code)
