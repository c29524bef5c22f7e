"""The options `--plot` and `--plot-file`, which may stand before or after any command."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal import ShoalError
from shoal.bench.charts import Chart

_DEFAULT_FILE = Path("shoal-bench.png")

Plot = Annotated[bool, typer.Option("--plot", help=f"Draw the results to {_DEFAULT_FILE}.")]
PlotFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw them to this PNG or SVG file instead.")
]


def plottable(command: Callable[..., list[Chart]]) -> Callable[..., None]:
    """`command` with both options added to its own. They draw the charts that it returns."""

    def run(
        *, context: typer.Context, plot: Plot = False, plot_file: PlotFile = None, **options: Any
    ) -> None:
        before = context.parent.params if context.parent else {}
        with drawing(plot or before.get("plot"), plot_file or before.get("plot_file")) as charts:
            charts += command(**options)

    # Typer finds the options in the signature.
    *added, _ = inspect.signature(run).parameters.values()
    own = inspect.signature(command).parameters.values()
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    run.__doc__ = command.__doc__
    return run


@contextmanager
def drawing(plot: bool | None, file: Path | str | None) -> Iterator[list[Chart]]:
    """A list whose charts are drawn afterwards, if either option was given.

    What would prevent the drawing raises on entry, before minutes are spent on measuring.
    """
    charts: list[Chart] = []
    if not (plot or file):
        yield charts
        return
    path = Path(file or _DEFAULT_FILE)
    _require_writable_image(path)
    try:
        from shoal.bench.figure import draw
    except ImportError as error:
        raise ShoalError(
            f"Plots need matplotlib, which cannot be imported: {error}. Run `pip install "
            "matplotlib`, or install Shoal with its `plot` extra."
        ) from None
    yield charts
    draw(charts).savefig(path, dpi=130)
    print(f"Drew {path}.", file=sys.stderr)  # Standard output may be JSON.


def _require_writable_image(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"Cannot draw to {path}. Give `--plot-file` a name in .png or .svg.")
    try:
        existed = path.exists()
        path.open("ab").close()
    except OSError as error:
        raise ValueError(
            f"Cannot write {path}: {error.strerror}. Choose another file with `--plot-file`."
        ) from None
    if not existed:
        path.resolve().unlink()
