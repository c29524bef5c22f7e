"""`shoal bench`: Shoal beside its peers.

A benchmark is a function that says what its contenders do, and returns a report. `runner.py` makes
a command of it, starts its jobs, times the contenders in turns, and prints and draws the report.
"""

import typer

from shoal.bench import language, saving, sharding, soaking, steps, whole_jobs  # noqa: F401
from shoal.bench.operations import collectives, has_mpi
from shoal.bench.runner import Plot, PlotFile, app, measure_and_draw
from shoal.bench.training import train


@app.callback(invoke_without_command=True)
def bench(context: typer.Context, plot: Plot = False, plot_file: PlotFile = None) -> None:
    """Measure Shoal on this machine.

    With --plot and no command, it runs collectives (beside MPI, if that is installed) and train.
    """
    if context.invoked_subcommand is None:
        measure_and_draw(lambda: [collectives(mpi=has_mpi()), train()], plot, plot_file)
