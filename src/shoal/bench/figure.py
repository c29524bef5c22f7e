"""Charts as one figure, a row for each. Only this module needs matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullFormatter

from shoal.bench.report import Comparisons, MemoryCurve, Results, duration, quartiles, ratios

_PANEL_INCHES = (6.5, 4.2)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_STYLES = (("#0072B2", "o"), ("#D55E00", "s"), ("#009E73", "^"), ("#CC79A7", "D"), ("#E69F00", "v"))


def draw(charts: Sequence[Results]) -> Figure:
    width, height = _PANEL_INCHES
    speeds = max(len(chart.subjects) if isinstance(chart, Comparisons) else 0 for chart in charts)
    size = width * (1 + max(1, speeds)), height * len(charts)
    figure = Figure(figsize=size, layout="constrained")
    rows = figure.subfigures(len(charts), squeeze=False).flat
    for row, chart in zip(rows, charts, strict=True):
        row.suptitle(chart.title, fontweight="bold")
        if isinstance(chart, Comparisons):
            _comparisons(row, chart)
        elif isinstance(chart, MemoryCurve):
            _memory(row.add_subplot(), chart)
    for axes in figure.axes:
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _comparisons(row: SubFigure, chart: Comparisons) -> None:
    """Times on the left. Beside them, for each subject, its speed over each peer's."""
    names, subjects = chart.contenders, chart.subjects if chart.peers else {}
    times, *panels = row.subplots(1, 1 + len(subjects), squeeze=False)[0]
    for index, name in enumerate(names):
        spreads = [quartiles(samples[name]) for samples in chart.cases.values()]
        _points(times, _places(chart, names, name), spreads, name, index)
    _label(times, chart, "Time (lower is better)")
    times.yaxis.set_major_formatter(lambda seconds, _: duration(seconds))
    for axes, (subject, words) in zip(panels, subjects.items(), strict=True):
        _speeds(axes, chart, subject)
        _label(axes, chart, f"Speed of {words} (higher is better)")
        axes.yaxis.set_major_formatter("{x:,g}\N{MULTIPLICATION SIGN}")


def _speeds(axes: Axes, chart: Comparisons, subject: str) -> None:
    for name in chart.peers:
        places = _places(chart, chart.peers, name)
        speeds = [quartiles(ratios(samples, name, subject)) for samples in chart.cases.values()]
        _points(axes, places, speeds, f"over {name}", chart.contenders.index(name))
        for place, (_, median, upper) in zip(places, speeds, strict=True):
            label = f"{median:.2f}" if median < 10 else f"{median:,.0f}"
            above: dict[str, Any] = {"xytext": (0, 5), "textcoords": "offset points"}
            axes.annotate(label, (place, upper), fontsize=8, ha="center", **above)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1, label="as fast")


def _places(chart: Comparisons, names: list[str], name: str) -> np.ndarray:
    """Where `name`'s points go, so that those of `names` stand side by side in each case."""
    offset = (names.index(name) + 0.5) / len(names) - 0.5
    return np.arange(len(chart.cases)) + min(0.8, 0.28 * len(names)) * offset


def _points(axes: Axes, x: np.ndarray, spreads: list[list[float]], label: str, style: int) -> None:
    lower, median, upper = np.transpose(spreads)
    color, marker = _STYLES[style % len(_STYLES)]
    whiskers = (median - lower, upper - median)
    axes.errorbar(x, median, whiskers, fmt=marker, color=color, ms=5, capsize=4, label=label)


def _label(axes: Axes, chart: Comparisons, quantity: str) -> None:
    count = len(chart.cases)
    axes.set_xticks(range(count), list(chart.cases), rotation=30 if count > 5 else 0)
    axes.set(xlim=(-0.5, count - 0.5), xlabel=chart.heading, ylabel=quantity)
    axes.set_title("Medians over rounds; whiskers span the quartiles", fontsize=9, color="dimgray")
    span = axes.dataLim.ymax / axes.dataLim.ymin
    if span < 10:
        axes.set_ylim(0, 1.15 * axes.dataLim.ymax)
        return
    axes.set_yscale("log")
    axes.margins(y=0.1)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 1000 else (1,)))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _memory(axes: Axes, chart: MemoryCurve) -> None:
    mebibytes = [nbytes / 2**20 for nbytes in chart.bytes_by_step.values()]
    axes.plot(list(chart.bytes_by_step), mebibytes, ".-", color=_STYLES[0][0], label="Shoal")
    axes.axvspan(0, chart.warm_step, color="gray", alpha=0.15, label="warm-up")
    axes.set(xlabel="step", ylabel="Memory of all replicas (RSS), MiB", xlim=(0, None))
    axes.set_ylim(0, 1.15 * max(mebibytes))
    axes.xaxis.set_major_formatter("{x:,.0f}")
