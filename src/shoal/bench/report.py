"""From samples to ratios and tables, and to the two kinds of chart that `--plot` draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from rich.console import Console
from rich.table import Table

from shoal.bench.timing import Samples


@dataclass(frozen=True)
class Comparisons:
    """The same contenders in several cases, such as sizes. `heading` says what the cases are."""

    title: str
    heading: str
    cases: dict[str, Samples]

    @property
    def contenders(self) -> list[str]:
        return list(next(iter(self.cases.values())))

    def show(self) -> Self:
        rows = {
            label: {name: duration(quartiles(seconds)[1]) for name, seconds in samples.items()}
            | {f"speed over {name}": describe_speed(samples, name) for name in self.contenders[1:]}
            for label, samples in self.cases.items()
        }
        caption = "Medians over rounds, with the quartiles of each ratio."
        print_table(self.title, self.heading, rows, caption)
        return self


@dataclass(frozen=True)
class MemoryCurve:
    title: str
    bytes_by_step: dict[int, int]
    warm_step: int  # The first that was sampled after the warm-up.


Chart = Comparisons | MemoryCurve


def quartiles(values: Sequence[float]) -> list[float]:
    return list(np.quantile(values, [0.25, 0.5, 0.75]))


def speed_over(samples: Samples, name: str) -> list[float]:
    """The quartiles of the first contender's speed over `name`'s, taken round by round."""
    return quartiles(list(np.divide(samples[name], next(iter(samples.values())))))


def describe_speed(samples: Samples, name: str) -> str:
    return "{1:.2f} ({0:.2f}-{2:.2f})".format(*speed_over(samples, name))


def duration(seconds: float) -> str:
    """Three significant figures, in the unit that suits them: "1.62 µs", "160 ms"."""
    rounded = float(f"{seconds:.3g}")  # First, so that 999.7 µs becomes 1.00 ms.
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
    scale, unit = next((each for each in units if rounded >= each[0]), units[-1])
    value = round(rounded / scale, 2)
    return f"{value:,.{(value < 10) + (value < 100)}f} {unit}"


def print_table(
    title: str, heading: str, rows: Mapping[str, Mapping[str, str]], caption: str | None = None
) -> None:
    """`rows` has the cells by label and column. Nothing is wrapped, even in a narrow terminal."""
    columns = next(iter(rows.values()))
    table = Table(heading, *columns, title=title, caption=caption, min_width=len(title))
    for label, cells in rows.items():
        table.add_row(label, *cells.values())
    Console(width=max(Console().width, 120)).print(table)
