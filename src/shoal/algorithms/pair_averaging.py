"""Gossip, as in AD-PSGD (Lian et al., 2018) and KungFu: average with one peer, wait for none."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.local_steps import around_step, parameters_of, require_optimizers
from shoal.algorithms.survivors import Survivors
from shoal.base.compat import Handle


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
        handles = []
        for optimizer in optimizers:
            gossip = replica.service(_Gossip)
            name = f"shoal/weights/{next(gossip.numbers)}"
            publish = partial(gossip.publish, name, self.fuse)
            publish(0, parameters_of(optimizer))
            handles += around_step(optimizer, partial(gossip.mix, name, self.fuse), publish)
        replica.barrier()
        return handles


class _Gossip:
    def __init__(self, replica: Replica) -> None:
        self.numbers = count()
        self._store = replica.store
        self._survivors = replica.service(Survivors)
        self._random = random.Random(replica.replica_id)  # The user's streams stay untouched.

    def publish(self, name: str, fuse: bool, step: int, weights: list[Tensor]) -> None:
        for key, parcel in _parcels(name, fuse, weights).items():
            self._store.save(key, parcel)

    def mix(self, name: str, fuse: bool, step: int, weights: list[Tensor]) -> None:
        while peers := self._survivors.peers:
            peer = self._random.choice(peers)
            with self._survivors.tolerating(peer):
                for key, parcel in _parcels(name, fuse, weights).items():
                    with self._store._borrow(peer, key) as theirs:
                        # A peer may not have added its latest parameter group yet.
                        for weight, other in zip(parcel, theirs, strict=False):
                            weight.lerp_(other.to(weight.device), 0.5)
                return


def _parcels(name: str, fuse: bool, weights: list[Tensor]) -> dict[str, list[Tensor]]:
    return {name: weights} if fuse else {f"{name}/{i}": [w] for i, w in enumerate(weights)}
