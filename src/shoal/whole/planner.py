"""Choosing, together with the other replicas, how one module is to be called."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from operator import le
from typing import Any, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.data.splitting import share_sizes
from shoal.whole.arguments import OPAQUE, describe_attributes, describe_leaf, is_object, map_once
from shoal.whole.context import Context, NamedModule
from shoal.whole.counts import Counts
from shoal.whole.form import FormWatch
from shoal.whole.holdings import Holdings, with_held
from shoal.whole.plan import TOO_FEW_ROWS, Axes, Plan, guess_axes, lead_of
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import image_order, order_of, pick_rows
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.evidence import inner_hook, judge
from shoal.whole.trial.refusals import DoesNotFit, Inconclusive, MixesRows, NotRowWise
from shoal.whole.trial.runs import Roles, Subject
from shoal.whole.trial.together import can_afford, try_together

_ALWAYS_CHANGING = Plan("has attributes or arguments that change too often to try each")

_FIRST_RETRIAL, _NEVER = 16, 1 << 62  # In uses of a verdict.


@dataclass
class Verdict:
    """A plan, and what says when to try the module again."""

    plan: Plan
    next_trial: int = _NEVER
    uses: int = 0
    least: tuple[int, ...] = ()  # Of each of the arguments' lengths that it was tried with.
    most: tuple[int, ...] = ()

    @property
    def is_due(self) -> bool:
        return self.uses >= self.next_trial

    def covers(self, lengths: Sequence[int]) -> bool:
        return all(map(le, self.least, lengths)) and all(map(le, lengths, self.most))

    def extend(self, lengths: Sequence[int]) -> None:
        self.least = (*map(min, self.least or lengths, lengths),)
        self.most = (*map(max, self.most or lengths, lengths),)

    def allow_growth(self, lengths: Sequence[int]) -> None:
        """Those that have grown may double before the next trial. A cache grows at every call."""
        self.most = tuple(
            2 * new if new > old else old for old, new in zip(self.most, lengths, strict=False)
        )


@final
class Planner:
    """One module's. If that `is_model`, the user's `batch_dim` must fit it."""

    def __init__(
        self,
        module: NamedModule,
        context: Context,
        form: FormWatch,
        roles: Roles,
        batch_dim: int | None,
        is_model: bool,
    ) -> None:
        self.calls = 0
        self._name, self._module = module
        self._context = context
        self._form = form
        self._roles = roles
        self._batch_dim = batch_dim
        self._is_model = is_model
        self._verdicts: dict[Hashable, list[Verdict]] = {}  # Several, if code goes by shapes.
        self._counts = Counts()
        self._trials = 0
        self._untried = _ALWAYS_CHANGING  # The plan once it has had all its trials.
        # Where the rows last were, by the lead's `ndim`. Torch's layers for sequences say so.
        self._axes = {3: 1} if vars(self._module).get("batch_first") is False else {}

    def choose(
        self, form: Hashable, call: Any, leaves: list[Any], may_retry: bool
    ) -> tuple[Verdict, Sizes]:
        """The verdict for this `form` of the module on such arguments, by a trial if need be.

        A row-wise one comes with the replicas' shares. Every replica calls this.
        """
        lead = lead_of(leaves)
        if (plan := self._without_trial(leaves, lead)) or lead is None:
            return Verdict(plan or Plan("was given no tensor with rows")), ()
        verdict = self._verdict(form, call, leaves, lead, may_retry)
        if (plan := verdict.plan).reason:
            return verdict, ()
        if plan.goes_by_shape:
            verdict.extend(_lengths(leaves))
        self._axes[lead.ndim], sizes = plan.axis, self._sizes(lead, plan.axis)
        if min(sizes) < plan.least_rows:
            return Verdict(TOO_FEW_ROWS), ()
        untried, values = {sum(sizes), *sizes} - {1, lengths.FEW}, with_held(leaves)
        if not all(lengths.holds(plan.conditions, rows, values) for rows in untried):
            return Verdict(Plan(lengths.BY_LENGTH, may_split_inputs=True)), ()
        if self._is_model and self._batch_dim not in (None, plan.axis):
            raise ValueError(
                f"`batch_dim={self._batch_dim}` does not fit: the model fails on a part of that "
                f"axis. Its rows are along axis {plan.axis}. Say so, or leave `batch_dim` out."
            )
        return verdict, sizes

    def stated_axis(self, lead: Tensor) -> int | None:
        """The user's `batch_dim`, if it applies."""
        if self._batch_dim is None or self._batch_dim < lead.ndim:
            return self._batch_dim
        if self._is_model:
            raise ValueError(
                f"`batch_dim={self._batch_dim}` does not fit the model's first tensor, of shape "
                f"{tuple(lead.shape)}. Give the axis of its rows, or leave `batch_dim` out."
            )
        return None

    def is_short(self, leaves: list[Any]) -> bool:
        """Whether there are fewer rows than replicas."""
        lead, replicas = lead_of(leaves), self._context.communicator.size
        return lead is not None and lead.shape[self._likely_axis(lead)] < replicas

    def _likely_axis(self, lead: Tensor) -> int:
        stated = self.stated_axis(lead)
        if isinstance(lead, SplitTensor):
            return lead.split_axis
        return self._axes.get(lead.ndim, 0) if stated is None else stated

    def _sizes(self, lead: Tensor, axis: int) -> Sizes:
        if isinstance(lead, SplitTensor) and lead.split_axis == axis:
            return lead.split_sizes
        return share_sizes(lead.shape[axis], self._context.communicator.size)

    def _without_trial(self, leaves: list[Any], lead: Tensor | None) -> Plan | None:
        if not self._form.contents.is_complete:
            return Plan("refers to too many objects to watch")
        if compat.tracing.has_old_backward_hook(self._module):
            # That is given the gradients of the forward's last operation, which must not be ours.
            reason = "has a hook from `register_backward_hook`"
            return Plan(reason, may_split_inputs=lead is not None, opens_children=True)
        for leaf in leaves:
            if describe_leaf(leaf) is OPAQUE:
                return Plan(f"takes a {_kind_of(leaf)}, whose rows cannot be told apart")
        return None

    def _verdict(
        self, form: Hashable, call: Any, leaves: list[Any], lead: Tensor, may_retry: bool
    ) -> Verdict:
        integers = self._counts.outline(values := with_held(leaves))
        key = form, integers, orders_among(leaves), *(_outline(leaf, lead) for leaf in leaves)
        known, axis = self._verdicts.get(key, ()), self._likely_axis(lead)
        fitting = (v for v in known if lengths.holds(v.plan.conditions, lengths.TWICE, values))
        if (verdict := next(fitting, None)) and not verdict.plan.reason:
            axis = verdict.plan.axis
        if axis >= lead.ndim or min(self._sizes(lead, axis)) < 1:
            return Verdict(TOO_FEW_ROWS)
        if verdict is not None:
            is_covered = not may_retry or self._retry(verdict, call, leaves, lead)
            return verdict if is_covered else Verdict(_ALWAYS_CHANGING)
        if not self._may_try():
            return Verdict(self._untried)
        # To change a split tensor's axis costs a gather, so a module with layers of its own is
        # opened instead. An LSTM that was given rows along time has no other way.
        is_fixed = isinstance(lead, SplitTensor) and next(self._module.children(), None) is not None
        others = [a for a in range(min(2, lead.ndim)) if a != axis and min(self._sizes(lead, a))]
        axes, is_stated = (
            [axis] if is_fixed else [axis, *others],
            self.stated_axis(lead) is not None,
        )
        try:
            plan = self._try(call, leaves, lead, axes, is_stated)
        except NotRowWise as refusal:
            # A followed integer fails where a plain one would not, as when it is a dict's key.
            if type(refusal) is DoesNotFit and self._counts.give_up(values):
                return self._verdict(form, call, leaves, lead, may_retry)
            plan = refusal.plan()
            if self._roles.is_vouched:
                plan = self._vouched_plan(leaves, lead, axis) or plan
            elif type(refusal) is Inconclusive:
                self._untried = plan
                return Verdict(plan, next_trial=1)
        verdict = Verdict(plan, _NEVER if plan.reason or plan.is_vouched else _FIRST_RETRIAL)
        self._verdicts.setdefault(key, []).append(verdict)
        return verdict

    def _may_try(self) -> bool:
        may_try = can_afford(self._trials, self.calls)
        self._trials += may_try
        return may_try

    def _vouched_plan(self, leaves: list[Any], lead: Tensor, axis: int) -> Plan | None:
        """Even a forgiving trial has failed, so the rows are found by their number alone."""
        rows, others = lead.shape[axis], [leaf for leaf in leaves if leaf is not lead]
        is_in_doubt = any(getattr(leaf, "shape", ()).count(rows) > 1 for leaf in others)
        # The claim is about the class, and not its hooks.
        if is_in_doubt or any(map(is_object, leaves)) or inner_hook(self._module):
            return None
        inputs = next(guess_axes(leaves, lead, axis))
        return Plan("", axis, inputs, has_own_stream=True, has_dynamic_shapes=True, is_vouched=True)

    def _retry(self, verdict: Verdict, call: Any, leaves: list[Any], lead: Tensor) -> bool:
        """Try again on shapes beyond those tried, and now and then in case a kernel has changed.

        Returns whether the verdict covers this call.
        """
        plan, is_due = verdict.plan, verdict.is_due
        is_beyond = plan.goes_by_shape and not verdict.covers(_lengths(leaves))
        if plan.reason or plan.is_vouched or not (is_due or is_beyond):
            return True
        if is_due:
            verdict.next_trial += min(7 * verdict.next_trial, 4096)
        if not self._may_try():
            return not is_beyond
        try:
            verdict.plan = self._try(call, leaves, lead, [plan.axis], is_stated=True)
            if verdict.plan.outputs != plan.outputs:
                raise NotRowWise("returns other things for other shapes")
            if verdict.plan.loose_ends == plan.loose_ends and not torch.is_grad_enabled():
                verdict.allow_growth(_lengths(leaves))
        except Inconclusive:
            return not is_beyond  # By now the optimizer's state has taken the room.
        except NotRowWise as refusal:
            if type(refusal) is MixesRows and not (is_beyond or plan.has_dynamic_shapes):
                raise ShoalError(
                    f"Shoal has divided {self._name} among replicas, but now finds that it "
                    f"{refusal}. So recent steps may not have been one process's. Put what turns "
                    "this on in an attribute or an argument of the module, and resume from an "
                    "earlier checkpoint."
                ) from None
            # These rows or shapes give no evidence for it, but none against the earlier steps.
            verdict.plan, verdict.next_trial = refusal.plan(), _NEVER
        return True

    def _try(
        self, call: Any, leaves: list[Any], lead: Tensor, lead_axes: Sequence[int], is_stated: bool
    ) -> Plan:
        """The plan for the first way of cutting the arguments that works. Raises `NotRowWise`.

        If the first axis `is_stated` by the user, the others are tried only where it does not fit.
        """
        first_refusal = None
        for axis in lead_axes:
            for axes in guess_axes(leaves, lead, axis):
                try:
                    return self._try_together(call, leaves, lead, axis, axes)
                except NotRowWise as refusal:
                    if refusal.on_any_axis:
                        raise
                    first_refusal = first_refusal or refusal.with_traceback(None)
                    if not isinstance(refusal, DoesNotFit):
                        # Its complaint is about the module, and not about a wrong guess.
                        first_refusal = refusal if axis == lead_axes[0] else first_refusal
                        if not self._roles.is_vouched:
                            break
            if is_stated and not isinstance(first_refusal, DoesNotFit):
                break
        assert first_refusal is not None
        raise first_refusal

    def _try_together(
        self, call: Any, leaves: list[Any], lead: Tensor, axis: int, axes: Axes
    ) -> Plan:
        """Every replica tries other rows, and a module is row-wise only if all find it so."""
        sizes, values = self._sizes(lead, axis), with_held(leaves)
        with compat.tracing.without_modes(), torch.inference_mode(False):
            few = map_once(lambda leaf, axis: self._two_rows(leaf, axis, sizes), values, axes)
        subject = Subject(self._module, call, few, axes, self._roles, self._counts.among(values))
        is_stated = self.stated_axis(lead) is not None or "batch_first" in vars(self._module)
        is_guess = axis != 0 and not is_stated
        plan = try_together(
            self._context, self._name, partial(judge, subject, axis, sum(sizes), is_guess)
        )
        self._form.learn(subject.variables, subject.objects)
        return plan

    def _two_rows(self, leaf: Any, axis: int | None, sizes: Sizes) -> Any:
        """The first row of this replica's share, and of the next one's."""
        if not isinstance(leaf, Tensor):
            return leaf
        communicator, source = self._context.communicator, leaf
        if isinstance(leaf, SplitTensor):
            own, shares = leaf.own_rows(), leaf.split_sizes
            if (leaf.split_axis, shares) == (axis, sizes):  # Only the first rows need travel.
                own = own.narrow(leaf.split_axis, 0, 1)
                shares = sizes = (1,) * len(sizes)
            source = communicator.join(own, leaf.split_axis, shares, "a trial")
        starts = [0, *accumulate(sizes[:-1]), 0]
        rows = starts[communicator.rank : communicator.rank + 2]
        picked = pick_rows(source, axis, rows, order_of(leaf))
        picked = picked.clone() if picked.is_inference() and leaf.requires_grad else picked
        vars(picked).update(vars(leaf))
        return picked.requires_grad_(leaf.requires_grad)


