"""Choosing, together with the other replicas, how one module is to be called."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shoal.data.splitting import share_sizes
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole.arguments import OPAQUE, describe_leaf
from shoal.whole.context import Context
from shoal.whole.plan import Axes, DoesNotFit, NotRowWise, Plan, guess_axes, lead_of
from shoal.whole.recorder import Recorder
from shoal.whole.split import SplitTensor
from shoal.whole.trial import RESULT_FROM_RESULT, Trial

TOO_FEW_ROWS = Plan("was given too few rows to divide")
_ALWAYS_CHANGING = Plan("has attributes or arguments that change too often to try each")
_NO_ROWS = Plan("was given no tensor with rows")

_CHEAP_ELEMENTS = 1 << 22  # A forward that computes no more than this is also tried at full size.
_FIRST_TRIALS = 16  # A module gets this many, and then one more for every `_CALLS_A_TRIAL`.
_CALLS_A_TRIAL = 32


@dataclass
class Verdict:
    """A plan, and what says when to try the module again."""

    plan: Plan
    rows: int = 0  # The most that it was tried with.
    uses: int = 0
    next_trial: int = 16

    @property
    def is_due(self) -> bool:
        return self.uses >= self.next_trial


class Planner:
    """`forward(args, kwargs)` is the module's own."""

    def __init__(
        self, name: str, module: nn.Module, forward: Callable[..., Any], context: Context
    ) -> None:
        self.calls = 0
        self._name = name
        self._module = module
        self._forward = forward
        self._context = context
        self._verdicts: dict[Hashable, Verdict] = {}
        self._trials = 0

    def forget(self) -> None:
        self._verdicts.clear()

    def choose(
        self, form: Hashable, call: Any, leaves: list[Any], batch_dim: int | None, may_retry: bool
    ) -> Verdict:
        """The verdict for this `form` of the module on such arguments, by a trial if need be."""
        lead = lead_of(leaves)
        described = list(map(describe_leaf, leaves))
        if OPAQUE in described:
            kind = type(leaves[described.index(OPAQUE)]).__name__
            return Verdict(Plan(f"takes a {kind}, whose rows cannot be told apart"))
        if lead is None:
            return Verdict(_NO_ROWS)
        first = lead.axis if isinstance(lead, SplitTensor) else batch_dim or 0
        key = form, *(_outline(leaf, lead) for leaf in leaves)
        verdict = self._verdicts.get(key)
        axis = verdict.plan.axis if verdict and not verdict.plan.reason else first
        if axis >= lead.ndim or min(self.sizes(lead, axis)) < 1:
            return Verdict(TOO_FEW_ROWS)

        rows = lead.shape[axis]
        is_settled = verdict is not None and (
            verdict.plan.reason or (rows <= verdict.rows and not verdict.is_due)
        )
        if verdict is None or (may_retry and not is_settled):
            if self._trials < _FIRST_TRIALS + self.calls // _CALLS_A_TRIAL:
                self._trials += 1
                axes = [axis] if verdict else self._axes_to_try(lead, first)
                plan = self._try(call, leaves, lead, axes, is_stated=batch_dim is not None)
                verdict = self._verdicts.setdefault(key, Verdict(plan))
                verdict.plan, verdict.rows = plan, max(verdict.rows, lead.shape[plan.axis])
            if verdict is not None and verdict.is_due:
                verdict.next_trial += min(7 * verdict.next_trial, 4096)
        if verdict is None:
            return Verdict(_ALWAYS_CHANGING)
        if (
            not verdict.plan.reason
            and min(self.sizes(lead, verdict.plan.axis)) < verdict.plan.least_rows
        ):
            return Verdict(TOO_FEW_ROWS)
        return verdict

    def sizes(self, lead: Tensor, axis: int) -> tuple[int, ...]:
        if isinstance(lead, SplitTensor) and lead.axis == axis:
            return lead.sizes
        return share_sizes(lead.shape[axis], self._context.communicator.size)

    def _axes_to_try(self, lead: Tensor, first: int) -> list[int]:
        # To change a split tensor's axis costs a gather, so a module with layers of its own is
        # opened instead. An LSTM that was given rows along time has no other way.
        is_fixed = isinstance(lead, SplitTensor) and next(self._module.children(), None) is not None
        others = [] if is_fixed else [a for a in range(min(2, lead.ndim)) if a != first]
        return [first, *(axis for axis in others if min(self.sizes(lead, axis)) > 0)]

    def _try(
        self, call: Any, leaves: list[Any], lead: Tensor, lead_axes: Sequence[int], is_stated: bool
    ) -> Plan:
        """Every replica tries other rows, and a module is row-wise only if all find it so.

        If the first axis `is_stated` by the user, the others are tried only where it does not fit.
        """
        first_refusal = None
        for axis in lead_axes:
            for axes in guess_axes(leaves, lead, axis):
                try:
                    return self._try_axes(call, leaves, axes, axis, self.sizes(lead, axis))
                except NotRowWise as refusal:
                    first_refusal = first_refusal or refusal
                    if refusal.on_any_axis:
                        return _opened(refusal)
                    if not isinstance(refusal, DoesNotFit):
                        # Its complaint is about the module, and not about a wrong guess.
                        first_refusal = refusal if axis == lead_axes[0] else first_refusal
                        break
            if is_stated and not isinstance(first_refusal, DoesNotFit):
                break
        assert first_refusal is not None
        return _opened(first_refusal)

    def _try_axes(
        self, call: Any, leaves: list[Any], axes: Axes, axis: int, sizes: tuple[int, ...]
    ) -> Plan:
        trial = Trial(self._module, self._run, call, axes, self._context.is_averaged)
        few = [self._two_rows(leaf, each, sizes) for leaf, each in zip(leaves, axes, strict=True)]
        try:
            plan, elements = self._together(lambda: (trial.judge(few, axis), trial.elements_a_row))
        finally:
            self._context.leftovers += [(self._name, each) for each in trial.leftovers]
        rows, rank = sum(sizes), self._context.communicator.rank
        if elements * rows <= _CHEAP_ELEMENTS and min(sizes) >= plan.least_rows:
            whole, start = list(map(_plain, leaves)), sum(sizes[:rank])

            def judge() -> tuple[Plan, int]:
                trial.judge_real_share(whole, rows, range(start, start + sizes[rank]))
                return plan, elements

            self._together(judge)
        return plan

    def _together(self, judge: Callable[[], tuple[Plan, int]]) -> tuple[Plan, int]:
        """What all replicas' trials allow. If any raised `NotRowWise`, all raise it."""
        context, scope = self._context, self._context.scope
        context.scope = "trial"
        try:
            plan, elements = judge()
            mine: list[Any] = [
                "",
                plan.outputs,
                plan.least_rows,
                plan.draws,
                plan.has_dynamic_shapes,
                elements,
            ]
        except NotRowWise as refusal:
            mine = [
                str(refusal),
                isinstance(refusal, DoesNotFit),
                refusal.on_any_axis,
                refusal.needs_plain,
            ]
        finally:
            context.scope, context.recorder = scope, None
        call = named(f"trying whether {self._name} is row-wise, as when it has changed")
        everyone = all_gather_json(context.replica.group, call, mine)
        for reason, *flags in everyone:
            if reason:
                kind = DoesNotFit if flags[0] else NotRowWise
                raise kind(reason, on_any_axis=flags[1], needs_plain=flags[2])
        _, outputs, least_rows, draws, dynamic, costs = zip(*everyone, strict=True)
        if outputs.count(outputs[0]) < len(outputs):
            raise NotRowWise("returns other things for other rows", on_any_axis=True)
        agreed = plan._replace(
            least_rows=max(least_rows), draws=any(draws), has_dynamic_shapes=any(dynamic)
        )
        return agreed, max(costs)

    def _run(self, recorder: Recorder, args: Any, kwargs: Any) -> Any:
        self._context.recorder = recorder
        return self._forward(args, kwargs)

    def _two_rows(self, leaf: Any, axis: int | None, sizes: tuple[int, ...]) -> Any:
        """The first row of this replica's share, and of the next one's."""
        communicator = self._context.communicator
        rank, following = communicator.rank, (communicator.rank + 1) % communicator.size
        if axis is None:
            return _plain(leaf)
        if isinstance(leaf, SplitTensor) and (leaf.axis, leaf.sizes) == (axis, sizes):
            own, ones = leaf.own_rows().narrow(axis, 0, 1), (1,) * len(sizes)
            source, rows = communicator.join(own, axis, ones, "a trial"), [rank, following]
        else:
            source, rows = _plain(leaf), [sum(sizes[:rank]), sum(sizes[:following])]
        with torch.inference_mode(False):
            picked = source.detach().index_select(axis, torch.tensor(rows, device=leaf.device))
        return picked.requires_grad_(leaf.requires_grad)


def _opened(refusal: NotRowWise) -> Plan:
    takes_rows = not refusal.needs_plain and not isinstance(refusal, DoesNotFit)
    takes_rows &= str(refusal) != RESULT_FROM_RESULT  # Such results would have to stay split.
    return Plan(str(refusal), needs_plain_inputs=refusal.needs_plain, may_split_inputs=takes_rows)


def _plain(leaf: Any) -> Any:
    if not isinstance(leaf, SplitTensor):
        return leaf
    with torch.inference_mode(False):
        whole = leaf.communicator.join(leaf.own_rows(), leaf.axis, leaf.sizes, "a trial")
    return whole.requires_grad_(leaf.requires_grad)


def _outline(leaf: Any, lead: Tensor) -> Hashable:
    """What a plan rests on: not a shape, but which of its axes are as long as the lead's."""
    if not isinstance(leaf, Tensor):
        return describe_leaf(leaf)
    axis = leaf.axis if isinstance(leaf, SplitTensor) else None
    lengths = [*lead.shape[:2], lead.shape[getattr(lead, "axis", 0)]]
    matches = [] if leaf is lead else [size == n for size in leaf.shape for n in lengths]
    return leaf.ndim, leaf.dtype, leaf.requires_grad, axis, *matches
