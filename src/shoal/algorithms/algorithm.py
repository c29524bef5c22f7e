"""The interface of an update rule, and the replica that it is attached to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, final

import torch
from torch import nn
from torch.optim import Optimizer

from shoal.base.compat import Handle
from shoal.data.ledger import Ledger
from shoal.groups.group import Group

T = TypeVar("T")


@final
class Replica:
    """One replica, as an algorithm sees it. It may be a thread or a process."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.ledger = Ledger(group.rank, group.size)
        self.postponing = 0  # How many `no_sync` blocks are open.
        self._services: dict[object, Any] = {}

    def start_afresh(self) -> None:
        """Forget a step that failed part of the way through."""
        for each in (self.ledger, *self._services.values()):
            getattr(each, "start_afresh", lambda: None)()

    def service(self, kind: Callable[["Replica"], T]) -> T:
        """The one `kind(self)` that all of this replica's models share."""
        if kind not in self._services:
            self._services[kind] = kind(self)
        return cast(T, self._services[kind])


class Algorithm(ABC):
    """An update rule. It holds settings only, so one object can serve many models and replicas."""

    @abstractmethod
    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        """Hook the rule into a model that is, for now, the same on every replica."""
