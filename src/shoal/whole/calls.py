"""One call of one module of a distributed model: on this replica's rows, or opened."""

import math
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.base import compat, compat_tracing
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors
from shoal.data.splitting import share_sizes
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole import boundary
from shoal.whole.arguments import describe_leaf, flatten, flatten_call, unflatten
from shoal.whole.boundary import Layout
from shoal.whole.context import own_stream
from shoal.whole.form import Form
from shoal.whole.graphs import ancestors_among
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
        self._planned_form = 0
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
        if compat_tracing.is_being_transformed() or not context.creator.is_running:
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
        form = self._planned_form = (model.keeps_plans and self._planned_form) or form
        gradients = torch.is_grad_enabled() and (*map(_requires_grad, leaves),)
        choice = self._choose((form, gradients), arguments, (args, kwargs), leaves, is_replay)
        plan = choice.plan
        if is_replay:
            self._require_same_draws(plan, self._choices.get(((form, False), arguments)))
        if plan.reason:
            result = self._opened(plan, (args, kwargs), leaves, is_root)
        else:
            result = self._row_wise(choice, containers and (args, kwargs), leaves, is_root)
        if is_root and not is_replay:
            if context.leftovers:
                context.require_no_leftovers()
            model.report.end_call(self)
        return result

    def _require_same_draws(self, replayed: Plan, without_gradients: _Choice | None) -> None:
        """A reentrant checkpoint first runs with no gradients, which may allow another plan."""
        node = compat.running_node()
        if without_gradients is None or not (node and compat_tracing.custom_function_of(node)):
            return
        if without_gradients.plan.draws and replayed.reason:
            raise ShoalError(
                f"With gradients {self.name} {replayed.reason}, so a reentrant checkpoint would "
                "give it other random numbers the second time. Pass `use_reentrant=False`."
            )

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
            verdict = self._planner.choose(key, call, leaves, batch_dim, may_retry=not is_replay)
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
        except Exception as error:
            if type(error).__module__ != "torch.utils.checkpoint":  # It ends a replay by raising.
                context.replica.group.remark = _RAISED.format(type(error).__name__, self.name)
            raise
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
        stand_ins: dict[int, SplitTensor] = {}
        if plan.needs_plain_inputs:
            args, kwargs = map_tensors(
                partial(boundary.as_plain, reason=f"an argument of {self.name}"), call
            )
        elif is_root and plan.may_split_inputs and not _any_split(leaves):
            stand_ins = self._split_rows([*args, *kwargs.values()], leaves)
            args = [stand_ins.get(id(value), value) for value in args]
            kwargs = {name: stand_ins.get(id(value), value) for name, value in kwargs.items()}
        given: list[Any] = []
        flatten((args, kwargs), given)
        gathered = context.communicator.gathered.total()
        context.depth += 1
        try:
            result = self._forward(args, kwargs)
        finally:
            context.depth -= 1
        for original in {id(leaf): leaf for leaf in leaves if id(leaf) in stand_ins}.values():
            if (split := stand_ins[id(original)]).memory.is_written:
                original.copy_(boundary.as_plain(split, f"an argument that {self.name} changes"))
        outputs: list[Any] = []
        flatten(result, outputs)
        stayed_split = _any_split(outputs) or context.communicator.gathered.total() == gathered
        report.on_opened(self, plan, is_divided=_any_split(given) and stayed_split)
        for name, buffer in self.module.named_buffers(recurse=False):
            if isinstance(buffer, SplitTensor):  # The chief must be able to save it alone.
                setattr(self.module, name, boundary.as_plain(buffer, f"the buffer `{name}`"))
        return _with_small_ones_gathered(result, outputs) if is_root else result

    def _split_rows(self, values: list[Any], leaves: list[Any]) -> dict[int, SplitTensor]:
        """Split copies of its data, by `id`, so that an opened module's own work is divided too.

        Tensors in a container are left out: that stays the caller's, as the module may change it.
        """
        lead, communicator = lead_of(leaves), self._context.communicator
        assert lead is not None
        axis = self._model.batch_dim_for(self, leaves) or 0
        sizes = share_sizes(lead.shape[axis], communicator.size)
        return {
            id(x): SplitTensor(communicator.own(x, axis, sizes).clone(), axis, sizes, communicator)
            for x in values
            if type(x) is Tensor and not x.requires_grad
            if x.ndim > axis and x.shape[axis] == lead.shape[axis]
        }


_TRANSFORMED = Plan("ran under `torch.func` or a tracer")
_SPLIT_INSIDE = (
    "A module that runs on this replica's rows has used a split tensor that was not among its "
    "arguments. Pass that tensor to the module as an argument."
)
_RAISED = "earlier, its rows alone raised {} in {}; to skip such batches, test them before the call"
_UNFORESEEN = (
    "On this replica's rows, {} returned {}. What a module returns must not depend on the values "
    "in its batch. Return the same tensors every time, each with the same number of entries a row."
)


def _requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _any_split(leaves: list[Any]) -> bool:
    return SplitTensor in map(type, leaves)


def _with_small_ones_gathered(result: Any, leaves: list[Any]) -> Any:
    small = {id(each) for each in leaves if type(each) is SplitTensor and each.numel() <= SMALL}
    if not small:
        return result
    # A gathered copy would not be on the way of another result's gradient. A loss does not count.
    small -= set(map(id, ancestors_among([t for t in leaves if isinstance(t, Tensor) and t.ndim])))
    return map_tensors(lambda each: boundary.as_plain(each) if id(each) in small else each, result)
