"""Where a job's processes post the addresses of their stores, and say that they have finished."""

import json
from functools import partial

from shoal.cluster.rendezvous import has_exited
from shoal.cluster.secret import sign
from shoal.groups.connect import listening_address
from shoal.groups.group import Origin


class Directory:
    def __init__(self, origin: Origin) -> None:
        self._job, job_store, self.processes = origin
        self.own_host = partial(listening_address, origin)
        self._store = job_store.within("peers")

    def key_of(self, worker: int) -> bytes:
        """The key to that worker's server."""
        return sign(self._store.key, "server", worker)

    def post(self, host: str, port: int) -> None:
        self._store.set(f"address/{self._job.rank}", json.dumps([host, port]))
        self._store.set("in use", "")
        # Unlike `set`, this awaits a reply. So after a later barrier, all find the address.
        self.is_in_use()

    def address_of(self, worker: int) -> tuple[str, int] | None:
        if not self._store.check([f"address/{worker}"]):
            return None
        host, port = json.loads(self._store.get(f"address/{worker}"))
        return host, port

    def is_in_use(self) -> bool:
        return self._store.check(["in use"])

    def finish(self) -> None:
        self._store.set(f"finished/{self._job.rank}", "")

    def unfinished(self) -> list[int]:
        return [
            worker
            for worker, process in enumerate(self.processes)
            if not process.has_died()
            and not self._store.check([f"finished/{worker}"])
            and not has_exited(self._store, worker)  # A death on another host.
        ]
