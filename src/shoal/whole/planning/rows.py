"""Dividing a batch whose rows are alike, and lie along an axis of its tensors."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.whole.arguments import OPAQUE, describe_attributes, describe_leaf, is_object, map_once
from shoal.whole.counts import Counts
from shoal.whole.holdings import Holdings, is_writable, with_held
from shoal.whole.plan import TOO_FEW_ROWS, Axes, Plan, guess_axes, lead_of
from shoal.whole.planning.verdicts import Verdict
from shoal.whole.row_wise import RowWiseCall
from shoal.whole.site import Request, Site, remember
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import image_order, order_of, pick_rows
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.evidence import inner_hook, judge
from shoal.whole.trial.refusals import DoesNotFit, NotRowWise
from shoal.whole.trial.runs import Subject


class Decision(NamedTuple):
    """What is done with arguments of these very shapes."""

    verdict: Verdict
    plan: Plan
    row_wise: RowWiseCall | None
    form: Hashable  # The module's, when it was made.
    orders: Hashable  # Its arguments', if a share has one row, and so goes by the trial's.


@final
class RowsWay:
    """One module's. If that `is_model`, the user's `batch_dim` must fit it."""

    def __init__(self, site: Site, batch_dim: int | None, is_model: bool) -> None:
        self._site = site
        self._module = site.module
        self._batch_dim = batch_dim
        self._is_model = is_model
        self._decisions: dict[Hashable, Decision] = {}
        self._counts = Counts()
        # Where the rows last were, by the lead's `ndim`. Torch's layers for sequences say so.
        self._axes = {3: 1} if vars(self._module).get("batch_first") is False else {}

    def choose(self, request: Request) -> Decision:
        """This way always has an answer, which may be to open the module."""
        _, leaves, arguments, basis, _, is_replay = request
        known = self._decisions.get((basis, arguments))
        if (
            known is None
            or known.plan is not known.verdict.plan  # It has been tried again, on other shapes.
            or (known.verdict.uses >= known.verdict.next_trial and not is_replay)
            or (known.orders and known.orders != orders_among(leaves))
        ):
            verdict, sizes = self._decide(request)
            row_wise = RowWiseCall(self._site, verdict.plan, sizes) if sizes else None
            orders = orders_among(leaves) if 1 in sizes else None
            known = Decision(verdict, verdict.plan, row_wise, basis[0], orders)
            remember(self._decisions, (basis, arguments), known)
        elif not is_replay:
            known.verdict.uses += 1
        if is_replay and known.plan.reason:
            self._require_same_draws(known.plan, ((*basis[:-1], False), arguments))
        return known

    def _require_same_draws(self, replayed: Plan, without_gradients: Hashable) -> None:
        """A reentrant checkpoint first runs with no gradients, which may allow another plan."""
        first, node = self._decisions.get(without_gradients), compat.running_node()
        if first and first.plan.has_own_stream and node and compat.tracing.custom_function_of(node):
            raise ShoalError(
                f"With gradients {self._site.name} {replayed.reason}, so a reentrant checkpoint "
                "would give it other random numbers the second time. Pass `use_reentrant=False`."
            )

    def _decide(self, request: Request) -> tuple[Verdict, Sizes]:
        """A row-wise verdict comes with the replicas' shares."""
        lead = lead_of(leaves := request.leaves)
        if (plan := self._without_trial(leaves, lead)) or lead is None:
            return Verdict(plan or Plan("was given no tensor with rows")), ()
        verdict = self._verdict(request, lead)
        if (plan := verdict.plan).reason:
            return verdict, ()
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
        lead, replicas = lead_of(leaves), self._site.context.communicator.size
        return lead is not None and lead.shape[self._likely_axis(lead)] < replicas

    def _likely_axis(self, lead: Tensor) -> int:
        stated = self.stated_axis(lead)
        if isinstance(lead, SplitTensor):
            return lead.split_axis
        return self._axes.get(lead.ndim, 0) if stated is None else stated

    def _sizes(self, lead: Tensor, axis: int) -> Sizes:
        if isinstance(lead, SplitTensor) and lead.split_axis == axis:
            return lead.split_sizes
        return self._site.shares(lead.shape[axis])

    def _without_trial(self, leaves: list[Any], lead: Tensor | None) -> Plan | None:
        if not self._site.form.contents.is_complete:
            return Plan("refers to too many objects to watch")
        if compat.tracing.has_old_backward_hook(self._module):
            # That is given the gradients of the forward's last operation, which must not be ours.
            reason = "has a hook from `register_backward_hook`"
            return Plan(reason, may_split_inputs=lead is not None, opens_children=True)
        for leaf in leaves:
            if describe_leaf(leaf) is OPAQUE:
                return Plan(f"takes a {_kind_of(leaf)}, whose rows cannot be told apart")
        return None

    def _verdict(self, request: Request, lead: Tensor) -> Verdict:
        leaves, verdicts = request.leaves, self._site.verdicts
        integers = self._counts.outline(values := with_held(leaves))
        outlines = [_outline(leaf, lead) for leaf in leaves]
        key = "rows", request.basis, request.arguments[0], integers, orders_among(leaves), *outlines
        known = verdicts.recall(key, values)
        axis = known.plan.axis if known and not known.plan.reason else self._likely_axis(lead)
        if axis >= lead.ndim or min(self._sizes(lead, axis)) < 1:
            return Verdict(TOO_FEW_ROWS)
        given = request.call, leaves, lead, axis
        trial = partial(self._retry, known, *given) if known else partial(self._first_trial, *given)
        verdict = verdicts.settle(key, known, trial, request.is_replay, partial(_extent, leaves))
        # A followed integer fails where a plain one would not, as when it is a dict's key.
        if verdict.is_misfit and self._counts.give_up(values):
            return self._verdict(request, lead)
        return verdict

    def _first_trial(self, call: Any, leaves: list[Any], lead: Tensor, axis: int) -> Plan:
        # To change a split tensor's axis costs a gather, so a module with layers of its own is
        # opened instead. An LSTM that was given rows along time has no other way.
        is_fixed = isinstance(lead, SplitTensor) and next(self._module.children(), None) is not None
        others = [a for a in range(min(2, lead.ndim)) if a != axis and min(self._sizes(lead, a))]
        axes = [axis] if is_fixed else [axis, *others]
        try:
            return self._try(call, leaves, lead, axes, self.stated_axis(lead) is not None)
        except NotRowWise as refusal:
            may_be_a_count = type(refusal) is DoesNotFit and self._counts.among(with_held(leaves))
            is_vouched = self._site.roles.is_vouched and not may_be_a_count
            if is_vouched and (plan := self._vouched_plan(leaves, lead, axis)):
                return plan
            raise

    def _retry(self, known: Verdict, call: Any, leaves: list[Any], lead: Tensor, axis: int) -> Plan:
        plan = self._try(call, leaves, lead, [axis], is_stated=True)
        if plan.loose_ends == known.plan.loose_ends and not torch.is_grad_enabled():
            known.allow_growth(_extent(leaves)[1])
        return plan

    def _vouched_plan(self, leaves: list[Any], lead: Tensor, axis: int) -> Plan | None:
        """Even a forgiving trial has failed, so the rows are found by their number alone."""
        rows, others = lead.shape[axis], [leaf for leaf in leaves if leaf is not lead]
        is_in_doubt = any(getattr(leaf, "shape", ()).count(rows) > 1 for leaf in others)
        # The claim is about the class, and not its hooks.
        if is_in_doubt or any(map(is_object, leaves)) or inner_hook(self._module):
            return None
        inputs = next(guess_axes(leaves, lead, axis))
        return Plan("", axis, inputs, has_own_stream=True, has_dynamic_shapes=True, is_vouched=True)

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
                        if not self._site.roles.is_vouched:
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
        counts = self._counts.among(values)
        writable = [i for i in range(len(leaves), len(values)) if is_writable(values[i], axes[i])]
        subject = Subject(self._module, call, few, axes, self._site.roles, counts, writable)
        is_stated = self.stated_axis(lead) is not None or "batch_first" in vars(self._module)
        is_guess = axis != 0 and not is_stated
        trial = partial(judge, subject, axis, sum(sizes), is_guess)
        return self._site.verdicts.agree(trial, [subject])

    def _two_rows(self, leaf: Any, axis: int | None, sizes: Sizes) -> Any:
        """The first row of this replica's share, and of the next one's."""
        if not isinstance(leaf, Tensor):
            return leaf
        communicator, source = self._site.context.communicator, leaf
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


def _extent(leaves: list[Any]) -> tuple[list[int], list[int]]:
    values = with_held(leaves)
    shapes = [each.shape for each in values if isinstance(each, Tensor)]
    found = [*chain(*shapes), *(each for each in values if type(each) is int)]
    return found, found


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
