"""`shoal check`."""

import math
import textwrap
from typing import Annotated

from typer import Exit, Option

from shoal.base import environment
from shoal.base.arguments import require_whole_number
from shoal.check.jobs import UserScript, check_script
from shoal.cli.run import ModuleOption, ScriptArgument, command_words, stopped_by_signals


def check(
    command: ScriptArgument = None,
    replicas: Annotated[int, Option("-n", "--replicas", help="Processes to compare with one.")] = 3,
    module: ModuleOption = False,
    steps: Annotated[int, Option(help="Optimizer steps to compare.")] = 4,
    timeout: Annotated[float, Option(help="Seconds that each run of the script may take.")] = 600,
    run_on: Annotated[
        float, Option(help="Seconds that the last run goes on after --steps, to meet errors.")
    ] = 10,
    no_sandbox: Annotated[
        bool, Option("--no-sandbox", help="Let the script change your real files.")
    ] = False,
) -> None:
    """See whether a script trains on several processes as it does on one.

    Exits with 0 if it does, 1 if it does not, and 2 if that could not be judged.

    In the sandbox, system folders are read-only, as is what another user owns outside the working
    folder. A folder that is mounted on demand must be mounted first. TMPDIR needs twice the size of
    the trained weights for each step.
    """
    require_whole_number("The number of replicas to compare with one", replicas, 2)
    require_whole_number("--steps", steps, 1)
    environment.timeout(timeout)
    if not 0 <= run_on < math.inf:
        raise ValueError(f"--run-on must be 0 or more seconds, not {run_on:g}. Try 10.")
    script = UserScript(
        command_words(command, module, "check"), timeout, is_sandboxed=not no_sandbox
    )
    with stopped_by_signals():
        verdict = check_script(script, replicas, steps, run_on)
    for paragraph in verdict.paragraphs:
        is_laid_out = "\n" in paragraph  # As a traceback is.
        print(paragraph if is_laid_out else textwrap.fill(paragraph, 100, break_on_hyphens=False))
    raise Exit(verdict.exit_code)
