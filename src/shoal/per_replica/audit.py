"""Occasional checks for per-replica loops that run without error, but not as their author meant.

Each costs a collective, so it runs for a model's first backwards, and then at widening intervals.
Their findings are errors, which a program that has its reasons can `allow`.
"""

import weakref
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import final

import torch
from torch import Tensor

from shoal.base.refusals import is_allowed, refuse
from shoal.compat.losses import was_clipped
from shoal.data import randomness
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.state.streams import Streams
from shoal.step.comparing import is_comparable, is_due
from shoal.step.drift import find_drift
from shoal.step.gradients import GradientTable
from shoal.tensors.digests import digest

_AUDIT = named("backward(), comparing batches")
_has_optimizer = attrgetter("has_optimizer")
_SAME_ROWS = (
    "Every replica is training on the very same rows, so each does all of the work. Use "
    "`shoal.distribute(model)` in place of `prepare`, which divides the rows for you, or take "
    "batches from `strategy.distribute_dataset(loader)`."
)
_OWN_NOISE = (
    "Random numbers were drawn after `backward`, and the gradient of `{}` now differs between "
    "replicas. Each has its own random stream in a batch loop, so noise that is added to `.grad` "
    "would be averaged, and shrink. Draw it from a `torch.Generator` that all seed alike, or use "
    "`shoal.distribute(model)` in place of `prepare`."
)
_CLIPPED = (
    "The gradient of `{}` was set by hand to differ between replicas, and was clipped before it "
    "was averaged. Call `backward`, which averages gradients before you clip them, or use "
    "`shoal.distribute(model)` in place of `prepare`."
)


@final
class Audit:
    """One replica's. While it `is_collecting`, the loop's events are passed to it."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.is_collecting = False
        self._group = group
        self._device = device
        self._has_seen_local_edits = False
        self.suspects: set[int] = set()  # Tables whose models may draw for the whole batch.
        self._divergences = 0
        # A digest of the random streams as a backward left them, until a model or a step runs.
        self.streams: int | None = None
        self._averagings = 0
        # What this replica has seen since gradients were last averaged. A digest is 0 for nothing.
        self._inputs = self._gradients = 0
        self._called = weakref.WeakValueDictionary[int, GradientTable]()
        self._common = [0, 0]  # Those two digests at the last audit, where all replicas had one.

    def on_prepare(self) -> None:
        self._averagings, self._common, self.is_collecting = 0, [0, 0], self._group.size > 1

    # ---- Collecting ----

    def on_forward(self, table: GradientTable | None, tensors: Sequence[Tensor]) -> None:
        if table is not None:
            self._called[table.number] = table
        rows = [each for each in tensors if is_comparable(each) and each.numel() > 1]
        if rows and torch.is_grad_enabled():
            self._inputs = digest([self._inputs, rows])

    def on_backward(self, tables: Iterable[GradientTable]) -> None:
        """These hold gradients that are still this replica's own."""
        grads = [p.grad for t in sorted(tables, key=GradientTable.ORDER) for p in t.parameters]
        self._gradients = digest([*filter(is_comparable, grads)])

    # ---- Judging. Every replica calls these at the same points ----

    def on_averaged(self, tables: Sequence[GradientTable]) -> None:
        """The gradients of these models have just been averaged."""
        is_watching = self.is_collecting or self._has_seen_local_edits
        self.streams = self._digest_streams() if is_watching else None
        if self.is_collecting:
            self._judge(tables)
            self._inputs = self._gradients = 0
            self._called.clear()
        self._averagings += 1
        self.is_collecting = is_due(self._averagings + 1) and self._group.size > 1
        # With no optimizer, this is the last that we see of a model before it is updated.
        self.before_update(filterfalse(_has_optimizer, tables))

    def on_divergence(self, table: GradientTable) -> None:
        """Replicas' backwards have reached different parameters of this model."""
        self._divergences += 1
        if is_due(self._divergences) and not is_allowed("own_draws"):
            self.suspects.add(table.number)

    def on_local_gradients(self, table: GradientTable, rows: Sequence[int]) -> None:
        """The user has set or changed these differently on each replica. They will be averaged."""
        self._has_seen_local_edits = True
        if self.streams is not None and self.streams != self._digest_streams():
            refuse("own_draws", _OWN_NOISE.format(table.names[rows[0]]))
        elif clipped := [row for row in rows if was_clipped(table.parameters[row].grad)]:
            refuse("local_gradients", _CLIPPED.format(table.names[clipped[0]]))

    def before_update(self, tables: Iterable[GradientTable]) -> None:
        for table in tables:
            table.updates += 1
            if is_due(table.updates):
                self._compare_models(table)
                # This update may be what the next comparison finds.
                grads = [parameter.grad for parameter in table.parameters]
                table.has_had_a_graph = any(g is not None and g.requires_grad for g in grads)

    def _digest_streams(self) -> int:
        return randomness.digest_state(Streams.of_process([self._device]).get_state())

    def _judge(self, tables: Sequence[GradientTable]) -> None:
        called = dict(sorted(self._called.items()))
        everyone = all_gather_json(self._group, _AUDIT, [self._inputs, self._gradients, [*called]])
        *digests, models = zip(*everyone, strict=True)
        before, self._common = self._common, [d[0] if len(set(d)) == 1 else 0 for d in digests]
        # Equal inputs suffice, as dropout may differ. It must hold twice running, since once may be
        # a warm-up. What never changes proves nothing: it may be a grid, or a gradient of 0.
        if any(0 != then != now != 0 for then, now in zip(before, self._common, strict=True)):
            refuse("same_rows", _SAME_ROWS)
        for number, table in called.items():
            # A teacher is never updated, and may still learn statistics.
            if not (table.updates or table in tables) and all(number in each for each in models):
                self._compare_models(table)

    def _compare_models(self, table: GradientTable) -> None:
        is_wanted = self._group.size > 1 and not is_allowed("drift")
        if is_wanted and (finding := find_drift(self._group, table)):
            refuse("drift", finding)
