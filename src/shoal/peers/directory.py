"""Where a job's processes post the addresses of their stores, and say that they have finished."""

import json
import socket

import torch.distributed as dist

from shoal.cluster.addresses import interface_address
from shoal.cluster.rendezvous import has_exited
from shoal.groups.connect import gloo_interface, job_address
from shoal.groups.group import Origin


class Directory:
    def __init__(self, origin: Origin) -> None:
        self._job, self._job_store, self.processes = origin
        self._store = dist.PrefixStore("peers", self._job_store)

    def own_host(self) -> str:
        """The address to listen on: loopback, unless the job spans hosts."""
        if address := job_address(self._job, self.processes):
            return address
        return interface_address(gloo_interface(), self._job.host) or socket.gethostname()

    def post(self, host: str, port: int) -> None:
        self._store.set(f"address/{self._job.rank}", json.dumps([host, port]))
        # Unlike `set`, this awaits a reply. So after a later barrier, all find the address.
        self._store.add("in use", 1)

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
            and not has_exited(self._job_store, worker)  # A death on another host.
        ]
