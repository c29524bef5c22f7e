"""What the step knows about one optimizer: its rows of the gradient tables, and its update."""

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from shoal import compat
from shoal.compat.sharding import is_shard
from shoal.groups.group import Group
from shoal.groups.reductions import weighted_mean
from shoal.per_replica.loss_weights import LossWeights
from shoal.state.optimizers import parameters_of
from shoal.step.gradients import Selection
from shoal.step.host.update import HostUpdate
from shoal.step.hyperparameters import Hyperparameters
from shoal.step.step_stream import StepStream
from shoal.step.updates import ShardedUpdate, Update

_params = itemgetter("params")


def choose_update(group: Group, optimizer: Optimizer) -> Update:
    if any(map(is_shard, parameters_of(optimizer))):
        return ShardedUpdate()
    if group.host and HostUpdate.suits(optimizer):
        return HostUpdate(group.host, is_alone=group.host.size == group.size)
    return Update()


class TrackedOptimizer:
    """The optimizer keeps this alive, through its hooks, and this keeps the tables alive."""

    def __init__(self, optimizer: Optimizer, group: Group, stream: StepStream) -> None:
        self.update = choose_update(group, optimizer)
        self.stream = stream
        self.selections: list[Selection] = []
        self.hooks: Sequence[Any] = ()  # The first is the step's pre-hook.
        # What the checks on GPUs have learnt.
        self.steps = 0
        self.edits_agree: bool | None = None  # Whether replicas have always edited gradients alike.
        self.are_weights_in_doubt = False
        self._group = group
        self._optimizer = weakref.ref(optimizer)
        self._layout: list[int] = []  # The sizes of the parameter groups, and their members' ids.
        self._count = 0
        self._parameters: list[Tensor] = []
        self._weights: list[int] = []
        self._values: list[Any] = []  # In the parameter groups, when they were last read.
        self._hyperparameters = Hyperparameters([], is_late=False)

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def remove(self) -> None:
        """Make the optimizer a plain one again."""
        compat.hooks.remove_all(self.hooks)
        if (optimizer := self._optimizer()) is not None:
            self.update.release(optimizer)

    # ---- Its parameters, which the user may add to at any time ----

    def has_grown(self) -> bool:
        optimizer = self._optimizer()
        groups = optimizer.param_groups if optimizer else ()
        return sum(map(len, map(_params, groups))) > self._count

    def have_parameters_changed(self) -> bool:
        return self._current_layout() != self._layout

    def select(self, selections: list[Selection]) -> None:
        """Take `selections` to be the rows of the parameters that it has now."""
        self._layout = self._current_layout()
        self._count = sum(map(len, map(_params, self.optimizer.param_groups)))
        self._values = []
        self.update.invalidate()
        self.selections = selections
        for table, _ in selections:
            table.has_optimizer = True
        self._parameters = [p for selection in selections for p in selection.parameters]

    def _current_layout(self) -> list[int]:
        groups = list(map(_params, self.optimizer.param_groups))
        return [*map(len, groups), *map(id, chain.from_iterable(groups))]

    # ---- Its update ----

    def stop_update_if_hooked_later(self) -> None:
        """A pre-hook that runs after ours may change what the step does, so it must see it all."""
        if not compat.hooks.is_last_before_step(self.optimizer, self.hooks[0]):
            self.update.stop(self.optimizer)

    def wrap_closure(
        self, closure: Callable[[], Any], then: Callable[[Self], None], weights: LossWeights
    ) -> Callable[[], Any]:
        """A closure that calls `then` after the user's, and returns the whole batch's loss."""
        stated = weights.stated  # A `weigh` before the step holds for every evaluation.

        @compat.eager
        def evaluate() -> Any:
            self.stream.leave()  # The closure's dropout is this replica's own.
            if stated is not None:
                weights.on_weigh(stated)
            loss = closure()
            then(self)
            loss = self._whole_loss(loss, weights)
            self.stream.enter()
            return loss

        return evaluate

    def _whole_loss(self, loss: Any, weights: LossWeights) -> Any:
        if all(table.receive is not None for table, _ in self.selections):
            return loss  # It is the whole batch's already.
        parts = weights.for_mean().parts
        if loss is None or not any(table.loss_is_summed for table, _ in self.selections):
            return weighted_mean(self._group, loss, parts)
        counted = tuple(map(bool, parts))
        return weighted_mean(self._group, loss, counted) * sum(counted)

    # ---- What replicas compare ----

    def note_weights(self) -> None:
        self._weights = self._mark_weights()

    def have_weights_changed(self) -> bool:
        return self.are_weights_in_doubt or self._weights != self._mark_weights()

    def _mark_weights(self) -> list[int]:
        return [
            *map(compat.version, self._parameters),
            *map(compat.storage_id, self._parameters),
        ]

    def hyperparameters(self) -> Hyperparameters:
        """They are read anew only when a value is mutable, or has been replaced."""
        groups = self.optimizer.param_groups
        values = list(chain.from_iterable(map(dict.values, groups)))
        known = self._values
        if len(values) != len(known) or not all(map(is_, values, known)):
            self._hyperparameters = Hyperparameters(groups, self._group.on_nccl)
            self._values = values if self._hyperparameters.is_constant else []
        return self._hyperparameters
