"""The interface of an update rule, and the replica that it is attached to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar, cast, final

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.base import environment
from shoal.base.compat import Handle
from shoal.data.ledger import Ledger
from shoal.groups.group import Group, named
from shoal.peers.store import PeerStore

T = TypeVar("T")


@final
class Replica:
    """One replica, as an algorithm sees it. It may be a thread or a process.

    Algorithms outside Shoal may rely on `replica_id`, `num_replicas`, `device`, `store`, `average`,
    `broadcast` and `barrier`.
    """

    def __init__(
        self, group: Group, device: torch.device, store: PeerStore, is_first_in_process: bool
    ) -> None:
        self.replica_id = group.rank
        self.num_replicas = group.size
        self.device = device
        self.store = store
        self.group = group
        self.is_first_in_process = is_first_in_process
        self.ledger = Ledger(group.rank, group.size)
        self.postponing = 0  # How many `no_sync` blocks are open.
        self.max_lost = environment.max_lost()
        self._services: dict[object, Any] = {}

    def average(self, tensors: Iterable[Tensor], doing: str = "averaging") -> None:
        """Replace each tensor by its mean over all replicas, which must all be `doing` the same."""
        self.group.all_reduce_many(named(doing), list(tensors), "mean")

    def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Replace each tensor by that of replica `root`. Every replica calls this."""
        listed = list(tensors)
        self.group.broadcast_many(named("broadcasting"), listed, [root] * len(listed))

    def barrier(self) -> None:
        self.group.barrier()

    def close(self) -> None:
        """Let go of what this replica's models share."""
        self._services.clear()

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
    """An update rule. It holds settings only, so one object can serve many models and replicas.

    Attributes:
        asynchronous: Whether replicas go at their own pace. If so `weigh` and `mean` are local,
            and iterators end independently.
    """

    asynchronous: ClassVar[bool] = False

    def __repr__(self) -> str:
        """Replicas compare this, to be sure that they follow the same rule."""
        settings = {k: v for k, v in vars(self).items() if isinstance(v, (int, float, str))}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    @abstractmethod
    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> Sequence[Handle] | None:
        """Hook the rule into a model that is, for now, the same on every replica.

        Every replica calls this, from `prepare`. Returns the handles of the hooks that it added.
        Checkpoints of the model include any of them that has `state_dict` and `load_state_dict`.
        """
