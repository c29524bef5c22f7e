"""Dividing a padded batch by its tokens, and putting off a head's logits, under `skip_padding`."""

from functools import partial
from typing import Any, final

from shoal import compat
from shoal.whole.arguments import OPAQUE, describe_leaf, is_block_mask, is_object
from shoal.whole.divisions.batch import Level
from shoal.whole.padding.batch import PaddedBatch
from shoal.whole.padding.evidence import try_row
from shoal.whole.padding.head import HeadCall, can_be_put_off
from shoal.whole.padding.piecewise import Piecewise
from shoal.whole.padding.skipping import Padding, Skipping
from shoal.whole.plan import Plan
from shoal.whole.row_wise import RowWiseCall
from shoal.whole.site import Choice, Request, Site
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.runs import Subject

_HOLDER = Plan("holds a layer that skips padding")


@final
class PaddedWay:
    """One module's. It is asked only while something is to be skipped."""

    def __init__(self, site: Site, padding: Padding) -> None:
        self._site = site
        self._padding = padding
        self._is_stock = "forward" not in vars(site.module)  # Shoal has not yet put its own there.

    def choose(self, request: Request, skipping: Skipping) -> Choice | None:
        """How to divide this call by tokens, if at all."""
        module, parts, reasons = self._site.module, self._padding.parts, self._padding.reasons
        if skipping.course.cut:
            skipping.course.called.add(module)
        is_outer = module in parts.with_head and module in parts.with_masked
        if not skipping.padding or module not in parts.masked or is_outer:
            return None
        given = PaddedBatch(type(module).forward, request.call, skipping.needed)
        if given.rows < max(self._site.report.communicator.size, 2):
            return None
        if any(map(_cannot_be_cut, given.names, given.leaves)) or not (kinds := given.cut_rows()):
            return None
        for batch in filter(None, (given.with_positions(), given)):
            plan = self._plan(request, given, batch, kinds)
            if not plan.reason:
                reasons.pop(self._site.name, None)
                return self._divide(plan, batch, skipping)
            reasons[self._site.name] = plan.reason
        return None

    def instead_of(self, usual: Plan, request: Request, skipping: Skipping) -> Choice | None:
        """A row-wise module is opened to reach a layer that skips, and a head is put off."""
        layer: Any = self._site.module
        parts = self._padding.parts
        if layer not in parts.heads:
            holds_masked = skipping.padding and layer in parts.with_masked
            holds = layer in parts.with_head or (holds_masked and layer not in parts.masked)
            return (_HOLDER, None) if holds else None
        hidden, hooks = request.leaves[0], compat.tracing.call_hooks(layer)
        is_text = type(hidden) is SplitTensor and hidden.ndim == 3 and hidden.shape[1] > 1
        is_seen = any(hooks) or any(compat.tracing.GLOBAL_MODULE_HOOKS)
        if not is_text or hidden.split_axis or is_seen or parts.is_sharded:
            return None
        if not (can_be_put_off() and self._is_stock):
            return None
        head = HeadCall(self._site, layer, may_be_kept=not skipping.is_all_dropped)
        plan = usual._replace(manner=", and computed only where it is used")
        return plan, lambda _: head.run(hidden)

    def _plan(
        self, request: Request, given: PaddedBatch, batch: PaddedBatch, kinds: dict[bytes, int]
    ) -> Plan:
        """What holds for all the `kinds` of row in this batch."""
        verdicts, is_replay, sizes = self._site.verdicts, request.is_replay, batch.lengths()
        outline, plans = (request.basis, given.outline(), batch is given), list[Plan]()
        extent = [sizes.min()], [sum(spans.width for spans in batch.spans)]
        for kind, row in sorted(kinds.items(), key=lambda each: sizes[each[1]]):
            key, trial = ("padded", outline, kind), partial(self._try, given, batch, row)
            # Only the shortest row, which comes first, is tried again on lengths that are new.
            known, widths = verdicts.recall(key), None if plans else lambda: extent
            # A reentrant checkpoint first has gradients in its replay, which must skip alike.
            verdict = verdicts.settle(key, known, trial, is_replay, widths, is_free=is_replay)
            plans.append(verdict.plan)
            if plans[-1].reason:
                return plans[-1]

        about_rows = [each for each in plans[0].conditions if lengths.ROWS in repr(each)]
        counts = range(1, given.rows + 1) if about_rows else ()
        if not all(lengths.holds(about_rows, rows, given.leaves) for rows in counts):
            return Plan(lengths.BY_LENGTH)
        return plans[0]._replace(
            inputs=batch.row_axes,
            result_positions=_union([plan.result_positions for plan in plans]),
            drawn_positions=_union([plan.drawn_positions for plan in plans]),
            has_dynamic_shapes=False,  # Its results have one entry for each row.
            manner=" by tokens, without its padding",
        )

    def _try(self, given: PaddedBatch, batch: PaddedBatch, row: int) -> Plan:
        site, subjects = self._site, list[Subject]()

        def judge() -> Plan:
            with compat.tracing.without_modes():
                plan, subjects[:] = try_row(site.module, site.roles, given, batch, row)
            return plan

        return site.verdicts.agree(judge, subjects)

    def _divide(self, plan: Plan, batch: PaddedBatch, skipping: Skipping) -> Choice:
        site, is_sharded = self._site, self._padding.parts.is_sharded
        work = [] if is_sharded else [Level(batch.lengths() + _unmasked_tokens(batch))]
        sizes = site.shares(batch.rows, work)
        is_trained = any(each.requires_grad for each in self._padding.model.parameters())
        skipping.course.cut.add((site.module, any(spans.starts.any() for spans in batch.spans)))
        pieces = Piecewise(site, plan, batch, sizes, skipping, is_trained, is_sharded)
        call = RowWiseCall(site, plan, sizes, pieces=pieces)
        return plan, partial(call.run, batch.call, batch.leaves)


def _union(findings: list[Any]) -> tuple[dict[int, int], ...]:
    """A row that is cut under only one of two masks shows only that one's axes."""
    columns = zip(*findings, strict=True)
    return tuple(
        {axis: mask for each in column for axis, mask in each.items()} for column in columns
    )


def _unmasked_tokens(batch: PaddedBatch) -> int:
    """Those of a row that no mask covers, such as a decoder's that is given only the encoder's."""
    tensors = zip(batch.leaves, batch.row_axes, batch.sequences, strict=True)
    return sum(x.shape[1] for x, axis, found in tensors if axis == 0 and x.ndim == 2 and not found)


def _cannot_be_cut(name: str, leaf: Any) -> bool:
    if name == "labels":
        return leaf is not None
    return describe_leaf(leaf) is OPAQUE or is_object(leaf) or is_block_mask(type(leaf))
