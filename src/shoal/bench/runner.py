"""What every benchmark runs on: its command, its jobs, its rounds, and its output."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch.distributed as dist
from typer import Context, Option, Typer

import shoal
from shoal import MultiWorkerMirroredStrategy, ShoalError, Strategy
from shoal.bench import jobs, timing
from shoal.bench.report import Results
from shoal.bench.timing import Contenders, Samples

T = TypeVar("T")
Cases = Iterable[tuple[str, Contenders]]  # Such as sizes, each with its label.
Benchmark = Callable[..., Results]

_DEFAULT_FILE = Path("shoal-bench.png")

Replicas = Annotated[int, Option("-n", "--replicas", help="Processes to start.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Plot = Annotated[bool, Option("--plot", help=f"Draw the results to {_DEFAULT_FILE}.")]
PlotFile = Annotated[Path | None, Option(metavar="FILE", help="Draw them to this PNG or SVG file.")]

app = Typer(no_args_is_help=True, rich_markup_mode=None)


@dataclass(frozen=True)
class Runner:
    """The options that benchmarks share, and the ways to run them."""

    replicas: Replicas = 1
    rounds: Annotated[int, Option(min=1, help="Turns that each contender gets.")] = 1
    seconds: Annotated[float, Option(min=0.001, help="The length of a turn.")] = 0.001
    as_json: Json = False

    def launch(self, fn: Callable[[], T], launchers: Iterable[list[str]] = (), ps: int = 0) -> T:
        """The chief's result of `fn` in a fresh job: `shoal.launch`'s, or that of `launchers`."""

        def on_replica() -> T:
            result = fn()
            if dist.is_initialized():  # Only now, as it must outlast the DDP models that use it.
                dist.destroy_process_group()
            return result

        if launchers:
            return jobs.call(launchers, self.replicas, on_replica)
        return shoal.launch(on_replica, self.replicas, ps=ps)[0]

    def job(self, work: Callable[..., T], *args: Any) -> T:
        """The chief's result of `work(strategy, *args)`, in a fresh job on CPUs."""
        return self.launch(lambda: work(on_cpus(), *args))

    def compare(self, strategy: Strategy, cases: Cases) -> dict[str, Samples]:
        """Time each case's contenders in turns. Every replica calls this."""
        rounds, seconds = self.rounds, self.seconds
        return {label: timing.compare(strategy, each, rounds, seconds) for label, each in cases}

    def race(self, cases: Callable[[Strategy], Cases]) -> dict[str, Samples]:
        """Compare the cases in a fresh job on CPUs."""
        return self.job(lambda strategy: self.compare(strategy, cases(strategy)))


def on_cpus() -> Strategy:
    return MultiWorkerMirroredStrategy(["cpu"])


def benchmark(fewest_replicas: int = 2, **defaults: Any) -> Callable[[Benchmark], Benchmark]:
    """Make a command of a function. What this returns takes the options, and prints the report.

    The function's first parameter is a dataclass of options, usually a `Runner`. The command has
    the fields that are given `defaults`, or else all; the other parameters; and those for plots.
    """

    def register(measure: Benchmark) -> Benchmark:
        first, *own = inspect.signature(measure).parameters.values()
        fields = inspect.signature(first.annotation).parameters
        shared = [fields[name].replace(default=value) for name, value in defaults.items()]

        def run(**options: Any) -> Results:
            given = {name: options.pop(name) for name in fields if name in options}
            if (replicas := given.get("replicas", fewest_replicas)) < fewest_replicas:
                raise ValueError(f"`-n` must be {fewest_replicas} or more, not {replicas}.")
            report = measure(first.annotation(**defaults | given), **options)
            report.show(given.get("as_json", False))
            return report

        def command(
            *, context: Context, plot: Plot = False, plot_file: PlotFile = None, **options: Any
        ) -> None:
            before = context.parent.params if context.parent else {}  # They may stand there too.
            wanted = plot or before.get("plot", False), plot_file or before.get("plot_file")
            measure_and_draw(lambda: [run(**options)], *wanted)

        *plotting, _ = inspect.signature(command).parameters.values()
        parameters = [*(shared or fields.values()), *own, *plotting]
        vars(command)["__signature__"] = inspect.Signature(parameters)  # Typer reads them there.
        app.command(measure.__name__, help=measure.__doc__)(command)
        return run

    return register


def measure_and_draw(measure: Callable[[], list[Results]], plot: bool, file: Path | None) -> None:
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
