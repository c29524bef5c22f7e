"""The `shoal` command."""

import gc
import sys
from typing import Annotated

import typer

from shoal import __version__
from shoal.base.errors import ShoalError
from shoal.cli.check import check
from shoal.cli.doctor import doctor
from shoal.cli.run import run

app = typer.Typer(
    help="Train a PyTorch model on many cores, GPUs or machines, from your own loop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Everything after the script's name is the script's.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command(context_settings={"allow_interspersed_args": False})(check)
app.command()(doctor)


@app.callback(invoke_without_command=True)
def _options(
    show: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if show:
        print("shoal", __version__)
        raise typer.Exit


def main() -> None:
    if sys.argv[1:2] != ["run"]:  # A job should not wait for these imports.
        from shoal import bench

        app.add_typer(bench.app, name="bench")
    gc.freeze()  # Otherwise exiting spends half a second on collecting torch's modules.
    try:
        app(prog_name="shoal")
    except (ShoalError, ValueError) as error:
        print(f"shoal: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ShoalError) else 2)
