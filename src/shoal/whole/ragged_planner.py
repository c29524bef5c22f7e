"""Choosing how to divide a batch whose rows have unlike sizes, such as documents, bags or graphs.

It is a second chance for a module that would be opened. Such a plan rests on the arguments' values,
so those are read and checked at every call.
"""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from shoal import compat
from shoal.data.splitting import share_sizes
from shoal.whole.arguments import OPAQUE, describe_leaf, flatten, leaves_of, map_once
from shoal.whole.divisions.batch import Batch, ranges_of, shares_by_work
from shoal.whole.divisions.division import Axis, Division
from shoal.whole.divisions.guessing import guess_divisions, measure, of_bags, of_lead, of_lists
from shoal.whole.divisions.lists import Listed, listed
from shoal.whole.divisions.sequences import Packed
from shoal.whole.form import FormWatch
from shoal.whole.holdings import CONSTANTS, TENSORS
from shoal.whole.plan import Divisions, Plan
from shoal.whole.ragged_call import RaggedCall
from shoal.whole.site import Site
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import order_of
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.ragged import RaggedSubject, judge_ragged
from shoal.whole.trial.refusals import DoesNotFit, NotRowWise
from shoal.whole.trial.runs import Roles
from shoal.whole.trial.together import can_afford, try_together

log = logging.getLogger("shoal")

_RECURRENT: dict[Any, int] = {nn.LSTM.forward: 2, nn.GRU.forward: 1, nn.RNN.forward: 1}  # States.


