"""A call of a row-wise module: its arguments go in as this replica's rows, and its results out.

Each argument is taken by its division, the module runs once or in pieces, and results are joined.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import cycle, zip_longest
from operator import is_
from typing import Any, Protocol, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import tensors_in
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole import arguments, boundary, draws
from shoal.whole.boundary import Observer, RowLayout
from shoal.whole.divisions.batch import Batch, level_of_rows
from shoal.whole.divisions.division import Axis, Division
from shoal.whole.divisions.flex import FlexMask
from shoal.whole.divisions.lists import Items, listed
from shoal.whole.divisions.share import OwnRows
from shoal.whole.holdings import Holdings, held_in, with_held
from shoal.whole.plan import NO_TENSOR, UNUSED, Plan
from shoal.whole.site import Site
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import order_of
from shoal.whole.work import in_parts

_UNFORESEEN = (
    "On this replica's rows, {} returned {}. What a module returns must not depend on the values "
    "in its batch. Return the same tensors every time, each with the same number of entries a row."
)
_NOT_ROWS = (
    "`row_wise` says that {} is row-wise, but for shares of {} rows it returned tensors of shapes "
    "{}. Each result must have the rows along one axis. Leave its class out of `row_wise`."
)
_WATCHED = (
    "A gradient was asked for with respect to a tensor that {} stored in an argument, such as a "
    "cache, or computed another result from. It would lack what flows through that module itself. "
    "Register any forward hook on a layer inside the module, which opens it."
)

_Joining = RowLayout | Division | None  # How a result belongs to the rows.


class Pieces(Protocol):
    """A way to run a replica's rows a few at a time, with the draws of one process."""

    fraction: float  # Of one process's work.
    sources: list[Tensor]  # Those of the results that others were computed from.

    def run(self, call: Any, inside: list[Any]) -> Any:
        """The result for all of them. `inside` has their part of each of the call's leaves."""


