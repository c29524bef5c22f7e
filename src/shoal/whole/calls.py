"""One call of one module of a distributed model: on this replica's rows, or opened."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors
from shoal.data.splitting import share_sizes
from shoal.whole import boundary
from shoal.whole.arguments import describe_leaf, flatten_call, leaves_of
from shoal.whole.boundary import SMALL
from shoal.whole.form import Form
from shoal.whole.graphs import ancestors_among
from shoal.whole.plan import Plan, lead_of
from shoal.whole.planner import Planner, Verdict, orders_among
from shoal.whole.row_wise import RowWiseCall
from shoal.whole.split.storage import order_of
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial.runs import Subject
from shoal.whole.work import Meter, in_parts

if TYPE_CHECKING:
    from shoal.whole.model import DistributedModel

_MOST_REMEMBERED = 256

_TRANSFORMED = Plan("runs under `torch.func` or forward-mode autograd")
_TOO_LARGE = Plan("refers to too many objects to watch")
_SPLIT_INSIDE = (
    "A module that runs on this replica's rows has used a split tensor that was not among its "
    "arguments. Pass that tensor to the module as an argument."
)
_NOT_COMPILED = (
    "Shoal has opened {}, because it {}. So its tensors are split among replicas, and code that "
    "must be compiled, such as `flex_attention`, cannot take them. Call that code in a small "
    "module of its own, which gets the tensors as arguments."
)
_RAISED = "earlier, its rows alone raised {} in {}; to skip such batches, test them before the call"


class _Choice(NamedTuple):
    """What is done with arguments of these very shapes."""

    verdict: Verdict
    plan: Plan
    row_wise: RowWiseCall | None
    form: Hashable  # The module's, when it was made.
    orders: Hashable  # Its arguments', if a share has one row, and so goes by the trial's.


@final
class DividedModule:
    """Stands in for one module's `forward`. The outermost that is called is the call's *root*."""

    def __init__(self, name: str, module: nn.Module, model: "DistributedModel") -> None:
        self.name = f"`{name}`" if name else "the model"
        self.module = module
        self._model = model
        self._context = context = model.context
        self._own_forward = model.forward_of(name, module)
        self._is_vouched = is_vouched = isinstance(module, model.row_wise)
        self._planner = Planner(self.name, module, context, model.roles, is_vouched, self._learn)
        self._form: Form | None = None  # Most modules are only ever called inside a row-wise one.
        self._planned_form: Hashable = None
        self._form_as_root: Hashable = None
        self._has_parameters = True
        self._choices: dict[Hashable, _Choice] = {}
        self._stays_opened: dict[Hashable, _Choice] = {}  # By the form of the call's root.
        self._was_root: dict[Hashable, bool] = {}  # By the arguments of its calls on whole batches.
        own_forward, call = self._own_forward, compat.tracing.outside_compiler(self._call)
        is_usual = "forward" not in vars(module) and not isinstance(module, compat.BatchNorm)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if context.scope == "whole batch":
                return call(args, kwargs)
            if is_usual:  # This saves a call for each layer inside a row-wise module.
                return type(module).forward(module, *args, **kwargs)
            return own_forward(*args, **kwargs)

        self.handle = compat.hooks.replace_forward(module, compat.tracing.skip_frame(forward))

    def forget(self) -> None:
        """Drop all plans, so that every replica makes them again."""
        self._choices.clear()
        self._stays_opened.clear()
        self._planner.forget()

    def _call(self, compiler: Any, args: Any, kwargs: Any) -> Any:
        context, model = self._context, self._model
        is_root = not context.opened
        if is_root:
            context.compiler = compiler
        if compat.tracing.is_being_transformed() or not context.creator.is_running:
            return self._undivided(args, kwargs, is_root)

        containers, leaves = flatten_call(args, kwargs)
        arguments = containers, *map(describe_leaf, leaves)
        has_split_input = SplitTensor in map(type, leaves)
        is_replay = compat.backward_id() != compat.NO_BACKWARD
        if not is_replay:
            _remember(self._was_root, arguments, is_root)
        elif is_root:  # Activation checkpointing runs a forward again, and it must go as it did.
            if arguments not in self._was_root and not has_split_input:
                return self._on_own_rows(args, kwargs)
            is_root = self._was_root.get(arguments, False)

        choice = self._choose(arguments, (args, kwargs), leaves, is_root, is_replay)
        if choice is None:
            return self._own_forward(*args, **kwargs)
        if choice.row_wise is None:
            run = partial(self._opened, choice.plan, (args, kwargs), leaves, is_root)
        else:
            model.report.plans[self] = choice.plan
            call, may_gather = containers and (args, kwargs), is_root or not has_split_input
            run = partial(choice.row_wise.run, self._on_own_rows, call, leaves, may_gather)
        if context.gathers:
            return map_tensors(partial(boundary.as_plain, reason="flex attention"), run())
        if is_replay or model.communicator.is_called:
            return run()
        return self._counted(run, choice.plan, leaves)

    def _undivided(self, args: Any, kwargs: Any, is_root: bool) -> Any:
        """A call under a transform or a tracer, or after the job has ended."""
        if compat.tracing.is_being_traced() or not self._context.creator.is_running:
            return self._own_forward(*args, **kwargs)
        run = partial(self._as_opened, _TRANSFORMED, args, kwargs)
        return self._counted(run, _TRANSFORMED, []) if is_root else run()

    def _counted(self, run: Callable[[], Any], plan: Plan, leaves: list[Any]) -> Any:
        """Run the outermost call of this model, and charge its work and its gathering to it."""
        communicator, report = self._model.communicator, self._model.report
        kind = self, plan.reason, torch.is_grad_enabled()
        is_sampling = plan.reason and not torch.is_grad_enabled() and self._has_few_rows(leaves)
        outer = communicator.begin_call()
        try:
            if is_sampling or not report.begin_call(kind):  # To sample a few rows is no fault.
                return run()
            with Meter(self._context) as meter, in_parts():
                result = run()
        finally:
            communicator.end_call(outer)
        report.on_measured(self, kind, meter.work)
        return result

    def _has_few_rows(self, leaves: list[Any]) -> bool:
        if (lead := lead_of(leaves)) is None:
            return False
        axis = self._planner.likely_axis(lead, self._model.batch_dim_for(self, leaves))
        return lead.shape[axis] < self._model.communicator.size

    # ---- Choosing ----

    def _current_form(self) -> Hashable:
        if self._form is None or self._form.refresh():
            self._model.follow()  # This may wrap new layers, which changes their form.
            self._form = self._form or Form(self.module)
            self._form.refresh()
            self._has_parameters = next(self.module.parameters(), None) is not None
        return self._form.outline if self._is_vouched else self._form.key

    def _learn(self, subject: Subject) -> None:
        assert self._form is not None
        self._form.learn(subject.variables, subject.objects, self._model.outside)

    def _choose(
        self, arguments: Any, call: Any, leaves: list[Any], is_root: bool, is_replay: bool
    ) -> _Choice | None:
        """What is done with this call, or None if there is too little in it to divide."""
        context, model = self._context, self._model
        gradients = torch.is_grad_enabled() and (*map(_requires_grad, leaves),)
        # To open a module is always right. So its form, which may be large, needs no check.
        if not is_root and (choice := self._stays_opened.get((context.form, gradients, arguments))):
            self._planned_form = choice.form
            return choice
        form = self._current_form()
        if not self._has_parameters and SplitTensor not in map(type, leaves):
            return None
        if is_root and not is_replay:
            assert self._form is not None
            all_of_it = id(self), form, self._form.rest_of(model.outside)
            model.begin_call(self, all_of_it, leaves)
            kept = model.keeps_plans and self._form_as_root
            context.form = self._form_as_root = kept or all_of_it
        form = self._planned_form = (model.keeps_plans and self._planned_form) or form
        mode = form, compat.tracing.is_autocasting()
        choice = self._choices.get(key := ((mode, gradients), arguments))
        if (
            choice is None
            or choice.plan is not choice.verdict.plan  # It has been tried again, on other shapes.
            or (choice.verdict.is_due and not is_replay)
            or (choice.orders and choice.orders != orders_among(leaves))
        ):
            choice = self._choose_anew((key[0], arguments[0]), call, leaves, is_replay)
            _remember(self._choices, key, choice)
        if is_replay:
            self._require_same_draws(choice.plan, self._choices.get(((mode, False), arguments)))
            return choice
        self._planner.calls += 1
        choice.verdict.uses += 1
        if choice.plan.reason and not (is_root or choice.verdict.is_due):
            _remember(self._stays_opened, (context.form, gradients, arguments), choice)
        return choice

    def _choose_anew(self, form: Any, call: Any, leaves: list[Any], is_replay: bool) -> _Choice:
        batch_dim, verdict = self._model.batch_dim_for(self, leaves), Verdict(_TOO_LARGE)
        if self._form is not None and self._form.is_complete:
            verdict = self._planner.choose(form, call, leaves, batch_dim, not is_replay)
        plan, lead, row_wise, orders = verdict.plan, lead_of(leaves), None, None
        if lead is not None and not plan.reason:
            self._model.require_stated_axis(self, plan.axis)
            sizes = self._planner.sizes(lead, plan.axis)
            row_wise = RowWiseCall(self.name, verdict, sizes, leaves, self._model)
            orders = orders_among(leaves) if min(sizes) == 1 else None
        return _Choice(verdict, plan, row_wise, self._planned_form, orders)

    def _require_same_draws(self, replayed: Plan, without_gradients: _Choice | None) -> None:
        """A reentrant checkpoint first runs with no gradients, which may allow another plan."""
        node = compat.running_node()
        if without_gradients is None or not (node and compat.tracing.custom_function_of(node)):
            return
        if without_gradients.plan.has_own_stream and replayed.reason:
            raise ShoalError(
                f"With gradients {self.name} {replayed.reason}, so a reentrant checkpoint would "
                "give it other random numbers the second time. Pass `use_reentrant=False`."
            )

    # ---- Running ----

    def _on_own_rows(self, args: Any, kwargs: Any) -> Any:
        context = self._context
        context.scope, context.communicator.refusal = "own rows", _SPLIT_INSIDE
        compat.tracing.set_compiler(context.compiler)
        try:
            return self._own_forward(*args, **kwargs)
        except Exception as error:
            if type(error).__module__ != "torch.utils.checkpoint":  # It ends a replay by raising.
                context.replica.group.remark = _RAISED.format(type(error).__name__, self.name)
            raise
        finally:
            compat.tracing.set_compiler(None)
            context.scope, context.communicator.refusal = "whole batch", None

    def _as_opened(self, plan: Plan, args: Any, kwargs: Any) -> Any:
        context = self._context
        self._model.report.on_opened(self, plan)
        context.opened.append((self, plan.reason))
        context.scope = "all opened" if plan.opens_children else "whole batch"
        outer, context.gathers = context.gathers, plan.gathers
        try:
            return self._own_forward(*args, **kwargs)
        except Exception as error:
            is_compilers = type(error).__module__.startswith("torch._dynamo")
            if is_compilers and "SplitTensor" in str(error) and not hasattr(error, "__notes__"):
                error.add_note(_NOT_COMPILED.format(self.name, plan.reason))
            raise
        finally:
            context.scope, context.gathers = "whole batch", outer
            context.opened.pop()

    def _opened(self, plan: Plan, call: Any, leaves: list[Any], is_root: bool) -> Any:
        args, kwargs = call
        stand_ins: dict[int, SplitTensor] = {}
        if plan.needs_plain_inputs:
            reason = f"an argument of {self.name}"
            args, kwargs = map_tensors(partial(boundary.as_plain, reason=reason), call)
        elif is_root and plan.may_split_inputs and SplitTensor not in map(type, leaves):
            stand_ins = self._split_rows([*args, *kwargs.values()], leaves)
            args = [stand_ins.get(id(value), value) for value in args]
            kwargs = {name: stand_ins.get(id(value), value) for name, value in kwargs.items()}
        result = self._as_opened(plan, args, kwargs)
        for name, buffer in compat.tracing.buffers(self.module).items():
            if type(buffer) is SplitTensor:
                setattr(self.module, name, boundary.as_plain(buffer, f"the buffer `{name}`"))
        if not is_root:
            return result

        for original in {id(leaf): leaf for leaf in leaves if id(leaf) in stand_ins}.values():
            if (split := stand_ins[id(original)]).split_memory.is_written:
                original.copy_(boundary.as_plain(split, f"an argument that {self.name} changes"))
        assert self._form is not None
        for kept in self._form.newly_kept():  # The chief must be able to save the model alone.
            kept.split_memory.make_whole("what the model keeps")
        return result if plan.opens_children else _with_small_ones_gathered(result)

    def _split_rows(self, values: list[Any], leaves: list[Any]) -> dict[int, SplitTensor]:
        """Split copies of its data, by `id`, so that an opened module's own work is divided too.

        Tensors in a container are left out: that stays the caller's, as the module may change it.
        """
        lead, communicator = lead_of(leaves), self._model.communicator
        assert lead is not None
        axis = self._model.batch_dim_for(self, leaves) or 0
        sizes, found = share_sizes(lead.shape[axis], communicator.size), {}
        for x in values:
            is_data = type(x) is Tensor and x.layout is torch.strided and not x.requires_grad
            # Rules cannot follow the order of an image that is both contiguous and channels-last.
            is_data = is_data and not (x.is_contiguous() and order_of(x))
            if is_data and x.ndim > axis and x.shape[axis] == lead.shape[axis]:
                own = communicator.own(x, axis, sizes).clone()
                found[id(x)] = SplitTensor(own, axis, sizes, communicator, order_of(x))
                found[id(x)].__dict__ = vars(x)
        return found


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) > _MOST_REMEMBERED:
        del memory[next(iter(memory))]
    memory[key] = value


def _requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _with_small_ones_gathered(result: Any) -> Any:
    leaves = leaves_of(result)
    small = {id(each) for each in leaves if type(each) is SplitTensor and each.numel() <= SMALL}
    if not small:
        return result
    # A gathered copy would not be on the way of another result's gradient. A loss does not count.
    small -= set(map(id, ancestors_among([t for t in leaves if isinstance(t, Tensor) and t.ndim])))
    return map_tensors(lambda each: boundary.as_plain(each) if id(each) in small else each, result)