@final
class RaggedPlanner:
    """One module's."""

    def __init__(self, module: nn.Module, site: Site, form: FormWatch, roles: Roles) -> None:
        self.is_in_use = False  # Whether it has ever found a plan.
        self._module = module
        self._site = site
        self._name, self._context = site.name, site.context
        self._form = form
        self._roles = roles._replace(is_vouched=False)
        self._calls = Counter[Hashable]()  # By the kinds of their arguments.
        self._outcomes: dict[Hashable, Plan | type[NotRowWise]] = {}
        self._latest: dict[Hashable, Divisions] = {}  # Of a plan, by the kinds of argument.

    def choose(
        self, form: Hashable, call: Any, leaves: list[Any], is_root: bool, is_replay: bool
    ) -> tuple[Plan, RaggedCall] | None:
        """How to divide this call, if at all. Every replica calls this."""
        kinds: Any = tuple([(x.ndim, x.dtype) if type(x) in TENSORS else type(x) for x in leaves])
        self._calls[kinds] += not is_replay
        # To guess is to wait for a GPU, so it is done ever more seldom while it leads to nothing.
        is_due = self._calls[kinds].bit_count() == 1 and not is_replay
        if not (is_due or self.is_in_use) or not self._form.contents.is_complete:
            return None
        if PackedSequence in kinds:
            found = self._plan_recurrence(leaves)
        else:
            found = self._find(form, call, leaves, kinds) if all(map(_is_simple, leaves)) else None
        self.is_in_use |= found is not None
        if found is None or (sizes := self._sizes(*found, is_root)) is None:
            return None
        (plan, batch), (name, forward, context, report, observer) = found, self._site
        return plan, RaggedCall(
            name, forward, plan, sizes, leaves, context, report, observer, batch
        )

    def _find(
        self, form: Hashable, call: Any, leaves: list[Any], kinds: Hashable
    ) -> tuple[Plan, Batch] | None:
        for guesses, nest, given in self._families(call, leaves, kinds):
            for divisions in guesses:
                if (batch := measure(divisions, given, self._context.batches)) is None:
                    continue
                outcome = self._outcome(form, nest, given, divisions, batch)
                if isinstance(outcome, Plan):
                    self._latest[kinds] = divisions if nest is call else ()
                    return outcome, batch
                if outcome is not DoesNotFit:  # It is the module that is at fault, not the guess.
                    break
        return None

    def _families(
        self, call: Any, leaves: list[Any], kinds: Hashable
    ) -> Iterator[tuple[Iterable[Divisions], Any, list[Any]]]:
        """Guesses of each sort, with the call and its leaves. What last served is first."""
        if latest := self._latest.get(kinds):
            yield [latest], call, leaves
        if any(isinstance(each, nn.EmbeddingBag) for each in self._module.modules()):
            yield guess_divisions(of_bags, leaves), call, leaves
        if (nest := listed(call)) is not call:
            yield guess_divisions(of_lists, grouped := leaves_of(nest)), nest, grouped
        yield guess_divisions(of_lead, leaves), call, leaves

    def _outcome(
        self, form: Hashable, call: Any, leaves: list[Any], divisions: Divisions, batch: Batch
    ) -> Plan | type[NotRowWise]:
        most_rows = 1 << batch[0].total.bit_length()
        modes = compat.tracing.is_autocasting(), torch.is_grad_enabled()
        outlines = map(_outline, leaves, divisions)
        key = form, modes, flatten(call, []), divisions, most_rows, *outlines
        if key not in self._outcomes:
            if not can_afford(len(self._outcomes), self._calls.total()):
                return NotRowWise
            self._outcomes[key] = self._try(call, leaves, divisions, len(batch), most_rows)
        return self._outcomes[key]

    def _try(
        self, call: Any, leaves: list[Any], divisions: Divisions, levels: int, most_rows: int
    ) -> Plan | type[NotRowWise]:
        with compat.tracing.without_modes(), torch.inference_mode(False):
            plain = map_once(_as_plain, leaves, divisions)
        subject = RaggedSubject(self._module, call, plain, divisions, levels, self._roles)
        try:
            plan = try_together(
                self._context, self._name, partial(judge_ragged, subject, most_rows)
            )
        except NotRowWise as refusal:
            log.debug("%s is not divided as %s, because it %s", self._name, divisions, refusal)
            return type(refusal)
        self._form.learn(subject.variables, subject.objects)
        return plan._replace(divisions=divisions)

    def _plan_recurrence(self, leaves: list[Any]) -> tuple[Plan, Batch] | None:
        """Torch's own layers need no trial. A module around them is opened, and they are found."""
        layer: Any = self._module
        forward = layer.forward
        while compat.hooks.is_override(forward):
            forward = compat.hooks.overridden(forward)
        states = _RECURRENT.get(getattr(forward, "__func__", None))
        if not states or next(layer.children(), None) is not None:
            return None
        weights = [weight for direction in layer.all_weights for weight in direction]
        if any(w.requires_grad and not self._roles.is_averaged(w) for w in weights):
            return None
        divisions = tuple(map(_division_in_recurrence, leaves))
        draws = layer.training and layer.dropout > 0 and layer.num_layers > 1
        plan = Plan(
            divisions=divisions,
            results=(Packed(1), *[Axis(1)] * states),
            ragged_draws=(((0,), 1),) * draws,
            has_own_stream=draws and not weights[0].is_cpu,
        )
        return (plan, batch) if (batch := measure(divisions, leaves)) else None

    def _sizes(self, plan: Plan, batch: Batch, is_root: bool) -> Sizes | None:
        rows, replicas = batch[0].total, self._context.communicator.size
        if rows < replicas * plan.least_rows:
            return None
        sizes = shares_by_work(batch, replicas, plan.least_rows)
        if not (is_root or plan.returns_entries):
            sizes = share_sizes(rows, replicas)  # Its results will meet those of other layers.
        for part in range(rows), *ranges_of(sizes):
            totals = [level.count(part) for level in batch]
            # An axis of length 1 may be squeezed or broadcast, which no trial has seen.
            if min(totals[1:]) < 2 or not lengths.holds(plan.conditions, totals[0], totals):
                return None
        return sizes


def _division_in_recurrence(leaf: Any) -> Division | None:
    if type(leaf) is PackedSequence:
        return Packed(1)
    return Axis(1) if getattr(leaf, "ndim", 0) == 3 else None  # A state is (layers, rows, width).


def _is_simple(leaf: Any) -> bool:
    if type(leaf) in TENSORS:
        return describe_leaf(leaf) is not OPAQUE and not vars(leaf)
    return isinstance(leaf, CONSTANTS)


def _as_plain(leaf: Any, _: Any) -> Any:
    if not isinstance(leaf, SplitTensor):
        return leaf
    where = leaf.own_rows(), leaf.split_axis, leaf.split_sizes
    return leaf.communicator.join(*where, "a trial").requires_grad_(leaf.requires_grad)


def _outline(leaf: Any, division: Division | None) -> Hashable:
    """What a plan rests on in an argument: all but its values and its numbers of entries."""
    if type(leaf) is Listed:
        return leaf.sizes(), leaf.items[0].dtype
    if not isinstance(leaf, Tensor):
        return None if division else describe_leaf(leaf)
    varying = [axis % leaf.ndim for axis in division.axes] if division else ()
    sizes = [None if axis in varying else size for axis, size in enumerate(leaf.shape)]
    return leaf.dtype, leaf.requires_grad, order_of(leaf), *sizes
