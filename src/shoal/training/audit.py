"""Occasional checks for per-replica loops that run without error, but not as their author meant.

Each costs a collective, so it runs for a model's first backwards, and then at widening intervals.
Their findings are warnings, since a program may have its reasons.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field
from itertools import filterfalse, starmap
from operator import attrgetter

import torch
from torch import Tensor

from shoal.base.digests import digest
from shoal.data.shares import Place, Shares
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.training.comparing import is_comparable, is_due
from shoal.training.drift import find_drift
from shoal.training.gradients import GradientTable

_IGNORED = -100  # Torch's default `ignore_index`, which Transformers uses too.
_LABELS = (torch.int64, torch.int32, torch.int16, torch.int8)
_AUDIT = named("backward(), comparing batches")
_has_optimizer = attrgetter("has_optimizer")
_SAME_ROWS = (
    "Every replica is training on the very same rows, so each does all of the work. Use "
    "`shoal.distribute(model)` in place of `prepare`, which divides the rows for you, or take "
    "batches from `strategy.distribute_dataset(loader)`."
)
_UNWEIGHED = (
    "Labels hold -100, and `strategy.weigh` has never been called: replicas have {} other labels, "
    "but their losses count {}. If the loss is a mean over those labels, the result is not one "
    "process's. Call `strategy.weigh((labels != -100).sum())` before `backward`, or use "
    "`shoal.distribute(model)` in place of `prepare`, under which any loss is right."
)


@dataclass
class _Evidence:
    """What one replica saw between two averagings of gradients. A digest is 0 if it saw none."""

    inputs: int = 0  # A digest of what went into models.
    gradients: int = 0  # A digest of its own.
    labels: list[list[int]] = field(default_factory=list)  # By tensor: its size, and its -100s.
    models: list[int] = field(default_factory=list)  # The numbers of the tables of those called.


class Audit:
    """One replica's. While it `is_collecting`, the loop's events are passed to it."""

    def __init__(self, group: Group, warn: Callable[[str], None]) -> None:
        self.is_collecting = False
        self.has_weighed = False
        self._group = group
        self._warn = warn
        self._averagings = 0
        self._evidence = _Evidence()
        self._called = weakref.WeakValueDictionary[int, GradientTable]()
        self._labels_fetched: dict[Place | None, list[list[int]]] = {}
        self._common = _Evidence()  # The digests that all replicas shared at the last audit.
        self._told: set[str] = set()

    def on_prepare(self) -> None:
        self._averagings, self._common, self.is_collecting = 0, _Evidence(), self._group.size > 1

    # ---- Collecting ----

    def on_fetch(self, shares: Shares, tensors: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and not self.has_weighed:
            self._labels_fetched[shares.place] = _count_labels(tensors)

    def on_forward(self, table: GradientTable | None, tensors: Sequence[Tensor]) -> None:
        if table is not None:
            self._called[table.number] = table
        if torch.is_grad_enabled():
            evidence = self._evidence
            evidence.labels = _count_labels(tensors) or evidence.labels
            if rows := [each for each in filter(is_comparable, tensors) if each.numel() > 1]:
                evidence.inputs = digest([evidence.inputs, rows])

    def on_backward(self, tables: Iterable[GradientTable]) -> None:
        """These hold gradients that are still this replica's own."""
        if self.is_collecting:
            tables = sorted((t for t in tables if t.receive is None), key=attrgetter("number"))
            grads = [p.grad for table in tables for p in table.parameters if is_comparable(p.grad)]
            self._evidence.gradients = digest(grads)

    # ---- Judging. Every replica calls these at the same points ----

    def on_averaged(self, tables: Sequence[GradientTable], shares: Shares) -> None:
        """The gradients of these models, weighted by `shares`, have just been averaged."""
        if self.is_collecting:
            if any(table.receive is None for table in tables):
                self._judge(tables, shares)
            self._evidence, self._labels_fetched = _Evidence(), {}
            self._called.clear()
        self._averagings += 1
        self.is_collecting = is_due(self._averagings + 1) and self._group.size > 1
        # With no optimizer, this is the last that we see of a model before it is updated.
        self.before_update(filterfalse(_has_optimizer, tables))

    def before_update(self, tables: Iterable[GradientTable]) -> None:
        for table in tables:
            table.updates += 1
            if is_due(table.updates):
                self._compare_models(table)
                # This update may be what the next comparison finds.
                grads = [parameter.grad for parameter in table.parameters]
                table.has_had_a_graph = any(g is not None and g.requires_grad for g in grads)

    def _judge(self, tables: Sequence[GradientTable], shares: Shares) -> None:
        mine, called = self._evidence, dict(self._called)
        mine.labels += self._labels_fetched.get(shares.place, [])
        mine.models = sorted(called)
        everyone = [*starmap(_Evidence, all_gather_json(self._group, _AUDIT, astuple(mine)))]
        self._judge_rows(everyone)
        if not self.has_weighed and not all(table.loss_is_summed for table in tables):
            self._judge_labels([each.labels for each in everyone], shares)
        for number in mine.models:  # A teacher is never updated, and may still learn statistics.
            is_trained = called[number].updates or called[number] in tables
            if not is_trained and all(number in each.models for each in everyone):
                self._compare_models(called[number])

    def _compare_models(self, table: GradientTable) -> None:
        is_ours = self._group.size > 1 and table.receive is None  # `whole/` compares its own.
        if is_ours and not table.has_drifted and (finding := find_drift(self._group, table)):
            table.has_drifted = True
            self._warn(finding)

    def _judge_rows(self, everyone: Sequence[_Evidence]) -> None:
        """It must hold twice running, since once may be a warm-up."""
        before, self._common = (
            self._common,
            _Evidence(
                _if_unanimous([each.inputs for each in everyone]),
                _if_unanimous([each.gradients for each in everyone]),
            ),
        )
        now = self._common
        # What never changes proves nothing: it may be a grid of coordinates, or a gradient of 0.
        has_same_gradients = 0 != before.gradients != now.gradients != 0
        has_same_inputs = 0 != before.inputs != now.inputs != 0  # Even if dropout differs.
        if has_same_gradients or has_same_inputs:
            self._tell_once(_SAME_ROWS)

    def _judge_labels(self, everyone: Sequence[list[list[int]]], shares: Shares) -> None:
        for column in zip(*everyone, strict=False):
            counted = Shares(tuple(size - ignored for size, ignored in column))
            if any(ignored for _, ignored in column) and counted.factors != shares.factors:
                self._tell_once(_UNWEIGHED, counted, shares)

    def _tell_once(self, message: str, *values: object) -> None:
        if message not in self._told:
            self._told.add(message)
            self._warn(message.format(*values))


def _if_unanimous(digests: Sequence[int]) -> int:
    return digests[0] if len(set(digests)) == 1 else 0


def _count_labels(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [
        [tensor.numel(), int((tensor == _IGNORED).sum())]
        for tensor in filter(is_comparable, tensors)
        if tensor.dtype in _LABELS and tensor.layout is torch.strided
    ]
