"""Finding, from two recorded runs, the operations by which one row can affect another.

The second run has the first one's rows twice over. So both take the same path, and an axis is a
*row axis* exactly if its length differs between them. This needs no arithmetic on values: it sees
coupling that a few rows do not show, such as an expert's capacity, and rounding cannot fool it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shoal.whole.trial.recorder import Event, Mark, Value, takes_only_the_shape
from shoal.whole.trial.refusals import MixesRows, NotRowWise
from shoal.whole.trial.sorting import SORTS, Sorts
from shoal.whole.trial.taints import Kind, Operand, Taint

_CLEAN = Taint(Kind.CONSTANT)

_COMPARING = frozenset([Mark.ITEM, "equal", "allclose", "is_nonzero", Mark.TO_PYTHON])
# Their `dim` may be a row axis: they only rearrange axes, or pick rows by an index that is judged
# on its own.
_HARMLESS_DIM = frozenset(
    "unsqueeze squeeze permute stack index_select index_add index_copy repeat_interleave".split()  # noqa: SIM905
)
# They may make a row axis out of none, since every row gets the same.
_FILLING = frozenset("expand repeat empty empty_strided zeros ones full cat stack".split())  # noqa: SIM905
# The arguments that may follow the number of rows, since they only say how large a tensor is.
_SIZES = frozenset(
    """size shape stride storage_offset start end length N n repeats output_size split_size
    split_sizes input_size""".split()  # noqa: SIM905
)


def require_uncoupled(few: Sequence[Event], twice: Sequence[Event]) -> None:
    """Raise `NotRowWise` if anything that mixes rows reaches a result, the module or Python."""
    require_same_operations(few, twice)
    of_view: dict[tuple[Any, ...], Taint] = {}
    of_storage: dict[int, Taint] = {}  # What writes have added, for all of its views.
    sorts = Sorts()

    def taint_of(value: Value) -> Taint:
        return max(of_view.get(value[:2], _CLEAN), of_storage.get(value.storage, _CLEAN))

    for small, large in zip(few, twice, strict=True):
        axes_in = [*map(row_axes_of, small.inputs, large.inputs)]
        axes_out = [*map(row_axes_of, small.outputs, large.outputs)]
        taints = [*map(taint_of, large.inputs)]
        if large.name == Mark.SLICED:
            if large.settings["dim"] in axes_in[0] and small.settings == large.settings:
                raise NotRowWise("slices its rows")
        elif large.name in (Mark.OUTPUT, Mark.KEPT, *_COMPARING):
            if any(map(sorts.is_sorted, large.inputs)):
                taints.append(Taint(Kind.MIXED, SORTS))
            _judge_exit(large.name, max(taints), any(axes_in))
        else:
            if large.name in (Mark.INPUT, Mark.KERNEL):  # `kernels.py` judges what is inside those.
                taint = max(
                    Taint(Kind.ROWS) if any(axes_out) else _CLEAN, *map(taint_of, large.outputs)
                )
            else:
                taint = _result(small, large, taints, axes_in, axes_out)
            operands = [*map(Operand, large.inputs, taints, axes_in)]
            results = sorts.follow(large, operands, axes_out, taint)
            for value, result in zip(large.outputs, results, strict=True):
                of_view[value[:2]] = result
            for value in large.written:
                of_storage[value.storage] = max(*results or [taint], taint_of(value))


def require_same_operations(few: Sequence[Event], more: Sequence[Event]) -> None:
    if [event.name for event in few] != [event.name for event in more]:
        raise NotRowWise("runs other operations on more rows, as a Python loop over them does")
    for small, large in zip(few, more, strict=True):
        if len(small.inputs) != len(large.inputs) or len(small.outputs) != len(large.outputs):
            raise NotRowWise(f"takes its rows apart, or joins them one by one, in `{large.name}`")


def row_axes_of(small: Value, large: Value) -> list[int]:
    if len(small.shape) != len(large.shape):
        raise NotRowWise("makes tensors whose rank depends on the number of rows")
    return [axis for axis, size in enumerate(small.shape) if size != large.shape[axis]]


def _judge_exit(name: str, taint: Taint, has_rows: bool) -> None:
    if name == Mark.KEPT and (taint.kind or has_rows):
        raise NotRowWise("keeps something of its rows", on_any_axis=True)
    if taint.kind > Kind.ROWS:
        branches = "" if name == Mark.OUTPUT else ", and Python code goes by the result"
        raise MixesRows(f"{taint.cause}{branches}")
    if name != Mark.OUTPUT and taint.kind:
        raise NotRowWise("reads its rows' values in Python")


def _result(
    small: Event, large: Event, taints: list[Taint], axes_in: list[Any], axes_out: list[Any]
) -> Taint:
    """What the outputs of one operation depend on."""
    name, has_rows_in, has_rows_out = large.name, any(axes_in), any(axes_out)
    if large.is_random and not has_rows_out:
        raise NotRowWise("draws at random once for the whole batch", on_any_axis=True)
    for key in large.settings.keys() - _SIZES if large.is_aten else ():
        ours, theirs = small.settings.get(key), large.settings[key]
        if isinstance(theirs, (int, float, complex, list)) and repr(ours) != repr(theirs):
            return Taint(Kind.MIXED, f"computes with the number of rows, in `{name}`")
    taint = Taint(Kind.ROWS) if large.is_random else _CLEAN  # Each row has draws of its own.
    if takes_only_the_shape(name):
        return taint

    # Positions are harmless as an index, as in `x[arange(len(x)), labels]`.
    for value, each in zip(large.inputs, taints, strict=True):
        is_index = each.kind is Kind.POSITIONS and value.argument in ("index", "indices", "offsets")
        taint = max(taint, Taint(Kind.ROWS) if is_index else each)
    if name == "nonzero" and taint.kind is Kind.MIXED and not has_rows_in:
        return _CLEAN  # It lists the experts that have rows. Those without would add nothing.
    if taint.kind is Kind.MIXED:
        return taint
    if name == "randperm":
        return Taint(Kind.MIXED, "shuffles its rows")
    if has_rows_out and not has_rows_in and name not in _FILLING and not large.is_random:
        return Taint(Kind.POSITIONS, f"goes by where a row stands in the batch, in `{name}`")
    if name == "lift_fresh" and has_rows_in:
        return Taint(Kind.POSITIONS, "makes a tensor from a list with an entry for each row")
    if has_rows_in and large.outputs and not has_rows_out:
        return Taint(Kind.MIXED, f"combines its rows, in `{name}`")
    if any(len(axes) > 1 for axes in axes_out):
        return Taint(Kind.MIXED, f"pairs its rows with one another, in `{name}`")
    if has_rows_in and set(axes_in[0]) & set(_axes_worked_along(small, large)):
        return Taint(Kind.MIXED, f"works along its rows, in `{name}`")
    return taint


def _axes_worked_along(small: Event, large: Event) -> Sequence[int]:
    """Those of its first tensor along which an operation combines or moves elements."""
    name, settings, shape = large.name, large.settings, large.inputs[0].shape
    rank = len(shape)
    if "scaled_dot_product" in name:
        return range(rank - 2, rank)
    if "batch_norm" in name:
        # `instance_norm` folds the rows into the channels, each of which has its own statistics.
        is_training = settings.get("training", "no_training" not in name)
        return (0, *range(2, rank)) if is_training else ()
    if "normalized_shape" in settings:
        return range(rank - len(settings["normalized_shape"]), rank)
    if "diagonal" in settings:  # As for `tril`, which may leave a few rows as they are.
        return range(rank - 2, rank)
    if name in ("convolution", "native_group_norm"):
        return range(1, rank)
    if name == "slice" and large.outputs[0].shape == shape:
        end = settings["end"]
        if end != small.settings["end"] or (end or torch.inf) >= 1 << 62:
            return ()  # All of it, whatever its length.
    dims = settings.get("dim", settings.get("dims", settings.get("dimension")))
    if name in _HARMLESS_DIM or not rank:
        return ()
    if name == "roll" and not dims:
        return range(rank)
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or ())]
