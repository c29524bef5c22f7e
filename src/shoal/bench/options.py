"""The options that commands share. `--plot` and `--plot-file` stand before or after any command."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal import ShoalError
from shoal.bench.report import Chart
from shoal.bench.workloads import SIMPLE, STANDARD, WORKLOADS

_DEFAULT_FILE = Path("shoal-bench.png")

Replicas = Annotated[int, typer.Option("-n", "--replicas", min=2, help="Processes to start.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
_MODELS = (
    f"One of {', '.join(WORKLOADS)}; or module:function, which returns a model, inputs and targets."
)
Models = Annotated[
    list[str] | None, typer.Option(help=f"{_MODELS} [default: {', '.join(STANDARD)}]")
]
SimpleModels = Annotated[
    list[str] | None, typer.Option(help=f"{_MODELS} [default: {', '.join(SIMPLE)}]")
]
Seconds = Annotated[float, typer.Option(min=0.001, help="The length of a turn.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Plot = Annotated[bool, typer.Option("--plot", help=f"Draw the results to {_DEFAULT_FILE}.")]
PlotFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw them to this PNG or SVG file instead.")
]


def plottable(command: Callable[..., Chart]) -> Callable[..., None]:
    """`command` with both options added to its own. They draw the chart that it returns."""

    def run(
        *, context: typer.Context, plot: Plot = False, plot_file: PlotFile = None, **options: Any
    ) -> None:
        before = context.parent.params if context.parent else {}
        plot, plot_file = plot or before.get("plot", False), plot_file or before.get("plot_file")
        measure_and_draw(lambda: [command(**options)], plot, plot_file)

    # Typer finds the options in the signature.
    *added, _ = inspect.signature(run).parameters.values()
    own = inspect.signature(command).parameters.values()
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    run.__doc__ = command.__doc__
    return run


def measure_and_draw(measure: Callable[[], list[Chart]], plot: bool, file: Path | None) -> None:
    """What would prevent the drawing raises first, before minutes are spent on measuring."""
    if not (plot or file):
        measure()
        return
    path = Path(file or _DEFAULT_FILE)
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"Cannot draw to {path}. Give `--plot-file` a name in .png or .svg.")
    if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}/", os.W_OK):
        raise ValueError(f"Cannot write {path}. Choose another file with `--plot-file`.")
    try:
        from shoal.bench.figure import draw
    except ImportError as error:
        raise ShoalError(
            f"Plots need matplotlib, which cannot be imported: {error}. Run `pip install "
            "matplotlib`, or install Shoal with its `plot` extra."
        ) from None
    draw(measure()).savefig(path, dpi=130)
    print(f"Drew {path}.", file=sys.stderr)  # Standard output may be JSON.
