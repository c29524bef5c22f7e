"""Gathering the evidence that a module's padding is inert.

The module must be row-wise. Then a row must get the same results when it is cut as when it is
padded, and when its padding holds other tokens. An axis that the cut shortens has positions.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.nests import map_leaves, tensors_in
from shoal.whole.boundary import as_plain
from shoal.whole.graphs import nodes_behind
from shoal.whole.padding.batch import PaddedBatch, Sequences, Windows, cut
from shoal.whole.plan import NO_TENSOR, Plan
from shoal.whole.split.storage import order_of, pick_rows
from shoal.whole.trial.comparing import TOLERANCES, is_close
from shoal.whole.trial.evidence import judge
from shoal.whole.trial.recorder import Event, Mark, takes_only_the_shape
from shoal.whole.trial.refusals import Inconclusive, refuse
from shoal.whole.trial.runs import Roles, Subject, TrialRun, unwatched

_NOT_INERT = "gives a row other results without its padding"


def try_row(
    module: nn.Module, roles: Roles, given: PaddedBatch, batch: PaddedBatch, row: int
) -> tuple[Plan, list[Subject]]:
    """Whether cutting this `row` of `batch` gives what the call that was `given` does.

    Every replica calls this. Raises `NotRowWise`.
    """
    windows = batch.windows([row])
    rows = [row, max(set(range(batch.rows)) - {row}, key=batch.lengths().__getitem__)]
    padded, numbered = _two_rows(given, rows), _two_rows(batch, rows)
    subjects = [judged := _Masked(module, given, padded, roles)]
    plan = judge(judged, 0, batch.rows, is_guess=False)
    if plan.least_rows > 1 or plan.has_effects:
        raise refuse("cannot be called on one row after another")
    widths = [spans.width for spans in batch.spans]
    goes_by_width = plan.goes_by_shape or "mod" in repr(plan.conditions)
    goes_by_width |= any(_may_single_out(event, widths) for event in judged.events)
    # Rounding to 16 bits would hide a slight effect. A kernel must meet float32's bound as it is.
    kind = _InFloat32 if judged.float_bytes == 2 and not judged.has_kernel else _Masked
    tolerance = TOLERANCES[max(judged.float_bytes, 4)]
    # With the same shapes the same kernels run, so far less may differ. Experts' shapes do change.
    is_routed = plan.has_dynamic_shapes or any(x.name == "grouped_mm" for x in judged.events)
    bounds = tolerance, max(tolerance ** (1.5 if is_routed else 3), 1e-12)

    tried = [windows]
    if (halved := [*map(_halved, windows, widths)]) != windows:
        tried.append(halved)
    if goes_by_width:  # Only a long row has all the positions that might read the padding.
        ends = zip(windows, widths, strict=True)
        tried.append([slice(min(w.start, 1), max(w.stop, width - 1)) for w, width in ends])
    for shown in tried:
        leaves = _filled(given, padded, windows, shown)
        pairs = zip(_filled(batch, numbered, windows, shown), batch.sequences, strict=True)
        shortened = [cut(x, sequences, shown).clone() if sequences else x for x, sequences in pairs]
        variants = (given, leaves), (batch, shortened), (given, _filled(given, leaves, shown))
        subjects += [kind(module, call, each, roles) for call, each in variants]
        whole, short, other = (subject.run_first_row() for subject in subjects[-3:])
        if whole.structure != short.structure:
            raise refuse(_NOT_INERT)
        if shown is windows:
            find = _Finder(batch, windows)
            outputs = [*map(find.in_result, whole.outputs, short.outputs, plan.outputs)]
            drawn = [[] if plan.has_own_stream else _drawn_shapes(x, plan) for x in (whole, short)]
        for index, sequences in enumerate(outputs):
            if plan.outputs[index] != NO_TENSOR:
                expected, beside = (cut(r.outputs[index], sequences, shown) for r in (whole, other))
                if not all(map(is_close, (short.outputs[index], beside), [expected] * 2, bounds)):
                    raise refuse(_NOT_INERT)
    if len(drawn[0]) != len(drawn[1]):
        raise refuse(_NOT_INERT)
    draws = (*map(find.in_shapes, *drawn),)  # Their axes are counted as in `apart_from_rows`.
    plan = plan._replace(result_positions=(*outputs,), drawn_positions=draws)
    return plan._replace(goes_by_shape=goes_by_width), [*subjects]


def apart_from_rows(shape: Sequence[int], axis: int, rows: int) -> tuple[int, ...]:
    """With the rows on an axis of their own. They may have been flattened with the positions."""
    return (*shape[:axis], rows, shape[axis] // rows, *shape[axis + 1 :]) if shape else ()


def _two_rows(batch: PaddedBatch, rows: list[int]) -> list[Any]:
    def pick(leaf: Any, axis: int | None) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        picked = pick_rows(as_plain(leaf.detach()), axis, rows, order_of(leaf))
        return picked.requires_grad_(leaf.requires_grad)

    return [*map(pick, batch.leaves, batch.row_axes)]


def _filled(batch: PaddedBatch, leaves: list[Any], row: Windows, shown: Windows = ()) -> list[Any]:
    """A token from the first `row` replaces its padding; or the row becomes what is `shown`."""
    filled = [*leaves]
    for index, (leaf, sequences) in enumerate(zip(leaves, batch.sequences, strict=True)):
        if (shown or index not in batch.masks) and batch.row_axes[index] == 0 and sequences:
            window, old, other = row[sequences[1]], leaf.detach()[0], leaf.detach().clone()
            token = 1 if index in batch.masks else old[(window.start + window.stop) // 2]
            other[0, shown[sequences[1]] if shown else slice(None)] = token
            other[0, window] = old[window]
            if index in batch.masks:
                other[0, : shown[sequences[1]].start] = other[0, shown[sequences[1]].stop :] = 0
            filled[index] = other.requires_grad_(leaf.requires_grad)
    return filled


def _halved(window: slice, width: int) -> slice:
    """A little padding has too slight an effect to be seen, and later rows may have more."""
    start, stop, middle = window.start, window.stop, (window.start + window.stop) // 2
    if not 0.75 * width < stop - start < width:
        return window
    return slice(start, middle + 1) if stop < width else slice(middle - 1, stop)


def _may_single_out(event: Event, widths: list[int]) -> bool:
    """Whether it may act otherwise on some positions, as `distance > 100` and `x[:, ::64]` do."""
    is_on_masks = not all(value.dtype.is_floating_point for value in event.outputs)
    keys = event.settings if is_on_masks else ("diagonal", "step")
    numbers = [event.settings.get(key) for key in keys if not key.startswith("dim")]
    numbers += [n for value in event.inputs if value.dtype is torch.bool for n in value.shape]
    sizes = {abs(n) for n in numbers if isinstance(n, (int, float))} - {*widths}
    return event.name == Mark.ITEM or any(1 < size < 1 << 31 for size in sizes)


def _drawn_shapes(run: TrialRun, plan: Plan) -> list[tuple[int, ...]]:
    axes = {ndim: axis for ndim, axis, _ in plan.draws} | {0: 0}
    draws = [event for event in run.recorder.events if event.is_random or event.name == _CERTAIN]
    if any(len(event.inputs) > 1 or "p" in [v.argument for v in event.inputs] for event in draws):
        raise refuse("draws at random with a tensor of chances")
    shapes = [event.outputs[0].shape for event in draws]
    return [apart_from_rows(shape, axes[len(shape)], 1) for shape in shapes]


@final
class _Finder:
    """Tells which mask an axis belongs to, by its lengths before and after the cut."""

    def __init__(self, batch: PaddedBatch, windows: Windows) -> None:
        pairs = zip(batch.spans, windows, strict=True)
        self._lengths = [(spans.width, window.stop - window.start) for spans, window in pairs]

    def in_shapes(self, padded: Sequence[int], short: Sequence[int]) -> Sequences:
        pairs = enumerate(zip(padded, short, strict=False))
        changed = {axis: (before, after) for axis, (before, after) in pairs if before != after}
        if len(padded) != len(short) or not all(pair in self._lengths for pair in changed.values()):
            raise refuse("pools or regroups its positions")
        if any(self._lengths.count(pair) > 1 for pair in changed.values()):
            raise Inconclusive("has two masks that cannot be told apart in this batch")
        return {axis: self._lengths.index(pair) for axis, pair in changed.items()}

    def in_result(self, padded: Any, short: Any, row_axis: int | None) -> Sequences:
        if row_axis is None or row_axis == NO_TENSOR:
            is_object = hasattr(padded, "__dict__") and not isinstance(padded, Tensor)
            is_alike = is_object or repr(padded) == repr(short)
            if getattr(padded, "requires_grad", False) or not is_alike:
                raise refuse("returns something of the whole batch, as a sliding cache does")
            return {}
        if padded.shape[row_axis] != 1:
            raise refuse("returns its positions flattened with its rows")
        return self.in_shapes(padded.shape, short.shape)


# ---- A trial that allows for the habits of text models ----

_CERTAIN = "a draw that decides nothing"


class _Masked(Subject):
    def __init__(
        self, module: nn.Module, batch: PaddedBatch, leaves: list[Any], roles: Roles
    ) -> None:
        super().__init__(module, batch.call, leaves, batch.row_axes, roles)
        with_rows = [index for index, axis in enumerate(batch.row_axes) if axis is not None]
        self._is_mask = [index in batch.masks for index in with_rows]

    def run_first_row(self) -> TrialRun:
        try:
            return self.run([0])
        finally:
            self.close()

    def run(self, *args: Any, **kwargs: Any) -> TrialRun:
        run = super().run(*args, **kwargs)
        self.events = events = run.recorder.events  # A trial ends with a run on one row.
        events[:] = _with_certain_draws([*_without_tests_for_padding(events, self._is_mask)])
        return run

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        """An adapter or a gate that starts at zero would hide what it does to the padding later."""
        twin = super()._copy_tensor(tensor)
        with unwatched():
            if twin.requires_grad and type(twin) is nn.Parameter and not twin.flatten()[:64].any():
                noise = torch.arange(twin.numel(), device=twin.device).sin() / 50
                twin.data = noise.view(twin.shape).to(twin)
                self._is_private[compat.storage_id(twin)] = False
        return twin

    def _inspect_graph(self, outputs: list[Any], returned: list[Any], inputs: list[Tensor]) -> bool:
        """A pooled result may come from the hidden states: the real call sees to their hooks. And
        frozen embeddings may be made to require a gradient, which nobody outside can then read."""
        results = [each for each in outputs if isinstance(each, Tensor)]
        known = {*map(id, results), *(id(twin) for _, twin in self._tensors)}
        leaves = [node.variable for node in nodes_behind(results, 0) if hasattr(node, "variable")]
        inner = [leaf for leaf in leaves if id(leaf) not in known]
        return super()._inspect_graph(outputs, [], inputs + inner)


@final
class _InFloat32(_Masked):
    """Each operator gets copies of its own, so the weights are never all held twice."""

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        with torch.autocast(tensors_in((args, kwargs))[0].device.type, enabled=False):
            return super()._forward(module, args, kwargs)

    def _operate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (op.is_view or op is torch.ops.aten.embedding.default):  # Those take whole weights.
            args, kwargs = map_leaves(_widen, (args, kwargs))
        result = super()._operate(op, args, kwargs)
        return result if op.is_view else map_leaves(_widen, result)


def _widen(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to(_widen(leaf.dtype))
    return torch.float32 if leaf is torch.bfloat16 or leaf is torch.float16 else leaf


def _without_tests_for_padding(events: list[Event], is_mask: list[bool]) -> Iterator[Event]:
    """`if mask.all():` reads the whole batch, to take a short cut. The trial goes both ways."""
    inputs = [value.storage for value in events[0].outputs]
    of_masks = {storage for storage, flag in zip(inputs, is_mask, strict=True) if flag}
    of_others, sums, tests = set(inputs) - of_masks, dict[int, int](), set[int]()
    for event in events:
        sources = {value.storage for value in event.inputs if not takes_only_the_shape(event.name)}
        results = {value.storage for value in (*event.outputs, *event.written)}
        if sources & of_others or event.name == Mark.KERNEL:
            of_others |= results
        elif sources & of_masks:
            of_masks |= results
            first = event.inputs[0]
            if event.name == Mark.ITEM and first.storage in tests:
                continue
            if event.name == "sum":
                sums |= dict.fromkeys(results, prod(first.shape))
            full_count = sums.get(first.storage, -1)
            is_count = event.name == "eq" and event.settings.get("other") == full_count
            tests = tests | results if event.name == "all" or is_count else tests - results
        yield event


def _with_certain_draws(events: list[Event]) -> list[Event]:
    """LayerDrop draws one number for the whole batch. At a rate of 0 it decides nothing."""
    for index, event in enumerate(events):
        if event.name == "rand" and not event.outputs[0].shape:
            storage = event.outputs[0].storage
            uses = [use for use in events if any(value.storage == storage for value in use.inputs)]
            if all(use.name == "lt" and use.settings.get("other") == 0 for use in uses):
                events[index] = event._replace(name=_CERTAIN, is_random=False)
    return events
