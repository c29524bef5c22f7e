"""Occasional checks for per-replica loops that run without error, but not as their author meant.

Each costs a collective, so it runs for a model's first backwards, and then at widening intervals.
Their findings are warnings, since a program may have its reasons.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.base import compat
from shoal.base.digests import digest
from shoal.data.shares import Place, Shares
from shoal.groups.group import Group, named
from shoal.groups.messages import all_gather_json
from shoal.training.comparing import is_comparable, is_due
from shoal.training.drift import find_drift
from shoal.training.gradients import GradientTable

_IGNORED = -100  # Torch's default `ignore_index`, which Transformers uses too.
_AUDIT = named("backward(), comparing batches")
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


class _Evidence(NamedTuple):
    """What one replica saw between two averagings of gradients."""

    inputs: list[int]  # Digests of what went into models.
    output_gradients: list[int]
    labels: list[list[int]]  # For each tensor of integers: its size, and how many are ignored.


class Audit:
    """One replica's. While it `is_collecting`, the loop's events are passed to it."""

    def __init__(self, group: Group, warn: Callable[[str], None]) -> None:
        self.is_collecting = False
        self.has_weighed = False
        self._group = group
        self._warn = warn
        self._averagings = 0
        self._evidence = _Evidence([], [], [])
        self._labels_fetched: dict[Place | None, list[list[int]]] = {}
        self._same_inputs: list[int] = []  # If all replicas had the same at the last audit.
        self._told: set[str] = set()

    def on_prepare(self) -> None:
        self._averagings, self._same_inputs, self.is_collecting = 0, [], self._group.size > 1

    # ---- Collecting ----

    def on_fetch(self, shares: Shares, tensors: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and not self.has_weighed:
            self._labels_fetched[shares.place] = _count_labels(tensors)

    def on_forward(self, tensors: Sequence[Tensor]) -> None:
        inputs, _, labels = self._evidence
        if tensors := [*filter(is_comparable, tensors)]:
            inputs[:] = [digest([inputs, tensors])]
        labels[:] = _count_labels(tensors) or labels

    @compat.uncompiled
    def on_output_gradient(self, gradients: Sequence[Tensor | None]) -> None:
        if self.is_collecting:
            self._evidence.output_gradients[:] = [digest([*filter(is_comparable, gradients)])]

    # ---- Judging. Every replica calls these at the same points ----

    def on_averaged(self, tables: Sequence[GradientTable], shares: Shares) -> None:
        """The gradients of these models, weighted by `shares`, have just been averaged."""
        if self.is_collecting and any(table.receive is None for table in tables):
            mine = self._evidence
            mine.labels.extend(self._labels_fetched.get(shares.place, []))
            everyone = [*map(_Evidence._make, all_gather_json(self._group, _AUDIT, mine))]
            self._judge_rows(everyone)
            if not self.has_weighed and not all(table.loss_is_summed for table in tables):
                self._judge_labels([each.labels for each in everyone], shares)
        if self.is_collecting:
            self._evidence, self._labels_fetched = _Evidence([], [], []), {}
        self._averagings += 1
        self.is_collecting = is_due(self._averagings + 1) and self._group.size > 1
        # With no optimizer, this is the last that we see of a model before it is updated.
        self.before_update(table for table in tables if not table.has_optimizer)

    def before_update(self, tables: Iterable[GradientTable]) -> None:
        for table in tables:
            table.updates += 1
            # The whole-batch loop makes its own comparisons.
            if is_due(table.updates) and table.receive is None and not table.has_drifted:
                self._compare_models(table)

    def _compare_models(self, table: GradientTable) -> None:
        if self._group.size > 1 and (finding := find_drift(self._group, table)):
            table.has_drifted = True
            self._warn(finding)
        grads = [parameter.grad for parameter in table.parameters]
        table.has_had_a_graph = any(grad is not None and grad.requires_grad for grad in grads)

    def _judge_rows(self, everyone: Sequence[_Evidence]) -> None:
        """Once may be a warm-up. An input that never changes may be coordinates, not rows."""
        earlier, inputs = self._same_inputs, everyone[0].inputs
        self._same_inputs = inputs if _all_equal([each.inputs for each in everyone]) else []
        has_same_losses = _all_equal([each.output_gradients for each in everyone])
        if earlier and self._same_inputs and (inputs != earlier or has_same_losses):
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


def _all_equal(lists: Sequence[list[Any]]) -> bool:
    return bool(lists[0]) and lists.count(lists[0]) == len(lists)


def _count_labels(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [
        [tensor.numel(), int((tensor == _IGNORED).sum())]
        for tensor in filter(is_comparable, tensors)
        if tensor.dtype is torch.int64 and tensor.layout is torch.strided
    ]
