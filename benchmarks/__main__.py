"""python -m benchmarks [--way WAY]... [--task TASK]...: `make bench-wide` runs them all.

DDP has bucket views and a static graph, and all have fused AdamW. DDP computes something else
where rows meet: on CPUs its BatchNorm sees only a replica's rows, and so do its Dice and
contrastive losses, which on two replicas score half as many pairs. "parts" are processes that each
take their own rows, and never add up their results. Both pad only their own rows. "one" is one
process with all the rows and cores. Two hosts are joined by loopback.
"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks import results
from benchmarks.ways import TASKS, WAYS, measure
from shoal import ShoalError
from shoal.bench.runner import Runner


def wide(
    way: Annotated[list[str], Option(help=f"One of {', '.join(WAYS)}.")] = [*WAYS],  # noqa: B006
    task: Annotated[list[str] | None, Option(help=f"One of {', '.join(TASKS)}.")] = None,
    rounds: Annotated[int, Option(min=1, help="Turns for each; at most 3 on a large model.")] = 5,
    seconds: Annotated[float, Option(min=0.001, help="The least length of a turn.")] = 0.1,
    file: Annotated[Path, Option(help="Results are appended to it.")] = results.DEFAULT_FILE,
    resume: Annotated[bool, Option(help="Leave out what the file has already.")] = False,
):
    """Time many models on two replicas, through each way to call Shoal."""
    if unknown := {*way} - {*WAYS} or {*(task or ())} - {*TASKS}:
        raise typer.BadParameter(f"Unknown way or task {unknown.pop()!r}. `--help` lists them.")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    done = results.read(file) if resume else {}
    for name in way:
        tasks = [each for each in task or WAYS[name].tasks.split() if (name, each) not in done]
        _run(Runner(2, rounds, seconds), name, tasks, file.resolve())


def _run(runner, way, tasks, file):
    """One job times all the tasks. If one fails, that is its result, and a new job goes on."""
    while tasks:
        before = file.read_text().count("\n")
        try:
            return runner.launch(partial(measure, runner, way, tasks, file))
        except ShoalError as error:
            finished = file.read_text().count("\n") - before
            failed, *tasks = tasks[finished:] or tasks[-1:]  # The job may fail as it ends.
            results.append(file, way, failed, error=str(error))


if __name__ == "__main__":
    typer.run(wide)
