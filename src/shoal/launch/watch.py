"""Keeping a job's launchers informed of one another, so that it ends on all hosts or on none."""

import json
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict

from torch.distributed import Store

from shoal.base.errors import ReplicaLostError
from shoal.cluster.hosts import Host, ranks_by_host
from shoal.cluster.rendezvous import exit_key
from shoal.launch.report import Failure

_BEAT_SECONDS = 0.2
_FAREWELL_SECONDS = 5.0  # For the other hosts to hear why this one leaves.
_MARGIN_SECONDS = 3.0  # Past the timeout. Workers speak first: they can say where they waited.


class Watch:
    """Only its own thread touches the store, since over a cut link a call does not return."""

    def __init__(self, store: Store, hosts: Sequence[Host], rank: int, timeout: float) -> None:
        self._store = store
        self._hosts = hosts
        self._rank = rank
        self._timeout = timeout
        self._others = [other for other in range(len(hosts)) if other != rank]
        self._exited: frozenset[int] = frozenset()
        self._failures: Sequence[Failure] = ()
        self._heard_at = [time.monotonic()] * len(hosts)
        self._reported: list[list[Failure]] = [[] for _ in hosts]
        self._left = [False] * len(hosts)
        self._store_is_gone = False
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="shoal-watch", daemon=True)
        self._thread.start()

    def announce(self, exited: Collection[int], failures: Sequence[Failure]) -> None:
        self._exited, self._failures = frozenset(exited), failures

    def failures_elsewhere(self) -> list[Failure]:
        """What other hosts have reported, and the replicas of one that has gone silent."""
        return [*(failure for failures in self._reported for failure in failures), *self._silent()]

    def _silent(self) -> list[Failure]:
        if self._store_is_gone:
            return self._lose(0, "is gone or cut off, and the job's store with it")
        overdue = time.monotonic() - self._timeout - _MARGIN_SECONDS
        for other in self._others:
            if not self._left[other] and self._heard_at[other] < overdue:
                return self._lose(other, f"has not answered for {self._timeout:g} s")
        return []

    def is_needed(self) -> bool:
        """The first host serves the store, so it leaves last."""
        return self._rank == 0 and not all(self._left[1:])

    def close(self) -> None:
        self._closing = True
        self._thread.join(_FAREWELL_SECONDS)

    def _lose(self, host: int, fate: str) -> list[Failure]:
        text = f"The launcher on {self._hosts[host].name} {fate}. Check that host and the network."
        ranks = ranks_by_host(self._hosts)[host]
        return [Failure(rank, 1, time.time(), ReplicaLostError.__name__, text) for rank in ranks]

    def _run(self) -> None:
        keys = [f"shoal/watch/{host}" for host in range(len(self._hosts))]
        last: dict[int, bytes] = {}
        told: frozenset[int] = frozenset()
        try:
            while True:
                closing, exited = self._closing, self._exited
                for rank in exited - told:
                    self._store.set(exit_key(rank), "")
                told = exited
                news = [time.monotonic(), closing, [asdict(failure) for failure in self._failures]]
                self._store.set(keys[self._rank], json.dumps(news))
                if closing and not self._awaits_farewells():
                    return
                if last or self._store.check(keys):
                    for host, entry in enumerate(self._store.multi_get(keys)):
                        if host != self._rank and entry != last.get(host):
                            self._hear(host, entry)
                        last[host] = entry
                time.sleep(_BEAT_SECONDS)
        except RuntimeError:
            self._store_is_gone = True

    def _awaits_farewells(self) -> bool:
        recently = time.monotonic() - _FAREWELL_SECONDS
        return self._rank == 0 and any(
            not self._left[other] and self._heard_at[other] > recently for other in self._others
        )

    def _hear(self, host: int, entry: bytes) -> None:
        _, left, failures = json.loads(entry)
        self._reported[host] = [Failure(**failure) for failure in failures]
        self._left[host] = left
        self._heard_at[host] = time.monotonic()
