"""What a benchmark returns: samples, from which come ratios, tables and charts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from shoal.bench.timing import Samples

Rows = Mapping[str, Mapping[str, str]]  # The cells of a table, by label and column.


@dataclass
class Results:
    title: str
    _: KW_ONLY
    notes: Sequence[str | Table] = ()
    figures: Any = None  # What `--json` prints.

    def tables(self) -> Iterator[Table]:
        return iter(())

    def show(self, as_json: bool = False) -> None:
        if as_json:
            return print(json.dumps(self.figures, indent=2))
        # Nothing is wrapped, even in a narrow terminal.
        console = Console(width=max(Console().width, 120), markup=False, highlight=False)
        console.print(*self.tables(), *self.notes, sep="\n")


@dataclass
class Comparisons(Results):
    """The same contenders in several cases, such as sizes. `heading` says what the cases are.

    The first contender is compared with the rest; or, given `subjects`, each of those with the
    contenders that are not. `subjects` has what to call each.
    """

    heading: str
    cases: dict[str, Samples]
    subjects: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.contenders = list(next(iter(self.cases.values())))
        self.subjects = self.subjects or {name: name for name in self.contenders[:1]}
        self.peers = [name for name in self.contenders if name not in self.subjects]

    def tables(self) -> Iterator[Table]:
        rows = {
            label: {name: duration(quartiles(seconds)[1]) for name, seconds in samples.items()}
            for label, samples in self.cases.items()
        }
        yield table(self.title, self.heading, rows)
        caption = "Medians over rounds, with the quartiles of each ratio."
        for subject, words in self.subjects.items() if self.peers else ():
            rows = {
                label: {f"speed over {n}": spread(ratios(samples, n, subject)) for n in self.peers}
                for label, samples in self.cases.items()
            }
            yield table(f"Speed of {words}", self.heading, rows, caption)


@dataclass
class MemoryCurve(Results):
    bytes_by_step: dict[int, int]
    warm_step: int  # The first that was sampled after the warm-up.


def quartiles(values: Sequence[float]) -> list[float]:
    return list(np.quantile(values, [0.25, 0.5, 0.75]))


def ratios(samples: Samples, name: str, other: str) -> list[float]:
    """Round by round, `name`'s time over `other`'s, which is `other`'s speed over `name`'s."""
    return list(np.divide(samples[name], samples[other]))


def spread(values: Sequence[float], write: Any = "{:.2f}".format) -> str:
    """The median and the quartiles: "1.06 (1.04-1.13)"."""
    return "{1} ({0}-{2})".format(*map(write, quartiles(values)))


def duration(seconds: float) -> str:
    """Three significant figures, in the unit that suits them: "1.62 µs", "160 ms"."""
    rounded = float(f"{seconds:.3g}")  # First, so that 999.7 µs becomes 1.00 ms.
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
    scale, unit = next((each for each in units if rounded >= each[0]), units[-1])
    value = round(rounded / scale, 2)
    return f"{value:,.{(value < 10) + (value < 100)}f} {unit}"


def table(title: str, heading: str, rows: Rows, caption: str = "") -> Table:
    """A row may lack some of the columns."""
    columns = dict.fromkeys(column for cells in rows.values() for column in cells)
    width = max(len(title), len(caption))
    result = Table(heading, *columns, title=title, caption=caption, min_width=width)
    for label, cells in rows.items():
        result.add_row(label, *(cells.get(column, "") for column in columns))
    return result
