"""One call of one module of a distributed model: on this replica's rows, or opened."""

import math
import os
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.base import compat, compat_tracing
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors
from shoal.data.splitting import share_sizes
from shoal.groups.group import named
from shoal.groups.messages import all_gather_json
from shoal.whole import boundary
from shoal.whole.arguments import describe_leaf, flatten, flatten_call, unflatten
from shoal.whole.boundary import Layout
from shoal.whole.context import own_stream
from shoal.whole.form import Form
from shoal.whole.plan import NO_TENSOR, Plan, lead_of
from shoal.whole.planner import Planner, Verdict
from shoal.whole.split import SplitTensor

if TYPE_CHECKING:
    from shoal.whole.model import DistributedModel

# An output of up to this many elements is gathered as it leaves the model: that costs less than a
# few operations on a split tensor would.
SMALL = 1 << 15
_MOST_REMEMBERED = 256


class _Choice(NamedTuple):
    """How arguments of these very shapes are divided."""

    verdict: Verdict
    plan: Plan
    sizes: tuple[int, ...]
    has_split_input: bool
    inputs: list[Layout | None]
    outputs: dict[Hashable, list[Layout | None]]  # The latest, by the outputs' shapes.


class DividedModule:
    """Stands in for one module's `forward`. The outermost that is called is the call's *root*."""

    def __init__(self, name: str, module: nn.Module, model: "DistributedModel") -> None:
        self.name = f"`{name}`" if name else "the model"
        self.module = module
        self._model = model
        self._context = context = model.context
        self._own_forward = model.forward_of(name, module)
        self._planner = Planner(self.name, module, self._forward, context)
        self._form: Form | None = None  # Most modules are only ever called inside a row-wise one.
        self._has_parameters = True
        self._choices: dict[Hashable, _Choice] = {}
        self._was_root: dict[Hashable, bool] = {}  # By the arguments of its calls on whole batches.
        own_forward, call = self._own_forward, compat_tracing.outside_compiler(self._call)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if context.scope != "whole batch":
                return own_forward(*args, **kwargs)
            return call(args, kwargs)

        self.handle = compat.replace_forward(module, compat_tracing.skip_frame(forward))

    def forget(self) -> None:
        """Drop all plans, so that every replica makes them again."""
        self._choices.clear()
        self._planner.forget()

    def _forward(self, args: Any, kwargs: Any) -> Any:
        return self._own_forward(*args, **kwargs)

    def _call(self, compiler: Any, args: Any, kwargs: Any) -> Any:
        context, model = self._context, self._model
        is_root = context.depth == 0
        if is_root:
            context.compiler = compiler
        if compat_tracing.is_being_transformed() or os.getpid() != context.pid:
            model.report.on_opened(self, _TRANSFORMED, is_divided=False)
            return self._forward(args, kwargs)

        containers, leaves = flatten_call(args, kwargs)
        arguments = containers, *map(describe_leaf, leaves)
        is_replay = compat.backward_id() != -1
        if is_replay and is_root:
            # Activation checkpointing runs a forward again, and it must go as it did.
            if arguments not in self._was_root and not _any_split(leaves):
                return self._on_own_rows(args, kwargs)
            is_root = self._was_root.get(arguments, False)
        elif not is_replay:
            if len(self._was_root) > _MOST_REMEMBERED:
                del self._was_root[next(iter(self._was_root))]
            self._was_root[arguments] = is_root

        form = self._current_form()
        if not self._has_parameters and not _any_split(leaves):
            return self._forward(args, kwargs)  # Dividing so little would cost more than it saves.
        if is_root and not is_replay:
            model.begin_call(self, form, leaves)
        choice = self._choose(
            (form, torch.is_grad_enabled()), arguments, (args, kwargs), leaves, is_replay
        )
        plan = choice.plan
        if plan.reason:
            result = self._opened(plan, (args, kwargs), leaves, is_root)
        else:
            result = self._row_wise(choice, containers and (args, kwargs), leaves, is_root)
        if is_root and not is_replay:
            model.report.end_call(self)
        return result

    def _current_form(self) -> int:
        if self._form is None or self._form.refresh():
            self._model.follow()  # This may wrap new layers, which changes their form.
            self._form = self._form or Form(self.module)
            self._form.refresh()
            self._has_parameters = next(self.module.parameters(), None) is not None
        return self._form.key

    def _choose(
        self, form: Hashable, arguments: Hashable, call: Any, leaves: list[Any], is_replay: bool
    ) -> _Choice:
        choice = self._choices.get((form, arguments))
        was_row_wise = choice is not None and not choice.plan.reason
        if (
            choice is None
            or choice.plan is not choice.verdict.plan  # It has been tried again, on other shapes.
            or (was_row_wise and choice.verdict.is_due and not is_replay)
        ):
            batch_dim = self._model.batch_dim_for(self, leaves)
            key = form, arguments[0]  # type: ignore[index]
            verdict = self._planner.choose(key, call, leaves, batch_dim, may_try=not is_replay)
            plan, lead = verdict.plan, lead_of(leaves)
            sizes = () if plan.reason or lead is None else self._planner.sizes(lead, plan.axis)
            if len(self._choices) > _MOST_REMEMBERED:
                self._choices.clear()
            communicator = self._context.communicator
            inputs = [a if a is None else Layout(a, sizes, communicator) for a in plan.inputs]
            choice = _Choice(verdict, plan, sizes, _any_split(leaves), inputs, {})
            self._choices[form, arguments] = choice
            self._model.on_planned(self, plan, was_row_wise)
        if not is_replay:
            self._planner.calls += 1
            choice.verdict.uses += 1
        return choice

    # ---- A row-wise module ----

    def _row_wise(self, choice: _Choice, call: Any, leaves: list[Any], is_root: bool) -> Any:
        """`call` has the containers of the `leaves`, or is None if they are the arguments."""
        plan, communicator = choice.plan, self._context.communicator
        inside: list[Any] = []
        outside: dict[int, Any] = {}  # By the `id` of what stands for it inside.
        for leaf, layout in zip(leaves, choice.inputs, strict=True):
            if layout is not None:
                inside.append(boundary.enter(leaf, layout))
            elif isinstance(leaf, Tensor):
                plain = boundary.as_plain(leaf, f"an argument of {self.name}")
                inside.append(boundary.enter_whole(plain, communicator))
            else:
                inside.append(leaf)
            outside[id(inside[-1])] = leaf
        args, kwargs = unflatten(call, iter(inside)) if call else (inside, {})
        self._model.on_row_wise(self, plan, choice.sizes[communicator.rank])
        if plan.draws:
            lead = next(leaf for leaf in inside if isinstance(leaf, Tensor))
            with own_stream(lead.device, communicator.rank):
                result = self._on_own_rows(args, kwargs)
        else:
            result = self._on_own_rows(args, kwargs)

        outputs: list[Any] = []
        flatten(result, outputs, into_objects=True)
        shapes = tuple([each.shape if isinstance(each, Tensor) else None for each in outputs])
        if plan.has_dynamic_shapes or shapes not in choice.outputs:
            choice.outputs.clear()
            choice.outputs[shapes] = self._output_layouts(plan, outputs, choice.sizes)
        may_gather = is_root or not choice.has_split_input
        for output, layout in zip(outputs, choice.outputs[shapes], strict=True):
            if id(output) not in outside:
                outside[id(output)] = self._leave(output, layout, may_gather)
        return unflatten(result, map(outside.get, map(id, outputs)), into_objects=True)

    def _on_own_rows(self, args: Any, kwargs: Any) -> Any:
        context = self._context
        context.scope, context.communicator.refusal = "own rows", _SPLIT_INSIDE
        compat_tracing.set_compiler(context.compiler)
        try:
            return self._own_forward(*args, **kwargs)
        finally:
            compat_tracing.set_compiler(None)
            context.scope, context.communicator.refusal = "whole batch", None

    def _output_layouts(
        self, plan: Plan, outputs: list[Any], sizes: tuple[int, ...]
    ) -> list[Layout | None]:
        communicator = self._context.communicator
        if [isinstance(each, Tensor) for each in outputs] != [a != NO_TENSOR for a in plan.outputs]:
            raise ShoalError(_UNFORESEEN.format(self.name, "other things than in its trial"))
        lengths = [
            0 if axis in (None, NO_TENSOR) else output.shape[axis]
            for output, axis in zip(outputs, plan.outputs, strict=True)
        ]
        rows = sizes[communicator.rank]
        if plan.has_dynamic_shapes:  # As with `x[mask]`, only each replica knows its own length.
            everyone = all_gather_json(communicator.group, named(f"leaving {self.name}"), lengths)
            columns = list(zip(*everyone, strict=True))
        elif any(length % rows for length in lengths):
            raise ShoalError(_UNFORESEEN.format(self.name, f"{lengths} entries for {rows} rows"))
        else:
            columns = [
                sizes if n == rows else tuple(s * (n // rows) for s in sizes) for n in lengths
            ]
        return [
            None if axis is None or axis == NO_TENSOR else Layout(axis, column, communicator)
            for axis, column in zip(plan.outputs, columns, strict=True)
        ]

    def _leave(self, output: Any, layout: Layout | None, may_gather: bool) -> Any:
        if layout is None:
            has_gradient = isinstance(output, Tensor) and output.requires_grad
            return boundary.leave_whole(output) if has_gradient else output
        shape = [*output.shape]
        shape[layout.axis] = sum(layout.sizes)
        elements = math.prod(shape)
        gathers = may_gather and elements <= SMALL
        if not gathers:
            self._model.report.split_bytes += elements * output.itemsize
        return boundary.leave(output, layout, gathers, self._model.gradients.observe)

    # ---- An opened module ----

    def _opened(self, plan: Plan, call: Any, leaves: list[Any], is_root: bool) -> Any:
        context, report = self._context, self._model.report
        args, kwargs = call
        if plan.needs_plain_inputs:
            args, kwargs = map_tensors(
                partial(boundary.as_plain, reason=f"an argument of {self.name}"), call
            )
        elif is_root and plan.may_split_inputs and not _any_split(leaves):
            args, kwargs = self._split_rows(args, kwargs, leaves)
        given: list[Any] = []
        flatten((args, kwargs), given)
        gathered = context.communicator.gathered.total()
        context.depth += 1
        try:
            result = self._forward(args, kwargs)
        finally:
            context.depth -= 1
        outputs: list[Any] = []
        flatten(result, outputs)
        stayed_split = _any_split(outputs) or context.communicator.gathered.total() == gathered
        report.on_opened(self, plan, is_divided=_any_split(given) and stayed_split)
        for name, buffer in self.module.named_buffers(recurse=False):
            if isinstance(buffer, SplitTensor):  # The chief must be able to save it alone.
                setattr(self.module, name, boundary.as_plain(buffer, f"the buffer `{name}`"))
        return map_tensors(_gathered_if_small, result) if is_root else result

    def _split_rows(self, args: Any, kwargs: Any, leaves: list[Any]) -> tuple[Any, Any]:
        """With split inputs, an opened module's own operations are divided too."""
        lead, communicator = lead_of(leaves), self._context.communicator
        assert lead is not None
        axis = self._model.batch_dim_for(self, leaves) or 0
        layout = Layout(axis, share_sizes(lead.shape[axis], communicator.size), communicator)

        def split(value: Any) -> Any:
            # A container stays the caller's own, since the module may change it.
            is_data = type(value) is Tensor and not value.requires_grad and value.ndim > axis
            has_rows = is_data and value.shape[axis] == lead.shape[axis]
            return boundary.as_split(value, layout) if has_rows else value

        return [*map(split, args)], {name: split(value) for name, value in kwargs.items()}


_TRANSFORMED = Plan("ran under `torch.func` or a tracer")
_SPLIT_INSIDE = (
    "A module that runs on this replica's rows has used a split tensor that was not among its "
    "arguments. Pass that tensor to the module as an argument."
)
_UNFORESEEN = (
    "On this replica's rows, {} returned {}. What a module returns must not depend on the values "
    "in its batch. Return the same tensors every time, each with the same number of entries a row."
)


def _any_split(leaves: list[Any]) -> bool:
    return SplitTensor in map(type, leaves)


def _gathered_if_small(tensor: Tensor) -> Tensor:
    is_small = isinstance(tensor, SplitTensor) and tensor.numel() <= SMALL
    return boundary.as_plain(tensor) if is_small else tensor
