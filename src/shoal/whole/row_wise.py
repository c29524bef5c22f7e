"""A call of a row-wise module: its arguments go in as this replica's rows, and its results out."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, final

from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole import boundary, draws
from shoal.whole.arguments import Inventory, flatten, is_object, map_once, unflatten
from shoal.whole.block_masks import is_block_mask, rows_of_mask
from shoal.whole.boundary import SMALL, Layout
from shoal.whole.context import own_stream
from shoal.whole.plan import NO_TENSOR
from shoal.whole.planner import Verdict
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import in_order, order_of
from shoal.whole.work import in_parts

if TYPE_CHECKING:
    from shoal.whole.model import DistributedModel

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
    "cache. It would lack what flows through that module itself. Register any forward hook on a "
    "layer inside the module, which opens it."
)


@final
class RowWiseCall:
    """How arguments of these very shapes are divided, by a plan that says they can be."""

    def __init__(
        self,
        name: str,
        verdict: Verdict,
        sizes: Sizes,
        leaves: list[Any],
        model: "DistributedModel",
    ) -> None:
        self._name = name
        self._plan = plan = verdict.plan
        self._orders = verdict.orders
        self._has_one_row = min(sizes) == 1  # On some replica, and all must find one order.
        self._sizes = sizes
        self._model = model
        self._communicator = communicator = model.communicator
        self._rows = sizes[communicator.rank]
        self._inputs = [a if a is None else Layout(a, sizes, communicator) for a in plan.inputs]
        self._objects = [index for index, leaf in enumerate(leaves) if is_object(leaf)]
        self._draw_axes = dict(plan.draw_axes)
        self._outputs: dict[Hashable, list[Layout | None]] = {}  # The latest, by their shapes.

    @property
    def has_own_stream(self) -> bool:
        """Compiled code draws in a way of its own."""
        is_compiled = self._model.context.compiler is not None
        return self._plan.has_own_stream or (is_compiled and bool(self._draw_axes))

    def run(
        self, forward: Callable[..., Any], call: Any, leaves: list[Any], may_gather: bool
    ) -> Any:
        """`call` has the containers of the `leaves`, or is None if they are the arguments."""
        plan, context = self._plan, self._model.context
        inside = map_once(self._enter, leaves, self._inputs)
        outside = dict(zip(map(id, inside), leaves, strict=True))  # By what stands for it inside.
        args, kwargs = unflatten(call, iter(inside)) if call else (inside, {})
        context.loop.on_rows(self._rows)
        context.own_share = self._rows / sum(self._sizes)
        if plan.draw_axes and not self.has_own_stream:
            where = self._draw_axes, self._orders.of_draws, self._sizes, self._communicator.rank
            with draws.as_one_process(*where), in_parts():
                result = forward(args, kwargs)
        elif self.has_own_stream:
            self._model.report.draws_apart |= bool(plan.outputs)
            lead = next(leaf for leaf in inside if isinstance(leaf, Tensor))
            with own_stream(lead.device, self._communicator.rank, is_sure=bool(plan.outputs)):
                result = forward(args, kwargs)
        else:
            result = forward(args, kwargs)

        outputs: list[Any] = []
        flatten(result, outputs, into_objects=True)
        slots = self._stored(leaves, len(outputs)) if self._objects else []
        layouts = self._layouts([*outputs, *[slot and slot[0][slot[1]] for slot in slots]])
        observer = self._model.gradients.observe
        if slots:
            stored = []
            for slot, layout in zip(slots, layouts[len(outputs) :], strict=True):
                if slot is not None:
                    container, key = slot
                    if id(local := container[key]) not in outside:
                        inside.append(local)  # So that its `id` stays its own.
                        outside[id(local)] = self._leave(local, layout, False, observer)
                        if not any(local is output for output in outputs):
                            stored.append(outside[id(local)])
                    container[key] = outside[id(local)]
            observer = partial(_observe_beside, self._name, stored, observer)
        for output, layout in zip(outputs, layouts, strict=False):
            if id(output) not in outside:
                outside[id(output)] = self._leave(output, layout, may_gather, observer)
        if isinstance(result, Tensor):
            return outside[id(result)]
        return unflatten(result, map(outside.get, map(id, outputs)), into_objects=True)

    def _enter(self, leaf: Any, layout: Layout | None) -> Any:
        if layout is not None:
            inside = boundary.enter(leaf, layout)
            if not leaf.is_contiguous() and order_of(inside) != (order := order_of(leaf)):
                inside = in_order(inside, order)  # That of overlapping windows goes by lengths.
        elif isinstance(leaf, Tensor):
            plain = boundary.as_plain(leaf, f"an argument of {self._name}")
            inside = boundary.enter_whole(plain, self._communicator)
        elif is_block_mask(type(leaf)):
            return rows_of_mask(leaf, sum(self._sizes[: self._communicator.rank]), self._rows)
        else:
            return leaf
        if vars(leaf) and inside is not leaf:
            inside = inside.view_as(inside)  # It may be what the split tensor itself holds.
            vars(inside).update(vars(leaf))
        return inside

    def _stored(self, leaves: list[Any], returned: int) -> list[Any]:
        """Where each tensor in its arguments' objects is; or None, if it was there before."""
        slots = Inventory([leaves[index] for index in self._objects]).slots
        axes = self._plan.outputs[returned:]
        if len(slots) != len(axes):
            raise ShoalError(_UNFORESEEN.format(self._name, "other things than in its trial"))
        return [None if axis == NO_TENSOR else slot for slot, axis in zip(slots, axes, strict=True)]

    def _layouts(self, outputs: list[Any]) -> list[Layout | None]:
        plan = self._plan
        shapes = tuple([each.shape if isinstance(each, Tensor) else None for each in outputs])
        if shapes in self._outputs and not plan.has_dynamic_shapes:
            return self._outputs[shapes]
        everyone: Any = None
        if plan.has_dynamic_shapes:  # As with `x[mask]`, only each replica knows its own lengths.
            everyone = all_gather_json(
                self._communicator.group, named(f"leaving {self._name}"), shapes
            )
        if plan.is_vouched and not plan.outputs:
            layouts = list(map(self._find_layout, zip(*everyone, strict=True)))
        elif [shape is None for shape in shapes] != [axis == NO_TENSOR for axis in plan.outputs]:
            raise ShoalError(_UNFORESEEN.format(self._name, "other things than in its trial"))
        else:
            layouts = [
                None
                if axis is None or axis == NO_TENSOR
                else self._layout(axis, shapes[i], everyone and [theirs[i] for theirs in everyone])
                for i, axis in enumerate(plan.outputs)
            ]
        if self._has_one_row and not plan.has_dynamic_shapes:
            pairs = zip_longest(layouts, self._orders.of_results)
            layouts = [layout and layout._replace(order=order) for layout, order in pairs]
        self._outputs = {shapes: layouts}
        return layouts

    def _layout(self, axis: int, own_shape: Any, everyones: Any) -> Layout:
        if everyones:
            return Layout(axis, tuple(shape[axis] for shape in everyones), self._communicator)
        a_row, rest = divmod(own_shape[axis], self._rows)
        if rest:
            what = f"{own_shape[axis]} entries for {self._rows} rows"
            raise ShoalError(_UNFORESEEN.format(self._name, what))
        return Layout(axis, tuple(size * a_row for size in self._sizes), self._communicator)

    def _find_layout(self, shapes: tuple[Any, ...]) -> Layout | None:
        """With no trial, the rows are where all replicas' lengths follow their shares."""
        if not any(shape is not None for shape in shapes):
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

    def _leave(self, output: Any, layout: Layout | None, may_gather: bool, observer: Any) -> Any:
        if layout is None:
            has_gradient = isinstance(output, Tensor) and output.requires_grad
            return boundary.leave_whole(output) if has_gradient else output
        if not (output.is_contiguous() or self._has_one_row or self._plan.has_dynamic_shapes):
            layout = layout._replace(order=order_of(output))
        shape = [*output.shape]
        shape[layout.axis] = sum(layout.sizes)
        elements = math.prod(shape)
        gathers = may_gather and elements <= SMALL
        if not gathers:
            self._model.report.split_bytes += elements * output.itemsize
        return boundary.leave(output, layout, gathers, observer)


def _observe_beside(
    name: str, stored: list[Tensor], observer: Callable[[Tensor], None], grad: Tensor
) -> None:
    """The gradient of a module's result does not pass through what it has `stored`, outside."""
    if any(map(compat.tracing.is_gradient_watched, stored)):
        raise ShoalError(_WATCHED.format(name))
    stored.clear()
    observer(grad)
