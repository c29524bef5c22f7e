"""Going on without replicas that have died, where the launcher was told to tolerate that."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from shoal.algorithms.algorithm import Replica
from shoal.base import environment
from shoal.base.errors import ReplicaLostError, name_replicas
from shoal.peers.store import OwnerLost

log = logging.getLogger("shoal")


class Survivors:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._rounds = itertools.count()
        self.peers = [r for r in range(replica.num_replicas) if r != replica.replica_id]

    @contextmanager
    def tolerating(self, peer: int) -> Iterator[None]:
        """If `peer` turns out to be dead, skip the rest of the block, and it from now on."""
        replica, lost = self._replica, self._replica.ledger.lost
        try:
            yield
        except OwnerLost as error:
            if peer == 0 or len(lost) >= replica.max_lost:
                raise ReplicaLostError(
                    f"{name_replicas([*lost, peer]).capitalize()} died. `shoal run --max-lost K` "
                    "lets the others go on past K deaths, other than the chief's."
                ) from error
            self.peers.remove(peer)
            lost.add(peer)
            if replica.replica_id == 0 and not environment.launcher_reports_lost():
                log.warning(
                    "shoal: replica %d died%s. The others go on, without its part of the data.",
                    peer,
                    replica.ledger.whereabouts,
                )

    def average(self, tensors: list[Tensor]) -> None:
        """Average over whoever is alive. The chief alone decides who that is, so all agree."""
        store, turn = self._replica.store, next(self._rounds)
        wait, name = store.timeout, "shoal/synchronize"
        if self._replica.replica_id != 0:
            store.save(name, tensors, turn)
            with self.tolerating(0), store.borrow(0, name, turn, wait) as means:
                for tensor, mean in zip(tensors, means, strict=True):
                    tensor.copy_(mean)
            return
        totals = [tensor.clone() for tensor in tensors]
        for peer in self.peers.copy():
            with self.tolerating(peer), store.borrow(peer, name, turn, wait) as theirs:
                for total, other in zip(totals, theirs, strict=True):
                    total.add_(other.to(total.device))
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total / (1 + len(self.peers)))
        store.save(name, tensors, turn)
