"""`shoal bench`: Shoal beside its peers, measured in turns within one job."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from shoal.cli.bench import backend, collectives, training
from shoal.cli.bench.timing import Comparison
from shoal.cli.bench.workloads import WORKLOADS
from shoal.launch.function import launch

app = typer.Typer(
    help="Measure Shoal on this machine.", no_args_is_help=True, rich_markup_mode=None
)

Replicas = Annotated[int, typer.Option("-n", "--replicas", min=2, help="Processes to start.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
Models = Annotated[
    list[str] | None, typer.Option(help=f"One of {', '.join(WORKLOADS)}. [default: all]")
]
Seconds = Annotated[float, typer.Option(min=0.001, help="The length of a turn.")]


@app.command("collectives")
def bench_collectives(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.1,
    max_bytes: Annotated[int, typer.Option(min=4, help="The largest size to try.")] = 64 << 20,
) -> None:
    """All-reduce of float32, beside Gloo."""
    results = launch(collectives.measure, replicas, (max_bytes, rounds, seconds))[0]
    _show(f"All-reduce on {replicas} replicas", "size", results)


@app.command("train")
def bench_train(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.5,
    model: Models = None,
    memory: Annotated[bool, typer.Option(help="Also measure memory, in a job for each.")] = True,
) -> None:
    """A training step, beside tuned DDP and the limit: the same step with no communication."""
    names = _choose(model)
    results = {
        name: launch(training.measure, replicas, (name, rounds, seconds))[0] for name in names
    }
    _show(f"A training step on {replicas} replicas", "model", results)
    if memory:
        table = Table("model", "Shoal", "DDP", title="Memory of all replicas (PSS), MiB")
        for name in names:
            totals = [
                sum(launch(training.memory, replicas, (name, who))) for who in ("Shoal", "DDP")
            ]
            table.add_row(name, *(f"{total / 2**20:,.0f}" for total in totals))
        Console().print(table)


@app.command("threads")
def bench_threads(replicas: Replicas = 2, rounds: Rounds = 9, seconds: Seconds = 0.5) -> None:
    """Replicas in one process: wide-mlp beside tuned DDP, and the cost of an empty `run`."""
    results = launch(training.measure_threads, replicas, ("wide-mlp", rounds, seconds))[0]
    _show(
        f"A training step on {replicas} concurrent threads", "model", {"wide-mlp": results["step"]}
    )
    for mode in results["run"].seconds:
        print(f"An empty run, {mode}: {results['run'].median(mode) * 1e6:.0f} µs")


@app.command("backend")
def bench_backend(
    replicas: Replicas = 2,
    rounds: Rounds = 9,
    seconds: Seconds = 0.5,
    model: Models = None,
    tuned: Annotated[bool, typer.Option(help="Use bucket views and a static graph.")] = False,
) -> None:
    """A DDP step on the "shoal" backend, beside the same step on Gloo."""
    results = {
        name: launch(backend.measure, replicas, (name, tuned, rounds, seconds))[0]
        for name in _choose(model)
    }
    _show(f"A {'tuned' if tuned else 'stock'} DDP step on {replicas} replicas", "model", results)


def _choose(model: list[str] | None) -> list[str]:
    names = model or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"Unknown model {unknown[0]!r}. Use one of {', '.join(WORKLOADS)}.")
    return names


def _show(title: str, heading: str, results: dict[str, Comparison]) -> None:
    names = list(next(iter(results.values())).seconds)
    table = Table(
        heading,
        *(f"{name}, µs" for name in names),
        *(f"speed over {name}" for name in names[1:]),
        title=title,
        caption="Medians over rounds, with the quartiles of each ratio.",
    )
    for label, result in results.items():
        times = [f"{result.median(name) * 1e6:,.1f}" for name in names]
        ratios = [
            "{1:.2f} ({0:.2f}-{2:.2f})".format(*result.speed_over(name)) for name in names[1:]
        ]
        table.add_row(label, *times, *ratios)
    Console(width=max(Console().width, 110)).print(table)
