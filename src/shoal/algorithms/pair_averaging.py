"""Gossip, as in AD-PSGD (Lian et al., 2018) and KungFu: average with one peer, wait for none."""

import random
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.local_steps import around_step, require_optimizers
from shoal.algorithms.survivors import Survivors
from shoal.base import compat
from shoal.base.compat import Handle
from shoal.base.optimizers import parameters_of


@final
@dataclass(frozen=True, kw_only=True)
class PairAveraging(Algorithm):
    """Each step: `w ← (w + w_peer) / 2`, with the latest weights of a peer picked uniformly; apply
    the replica's own gradient; publish `w`. Only `prepare` waits for the others.

    Args:
        fuse: Whether the weights come in one request, or in one each.
    """

    asynchronous = True
    fuse: bool = True

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        handles: list[Handle] = []
        for optimizer in optimizers:
            gossip = _Gossip(replica, optimizer, self.fuse)
            handles += around_step(optimizer, gossip.mix, gossip.publish)
            handles.append(compat.after_loading(model, gossip.start_over))
            replica.after_synchronizing.setdefault(model, []).append(
                weakref.WeakMethod(gossip.start_over)
            )
        replica.barrier()
        return handles


def _numbers(replica: Replica) -> Iterator[int]:
    return count()


class _Gossip:
    def __init__(self, replica: Replica, optimizer: Optimizer, fuse: bool) -> None:
        self._name = f"shoal/weights/{next(replica.service(_numbers))}"
        self._optimizer = optimizer
        self._fuse = fuse
        self._store = replica.store
        self._survivors = replica.service(Survivors)
        self._random = random.Random(replica.replica_id)  # The user's streams stay untouched.
        self._era = 0
        self.start_over()

    def start_over(self) -> None:
        """The weights were replaced. What a peer published before it did the same is void."""
        self._era += 1
        self.publish(0, parameters_of(self._optimizer))

    def publish(self, step: int, weights: list[Tensor]) -> None:
        self._store.save(self._name, [[self._era, weight] for weight in weights])

    def mix(self, step: int, weights: list[Tensor]) -> None:
        singly = [(index, index + 1) for index in range(len(weights))]
        while peers := self._survivors.peers:
            peer = self._random.choice(peers)
            with self._survivors.tolerating(peer):
                for part in [None] if self._fuse else singly:
                    with self._store._borrow(peer, self._name, part=part) as theirs:
                        # A peer may not have added its latest parameter group yet.
                        mine = weights[slice(*part)] if part else weights
                        for weight, (era, other) in zip(mine, theirs, strict=False):
                            if era >= self._era:
                                weight.lerp_(other.to(weight.device), 0.5)
                return
