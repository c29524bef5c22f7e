"""Choosing, together with the other replicas, how one module is to be called."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import le
from typing import Any, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.data.splitting import share_sizes
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole.arguments import OPAQUE, describe_attributes, describe_leaf, is_object, map_once
from shoal.whole.context import Context
from shoal.whole.draws import Orders
from shoal.whole.plan import RESULT_FROM_RESULT, Axes, Plan, guess_axes, lead_of
from shoal.whole.split.storage import image_order, order_of, pick_rows
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.refusals import REFUSALS, DoesNotFit, Inconclusive, MixesRows, NotRowWise
from shoal.whole.trial.runs import Roles, Subject
from shoal.whole.trial.verdict import judge, require_no_inner_hooks

TOO_FEW_ROWS = Plan("was given too few rows to divide")
_ALWAYS_CHANGING = Plan("has attributes or arguments that change too often to try each")
_NO_ROWS = Plan("was given no tensor with rows")
_BY_LENGTH = Plan(lengths.BY_LENGTH, may_split_inputs=True)
# Such a hook is given the gradients of the last operation in the forward, which must not be ours.
_OLD_HOOK = Plan(
    "has a hook from `register_backward_hook`", may_split_inputs=True, opens_children=True
)

_FIRST_TRIALS = 16  # A module gets this many, and then one more for every `_CALLS_A_TRIAL`.
_CALLS_A_TRIAL = 32
_FIRST_RETRIAL, _NEVER = 16, 1 << 62  # In uses of a verdict.


@dataclass
class Verdict:
    """A plan, and what says when to try the module again."""

    plan: Plan
    orders: Orders = field(default_factory=Orders)
    least: tuple[int, ...] = ()  # Of each of the arguments' lengths that it was tried with.
    most: tuple[int, ...] = ()
    uses: int = 0
    next_trial: int = _NEVER

    @property
    def is_due(self) -> bool:
        return self.uses >= self.next_trial

    def covers(self, lengths: Sequence[int]) -> bool:
        return all(map(le, self.least, lengths)) and all(map(le, lengths, self.most))

    def extend(self, lengths: Sequence[int]) -> None:
        self.least = (*map(min, self.least or lengths, lengths),)
        self.most = (*map(max, self.most or lengths, lengths),)


@final
class Planner:
    """`on_evidence` is given the subject of each trial that finds the module row-wise."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        context: Context,
        roles: Roles,
        is_vouched: bool,
        on_evidence: Callable[[Subject], None],
    ) -> None:
        self.calls = 0
        self._name = name
        self._module = module
        self._context = context
        self._roles = roles
        self._is_vouched = is_vouched
        self._on_evidence = on_evidence
        self._verdicts: dict[Hashable, list[Verdict]] = {}  # Several, if code goes by shapes.
        self._has_stated_axis = False
        self._trials = 0
        self._untried = _ALWAYS_CHANGING  # The plan once it has had all its trials.
        # Where the rows last were, by the lead's `ndim`. Torch's layers for sequences say so.
        self._axes = {3: 1} if vars(module).get("batch_first") is False else {}

    def forget(self) -> None:
        self._verdicts.clear()

    def choose(
        self, form: Hashable, call: Any, leaves: list[Any], batch_dim: int | None, may_retry: bool
    ) -> Verdict:
        """The verdict for this `form` of the module on such arguments, by a trial if need be."""
        lead, described = lead_of(leaves), list(map(describe_leaf, leaves))
        if compat.tracing.has_old_backward_hook(self._module):
            return Verdict(_OLD_HOOK._replace(may_split_inputs=lead is not None))
        if OPAQUE in described:
            kind = _kind_of(leaves[described.index(OPAQUE)])
            return Verdict(Plan(f"takes a {kind}, whose rows cannot be told apart"))
        if lead is None:
            return Verdict(_NO_ROWS)
        first = self.likely_axis(lead, batch_dim)
        self._has_stated_axis = batch_dim is not None or "batch_first" in vars(self._module)
        key = form, orders_among(leaves), *(_outline(leaf, lead) for leaf in leaves)
        fitting = (
            each
            for each in self._verdicts.get(key, ())
            if lengths.holds(each.plan.conditions, lengths.TWICE, leaves)
        )
        verdict = next(fitting, None)
        axis = verdict.plan.axis if verdict and not verdict.plan.reason else first
        if axis >= lead.ndim or min(self.sizes(lead, axis)) < 1:
            return Verdict(TOO_FEW_ROWS)

        if verdict is None:
            if not self._may_try():
                return Verdict(self._untried)
            axes = self._axes_to_try(lead, first)
            try:
                plan, orders = self._try(call, leaves, lead, axes, is_stated=batch_dim is not None)
            except NotRowWise as refusal:
                if type(refusal) is Inconclusive and not self._is_vouched:
                    self._untried = _opened(refusal)
                    return Verdict(self._untried, next_trial=1)
                is_vouched, orders = self._is_vouched, Orders()
                plan = (
                    self._vouched_plan(refusal, leaves, lead, axis)
                    if is_vouched
                    else _opened(refusal)
                )
            self._verdicts.setdefault(key, []).append(verdict := Verdict(plan, orders))
            verdict.next_trial = _NEVER if plan.reason or plan.is_vouched else _FIRST_RETRIAL
        elif may_retry and not verdict.plan.reason and not self._retry(verdict, call, leaves, lead):
            return Verdict(_ALWAYS_CHANGING)
        if verdict.plan.reason:
            return verdict
        verdict.extend(_lengths(leaves))
        self._axes[lead.ndim] = verdict.plan.axis
        objection = _objection(verdict.plan, self.sizes(lead, verdict.plan.axis), leaves)
        return Verdict(objection) if objection else verdict

    def likely_axis(self, lead: Tensor, batch_dim: int | None) -> int:
        if isinstance(lead, SplitTensor):
            return lead.split_axis
        return self._axes.get(lead.ndim, 0) if batch_dim is None else batch_dim

    def sizes(self, lead: Tensor, axis: int) -> tuple[int, ...]:
        if isinstance(lead, SplitTensor) and lead.split_axis == axis:
            return lead.split_sizes
        return share_sizes(lead.shape[axis], self._context.communicator.size)

    def _may_try(self) -> bool:
        may_try = self._trials < _FIRST_TRIALS + self.calls // _CALLS_A_TRIAL
        self._trials += may_try
        return may_try

    def _vouched_plan(
        self, refusal: NotRowWise, leaves: list[Any], lead: Tensor, axis: int
    ) -> Plan:
        """Even a forgiving trial has failed, so the rows are found by their number alone."""
        try:
            require_no_inner_hooks(self._module)  # The claim is about the class, and not its hooks.
        except NotRowWise:
            return _opened(refusal)
        rows, others = lead.shape[axis], [leaf for leaf in leaves if leaf is not lead]
        is_in_doubt = any(getattr(leaf, "shape", ()).count(rows) > 1 for leaf in others)
        if is_in_doubt or any(map(is_object, leaves)):
            return _opened(refusal)
        inputs = next(guess_axes(leaves, lead, axis))
        return Plan(
            axis=axis, inputs=inputs, has_own_stream=True, has_dynamic_shapes=True, is_vouched=True
        )

    def _retry(self, verdict: Verdict, call: Any, leaves: list[Any], lead: Tensor) -> bool:
        """Try again on shapes beyond those tried, and now and then in case a kernel has changed.

        Returns whether the verdict covers this call.
        """
        plan, is_due = verdict.plan, verdict.is_due
        if is_due:
            verdict.next_trial += min(7 * verdict.next_trial, 4096)
        is_beyond = plan.goes_by_shape and not verdict.covers(_lengths(leaves))
        if plan.is_vouched or not (is_due or is_beyond):
            return True
        if not self._may_try():
            return not is_beyond
        try:
            verdict.plan, verdict.orders = self._try(
                call, leaves, lead, [plan.axis], is_stated=True
            )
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
            verdict.plan, verdict.next_trial = _opened(refusal), _NEVER
        if not verdict.plan.reason and verdict.plan.outputs != plan.outputs:
            verdict.plan = Plan("returns other things for other shapes", may_split_inputs=True)
            verdict.next_trial = _NEVER
        return True

    def _axes_to_try(self, lead: Tensor, first: int) -> list[int]:
        # To change a split tensor's axis costs a gather, so a module with layers of its own is
        # opened instead. An LSTM that was given rows along time has no other way.
        is_fixed = isinstance(lead, SplitTensor) and next(self._module.children(), None) is not None
        others = [] if is_fixed else [a for a in range(min(2, lead.ndim)) if a != first]
        return [first, *(axis for axis in others if min(self.sizes(lead, axis)) > 0)]

    def _try(
        self, call: Any, leaves: list[Any], lead: Tensor, lead_axes: Sequence[int], is_stated: bool
    ) -> tuple[Plan, Orders]:
        """The plan for the first way of cutting the arguments that works. Raises `NotRowWise`.

        If the first axis `is_stated` by the user, the others are tried only where it does not fit.
        """
        first_refusal = None
        for axis in lead_axes:
            for axes in guess_axes(leaves, lead, axis):
                try:
                    return self._try_axes(call, leaves, axes, axis, self.sizes(lead, axis))
                except NotRowWise as refusal:
                    if refusal.on_any_axis:
                        raise
                    first_refusal = first_refusal or refusal.with_traceback(None)
                    if not isinstance(refusal, DoesNotFit):
                        # Its complaint is about the module, and not about a wrong guess.
                        first_refusal = refusal if axis == lead_axes[0] else first_refusal
                        if not self._is_vouched:
                            break
            if is_stated and not isinstance(first_refusal, DoesNotFit):
                break
        assert first_refusal is not None
        raise first_refusal

    def _try_axes(
        self, call: Any, leaves: list[Any], axes: Axes, axis: int, sizes: tuple[int, ...]
    ) -> tuple[Plan, Orders]:
        """Every replica tries other rows, and a module is row-wise only if all find it so."""
        context, scope = self._context, self._context.scope
        with compat.tracing.without_modes():
            few = map_once(lambda leaf, axis: self._two_rows(leaf, axis, sizes), leaves, axes)
        subject = Subject(self._module, call, few, axes, self._roles, self._is_vouched)
        is_guess = axis != 0 and not (self._has_stated_axis or self._is_vouched)
        mine: dict[str, Any]
        context.scope = "trial"
        try:
            require_no_inner_hooks(self._module)
            with compat.tracing.unobserved():
                plan, orders = judge(subject, axis, sum(sizes), is_guess)
            mine = plan._asdict()
        except NotRowWise as refusal:
            mine = {"refusal": [type(refusal).__name__, str(refusal), vars(refusal)]}
        finally:
            context.scope = scope
        trying = named(f"trying whether {self._name} is row-wise, as when it has changed")
        everyone = all_gather_json(context.replica.group, trying, mine)
        for kind, reason, flags in (each["refusal"] for each in everyone if "refusal" in each):
            raise REFUSALS[kind](reason, **flags)
        plan = _strictest([Plan(**each) for each in everyone])
        self._on_evidence(subject)
        return plan, orders

    def _two_rows(self, leaf: Any, axis: int | None, sizes: tuple[int, ...]) -> Any:
        """The first row of this replica's share, and of the next one's."""
        if not isinstance(leaf, Tensor):
            return leaf
        communicator = self._context.communicator
        rank, following = communicator.rank, (communicator.rank + 1) % communicator.size
        source, rows = leaf, [sum(sizes[:rank]), sum(sizes[:following])]
        with torch.inference_mode(False):
            if isinstance(leaf, SplitTensor) and (leaf.split_axis, leaf.split_sizes) == (
                axis,
                sizes,
            ):
                own, ones = leaf.own_rows().narrow(leaf.split_axis, 0, 1), (1,) * len(sizes)
                source, rows = (
                    communicator.join(own, leaf.split_axis, ones, "a trial"),
                    [rank, following],
                )
            elif isinstance(leaf, SplitTensor):
                source = communicator.join(
                    leaf.own_rows(), leaf.split_axis, leaf.split_sizes, "a trial"
                )
            picked = source.detach()
            if axis is not None:
                picked = pick_rows(picked, axis, rows, order_of(leaf))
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
    if isinstance(leaf, Tensor) and (leaf.is_nested or leaf.layout is not torch.strided):
        return "nested tensor" if leaf.is_nested else "sparse tensor"
    return type(leaf).__name__


