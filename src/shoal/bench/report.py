"""From samples to ratios and tables, and to the two kinds of chart that `--plot` draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from rich.console import Console
from rich.table import Table

from shoal.bench.timing import Samples


@dataclass(frozen=True)
class Comparisons:
    """The same contenders in several cases, such as sizes. `heading` says what the cases are.

    The first contender is compared with the rest; or, given `subjects`, each of those with the
    contenders that are not. `subjects` has what to call each.
    """

    title: str
    heading: str
    cases: dict[str, Samples]
    subjects: dict[str, str] = field(default_factory=dict)

    @property
    def contenders(self) -> list[str]:
        return list(next(iter(self.cases.values())))

    @property
    def peers(self) -> list[str]:
        ours = self.subjects or self.contenders[:1]
        return [name for name in self.contenders if name not in ours]

    def show(self) -> Self:
        def speeds(samples: Samples, of: str | None = None) -> dict[str, str]:
            return {f"speed over {name}": describe_speed(samples, name, of) for name in self.peers}

        caption = "Medians over rounds, with the quartiles of each ratio."
        rows = {
            label: {name: duration(quartiles(seconds)[1]) for name, seconds in samples.items()}
            | ({} if self.subjects else speeds(samples))
            for label, samples in self.cases.items()
        }
        print_table(self.title, self.heading, rows, None if self.subjects else caption)
        for subject, words in self.subjects.items():
            rows = {label: speeds(samples, subject) for label, samples in self.cases.items()}
            print_table(f"Speed of {words}", self.heading, rows, caption)
        return self


@dataclass(frozen=True)
class MemoryCurve:
    title: str
    bytes_by_step: dict[int, int]
    warm_step: int  # The first that was sampled after the warm-up.


Chart = Comparisons | MemoryCurve


def quartiles(values: Sequence[float]) -> list[float]:
    return list(np.quantile(values, [0.25, 0.5, 0.75]))


def speed_over(samples: Samples, name: str, of: str | None = None) -> list[float]:
    """The quartiles of `of`'s speed over `name`'s, round by round. By default `of` is the first."""
    return quartiles(list(np.divide(samples[name], samples[of or next(iter(samples))])))


def describe_speed(samples: Samples, name: str, of: str | None = None) -> str:
    return "{1:.2f} ({0:.2f}-{2:.2f})".format(*speed_over(samples, name, of))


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
