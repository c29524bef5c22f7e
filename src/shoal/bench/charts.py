"""What a benchmark found, in the two shapes that are printed and drawn."""

from dataclasses import dataclass

from shoal.bench.timing import Comparison


@dataclass(frozen=True)
class Comparisons:
    """The same contenders in several cases, such as sizes. `heading` says what the cases are."""

    title: str
    heading: str
    cases: dict[str, Comparison]

    @property
    def contenders(self) -> list[str]:
        return list(next(iter(self.cases.values())).seconds)


@dataclass(frozen=True)
class MemoryCurve:
    title: str
    bytes_by_step: dict[int, int]

    @property
    def warm_step(self) -> int:
        """The first step sampled after the warm-up, which is a tenth of the run."""
        last = max(self.bytes_by_step)
        return min(step for step in self.bytes_by_step if 10 * step >= last)


Chart = Comparisons | MemoryCurve


def duration(seconds: float) -> str:
    """Three significant figures, in the unit that suits them: "1.62 µs", "160 ms"."""
    rounded = float(f"{seconds:.3g}")  # First, so that 999.7 µs becomes 1.00 ms.
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
    scale, unit = next((each for each in units if rounded >= each[0]), units[-1])
    value = round(rounded / scale, 2)
    return f"{value:,.{(value < 10) + (value < 100)}f} {unit}"