def _strictest(plans: list[Plan]) -> Plan:
    """What all replicas' trials allow."""
    first = plans[0]
    if any((each.outputs, each.draw_axes) != (first.outputs, first.draw_axes) for each in plans):
        raise NotRowWise("returns other things for other rows", on_any_axis=True)
    conditions = {json.dumps(each): each for plan in plans for each in plan.conditions}
    return first._replace(
        least_rows=max(each.least_rows for each in plans),
        has_own_stream=any(each.has_own_stream for each in plans),
        has_dynamic_shapes=any(each.has_dynamic_shapes for each in plans),
        goes_by_shape=any(each.goes_by_shape for each in plans),
        conditions=tuple(conditions.values()),
    )


def _lengths(leaves: list[Any]) -> list[int]:
    return [length for leaf in leaves if isinstance(leaf, Tensor) for length in leaf.shape]


def _objection(plan: Plan, sizes: tuple[int, ...], leaves: list[Any]) -> Plan | None:
    """The plan to take instead, if the evidence does not cover shares of these sizes."""
    if min(sizes) < plan.least_rows:
        return TOO_FEW_ROWS
    untried = {sum(sizes), *sizes} - {1, lengths.FEW}
    return None if all(lengths.holds(plan.conditions, n, leaves) for n in untried) else _BY_LENGTH


def _opened(refusal: NotRowWise) -> Plan:
    takes_rows = not refusal.needs_plain and not isinstance(refusal, DoesNotFit)
    takes_rows &= str(refusal) != RESULT_FROM_RESULT  # Such results would have to stay split.
    return Plan(
        str(refusal),
        needs_plain_inputs=refusal.needs_plain,
        gathers=refusal.gathers,
        may_split_inputs=takes_rows,
    )


def _outline(leaf: Any, lead: Tensor) -> Hashable:
    """What a plan rests on: not a shape, but which of its axes are as long as the lead's."""
    if not isinstance(leaf, Tensor):
        return describe_leaf(leaf)
    axis = leaf.split_axis if isinstance(leaf, SplitTensor) else None
    sizes = [*lead.shape[:2], lead.shape[lead.split_axis if isinstance(lead, SplitTensor) else 0]]
    matches = [] if leaf is lead else [size == n for size in leaf.shape for n in sizes]
    matches += [size == 1 for size in leaf.shape]  # Such an axis is squeezed or broadcast.
    return leaf.ndim, leaf.dtype, leaf.requires_grad, describe_attributes(leaf), axis, *matches
