"""One call of one module of a distributed model: on this replica's rows, or opened."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.nests import map_tensors
from shoal.whole import boundary
from shoal.whole.agreement import CallCheck
from shoal.whole.arguments import describe_leaf, flatten_call, leaves_of
from shoal.whole.context import Context, NamedModule
from shoal.whole.form import FormWatch, Outside
from shoal.whole.graphs import ancestors_among
from shoal.whole.holdings import Holdings, held_in
from shoal.whole.padding.skipping import Padding, Skipping
from shoal.whole.plan import Plan, lead_of
from shoal.whole.planning.padded import PaddedWay
from shoal.whole.planning.ragged import RaggedWay
from shoal.whole.planning.rows import Decision, RowsWay
from shoal.whole.planning.verdicts import Verdicts
from shoal.whole.report import Report
from shoal.whole.site import Choice, Request, Site, remember
from shoal.whole.split.storage import order_of
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial.runs import Roles

_TRANSFORMED = Plan("runs under `torch.func` or forward-mode autograd")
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


class ModelContext(NamedTuple):
    """What the modules of one distributed model share."""

    context: Context
    check: CallCheck
    report: Report
    on_gradient: Callable[[Tensor], None]  # Sees each that is about to enter a row-wise module.
    on_change: Callable[[], None]  # For when layers, parameters or hooks have changed.
    batch_dim: int | None
    outside: Outside  # What any of the modules has read.
    padding: Padding


@final
class DividedModule:
    """Stands in for one module's `forward`. The outermost that is called is the call's *root*."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        own_forward: Callable[..., Any],
        is_vouched: bool,
        model: ModelContext,
    ) -> None:
        self._named = named = NamedModule(f"`{name}`" if name else "the model", module)
        self._model = model
        self._context = context = model.context
        self._own_forward = own_forward
        self._form = FormWatch(module, model.outside, is_vouched, model.on_change)
        roles = Roles(is_vouched, context.is_averaged, _is_our_batch_norm)
        self._site = site = Site(
            name=named.name,
            module=module,
            forward=self._on_own_rows,
            form=self._form,
            roles=roles,
            verdicts=Verdicts(named.name, context, self._form),
            context=context,
            report=model.report,
            observer=model.on_gradient,
        )
        self._rows = RowsWay(site, model.batch_dim, is_model=not name)
        self._ragged, self._padded = RaggedWay(site), PaddedWay(site, model.padding)
        self._planned_form: Hashable = None
        self._form_as_root: Hashable = None
        self._stays_opened: dict[Hashable, Decision] = {}  # By the form of the call's root.
        self._was_root: dict[Hashable, bool] = {}  # By the arguments of its calls on whole batches.
        call = compat.tracing.outside_compiler(self._call)
        is_usual = "forward" not in vars(module) and not isinstance(module, compat.BatchNorm)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if context.scope == "whole batch":
                return call(args, kwargs)
            if is_usual:  # This saves a call for each layer inside a row-wise module.
                return type(module).forward(module, *args, **kwargs)
            return own_forward(*args, **kwargs)

        self.handle = compat.hooks.replace_forward(module, compat.tracing.skip_frame(forward))

    def _call(self, compiler: Any, args: Any, kwargs: Any) -> Any:
        context, check = self._context, self._model.check
        is_root = not context.opened
        if is_root:
            context.compiler = compiler
        if compat.tracing.is_being_transformed() or not context.creator.is_running:
            if compat.tracing.is_being_traced() or not context.creator.is_running:
                return self._own_forward(*args, **kwargs)
            run = partial(self._as_opened, _TRANSFORMED, args, kwargs)
            return self._model.report.run(run, self._named, _TRANSFORMED) if is_root else run()
        if is_root and not torch.is_grad_enabled() and context.is_apart():
            return context.run_apart(self._own_forward, args, kwargs)

        containers, leaves = flatten_call(args, kwargs)
        arguments = containers, *map(describe_leaf, leaves)
        has_split_input = SplitTensor in map(type, leaves)
        is_replay = compat.backward_id() != compat.NO_BACKWARD
        if is_replay and is_root:
            if arguments not in self._was_root and not has_split_input:
                return self._on_own_rows(args, kwargs)
            is_root = self._was_root.get(arguments, False)
        elif not is_replay and self._was_root.get(arguments) is not is_root:
            remember(self._was_root, arguments, is_root)

        requires_grad = map(getattr, leaves, repeat("requires_grad"), repeat(False))
        gradients = torch.is_grad_enabled() and (*requires_grad,)
        modes, padding = (compat.tracing.is_autocasting(), gradients), self._model.padding
        skipping = padding.in_backward if is_replay else padding.skipping
        # To open a module is always right. So its form, which may be large, needs no check.
        place = context.form, check.generation, modes, arguments
        may_divide = is_root or skipping.logits or self._ragged.is_in_use
        if opened := None if may_divide else self._stays_opened.get(place):
            self._planned_form = opened.form
        else:
            self._form.refresh()
            if not (self._form.has_parameters or has_split_input):  # Too little to divide.
                return self._own_forward(*args, **kwargs)
            if is_root and not is_replay:
                self._compare(leaves)
            self._planned_form = (check.keeps_plans and self._planned_form) or self._form.key
        self._site.verdicts.calls += not is_replay
        basis = self._planned_form, check.generation, *modes
        request = Request((args, kwargs), leaves, arguments, basis, is_root, is_replay)
        return self._run(request, *self._choose(request, skipping, place, opened))

    def _compare(self, leaves: list[Any]) -> None:
        """A root's call must be the same on every replica."""
        check, form = self._model.check, (id(self), self._form.key, self._form.of_others())
        if not check.calls:  # By now it has been moved, if it is going to be.
            self._model.report.say_if_gpus_are_idle()
        if not check.exchange(self._named.name, form, leaves):
            self._form.refresh()
            return self._compare(leaves)
        self._context.form = self._form_as_root = (check.keeps_plans and self._form_as_root) or form
        self._context.batches.clear()

    def _choose(
        self, request: Request, skipping: Skipping, place: Hashable, opened: Decision | None
    ) -> Choice:
        """Ask each way in turn. Every replica calls this, and comes to the same choice."""
        skips = skipping.logits and self._context.compiler is None
        if skips and (choice := self._padded.choose(request, skipping)):
            return choice
        verdict, plan, row_wise, _, _ = decision = opened or self._rows.choose(request)
        if row_wise is None:
            is_lasting = verdict.uses < verdict.next_trial
            if is_lasting and not (opened or request.is_root or request.is_replay):
                remember(self._stays_opened, place, decision)
        elif skips and (choice := self._padded.instead_of(plan, request, skipping)):
            return choice
        usual = plan, row_wise and partial(row_wise.run, request.call, request.leaves)
        # A plain axis may cut one tensor of a list, and leave the others and their results whole.
        is_settled = (row_wise and None not in plan.outputs) or plan.opens_children
        return usual if is_settled else self._ragged.choose(request, usual)

    # ---- Running ----

    def _run(self, request: Request, plan: Plan, divided: Callable[[bool], Any] | None) -> Any:
        call, leaves, _, _, is_root, is_replay = request
        report, opened = self._model.report, self._context.opened
        if divided is None:
            run = partial(self._opened, plan, call, leaves, is_root)
        else:
            report.plans[self._named] = plan
            # Tokens stay split between layers, as nothing else would tell the next how to cut them.
            may_gather = is_root or not (SplitTensor in map(type, leaves) or plan.returns_entries)
            run = partial(divided, may_gather)
        if opened and opened[-1][1].gathers:
            reason = f"a layer's result in {opened[-1][0].name}"
            return map_tensors(partial(boundary.as_plain, reason=reason), run())
        if is_replay or report.is_running:
            return run()
        # To sample a few rows is no fault, so it does not count.
        is_sampling = plan.reason and not torch.is_grad_enabled() and self._rows.is_short(leaves)
        return report.run(run, self._named, None if is_sampling else plan)

    def _on_own_rows(self, args: Any, kwargs: Any) -> Any:
        context, shared = self._context, self._context.communicator.shared
        context.scope, shared.refusal = "own rows", _SPLIT_INSIDE
        compat.tracing.set_compiler(context.compiler)
        try:
            return self._own_forward(*args, **kwargs)
        except Exception as error:
            if type(error).__module__ != "torch.utils.checkpoint":  # It ends a replay by raising.
                remark = _RAISED.format(type(error).__name__, self._named.name)
                context.replica.group.remark = remark
            raise
        finally:
            compat.tracing.set_compiler(None)
            context.scope, shared.refusal = "whole batch", None

    def _as_opened(self, plan: Plan, args: Any, kwargs: Any) -> Any:
        context = self._context
        self._model.report.on_opened(self._named, plan)
        context.opened.append((self._named, plan))
        context.scope = "all opened" if plan.opens_children else "whole batch"
        try:
            return self._own_forward(*args, **kwargs)
        except Exception as error:
            is_compilers = type(error).__module__.startswith("torch._dynamo")
            if is_compilers and "SplitTensor" in str(error) and not hasattr(error, "__notes__"):
                error.add_note(_NOT_COMPILED.format(self._named.name, plan.reason))
            raise
        finally:
            context.scope = "whole batch"
            context.opened.pop()

    def _opened(self, plan: Plan, call: Any, leaves: list[Any], is_root: bool) -> Any:
        (args, kwargs), (name, module) = call, self._named
        stand_ins: dict[int, SplitTensor] = {}
        if plan.gathers:
            reason = f"an argument of {name}"
            args, kwargs = map_tensors(partial(boundary.as_plain, reason=reason), call)
        elif is_root and plan.may_split_inputs and SplitTensor not in map(type, leaves):
            stand_ins = self._split_rows([*args, *kwargs.values()], leaves)
            args = [stand_ins.get(id(value), value) for value in args]
            kwargs = {key: stand_ins.get(id(value), value) for key, value in kwargs.items()}
        result = self._as_opened(plan, args, kwargs)
        for key, buffer in compat.tracing.buffers(module).items():
            if type(buffer) is SplitTensor:
                setattr(module, key, boundary.as_plain(buffer, f"the buffer `{key}`"))
        if not is_root:
            return result

        for original in {id(leaf): leaf for leaf in leaves if id(leaf) in stand_ins}.values():
            if (split := stand_ins[id(original)]).split_memory.is_written:
                original.copy_(boundary.as_plain(split, f"an argument that {name} changes"))
        kept: list[Any] = self._form.newly_kept()
        for each in kept:  # The chief must be able to save the model alone.
            each.split_memory.make_whole("what the model keeps")
        kept += Holdings(held_in(leaves).objects).values
        return result if plan.opens_children else _with_small_ones_gathered(result, kept)

    def _split_rows(self, values: list[Any], leaves: list[Any]) -> dict[int, SplitTensor]:
        """Split copies of its data, by `id`, so that an opened module's own work is divided too.

        Tensors in a container are left out: that stays the caller's, as the module may change it.
        """
        lead, communicator = lead_of(leaves), self._model.report.communicator
        assert lead is not None
        axis = self._rows.stated_axis(lead) or 0
        sizes, found = self._site.shares(lead.shape[axis]), {}
        for x in values:
            is_data = type(x) is Tensor and x.layout is torch.strided and not x.requires_grad
            # Rules cannot follow the order of an image that is both contiguous and channels-last.
            is_data = is_data and not (x.is_contiguous() and order_of(x))
            if is_data and x.ndim > axis and x.shape[axis] == lead.shape[axis]:
                own = communicator.own(x, axis, sizes).clone()
                found[id(x)] = SplitTensor(own, axis, sizes, communicator, order_of(x))
                found[id(x)].__dict__ = vars(x)
        return found


def _is_our_batch_norm(layer: Any) -> bool:
    return isinstance(layer, compat.BatchNorm) and bool(compat.hooks.attached(layer, DividedModule))


def _with_small_ones_gathered(result: Any, kept: list[Any]) -> Any:
    """One whose memory is also `kept` stays as it is, so that a write to it reaches both."""
    leaves, shared = leaves_of(result), {t.split_memory for t in kept if type(t) is SplitTensor}
    splits = [t for t in leaves if type(t) is SplitTensor and t.split_memory not in shared]
    small = {id(t) for t in splits if t.numel() <= boundary.SMALL}
    if not small:
        return result
    # A gathered copy would not be on the way of another result's gradient. A loss does not count.
    small -= set(map(id, ancestors_among([t for t in leaves if isinstance(t, Tensor) and t.ndim])))
    return map_tensors(lambda each: boundary.as_plain(each) if id(each) in small else each, result)
