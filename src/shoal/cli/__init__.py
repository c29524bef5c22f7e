"""The `shoal` command."""

import sys

import typer

from shoal.base.errors import ShoalError
from shoal.cli import bench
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
app.command()(doctor)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="shoal")
    except (ShoalError, ValueError) as error:
        print(f"shoal: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ShoalError) else 2)
