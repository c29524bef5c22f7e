"""Going on without replicas that have died, where the launcher was told to tolerate that."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from shoal.base import environment
from shoal.base.errors import ReplicaLostError, name_replicas
from shoal.data.progress import DataProgress
from shoal.peers.store import OwnerLost, PeerStore

log = logging.getLogger("shoal")


class Survivors:
    def __init__(
        self, replica_id: int, num_replicas: int, store: PeerStore, progress: DataProgress
    ) -> None:
        self.max_lost = environment.max_lost()
        self.lost: set[int] = set()
        self._replica_id = replica_id
        self._store = store
        self._progress = progress
        self._rounds = itertools.count()
        self.peers = [r for r in range(num_replicas) if r != replica_id]

    @contextmanager
    def tolerating(self, peer: int) -> Iterator[None]:
        """If `peer` turns out to be dead, skip the rest of the block, and it from now on."""
        try:
            yield
        except OwnerLost as error:
            if peer == 0 or len(self.lost) >= self.max_lost:
                raise ReplicaLostError(
                    f"{name_replicas([*self.lost, peer]).capitalize()} died. `shoal run "
                    "--max-lost K` lets the others go on past K deaths, other than the chief's."
                ) from error
            self.peers.remove(peer)
            self.lost.add(peer)
            if self._replica_id == 0 and not environment.launcher_reports_lost():
                log.warning(
                    "shoal: replica %d died%s. The others go on, without its part of the data.",
                    peer,
                    self._progress.whereabouts,
                )

    def average(self, tensors: list[Tensor]) -> None:
        """Average over whoever is alive. The chief alone decides who that is, so all agree."""
        store, turn = self._store, next(self._rounds)
        wait, name = store.timeout, "shoal/synchronize"
        if self._replica_id != 0:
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
