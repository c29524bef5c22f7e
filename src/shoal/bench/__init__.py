"""`shoal bench`: Shoal beside its peers, measured in turns."""

import typer

from shoal.bench import commands
from shoal.bench.plotting import Plot, PlotFile, drawing, plottable

app = typer.Typer(
    help="Measure Shoal on this machine. With --plot and no command, it runs collectives (beside "
    "MPI, if that is installed) and train.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.command("collectives")(plottable(commands.bench_collectives))
app.command("train")(plottable(commands.bench_train))
app.command("epoch")(plottable(commands.bench_epoch))
app.command("soak")(plottable(commands.bench_soak))
app.command("profile")(plottable(commands.bench_profile))
app.command("embedding")(plottable(commands.bench_embedding))
app.command("threads")(plottable(commands.bench_threads))
app.command("backend")(plottable(commands.bench_backend))
app.command("restart")(plottable(commands.bench_restart))
app.command("save")(plottable(commands.bench_save))


@app.callback(invoke_without_command=True)
def bench(context: typer.Context, plot: Plot = False, plot_file: PlotFile = None) -> None:
    if context.invoked_subcommand is None:
        with drawing(plot, plot_file) as charts:
            charts += commands.bench_standard()
