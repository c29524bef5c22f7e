"""What the step knows about one optimizer: its rows of the gradient tables, and its update."""

import weakref
from collections.abc import Sequence
from operator import is_
from typing import Any, Protocol, final

from torch import Tensor
from torch.optim import Optimizer

from shoal import compat
from shoal.compat.sharding import is_shard
from shoal.groups.group import Group
from shoal.state.optimizers import parameters_of
from shoal.step.gradients import Rows
from shoal.step.host.lone_update import LoneUpdate
from shoal.step.host.update import HostUpdate
from shoal.step.hyperparameters import Hyperparameters
from shoal.step.loop import TrainingLoop
from shoal.step.sharded_update import ShardedUpdate
from shoal.step.updates import Update


def choose_update(group: Group, optimizer: Optimizer) -> Update:
    if any(map(is_shard, parameters_of(optimizer))):
        return ShardedUpdate(is_elementwise=HostUpdate.suits(optimizer))
    if group.host and HostUpdate.suits(optimizer):
        return HostUpdate(group.host, is_alone=group.host.size == group.size)
    if group.lanes and group.transport == "gloo" and HostUpdate.suits(optimizer):
        return LoneUpdate(group)  # Hosts have no GPUs, and no replicas share memory.
    return Update()


class StepStream(Protocol):
    """The random stream on which an optimizer steps. Before a closure, nothing is offered."""

    def offer(self) -> int:
        """A digest of the stream that this replica takes to be the one that all share."""

    def agree(self, offers: Sequence[int]) -> None:
        """`offers` are all replicas', the chief's first."""

    def enter(self) -> None:
        """Put the agreed stream in place of this replica's own."""

    def leave(self) -> None:
        """Go back. If the step drew, the next will draw other numbers."""


@final
class TrackedOptimizer:
    """The optimizer keeps this alive, through its hooks, and this keeps the tables alive."""

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.update = choose_update(group, optimizer)
        self.stream: StepStream | None = None
        self.hooks: Sequence[Any] = ()  # The first is the step's pre-hook.
        self.groups: list[list[int]] = []  # The `id`s of each group's parameters.
        self.select([], {}, TrainingLoop())
        self.weights: list[int] = []  # Their marks after its last step.
        self.hyperparameters = Hyperparameters([], is_late=False)
        # What the checks on GPUs have learnt.
        self.steps = 0
        self.edits_agree: bool | None = None  # Whether replicas have always edited gradients alike.
        self.are_weights_in_doubt = False
        self._is_late = group.on_nccl
        self._settings: list[Any] = []  # All that the parameter groups held when they were read.

    def select(self, parameters: Sequence[Tensor], rows: Rows, loop: TrainingLoop) -> None:
        """Take these to be its parameters, the rows of those that have any, and their loop."""
        self.parameters, self.rows, self.loop = parameters, rows, loop
        self._marked = [table.parameters[row] for table in rows for row in rows[table]]

    def refresh_settings(self, optimizer: Optimizer) -> bool:
        """Read its hyperparameters, if they or its parameters may have changed. Returns whether."""
        settings: list[Any] = []
        for group in optimizer.param_groups:
            settings += *group.values(), *group["params"]
        if len(settings) == len(self._settings) and all(map(is_, settings, self._settings)):
            return False
        self.hyperparameters = Hyperparameters(optimizer.param_groups, self._is_late)
        self._settings = settings if self.hyperparameters.is_constant else []
        return True

    def mark_weights(self) -> list[int]:
        """These change when a weight is written to or replaced, though not through `.data`."""
        return [*map(compat.version, self._marked), *map(compat.storage_id, self._marked)]
