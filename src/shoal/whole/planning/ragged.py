"""Dividing a batch whose rows have unlike sizes, such as documents, bags or graphs.

It is a second chance for a module that would be opened. Such a plan rests on the arguments' values,
so those are read and checked at every call.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from shoal import compat
from shoal.whole.arguments import OPAQUE, describe_leaf, flatten, leaves_of, map_once
from shoal.whole.divisions.batch import Batch, ranges_of
from shoal.whole.divisions.division import Axis, Division
from shoal.whole.divisions.guessing import guess_divisions, measure, of_bags, of_lead, of_lists
from shoal.whole.divisions.lists import Listed, listed
from shoal.whole.divisions.sequences import Packed
from shoal.whole.holdings import CONSTANTS, TENSORS
from shoal.whole.plan import Divisions, Plan
from shoal.whole.planning.verdicts import Verdict
from shoal.whole.row_wise import RowWiseCall
from shoal.whole.site import Choice, Request, Site
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import order_of
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.ragged import RaggedSubject, judge_ragged

_RECURRENT: dict[Any, int] = {nn.LSTM.forward: 2, nn.GRU.forward: 1, nn.RNN.forward: 1}  # States.

_Found = tuple[Plan, Batch, Any, list[Any]]  # With the call and its leaves, as the plan takes them.


@final
class RaggedWay:
    """One module's."""

    def __init__(self, site: Site) -> None:
        self.is_in_use = False  # Whether it has ever found a plan.
        self._site = site
        self._module = site.module
        self._calls = Counter[Hashable]()  # By the kinds of their arguments, as are the next two.
        self._latest: dict[Hashable, Divisions] = {}  # Of a plan.
        self._refusals: dict[Hashable, str] = {}

    def choose(self, request: Request, usual: Choice) -> Choice:
        """The `usual` choice, unless this way can do better, or say more about why to open."""
        call, leaves, _, _, is_root, is_replay = request
        kinds: Any = tuple([(x.ndim, x.dtype) if type(x) in TENSORS else type(x) for x in leaves])
        self._calls[kinds] += not is_replay
        # To guess is to wait for a GPU, so it is done ever more seldom while it leads to nothing.
        is_due = self._calls[kinds].bit_count() == 1 and not is_replay
        found = None
        if (is_due or self.is_in_use) and self._site.form.contents.is_complete:
            if PackedSequence in kinds:
                found = self._plan_recurrence(call, leaves)
            elif all(map(_is_simple, leaves)):
                found = self._find(request, kinds)
        self.is_in_use |= found is not None
        if found and (sizes := self._sizes(*found[:2], is_root)):
            plan, batch, call, leaves = found
            return plan, partial(RowWiseCall(self._site, plan, sizes, batch).run, call, leaves)
        if (reason := usual[0].reason) and kinds in self._refusals:
            return usual[0]._replace(reason=f"{reason}, and {self._refusals[kinds]}"), None
        return usual

    def _find(self, request: Request, kinds: Hashable) -> _Found | None:
        self._refusals.pop(kinds, None)
        for guesses, nest, given in self._families(request.call, request.leaves, kinds):
            for divisions in guesses:
                if (batch := measure(divisions, given, self._site.context.batches)) is None:
                    continue
                verdict = self._verdict(request, nest, given, divisions, batch)
                if not (plan := verdict.plan).reason:
                    self._latest[kinds] = divisions if nest is request.call else ()
                    self._refusals.pop(kinds, None)
                    return plan, batch, nest, given
                if not verdict.is_misfit:  # It is the module that is at fault, not the guess.
                    refusal = f"when divided{_manner(divisions)} it {plan.reason}"
                    self._refusals.setdefault(kinds, refusal)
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

    def _verdict(
        self, request: Request, call: Any, leaves: list[Any], divisions: Divisions, batch: Batch
    ) -> Verdict:
        most_rows, verdicts = 1 << batch[0].total.bit_length(), self._site.verdicts
        # A list counts as one argument, however many of its tensors require a gradient.
        basis = *request.basis[:-1], torch.is_grad_enabled()
        outlines = map(_outline, leaves, divisions)
        key = "ragged", basis, flatten(call, []), divisions, most_rows, *outlines

        def trial() -> Plan:
            with compat.tracing.without_modes(), torch.inference_mode(False):
                plain = map_once(_as_plain, leaves, divisions)
            roles = self._site.roles._replace(is_vouched=False)
            subject = RaggedSubject(self._module, call, plain, divisions, len(batch), roles)
            plan = verdicts.agree(partial(judge_ragged, subject, most_rows), [subject])
            return plan._replace(divisions=divisions, manner=_manner(divisions))

        return verdicts.settle(key, verdicts.recall(key), trial, request.is_replay)

    def _plan_recurrence(self, call: Any, leaves: list[Any]) -> _Found | None:
        """Torch's own layers need no trial. A module around them is opened, and they are found."""
        layer: Any = self._module
        forward = layer.forward
        while compat.hooks.is_override(forward):
            forward = compat.hooks.overridden(forward)
        states = _RECURRENT.get(getattr(forward, "__func__", None))
        if not states or next(layer.children(), None) is not None:
            return None
        weights = [weight for direction in layer.all_weights for weight in direction]
        if any(w.requires_grad and not self._site.roles.is_averaged(w) for w in weights):
            return None
        divisions = tuple(map(_division_in_recurrence, leaves))
        draws = layer.training and layer.dropout > 0 and layer.num_layers > 1
        plan = Plan(
            manner=_manner(divisions),
            divisions=divisions,
            results=(Packed(1), *[Axis(1)] * states),
            ragged_draws=(((0,), 1),) * draws,
            has_own_stream=draws and not weights[0].is_cpu,
        )
        return (plan, batch, call, leaves) if (batch := measure(divisions, leaves)) else None

    def _sizes(self, plan: Plan, batch: Batch, is_root: bool) -> Sizes | None:
        rows, replicas = batch[0].total, self._site.context.communicator.size
        if rows < replicas * plan.least_rows:
            return None
        meets_others = not (is_root or plan.returns_entries)  # Other layers have equal shares.
        sizes = self._site.shares(rows, () if meets_others else batch[1:], plan.least_rows)
        for part in range(rows), *ranges_of(sizes):
            totals = [level.count(part) for level in batch]
            # An axis of length 1 may be squeezed or broadcast, which no trial has seen.
            if min(totals[1:]) < 2 or not lengths.holds(plan.conditions, totals[0], totals):
                return None
        return sizes


def _manner(divisions: Divisions) -> str:
    return f" between {next(each.between for each in divisions if each and each.between)}"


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
