"""What each module of a model does when padding is skipped."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.compat.sharding import is_sharded
from shoal.groups.calls import named
from shoal.whole.arguments import OPAQUE, describe_leaf, is_block_mask, is_object
from shoal.whole.form import FormWatch
from shoal.whole.padding.batch import MASK, PaddedBatch, parameters_of
from shoal.whole.padding.call import Course, Filler, Filling, PiecewiseCall
from shoal.whole.padding.evidence import Inertness, try_row
from shoal.whole.padding.head import HeadCall, can_be_put_off
from shoal.whole.plan import Plan
from shoal.whole.site import Site
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial import lengths
from shoal.whole.trial.refusals import Inconclusive, NotRowWise
from shoal.whole.trial.runs import Roles
from shoal.whole.trial.together import can_afford, try_together

_MOST_VERDICTS = 64

_HOLDER = Plan("holds a layer that skips padding")

# A plan, with what runs the module if the plan is not to open it.
Shortcut = tuple[Plan, PiecewiseCall | HeadCall | None]


class _ByTokens(Plan):
    def __str__(self) -> str:
        return "divided by tokens, without its padding"


class _WhereUsed(Plan):
    def __str__(self) -> str:
        return "divided, and computed only where it is used"


@dataclass(frozen=True)
class Skipping:
    """What a call of the model may leave out."""

    padding: bool = False
    logits: bool = False
    is_all_dropped: bool = False  # Whether nothing but the loss outlives the call.
    needed: tuple[Tensor, ...] = ()  # Positions to compute, even if their mask hides them.
    filler: Filler = "zeros"
    course: Course | None = None  # For the call to fill in.


class _Parts(NamedTuple):
    heads: set[nn.Module]  # Plain linear layers, with a result for each entry of an embedding.
    masked: set[nn.Module]  # They take an attention mask.
    with_head: set[nn.Module]  # They hold one of those.
    with_masked: set[nn.Module]
    is_sharded: bool


@final
class Padding:
    """One model's. A trainer may set `skipping` for a call, unless that `is_asked` for anyway."""

    def __init__(self, model: nn.Module, is_asked: bool) -> None:
        self.is_asked = is_asked
        self.skipping = Skipping(is_asked, is_asked)
        self.in_backward = self.skipping  # A checkpoint's second run must go as its first did.
        self.reasons: dict[str, str] = {}  # Why modules compute their padding after all.
        self.model = model
        self._parts: _Parts | None = None

    def forget_layers(self) -> None:
        self._parts = None

    @property
    def parts(self) -> "_Parts":
        if self._parts is None:
            modules = list(self.model.modules())
            words = {each.num_embeddings for each in modules if isinstance(each, nn.Embedding)}
            linear: list[Any] = [each for each in modules if type(each) is nn.Linear]
            heads = {
                x for x in linear if x.out_features in words and x.out_features > x.in_features
            }
            masked = set(filter(_takes_mask, modules))
            with_head, with_masked = (
                {each for each in modules if not found.isdisjoint([*each.modules()][1:])}
                for found in (heads, masked)
            )
            is_split = any(map(is_sharded, self.model.parameters()))
            self._parts = _Parts(heads, masked, with_head, with_masked, is_split)
        return self._parts

    def explain(self) -> str:
        return "".join(f"\nPadding is computed, as {n} {why}." for n, why in self.reasons.items())


@dataclass
class _Verdict:
    """What is known of one form of a module, on one outline of arguments."""

    number: int  # It has the same one on every replica.
    kinds: dict[bytes, Inertness | str] = field(default_factory=dict)  # By kind of row; or why not.
    widest: int = 0
    shortest: float = torch.inf


