"""One replica: its group, its place in the data, its step, and the models that it has prepared."""

import itertools
import math
import numbers
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast, final

import torch
from torch import Tensor

from shoal.base.nests import map_tensors
from shoal.data import randomness
from shoal.data.progress import DataProgress, Pass
from shoal.data.shares import Shares
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.reductions import weighted_mean
from shoal.peers.store import PeerStore
from shoal.per_replica.audit import Audit
from shoal.per_replica.dropped_gradients import DroppedGradients
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.prepared import PreparedModel
from shoal.step.survivors import Survivors
from shoal.step.synchronous import SynchronousStep


@final
class Replica:
    """One replica, as an algorithm sees it. It may be a thread or a process.

    Algorithms outside Shoal may rely on `replica_id`, `num_replicas`, `device`, `store`, `average`,
    `broadcast` and `barrier`.
    """

    def __init__(
        self,
        group: Group,
        device: torch.device,
        store: PeerStore,
        is_first_in_process: bool,
        is_concurrent: bool,
        all_on_gpus: bool,
    ) -> None:
        self.replica_id = group.rank
        self.num_replicas = group.size
        self.device = device
        self.store = store
        self.group = group
        self.is_first_in_process = is_first_in_process
        self.is_concurrent = is_concurrent  # Whether other replicas' threads run beside its own.
        self.all_on_gpus = all_on_gpus  # Whether every replica of the job has a CUDA device.
        self.progress = DataProgress()
        self.has_had_no_rows = False  # In any batch so far.
        self.audit = Audit(group, device)
        self.dropped_gradients = DroppedGradients()
        group.advise = randomness.advice
        self._gather_counts = partial(all_gather_json, group, named("weigh()"))
        self.loss_weights = LossWeights(group.rank, group.size, self.progress, self._gather_counts)
        self.survivors = Survivors(group.rank, group.size, store, self.progress)
        # What a dataset asks of its consumers.
        self.lost = self.survivors.lost
        self.on_pass_end: Callable[[Pass], None] = self.loss_weights.on_pass_end
        self.step = SynchronousStep(self)
        self.models = weakref.WeakSet[PreparedModel]()
        self.store_names = itertools.count()  # For algorithms that publish in the peer store.
        # Of the model in use: the one last prepared, called or trained. `weigh`, `mean` and
        # datasets are given no model, and go by this.
        self.is_asynchronous = False

    def average(self, tensors: Iterable[Tensor], doing: str = "averaging") -> None:
        """Replace each tensor by its mean over all replicas, which must all be `doing` the same."""
        self.group.all_reduce_many(named(doing), list(tensors), "mean")

    def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Replace each tensor by that of replica `root`. Every replica calls this."""
        listed = list(tensors)
        self.group.broadcast_many(named("broadcasting"), listed, [root] * len(listed))

    def barrier(self) -> None:
        self.group.barrier()

    @property
    def has_optimizer(self) -> bool:
        return any(model.has_optimizer for model in self.models)

    def on_fetch(self, origin: Pass, shares: Shares) -> None:
        self.loss_weights.on_fetch(origin, shares)
        if self.loss_weights.has_no_rows:
            self.has_had_no_rows = True
            for model in self.models:
                model.expect_empty_shares()

    def weigh(self, count: Any) -> float:
        """This replica's part in `strategy.weigh`."""
        number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
        if not isinstance(number, numbers.Real):
            raise TypeError(f"`weigh` takes one number, such as `mask.sum()`, not {count!r}.")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"`weigh` takes a finite count that is 0 or more, not {number}.")
        number = int(number) if isinstance(number, numbers.Integral) else float(number)
        if self.is_asynchronous:
            self.loss_weights.on_weigh(Shares((number,) * self.num_replicas, is_local=True))
            return cast(float, number)
        parts: list[float] = self._gather_counts(number)
        self.loss_weights.on_weigh(Shares(tuple(parts)))
        return sum(parts)

    def mean(self, value: Any) -> Any:
        """This replica's part in `strategy.mean`."""
        if self.is_asynchronous:
            return map_tensors(Tensor.detach, value)
        mean = weighted_mean(self.group, value, self.loss_weights.for_mean().parts)
        return self.dropped_gradients.watch_result("mean", value, mean)

    def use(self, model: PreparedModel) -> None:
        """A model is being prepared or called. A teacher or a frozen encoder decides nothing."""
        if model.is_asynchronous or (self.is_asynchronous and model.has_optimizer):
            self.is_asynchronous = model.is_asynchronous

    def start_afresh(self) -> None:
        """Forget a step that failed part of the way through."""
        self.loss_weights.reset()
        self.step.reset()

    def close(self) -> None:
        """Make its models and optimizers plain again. This involves no other replica."""
        for model in list(self.models):
            model.remove()
        self.step.close()
