"""How a job's launchers, one a host, find one another."""

import json
import uuid
from collections.abc import Collection, Sequence
from typing import final

from torch.distributed import PrefixStore, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from shoal.base.errors import MismatchError
from shoal.cluster.addresses import DEFAULT_PORT, LOOPBACK, is_loopback, own_addresses, resolve
from shoal.cluster.hosts import Host, ranks_by_host
from shoal.cluster.patience import Patience
from shoal.cluster.rendezvous import exchange_notes, exit_key, reach_store, serve_store
from shoal.launch.report import Failure
from shoal.launch.watch import Watch


class Meeting(RendezvousHandler):
    """A store, which the workers use too, and this launcher's place among those that share it."""

    def __init__(self, store: Store, address: RendezvousStoreInfo, rank: int, size: int) -> None:
        self._store = store
        self._address = address
        self._rank = rank
        self._size = size
        self._rounds = 0
        self._run_id = store.compare_set("shoal/run", "", uuid.uuid4().hex).decode()

    def announce(self, exited: Collection[int], failures: Sequence[Failure]) -> None:
        """Tell the rest of the job which of this host's workers have exited, or failed."""
        for rank in exited:
            self._store.set(exit_key(rank), "")

    def failures_elsewhere(self) -> list[Failure]:
        return []

    def is_needed(self) -> bool:
        """Whether other hosts still depend on this launcher."""
        return False

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        self._rounds += 1
        store = PrefixStore(f"{self._run_id}/{self._rounds}", self._store)
        return RendezvousInfo(store, self._rank, self._size, self._address)

    def get_backend(self) -> str:
        return "shoal"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


@final
class OneHost(Meeting):
    def __init__(self, port: int) -> None:
        store = serve_store(LOOPBACK, port)
        super().__init__(store, RendezvousStoreInfo(LOOPBACK, store.port), 0, 1)


@final
class ManyHosts(Meeting):
    """The first host serves the store. Constructing this waits until all have come to it."""

    def __init__(self, hosts: Sequence[Host], rank: int, port: int, timeout: float) -> None:
        first, port = hosts[0].name, port or DEFAULT_PORT
        patience = Patience(rank, ranks_by_host(hosts), timeout)
        store = serve_store(first, port) if rank == 0 else reach_store(first, port, patience)
        layout = ",".join(map(str, hosts))
        # Before waiting: launchers with different lists would wait for different company.
        if rank == 0:
            store.set("shoal/hosts", layout)
        elif (theirs := store.get("shoal/hosts").decode()) != layout:
            raise MismatchError(
                f"The hosts are {layout} here, but {theirs} on the first of them. Give the same "
                "hosts and -n everywhere."
            )
        if store.add(f"shoal/taken/{rank}", 1) > 1:
            raise MismatchError(
                f"Another launcher already runs as host {rank} ({hosts[rank].name}) on port "
                f"{port}. Give each host its own --host-rank, and each job its own --port."
            )
        note = json.dumps(sorted(resolve(first))).encode()
        notes = exchange_notes(PrefixStore("shoal/launchers", store), note, patience)
        if rank == 0:
            first = _as_others_know_it(first, json.loads(notes[1]))
        super().__init__(store, RendezvousStoreInfo(first, port), rank, len(hosts))
        self._watch = Watch(store, hosts, rank, timeout)

    def announce(self, exited: Collection[int], failures: Sequence[Failure]) -> None:
        self._watch.announce(exited, failures)

    def failures_elsewhere(self) -> list[Failure]:
        return self._watch.failures_elsewhere()

    def is_needed(self) -> bool:
        return self._watch.is_needed()

    def shutdown(self) -> bool:
        self._watch.close()
        return True


def _as_others_know_it(name: str, seen: list[str]) -> str:
    """Many a machine resolves its own name to loopback, where no other host could reach Gloo."""
    shared = [address for address in seen if address in own_addresses()]
    return shared[0] if shared and any(map(is_loopback, resolve(name))) else name