@final
class Skipper:
    """One module's. It looks at the module only once something is to be skipped."""

    def __init__(
        self, module: nn.Module, site: Site, form: FormWatch, roles: Roles, padding: Padding
    ) -> None:
        self._module = module
        self._site = site
        self._form = form
        self._roles = roles
        self._padding = padding
        self._is_stock = "forward" not in vars(module)  # Shoal has not yet put its own there.
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._numbers = count()
        self._calls = self._trials = 0

    def choose(self, usual: Plan, call: Any, leaves: list[Any], is_replay: bool) -> Shortcut | None:
        """What to do in place of the `usual` plan, if anything. Every replica calls this."""
        skipping = self._padding.in_backward if is_replay else self._padding.skipping
        if not skipping.logits or self._site.context.compiler is not None:
            return None
        module, parts = self._module, self._padding.parts
        if skipping.course is not None and skipping.course.cut:
            skipping.course.called.add(module)
        if module in parts.heads:
            return None if usual.reason else self._head(usual, leaves, skipping)
        holds_head = module in parts.with_head
        holds_masked = skipping.padding and module in parts.with_masked
        if module in parts.masked and not (holds_head and holds_masked):
            found = skipping.padding and self._by_tokens(call, skipping, is_replay)
            if found or not holds_head:
                return found or None
        return (_HOLDER, None) if (holds_head or holds_masked) and not usual.reason else None

    def _head(self, usual: Plan, leaves: list[Any], skipping: Skipping) -> Shortcut | None:
        layer: Any = self._module
        hidden, hooks = leaves[0], compat.tracing.call_hooks(layer)
        is_text = type(hidden) is SplitTensor and hidden.ndim == 3 and hidden.shape[1] > 1
        is_seen = any(hooks) or any(compat.tracing.GLOBAL_MODULE_HOOKS)
        if not is_text or hidden.split_axis or is_seen or self._padding.parts.is_sharded:
            return None
        if not (can_be_put_off() and self._is_stock):
            return None
        head = HeadCall(self._site, layer, may_be_kept=not skipping.is_all_dropped)
        return _WhereUsed(*usual), head

    # ---- Dividing by tokens ----

    def _by_tokens(self, call: Any, skipping: Skipping, is_replay: bool) -> Shortcut | None:
        given = PaddedBatch(type(self._module).forward, call, skipping.needed)
        if given.rows < max(self._site.report.communicator.size, 2) or "labels" in _given(given):
            return None
        if any(map(_cannot_be_cut, given.leaves)) or not (kinds := given.cut_rows()):
            return None
        self._form.refresh()
        self._calls += not is_replay
        for batch in filter(None, (given.with_positions(), given)):
            found = self._inertness(given, batch, kinds, is_replay)
            if isinstance(found, Inertness):
                self._padding.reasons.pop(self._site.name, None)
                is_trained = any(each.requires_grad for each in self._padding.model.parameters())
                is_trained &= torch.is_grad_enabled()
                course = skipping.course or Course()
                course.cut.add((self._module, any(spans.starts.any() for spans in batch.spans)))
                filling = Filling(skipping.filler, is_trained, course)
                pieces = PiecewiseCall(
                    self._site, batch, found, filling, self._padding.parts.is_sharded
                )
                return _ByTokens(*found.plan), pieces
            self._padding.reasons[self._site.name] = found
        return None

    def _inertness(
        self, given: PaddedBatch, batch: PaddedBatch, kinds: dict[bytes, int], is_replay: bool
    ) -> Inertness | str:
        """What holds for all the kinds of row in this batch, or why they cannot be cut."""
        modes = torch.is_grad_enabled(), compat.tracing.is_autocasting()
        verdict = self._verdict((self._form.key, *modes, given.outline(), batch is given))
        width, shortest = sum(spans.width for spans in batch.spans), batch.lengths().min()
        is_beyond = width > verdict.widest or shortest < verdict.shortest
        for kind, row in sorted(kinds.items(), key=lambda each: batch.lengths()[each[1]]):
            found = verdict.kinds.get(kind)
            if found is None or (
                is_beyond and isinstance(found, Inertness) and found.goes_by_width
            ):
                if not (can_afford(self._trials, self._calls) or is_replay):
                    return "has arguments that change too often to try each"
                self._trials += 1
                try:
                    verdict.kinds[kind] = found = self._try(given, batch, row)
                except Inconclusive as refusal:
                    return str(refusal)
            if isinstance(found, str):
                return found
            is_beyond = False  # The shortest row has covered the others' widths.
        verdict.widest = max(verdict.widest, width)
        verdict.shortest = min(verdict.shortest, shortest)
        return _merged([verdict.kinds[kind] for kind in kinds], given)

    def _verdict(self, key: Hashable) -> _Verdict:
        """The form may have changed on one replica only, as when the chief saves a model."""
        verdict = self._verdicts.pop(key, None)
        recalling = named(f"recalling whether the padding of {self._site.name} is inert")
        group = self._site.context.replica.group
        numbers = {*group.all_gather_bytes(recalling, b"%d" % (verdict.number if verdict else -1))}
        if verdict is None or len(numbers) > 1:
            verdict = _Verdict(next(self._numbers))
        if len(self._verdicts) == _MOST_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        self._verdicts[key] = verdict
        return verdict

    def _try(self, given: PaddedBatch, batch: PaddedBatch, row: int) -> Inertness | str:
        """Padding is inert only if all replicas find it so."""
        trials = []

        def judge() -> Plan:
            with compat.tracing.without_modes():
                trials.append(try_row(self._module, self._roles, given, batch, row))
            return trials[0][0].plan

        try:
            try_together(self._site.context, self._site.name, judge)
        except Inconclusive:
            raise
        except NotRowWise as refusal:
            return str(refusal)
        ((found, subjects),) = trials
        for subject in subjects:
            self._form.learn(subject.variables, subject.objects)
        return found


def _merged(findings: list[Any], batch: PaddedBatch) -> Inertness | str:
    """A row that is cut under only one of two masks shows only that one's axes."""
    first: Inertness = findings[0]
    about_rows = [each for each in first.plan.conditions if lengths.ROWS in repr(each)]
    counts = range(1, batch.rows + 1) if about_rows else ()
    if not all(lengths.holds(about_rows, rows, batch.leaves) for rows in counts):
        return lengths.BY_LENGTH

    def union(column: Any) -> dict[int, int]:
        return {axis: mask for sequences in column for axis, mask in sequences.items()}

    outputs = [*map(union, zip(*(each.outputs for each in findings), strict=True))]
    draws = [*map(union, zip(*(each.draws for each in findings), strict=True))]
    return first._replace(outputs=outputs, draws=draws)


def _given(batch: PaddedBatch) -> list[str]:
    return [name for name, leaf in zip(batch.names, batch.leaves, strict=True) if leaf is not None]


def _cannot_be_cut(leaf: Any) -> bool:
    return describe_leaf(leaf) is OPAQUE or is_object(leaf) or is_block_mask(type(leaf))


def _takes_mask(module: nn.Module) -> bool:
    return any(name.endswith(MASK) for name in parameters_of(type(module).forward))
