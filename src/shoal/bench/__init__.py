"""`shoal bench`: Shoal beside its peers.

A command times its contenders in turns (`timing`) and hands the samples to `report`, which prints
them and returns the chart that `--plot` draws.
"""

import typer

from shoal.bench.all_reduce import collectives, has_mpi
from shoal.bench.first_steps import trials
from shoal.bench.loading import loader
from shoal.bench.masks import masks
from shoal.bench.options import Plot, PlotFile, measure_and_draw, plottable
from shoal.bench.recovery import ready, restart
from shoal.bench.saving import checkpoints, save
from shoal.bench.sharding import shard
from shoal.bench.soaking import soak
from shoal.bench.steps import backend, embedding, profile, threads
from shoal.bench.training import train
from shoal.bench.whole_jobs import epoch, start

_COMMANDS = (
    *(collectives, train, start, epoch, loader, trials, masks, soak, profile),
    *(embedding, threads, backend, shard, restart, ready, save, checkpoints),
)

app = typer.Typer(
    help="Measure Shoal on this machine. With --plot and no command, it runs collectives (beside "
    "MPI, if that is installed) and train.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in _COMMANDS:
    app.command(command.__name__)(plottable(command))


@app.callback(invoke_without_command=True)
def bench(context: typer.Context, plot: Plot = False, plot_file: PlotFile = None) -> None:
    if context.invoked_subcommand is None:
        measure_and_draw(lambda: [collectives(with_mpi=has_mpi()), train()], plot, plot_file)
