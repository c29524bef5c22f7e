"""Comparing the results that rows get in two runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.state.contents import CONSTANTS
from shoal.whole.plan import NO_TENSOR, Axes
from shoal.whole.trial.refusals import NotRowWise
from shoal.whole.trial.runs import TrialRun

# How far results may differ by rounding, by the bytes of the narrowest floats that a run used.
TOLERANCES = {8: 1e-8, 4: 2e-3, 2: 0.25, 1: 0.5}
EXACTLY = 0.0
_MOST_COMPARED = 1 << 15  # Elements of a row.

OTHER_RESULTS = "gives a row other results beside other rows"


def results_of(run: TrialRun) -> list[Any]:
    """A kernel's are compared themselves: a later layer may scale them down, even to zero."""
    return [*run.outputs, *run.recorder.kernel_results]


def row_axes(few: TrialRun, twice: TrialRun) -> Axes:
    """That of each result."""
    if few.structure != twice.structure:
        raise NotRowWise("returns a container with an entry for each row")

    def axis_of(small: Any, large: Any) -> int | None:
        if not isinstance(small, Tensor):
            return NO_TENSOR
        return next((a for a, size in enumerate(small.shape) if size != large.shape[a]), None)

    return tuple(map(axis_of, results_of(few), results_of(twice)))


def agree(
    one: TrialRun, other: TrialRun, axes: Axes, tolerance: float, pairs: Sequence[Any] = ()
) -> bool:
    """Whether each row of `one` has its results in `other`; or the `pairs` of positions do."""
    ours, theirs = results_of(one), results_of(other)
    if one.structure != other.structure or not len(ours) == len(theirs) == len(axes):
        return False
    pairs = pairs or [(i, other.rows.index(row)) for i, row in enumerate(one.rows)]

    def is_same(mine: Any, their: Any, axis: int | None) -> bool:
        if axis == NO_TENSOR:
            return _is_same_constant(mine, their)
        if axis is None:
            return is_close(mine, their, tolerance)
        left, right = _parts(mine, axis, one), _parts(their, axis, other)
        return all(is_close(left[i], right[j], tolerance) for i, j in pairs)

    return all(map(is_same, ours, theirs, axes))


def _parts(tensor: Any, axis: int, run: TrialRun) -> Sequence[Tensor]:
    counts = run.sample and isinstance(tensor, Tensor) and run.sample.counts_along(tensor, axis)
    return tensor.split(counts, axis) if counts else by_row(tensor, axis, run.rows)


def by_row(tensor: Any, axis: int, rows: Sequence[int]) -> Sequence[Tensor]:
    """A part for each row. An axis that has been flattened with the next holds several entries."""
    if not isinstance(tensor, Tensor) or tensor.ndim <= axis or tensor.shape[axis] % len(rows):
        raise NotRowWise(OTHER_RESULTS)
    return tensor.tensor_split(len(rows), axis)


def sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _MOST_COMPARED | 1]


def is_close(one: Any, other: Any, tolerance: float) -> bool:
    if not isinstance(one, Tensor) or one.shape != other.shape:
        return False
    one, other = map(Tensor.detach if tolerance == EXACTLY else sample, (one, other))
    if tolerance == torch.inf or torch.equal(one, other):
        return True
    if not (one.is_floating_point() or one.is_complex()):
        return tolerance >= TOLERANCES[2]
    sizes = other.abs().double()
    scale = sizes[sizes < 1e9].mean().nan_to_num().item()  # Masks hold huge numbers.
    return torch.allclose(one, other, tolerance, tolerance * scale, equal_nan=True)


def _is_same_constant(one: Any, other: Any) -> bool:
    if one is other or (isinstance(one, CONSTANTS) and type(one) is type(other) and one == other):
        return True
    # Such as a cache that is still empty.
    is_alike = repr(type(one)) == repr(type(other)) and hasattr(one, "__dict__")
    return is_alike and not callable(one) and repr(vars(one)) == repr(vars(other))
