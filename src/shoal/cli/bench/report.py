"""Results as tables, and as JSON."""

import json
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table

from shoal.cli.bench.embedding import WIDTH
from shoal.cli.bench.setup import Setup
from shoal.cli.bench.timing import Comparison
from shoal.cli.bench.training import Result

Figures = dict[str, dict[str, float]]  # By model, and then by contender.


def comparisons(title: str, heading: str, results: dict[str, Comparison]) -> None:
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


def training(
    setup: Setup, replicas: int, results: dict[str, Result], memory: dict[str, dict[str, int]]
) -> None:
    title = f"A training step on {replicas} replicas"
    title += "" if setup.algorithm == "sync" else f", {setup.algorithm}"
    title += f", on two hosts at {setup.link}" if setup.link else ""
    comparisons(title, "model", {model: result.step for model, result in results.items()})
    if setup.straggler_seconds:
        rates = {
            model: {who: result.samples_per_second(who) for who in result.step.seconds}
            for model, result in results.items()
        }
        _figures("Samples a second, of all replicas", rates, ",.0f")
    if setup.link:
        sent = {
            model: {who: nbytes / result.model_bytes for who, nbytes in result.sent_bytes.items()}
            for model, result in results.items()
        }
        _figures("Sent by a host a step, over the model's bytes", sent, ".3f")
    if setup.monitor_every:
        for model, result in results.items():
            cost = result.step.speed_over("monitored")[1] - 1
            print(f"A monitor with every={setup.monitor_every} adds {cost:.1%} to {model}'s step.")
    if memory:
        sizes = {model: {who: n / 2**20 for who, n in row.items()} for model, row in memory.items()}
        _figures("Memory of all replicas (PSS), MiB", sizes, ",.0f")


def training_json(
    setup: Setup, replicas: int, results: dict[str, Result], memory: dict[str, dict[str, int]]
) -> None:
    def contender(model: str, who: str) -> dict[str, Any]:
        result = results[model]
        return {
            "step_seconds": result.step.median(who),
            "step_seconds_by_round": result.step.seconds[who],
            "samples_per_second": result.samples_per_second(who),
            "shoal_speed_quartiles": result.step.speed_over(who),
            "sent_bytes_per_step": result.sent_bytes.get(who),
            "memory_bytes": memory.get(model, {}).get(who),
        }

    models = {
        model: {
            "global_batch_size": result.global_batch_size,
            "model_bytes": result.model_bytes,
            "contenders": {who: contender(model, who) for who in result.step.seconds},
        }
        for model, result in results.items()
    }
    settings = {name: value for name, value in asdict(setup).items() if name != "workload"}
    print(json.dumps({"replicas": replicas, **settings, "models": models}, indent=2))


def embedding(results: dict[int, Comparison]) -> None:
    times = {
        f"{touched:,}": {
            f"{int(rows):,} rows": result.median(rows) * 1e6 for rows in result.seconds
        }
        for touched, result in results.items()
    }
    _figures(f"A server step on an embedding {WIDTH} wide, µs", times, ",.0f", "rows touched")


def embedding_json(results: dict[int, Comparison]) -> None:
    steps = [
        {"rows": int(rows), "touched": touched, "step_seconds": result.median(rows)}
        for touched, result in results.items()
        for rows in result.seconds
    ]
    print(json.dumps({"width": WIDTH, "steps": steps}, indent=2))


def _figures(title: str, figures: Figures, style: str, heading: str = "model") -> None:
    table = Table(heading, *next(iter(figures.values())), title=title, min_width=len(title))
    for label, row in figures.items():
        table.add_row(label, *(format(figure, style) for figure in row.values()))
    Console().print(table)