def orders_among(leaves: list[Any]) -> Hashable:
    """How the tensors lie in memory. An axis of length 1 could be anywhere."""
    return tuple(
        (image_order([t], all), *(a for a in order_of(t) or range(t.ndim) if t.shape[a] > 1))
        for t in leaves
        if isinstance(t, Tensor)
    )


def _kind_of(leaf: Any) -> str:
    if type(leaf) is Holdings:
        return " or ".join(dict.fromkeys(map(_kind_of, leaf.objects)))
    if isinstance(leaf, Tensor) and (leaf.is_nested or leaf.layout is not torch.strided):
        return "nested tensor" if leaf.is_nested else "sparse tensor"
    return type(leaf).__name__


def _lengths(leaves: list[Any]) -> list[int]:
    values = with_held(leaves)
    shapes = [each.shape for each in values if isinstance(each, Tensor)]
    return [*chain(*shapes), *(each for each in values if type(each) is int)]


def _outline(leaf: Any, lead: Tensor, is_held: bool = False) -> Hashable:
    """What a plan rests on: not a shape, but which of its axes are as long as the lead's."""
    if type(leaf) is Holdings:
        return leaf.outline(lambda each: (_outline(each, lead, True), orders_among([each])))
    if not isinstance(leaf, Tensor):
        return int if type(leaf) is int else describe_leaf(leaf)  # `Counts` has an integer's.
    axis = leaf.split_axis if isinstance(leaf, SplitTensor) else None
    sizes = [*lead.shape[:2], lead.shape[lead.split_axis if isinstance(lead, SplitTensor) else 0]]
    candidates = [leaf.shape[axis]] if is_held and axis is not None else leaf.shape
    matches = [] if leaf is lead else [size == n for size in candidates for n in sizes]
    matches += [size == 1 for size in leaf.shape]  # Such an axis is squeezed or broadcast.
    return leaf.ndim, leaf.dtype, leaf.requires_grad, describe_attributes(leaf), axis, *matches
