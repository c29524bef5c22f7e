"""One replica: its group, its step, its per-replica loop, and the models that it has prepared."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import final

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.algorithms.survivors import Survivors
from shoal.data import randomness
from shoal.data.progress import Pass
from shoal.data.shares import Shares
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.peers.store import PeerStore
from shoal.per_replica.loop import PerReplicaLoop
from shoal.per_replica.step_stream import SharedStream
from shoal.step.prepared import PreparedModel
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
        self.all_on_gpus = all_on_gpus  # Whether every replica of the job has a CUDA device.
        group.advise = randomness.advice
        self.step = SynchronousStep(group, self._stream_for, self._is_on_shares)
        self.loop = PerReplicaLoop(group, device, self.step, is_concurrent, all_on_gpus)
        self.progress = self.loop.weights.progress
        self.survivors = Survivors(group.rank, group.size, store, self.progress)
        self.models = weakref.WeakSet[PreparedModel]()
        self.store_names = itertools.count()  # For algorithms that publish in the peer store.
        # What a dataset asks of its consumers.
        self.lost = self.survivors.lost
        self.on_pass_end: Callable[[Pass], None] = self.loop.weights.on_pass_end

    def average(self, tensors: Iterable[Tensor], doing: str = "averaging") -> None:
        """Replace each tensor by its mean over all replicas, which must all be `doing` the same."""
        self.group.all_reduce_many(named(doing), list(tensors), "mean")

    def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Replace each tensor by that of replica `root`. Every replica calls this."""
        listed = list(tensors)
        self.group.broadcast_many(named("broadcasting"), listed, [root] * len(listed))

    def barrier(self) -> None:
        """Wait until every replica has arrived."""
        self.group.barrier()

    @property
    def has_optimizer(self) -> bool:
        return any(model.has_optimizer for model in self.models)

    @property
    def is_asynchronous(self) -> bool:
        return self.loop.is_asynchronous

    @is_asynchronous.setter
    def is_asynchronous(self, value: bool) -> None:
        self.loop.is_asynchronous = value

    def on_fetch(self, origin: Pass, shares: Shares) -> None:
        self.loop.on_fetch(origin, shares)

    def start_afresh(self) -> None:
        """Forget a step that failed part of the way through."""
        self.loop.weights.reset()
        self.step.reset()

    def close(self) -> None:
        """Make its models and optimizers plain again. This involves no other replica."""
        for model in list(self.models):
            model.remove()
        self.step.close()
        self.loop.denominators.close()

    def _stream_for(self, optimizer: Optimizer) -> SharedStream | None:
        """Torch's own optimizers never draw. Concurrent threads cannot take turns at a stream."""
        is_torch_s = type(optimizer).__module__.startswith("torch.optim.")
        if is_torch_s or self.num_replicas == 1 or self.loop.is_concurrent:
            return None
        return SharedStream(self.device, self.is_first_in_process)

    def _is_on_shares(self) -> bool:
        return self.num_replicas > 1 and self.progress.in_pass
