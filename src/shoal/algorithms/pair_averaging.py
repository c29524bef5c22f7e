"""Gossip, as in AD-PSGD (Lian et al., 2018) and KungFu: average with one peer, wait for none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal import compat
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.local_steps import AroundStep, require_optimizers
from shoal.algorithms.replica import Replica
from shoal.compat.hooks import Handle
from shoal.groups.calls import named
from shoal.state.optimizers import parameters_of
from shoal.state.streams import mix


@final
@dataclass(frozen=True, kw_only=True)
class PairAveraging(Algorithm):
    """Each step: `w ← (w + w_peer) / 2`, with the latest weights of a peer picked uniformly; apply
    the replica's own gradient; publish `w`. Only `prepare` waits for the others.

    If no peer is alive, it skips the averaging. A process that finishes early serves its weights
    until all have. The peer store holds twice the model for it.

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
            handles += [gossip, compat.hooks.after_loading(model, gossip.after_replacing_weights)]
        # This is also the barrier after which every replica's weights are there to be read.
        replica.store.leases.release_unheld(replica.group, named("prepare(), for PairAveraging"))
        return handles


class _Gossip(AroundStep):
    def __init__(self, replica: Replica, optimizer: Optimizer, fuse: bool) -> None:
        super().__init__(optimizer, self._mix, self._publish)
        self._name = f"shoal/weights/{next(replica.store_names)}"
        self._replica_id = replica.replica_id
        self._fuse = fuse
        self._store = replica.store
        self._store.lease(self._name, self)
        self._survivors = replica.survivors
        self._era = 0  # How often the weights were replaced, as by loading a checkpoint.
        self.after_replacing_weights()

    def after_replacing_weights(self) -> None:
        """What a peer published before it did the same is void."""
        self._era += 1
        self._publish(0, parameters_of(self.optimizer))

    def _publish(self, step: int, weights: list[Tensor]) -> None:
        self._store.save(self._name, [[self._era, weight] for weight in weights])

    def _mix(self, step: int, weights: list[Tensor]) -> None:
        singly = [(index, index + 1) for index in range(len(weights))]
        while peers := self._survivors.peers:
            # A hash rather than a draw, so the user's random state is untouched.
            peer = peers[mix(self._replica_id, step) % len(peers)]
            with self._survivors.tolerating(peer):
                for part in [None] if self._fuse else singly:
                    with self._store.borrow(peer, self._name, part=part) as theirs:
                        # A peer may not have added its latest parameter group yet.
                        mine = weights[slice(*part)] if part else weights
                        for weight, (era, other) in zip(mine, theirs, strict=False):
                            if era >= self._era:
                                weight.lerp_(other.to(weight.device), 0.5)
                return
