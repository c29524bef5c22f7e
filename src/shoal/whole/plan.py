"""How a module is to be called, and the ways of cutting its arguments that are worth a trial."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from shoal.whole.divisions.division import Division
from shoal.whole.holdings import held_in
from shoal.whole.split.storage import Order
from shoal.whole.split.tensor import SplitTensor

Axes = tuple[int | None, ...]  # For each leaf, the axis of its rows, or None if it has none.
Divisions = tuple[Division | None, ...]
_T = TypeVar("_T")

NO_TENSOR = -1  # In place of an output's axis.
UNUSED = -2  # In place of the axis of a tensor in an object, if the module leaves it alone.
_MOST_GUESSES = 8


class Plan(NamedTuple):
    """What a trial has found. The module is row-wise unless there is a `reason` to open it."""

    reason: str = ""  # It completes "opened, because it ...".
    axis: int = 0  # Of the first argument that has rows.
    inputs: Axes = ()  # Of the leaves, and then of what objects among them hold. See `holdings.py`.
    outputs: Axes = ()  # Of the results, and then of what those objects hold afterwards.
    replaced: tuple[int, ...] = ()  # Among what those held, the positions of tensors it drops.
    written: tuple[int, ...] = ()  # Among the `inputs`, those with rows that it changes in place.
    least_rows: int = 1  # A module that squeezes its tensors cannot take a share of one row.
    # How tensors lay in memory in the trial, which a share of one row cannot show.
    result_orders: tuple[Order, ...] = ()
    draws: tuple[tuple[int, int, Order], ...] = ()  # A random tensor's `ndim`, row axis and order.
    has_own_stream: bool = False  # Whether its draws cannot be made to be one process's.
    has_effects: bool = False  # It updates a buffer, or communicates, as BatchNorm does.
    has_dynamic_shapes: bool = False  # Whether shapes inside it depend on the data.
    goes_by_shape: bool = False  # Whether it may act otherwise on longer or shorter axes.
    loose_ends: str = ""  # The uses of lengths that make it so.
    conditions: tuple[Any, ...] = ()  # On the arguments' lengths. See `trial/lengths.py`.
    is_vouched: bool = False  # By the user. If no trial could run, `outputs` is empty.
    gathers: bool = False  # Opened, it needs plain arguments, and plain results of its layers.
    may_split_inputs: bool = False  # Opened, it is known to take a batch along the usual axis.
    opens_children: bool = False  # Opened, so is all inside it.
    # On a ragged batch, these take the places of `inputs`, `outputs` and `draws`.
    divisions: Divisions = ()
    results: Divisions = ()
    ragged_draws: tuple[tuple[tuple[int, ...], int], ...] = ()  # In turn: axes, and their level.
    # On a padded batch, for each result and each draw: which axes have which mask's positions.
    result_positions: tuple[dict[int, int], ...] = ()
    drawn_positions: tuple[dict[int, int], ...] = ()
    manner: str = ""  # It completes "divided ...", where that is not simply along an axis.

    @property
    def returns_entries(self) -> bool:
        """Whether any result is of tokens, nodes or the like, and not of rows."""
        return bool(self.results) and any(getattr(each, "level", 0) for each in self.results)

    def __str__(self) -> str:
        if self.reason:
            return f"opened, because it {self.reason}"
        if self.manner:
            return f"divided{self.manner}"
        return f"divided along axis {self.axis}{', as `row_wise` says' if self.is_vouched else ''}"


TOO_FEW_ROWS = Plan("was given too few rows to divide")


def lead_of(leaves: Sequence[Any]) -> Tensor | None:
    """The argument that says how many rows there are: the first split one, or else the first."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
    return next((t for t in tensors if isinstance(t, SplitTensor)), tensors[0] if tensors else None)


def guess_axes(leaves: Sequence[Any], lead: Tensor, axis: int) -> Iterator[Axes]:
    """Where each argument's rows may be, if the lead's are along `axis`; the likeliest first.

    An axis of the right length may be so by chance, and an LSTM's state has its rows on another
    axis than its input, so there can be several guesses.
    """
    rows = lead.shape[axis]

    def choices(leaf: Any) -> list[int | None]:
        if leaf is lead:
            return [axis]
        fitting = [a for a, size in enumerate(getattr(leaf, "shape", ())) if size == rows]
        preferred = leaf.split_axis if isinstance(leaf, SplitTensor) else axis
        return [*sorted(fitting, key=lambda a: a != preferred), None]

    options = [choices(leaf) if isinstance(leaf, Tensor) else [None] for leaf in leaves]
    for axes in likeliest(options):
        yield from (axes + held for held in held_in(leaves).guess_axes(rows, axis))


def likeliest(options: Sequence[Sequence[_T]]) -> Iterator[tuple[_T, ...]]:
    """A few ways to take one of each. Those that pass over the fewest first options come first."""
    ranks = itertools.islice(itertools.product(*(range(len(each)) for each in options)), 4096)
    for chosen in sorted(ranks, key=lambda rank: sum(map(bool, rank)))[:_MOST_GUESSES]:
        yield tuple(each[index] for each, index in zip(options, chosen, strict=True))
