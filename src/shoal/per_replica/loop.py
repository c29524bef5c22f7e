"""The per-replica loop's part in the step: weighing each replica's loss, and auditing the loop."""

import math
import numbers
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, cast, final

import torch
from torch import Tensor

from shoal.base.nests import map_tensors
from shoal.compat.hooks import Handle, Undo
from shoal.data.progress import DataProgress, Pass
from shoal.data.shares import Shares
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.reductions import weighted_mean
from shoal.per_replica.audit import Audit
from shoal.per_replica.denominators import Denominators
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.gradients import GradientTable, Rows
from shoal.step.loop import Scene, TrainingLoop
from shoal.step.prepared import PreparedModel
from shoal.step.synchronous import SynchronousStep

Guard = Callable[[], Handle]  # Installs what a module needs only once a share has been empty.


@final
class PerReplicaLoop(TrainingLoop):
    """Each gradient is scaled by a *factor*: the number of replicas times this one's share."""

    is_weighted = True

    def __init__(
        self,
        group: Group,
        device: torch.device,
        step: SynchronousStep,
        is_concurrent: bool,
        all_on_gpus: bool,
    ) -> None:
        self.group = group
        self.step = step
        self.is_concurrent = is_concurrent  # Whether other replicas' threads run beside its own.
        # Of the model in use: the one last prepared, called or trained. `weigh`, `mean` and
        # datasets are given no model, and go by this.
        self.is_asynchronous = False
        gather_counts = partial(all_gather_json, group, named("weigh()"))
        self.weights = weights = LossWeights(group.rank, group.size, DataProgress(), gather_counts)
        self.audit = Audit(group, device)
        self.denominators = Denominators(group, device, all_on_gpus, step, weights, self.audit)
        self._shares = weights.last_backward  # Those by which gradients are being weighed.
        self._has_had_no_rows = False  # In any batch so far.
        self._guards = weakref.WeakKeyDictionary[PreparedModel, list[Guard]]()

    # ---- Models and batches ----

    def use(self, model: PreparedModel) -> None:
        """A model is being prepared or called. A teacher or a frozen encoder decides nothing."""
        if model.is_asynchronous or (self.is_asynchronous and model.has_optimizer):
            self.is_asynchronous = model.is_asynchronous

    def watch(self, model: PreparedModel, guards: list[Guard]) -> None:
        """A model is being prepared."""
        self._guards.setdefault(model, []).extend(guards)
        model.own([Undo(self._guards[model].clear)])
        if self._has_had_no_rows:
            self._install_guards()
        self.step.dropped_gradients.begin_step()
        self.denominators.watch()

    def on_fetch(self, origin: Pass, shares: Shares) -> None:
        self.weights.on_fetch(origin, shares)
        if self.weights.has_no_rows:
            self._has_had_no_rows = True
            self._install_guards()

    def _install_guards(self) -> None:
        for model, guards in list(self._guards.items()):
            while guards:
                model.own([guards.pop()()])

    # ---- The strategy's methods ----

    def state_count(self, count: Any) -> float:
        """This replica's part in `strategy.weigh`."""
        number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
        if not isinstance(number, numbers.Real):
            raise TypeError(f"`weigh` takes one number, such as `mask.sum()`, not {count!r}.")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"`weigh` takes a finite count that is 0 or more, not {number}.")
        number = int(number) if isinstance(number, numbers.Integral) else float(number)
        if self.is_asynchronous:
            self.weights.on_weigh(Shares((number,) * self.group.size, is_local=True))
            return cast(float, number)
        parts = self.weights.all_gather(number)
        self.weights.on_weigh(Shares(tuple(parts)))
        return sum(parts)

    def mean(self, value: Any) -> Any:
        """This replica's part in `strategy.mean`."""
        if self.is_asynchronous:
            return map_tensors(Tensor.detach, value)
        mean = weighted_mean(self.group, value, self.weights.for_mean().parts)
        return self.step.dropped_gradients.watch_result("mean", value, mean)

    # ---- loss.backward() ----

    def begin_backward(self) -> None:
        self._shares = self.weights.for_backward()

    def on_reached(self, table: GradientTable) -> bool:
        shares = self._shares
        if not table.loss_is_summed and not shares.is_even and any(shares.parts):
            # A gradient that no hook has seen may be a local one, made by hand. If it is the
            # same everywhere, weighing does no harm: the factors' mean is 1.
            table.weigh(table.unseen_rows(), self.weigh)
        return shares.factors[self.group.rank] == 1 and not table.loss_is_summed

    def weigh(self, table: GradientTable, row: int | None, grad: Tensor) -> Tensor | None:
        if not (factor := self._shares.factors[self.group.rank]):
            return None  # Left out rather than multiplied by 0: an empty share's loss is NaN.
        if table.loss_is_summed:
            factor = self.group.size  # This turns the mean over replicas into their sum.
        return grad if factor == 1 else grad * factor

    def end_backward(self, tables: Collection[GradientTable]) -> Scene:
        self.is_asynchronous = False  # Even if another of its models trains that way.
        self.weights.on_backward(self._shares)
        if self.audit.is_collecting:
            self.audit.on_backward(self._own(tables))
        return self.weights.scene()

    def on_divergence(self, table: GradientTable) -> None:
        self.audit.on_divergence(table)

    def on_averaged(self, rows: Rows) -> None:
        if averaged := [table for table in self._own(rows) if rows[table] or table.has_shards]:
            self.audit.on_averaged(averaged)

    # ---- optimizer.step() ----

    def wrap_closure(self, closure: Callable[[], Any], rows: Rows) -> Callable[[], Any]:
        stated = self.weights.stated  # A `weigh` before the step holds for every evaluation.

        def evaluate() -> Any:
            if stated is not None:
                self.weights.on_weigh(stated)
            loss, parts = closure(), self.weights.for_mean().parts
            if loss is None or not any(table.loss_is_summed for table in rows):
                return weighted_mean(self.group, loss, parts)
            counted = tuple(map(bool, parts))
            return weighted_mean(self.group, loss, counted) * sum(counted)

        return evaluate

    def before_step(self) -> Scene:
        if (scene := self.weights.scene()).is_idle:
            self.weights.join_counting()
        return scene

    def join_backward(self, is_counting: bool) -> None:
        if is_counting:
            self.denominators.sit_out()
        else:
            self.weights.on_weighted(self.weights.for_backward())

    def weigh_by_hand(self, rows: Rows, are_different: bool) -> bool:
        for table in rows if are_different else ():
            self.audit.on_local_gradients(table, rows[table])
        self._shares = self.weights.for_gradients_set_by_hand()
        for table in rows:
            table.weigh(rows[table], self.weigh)
        self.weights.on_weighted(self._shares)
        return any(self._shares.parts)

    def before_update(self, rows: Rows) -> None:
        self.weights.on_step()
        self.audit.before_update(self._own(rows))

    def after_step(self) -> None:
        self.weights.on_step()  # The optimizer may have differentiated the model itself.
        self.audit.streams = None

    def _own(self, tables: Collection[GradientTable]) -> list[GradientTable]:
        """A backward or an optimizer may also reach a model that trains in another loop."""
        return [table for table in tables if self.step.tracker.loops[table] is self]
