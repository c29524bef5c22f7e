"""Printing results as tables or as JSON. Most functions return the chart that `--plot` draws."""

import json
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table

from shoal.bench.charts import Comparisons, MemoryCurve, duration
from shoal.bench.embedding import WIDTH
from shoal.bench.setup import Setup
from shoal.bench.timing import Comparison
from shoal.bench.training import Memory, Result

Figures = dict[str, dict[str, float]]  # By model, and then by contender.
Memories = dict[str, dict[str, Memory]]  # Likewise.


def comparisons(chart: Comparisons) -> Comparisons:
    names = chart.contenders
    table = Table(
        chart.heading,
        *names,
        *(f"speed over {name}" for name in names[1:]),
        title=chart.title,
        caption="Medians over rounds, with the quartiles of each ratio.",
    )
    for label, result in chart.cases.items():
        times = [duration(result.median(name)) for name in names]
        table.add_row(label, *times, *(_speed_over(result, name) for name in names[1:]))
    _print_wide(table)
    return chart


def quartiles(title: str, result: Comparison) -> None:
    table = Table("launcher", "median", "quartiles", "range", title=title)
    for name, seconds in result.seconds.items():
        lower, median, upper = map(duration, result.quartiles(name))
        extremes = f"{duration(min(seconds))} to {duration(max(seconds))}"
        table.add_row(name, median, f"{lower} to {upper}", extremes)
    _print_wide(table)
    for name in list(result.seconds)[1:]:
        print(f"Speed over {name}: {_speed_over(result, name)}")


def memory_curve(chart: MemoryCurve) -> MemoryCurve:
    sizes, warm, last = chart.bytes_by_step, chart.warm_step, max(chart.bytes_by_step)
    highest = max((step for step in sizes if step >= warm), key=sizes.__getitem__)
    table = Table("when", "step", "memory of all replicas (RSS), MiB", title=chart.title)
    for when, step in (("after warm-up", warm), ("highest since", highest), ("at the end", last)):
        table.add_row(when, f"{step:,}", f"{sizes[step] / 2**20:,.2f}")
    _print_wide(table)
    grown = sizes[last] - sizes[warm]
    print(
        f"After warm-up, memory changed by {grown / 2**20:+,.2f} MiB ({grown / sizes[warm]:+.2%}), "
        f"or {grown / (last - warm):+,.1f} bytes a step."
    )
    return chart


def training(
    setup: Setup, replicas: int, results: dict[str, Result], memory: Memories, as_json: bool
) -> Comparisons:
    title = f"A training step on {replicas} replicas"
    title += "" if setup.algorithm == "sync" else f", {setup.algorithm}"
    title += f", on two hosts at {setup.link}" if setup.link else ""
    chart = Comparisons(title, "model", {model: result.step for model, result in results.items()})
    if as_json:
        print(
            json.dumps({"replicas": replicas, **_training_json(setup, results, memory)}, indent=2)
        )
        return chart
    comparisons(chart)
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
        sizes = {
            model: {
                "one model": results[model].model_bytes / 2**20,
                **{who: each.highest_bytes / 2**20 for who, each in row.items()},
                **{f"added by {who}": each.added_bytes / 2**20 for who, each in row.items()},
            }
            for model, row in memory.items()
        }
        _figures("Memory of all replicas (PSS), MiB", sizes, ",.1f")
        print("Added is over the processes' size before the model was built.")
    return chart


def _training_json(setup: Setup, results: dict[str, Result], memory: Memories) -> dict[str, Any]:
    def contender(model: str, who: str) -> dict[str, Any]:
        result, used = results[model], memory.get(model, {}).get(who)
        return {
            "step_seconds": result.step.median(who),
            "step_seconds_by_round": result.step.seconds[who],
            "samples_per_second": result.samples_per_second(who),
            "shoal_speed_quartiles": result.step.speed_over(who),
            "sent_bytes_per_step": result.sent_bytes.get(who),
            "memory_bytes": used and used.highest_bytes,
            "added_memory_bytes": used and used.added_bytes,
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
    return {**settings, "models": models}


def embedding(results: dict[int, Comparison], as_json: bool) -> Comparisons:
    cases = {
        f"{touched:,}": Comparison({f"{int(rows):,} rows": t for rows, t in result.seconds.items()})
        for touched, result in results.items()
    }
    chart = Comparisons(f"A server step on an embedding {WIDTH} wide", "rows touched", cases)
    if not as_json:
        return comparisons(chart)
    steps = [
        {"rows": int(rows), "touched": touched, "step_seconds": result.median(rows)}
        for touched, result in results.items()
        for rows in result.seconds
    ]
    print(json.dumps({"width": WIDTH, "steps": steps}, indent=2))
    return chart


def _speed_over(result: Comparison, name: str) -> str:
    return "{1:.2f} ({0:.2f}-{2:.2f})".format(*result.speed_over(name))


def _figures(title: str, figures: Figures, style: str) -> None:
    table = Table("model", *next(iter(figures.values())), title=title)
    for label, row in figures.items():
        table.add_row(label, *(format(figure, style) for figure in row.values()))
    _print_wide(table)


def _print_wide(table: Table) -> None:
    """Neither the title nor a cell is wrapped, even in a narrow terminal."""
    table.min_width = len(str(table.title))
    Console(width=max(Console().width, 120)).print(table)
