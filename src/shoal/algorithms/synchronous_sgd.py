"""Synchronous SGD: every replica applies the gradient of the whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, final

from torch import nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.replica import Replica
from shoal.compat.hooks import Handle, Undo
from shoal.groups.group import Route
from shoal.per_replica.batch_norm import use_global_statistics
from shoal.step.gradients import GradientTable
from shoal.step.monitor import GradientMeter, GradientMonitor
from shoal.step.prepared import PreparedModel


@final
@dataclass(frozen=True, kw_only=True)
class SynchronousSGD(Algorithm):
    """Every replica applies the gradient of the whole batch, so N replicas end where one would.

    When `backward()` returns, `.grad` is the mean of the replicas' gradients, weighted by their
    shares of the batch. Despite the name, it works with any optimizer.

    Args:
        reduction: "mean" if each replica's loss is a mean over its share, "sum" if it is a sum.
        global_batch_norm: Whether BatchNorm takes its statistics over the whole batch. Turning it
            off saves two collectives a layer, and gives up the same answer as one process.
        fuse: Whether gradients travel together, in buckets, or in a call each.
        hierarchical: Whether to add up within each host before crossing between hosts.
        compression: "bf16" halves what crosses between hosts, and rounds it to 8 bits.
        monitor: A `GradientMonitor` to keep up to date.
    """

    averages_gradients = True
    reduction: Literal["mean", "sum"] = "mean"
    global_batch_norm: bool = True
    fuse: bool = True
    hierarchical: bool = True
    compression: Literal["bf16"] | None = None
    monitor: GradientMonitor | None = None

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum"):
            raise ValueError(f"Unknown reduction {self.reduction!r}. Use 'mean' or 'sum'.")
        if self.compression not in ("bf16", None):
            raise ValueError(f"Unknown compression {self.compression!r}. Use 'bf16' or None.")

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        step, record = replica.step, PreparedModel.of(model)
        loop = record.loop if record else replica.loop
        route = Route(self.fuse, self.hierarchical, self.compression == "bf16")
        table = step.tracker.track(model, loop, self.reduction == "sum", route)
        table.has_local_statistics = not self.global_batch_norm
        for optimizer in optimizers:
            step.tracker.track_optimizer(optimizer)
        if loop is replica.loop:
            replica.loop.audit.on_prepare()
        handles: list[Any] = [Undo(partial(step.tracker.untrack, table))]
        if self.monitor is not None:
            meter = GradientMeter(self.monitor, table, replica.group, replica.is_first_in_process)
            step.meters = [*(each for each in step.meters if each.table()), meter]
            handles.append(meter)
        if record is not None:
            record.on_change.append(partial(self._follow, replica, record, table))
        return handles + self._share_statistics(replica, model)

    def _follow(self, replica: Replica, record: PreparedModel, table: GradientTable) -> None:
        replica.step.tracker.follow_model(table)
        if (model := record.model()) is not None:
            record.own(self._share_statistics(replica, model))

    def _share_statistics(self, replica: Replica, model: nn.Module) -> list[Handle]:
        if not self.global_batch_norm or replica.num_replicas == 1:
            return []
        return use_global_statistics(model, replica, replica.loop.weights, self.reduction == "sum")