@final
class RowWiseCall:
    """How arguments of these very shapes are divided, or of these values if a `batch` is ragged."""

    def __init__(
        self, site: Site, plan: Plan, sizes: Sizes, batch: Batch = (), pieces: Pieces | None = None
    ) -> None:
        self._name, self._forward = site.name, site.forward
        self._context, self._report, self._observer = site.context, site.report, site.observer
        self._plan = plan
        self._sizes = sizes
        self._pieces = pieces
        self._communicator = communicator = site.report.communicator
        self._rows = sizes[communicator.rank]
        # A share of one row, or joined pieces, cannot show how the whole would lie in memory.
        self._has_trials_orders = 1 in sizes or pieces is not None
        self._share = OwnRows(batch or [level_of_rows(sum(sizes))], sizes, communicator)
        along = {a: a if a in (None, UNUSED) else Axis(a) for a in set(plan.inputs)}
        self._inputs = plan.divisions or [*map(along.get, plan.inputs)]
        self._has_lists = Items in map(type, plan.divisions)
        self._outputs: dict[Hashable, Sequence[_Joining]] = {}  # The latest, by their shapes.

    def run(self, call: Any, leaves: list[Any], may_gather: bool) -> Any:
        """`call` has the arguments and the keywords, and `leaves` is all that those contain."""
        held, first = held_in(leaves), len(leaves)
        inside = arguments.map_once(self._enter, with_held(leaves), self._inputs)
        held.fill(inside[first:])
        for position in self._plan.replaced:  # Or a cache would take twice its memory.
            inside[first + position] = held.values[position] = None
        # What each stands for, by its `id`. Of ragged arguments, only a tensor stays as it was.
        outside = dict(zip(map(id, inside), with_held(leaves), strict=True))
        if self._plan.divisions:
            outside = {id(each): outside[id(each)] for each in inside if type(each) is Tensor}
        try:
            result = self._run(call, leaves, inside)
        except BaseException:
            held.restore(lambda position, own: self._as_whole(first + position, own))
            raise

        for index in self._plan.written:  # Unless its rows were copied, this moves no data.
            held.values[index - first].copy_(self._as_whole(index, inside[index]))
        after = Holdings(held.objects) if held.objects else held
        result = listed(result) if self._has_lists else result
        outputs = arguments.leaves_of(result, after.holders)
        stored = [  # What a trial has seen it leave alone may not have been cut.
            None if axis == NO_TENSOR and id(each) in outside else each
            for each, axis in zip_longest(after.values, self._plan.outputs[len(outputs) :])
        ]
        layouts, observer = self._layouts([*outputs, *stored]), self._observer
        kept: list[Tensor] = []  # The gradients of its results do not pass through these.
        for own, layout in zip(stored, layouts[len(outputs) :], strict=True):
            if isinstance(own, Tensor) and id(own) not in outside:
                outside[id(own)] = self._leave(own, layout, False, observer)
                if own.requires_grad and not any(own is output for output in outputs):
                    kept.append(outside[id(own)])
        self._communicator.is_decoding |= bool(stored) and not torch.is_grad_enabled()
        after.fill(map(outside.get, map(id, after.values), after.values))
        for own in self._pieces.sources if self._pieces else ():
            layout = layouts[[*map(id, outputs)].index(id(own))]
            outside[id(own)] = self._leave(own, layout, may_gather, observer)
            kept.append(outside[id(own)])
        if kept:
            observer = partial(self._observe_beside, kept)
        for output, layout in zip(outputs, layouts, strict=False):
            if id(output) not in outside:
                outside[id(output)] = self._leave(output, layout, may_gather, observer)
        if not isinstance(result, Tensor):
            return arguments.unflatten(result, map(outside.get, map(id, outputs)), after.holders)
        return outside[id(result)]

    def _run(self, call: Any, leaves: list[Any], inside: list[Any]) -> Any:
        plan, context, rank = self._plan, self._context, self._communicator.rank
        context.loop.on_rows(self._rows)
        context.own_share = (self._pieces or self._share).fraction
        if self._pieces:
            run: Any = partial(self._pieces.run, call, inside)
        elif not call[1] and len(call[0]) == len(leaves) and all(map(is_, call[0], leaves)):
            run = partial(self._forward, inside, {})
        else:
            run = partial(self._forward, *arguments.unflatten(call, iter(inside)))
        has_draws = plan.draws or plan.ragged_draws
        # Compiled code draws in a way of its own.
        if plan.has_own_stream or (has_draws and context.compiler is not None):
            self._report.draws_apart |= (is_sure := bool(plan.outputs or plan.results))
            with draws.own_stream(tensors_in(inside)[0].device, rank, is_sure):
                return run()
        if self._pieces or not has_draws:
            return run()
        if plan.ragged_draws:
            drawing: Any = draws.diverted(partial(self._fill, cycle(plan.ragged_draws)))
        else:
            drawing = draws.as_one_process(plan.draws, self._sizes, rank)
        with drawing, in_parts():
            return run()

    def _fill(self, planned: Iterator[Any], op: Any, own: Tensor, *args: Any, **kwargs: Any) -> Any:
        axes, level = next(planned)
        length = self._share.sizes[level][self._communicator.rank]
        if any(own.shape[axis : axis + 1] != (length,) for axis in axes):
            raise ShoalError(_UNFORESEEN.format(self._name, "from other draws than in its trial"))
        return self._share.fill(axes, level, op, own, *args, **kwargs)

    # ---- Arguments and results ----

    def _enter(self, leaf: Any, division: Division | int | None) -> Any:
        if isinstance(division, int):  # It is `UNUSED`.
            return leaf
        if not isinstance(leaf, Tensor):
            division = FlexMask() if arguments.is_block_mask(type(leaf)) else division
            return leaf if division is None else division.take(leaf, self._share)
        if division is None:
            plain = boundary.as_plain(leaf, f"an argument of {self._name}")
            inside = boundary.enter_whole(plain, self._communicator)
        else:
            inside = division.take(leaf, self._share)
        if vars(leaf) and inside is not leaf:
            inside = inside.view_as(inside)  # It may be what the split tensor itself holds.
            vars(inside).update(vars(leaf))
        return inside

    def _layouts(self, outputs: list[Any]) -> Sequence[_Joining]:
        plan, group = self._plan, self._communicator.group
        if plan.divisions:
            self._require(len(outputs) == len(plan.results))
            return plan.results
        shapes = tuple([each.shape if isinstance(each, Tensor) else None for each in outputs])
        if shapes in self._outputs and not plan.has_dynamic_shapes:
            return self._outputs[shapes]
        columns: Any = [()] * len(shapes)  # Each result's shape on every replica.
        if plan.has_dynamic_shapes:  # As with `x[mask]`, only each replica knows its own lengths.
            everyone = all_gather_json(group, named(f"leaving {self._name}"), shapes)
            columns = zip(*everyone, strict=True)
        if plan.is_vouched and not plan.outputs:
            layouts = list(map(self._find_layout, columns))
        else:
            self._require([x is None for x in shapes] == [a == NO_TENSOR for a in plan.outputs])
            layouts = list(map(self._layout, plan.outputs, shapes, columns))
        if self._has_trials_orders and not plan.has_dynamic_shapes:
            pairs = zip_longest(layouts, plan.result_orders)
            layouts = [layout and layout._replace(order=order) for layout, order in pairs]
        self._outputs = {shapes: layouts}
        return layouts

    def _require(self, is_as_in_trial: bool) -> None:
        if not is_as_in_trial:
            raise ShoalError(_UNFORESEEN.format(self._name, "other things than in its trial"))

    def _layout(self, axis: int | None, own_shape: Any, everyones: Any) -> RowLayout | None:
        if axis is None or axis == NO_TENSOR:
            return None
        if everyones:
            return RowLayout(axis, tuple(shape[axis] for shape in everyones), self._communicator)
        a_row, rest = divmod(own_shape[axis], self._rows)
        if rest:
            what = f"{own_shape[axis]} entries for {self._rows} rows"
            raise ShoalError(_UNFORESEEN.format(self._name, what))
        return RowLayout(axis, tuple(size * a_row for size in self._sizes), self._communicator)

    def _find_layout(self, shapes: tuple[Any, ...]) -> RowLayout | None:
        """With no trial, the rows are where all replicas' lengths follow their shares."""
        if all(shape is None for shape in shapes):
            return None
        lengths = dict(enumerate(zip(*[shape or () for shape in shapes], strict=False)))
        axes = sorted(lengths, key=lambda axis: axis != self._plan.axis)
        varying = [axis for axis in axes if len(set(lengths[axis])) > 1]
        exact = [axis for axis in axes if lengths[axis] == self._sizes]
        flattened = [axis for axis in axes if axis == 0 and lengths[0][0] % self._sizes[0] == 0]
        found = varying or (len(set(self._sizes)) == 1 and (exact or flattened))
        if not found or len(varying) > 1:
            raise ShoalError(_NOT_ROWS.format(self._name, self._sizes, shapes))
        return self._layout(found[0], None, shapes)

    def _leave(self, output: Any, layout: _Joining, may_gather: bool, see: Observer) -> Any:
        if layout is None:
            has_gradient = isinstance(output, Tensor) and output.requires_grad
            return boundary.leave_whole(output) if has_gradient else output
        if not isinstance(layout, RowLayout):
            return layout.join(output, self._share, partial(self._glue, may_gather))
        if not (output.is_contiguous() or self._has_trials_orders or self._plan.has_dynamic_shapes):
            layout = layout._replace(order=order_of(output))
        shape = output.shape
        elements = (
            shape[: layout.axis].numel() * sum(layout.sizes) * shape[layout.axis + 1 :].numel()
        )
        gathers = may_gather and elements <= boundary.SMALL
        if not gathers:
            self._report.split_bytes += elements * output.itemsize
        return boundary.leave(output, layout, gathers, see)

    def _glue(self, may_gather: bool, own: Tensor, axis: int, level: int | None) -> Tensor:
        share, communicator, length = self._share, self._communicator, own.shape[axis]
        sizes = communicator.share_counts(length, "a list") if level is None else share.sizes[level]
        self._require(length == sizes[communicator.rank])
        whole = self._leave(own, RowLayout(axis, sizes, communicator), may_gather, self._observer)
        if level and share.batch[level].is_interleaved:
            places = share.by_replica(own, level).argsort()
            return boundary.as_plain(whole).index_select(axis, places)
        return whole  # type: ignore[no-any-return]

    def _as_whole(self, index: int, own: Tensor) -> Any:
        """The split tensor for rows that are like those of this input."""
        layout = RowLayout(self._plan.inputs[index] or 0, self._sizes, self._communicator)
        return self._leave(own, layout, False, self._observer)

    def _observe_beside(self, stored: list[Tensor], grad: Tensor) -> None:
        """The gradient of the module's result does not pass through what it `stored`, outside."""
        if any(map(compat.tracing.is_gradient_watched, stored)):
            raise ShoalError(_WATCHED.format(self._name))
        stored.clear()
        self._observer(grad)
