"""The key-value store through which a job's processes talk until they have a faster way."""

import errno
import ipaddress
import itertools
import os
import socket
import time
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from shoal.base import compat
from shoal.base.errors import ReplicaLostError, ShoalError
from shoal.cluster.job import Job
from shoal.cluster.patience import Patience

LOOPBACK = "127.0.0.1"

_meetings = itertools.count()  # Every process creates its strategies in the same order.


def exit_key(rank: int) -> str:
    """The key that a launcher sets when a process has exited."""
    return f"shoal/exited/{rank}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve_store(host: str, port: int) -> dist.TCPStore:
    """Start a store, on any free port if `port` is 0. It listens on loopback if `host` is."""
    local = is_loopback(host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host if local else "", port), family=family, backlog=4096)
    except OSError as error:
        reason = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error})"
        raise ShoalError(
            f"Port {port} {reason}. Choose another with --port or MASTER_PORT; "
            "with neither, `shoal run` picks a free one."
        ) from None
    return dist.TCPStore(
        host if local else "::1" if ":" in host else LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # The user's own `init_process_group` shares it.
        master_listen_fd=listener.detach(),
    )


_serve_once = cache(serve_store)


class Rendezvous:
    """One strategy's private corner of the job's store."""

    def __init__(self, job: Job, timeout: float) -> None:
        self.job = job
        self.timeout = timeout
        self._patience = Patience(job.rank, [[rank] for rank in range(job.size)], timeout)
        self._root = compat.default_store() if job.host is None else self._reach(job.host, job.port)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"shoal/{restarts}/{next(_meetings)}", self._root)
        self._rounds = itertools.count()

    def exchange(self, note: bytes) -> list[bytes]:
        """Every process's note, by rank."""
        turn = next(self._rounds)
        keys = [f"{turn}/{rank}" for rank in range(self.job.size)]
        try:
            self.store.set(keys[self.job.rank], note)  # type: ignore[arg-type]
            start = time.monotonic()
            while not self.store.check(keys):
                waited = time.monotonic() - start
                if waited > 0.2:
                    ranks = range(self.job.size)
                    exited = {r: "exited" for r in ranks if self._root.check([exit_key(r)])}
                    missing = [r for r in ranks if not self.store.check([keys[r]])]
                    self._patience.check("the job's start", waited, missing, exited)
                time.sleep(min(0.05, 0.001 + waited / 10))
            return [self.store.get(key) for key in keys]
        except dist.DistError:
            raise ReplicaLostError(
                "The job's store went away before all replicas had started. "
                "See the output of replica 0, or of its launcher."
            ) from None

    def _reach(self, host: str, port: int) -> dist.Store:
        if self.job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return _serve_once(host, port)
        # TCPStore would retry by itself, but with pages of warnings and deaf to Ctrl-C.
        start = time.monotonic()
        patience = Patience(1, [[0], [self.job.rank]], self.timeout)
        while True:
            try:
                socket.create_connection((host, port), min(self.timeout, 5)).close()
                return dist.TCPStore(host, port, timeout=timedelta(seconds=self.timeout))
            except OSError as error:
                doing = f"the job's start (connecting to {host}:{port}: {error})"
                patience.check(doing, time.monotonic() - start, [0], {})
                time.sleep(0.05)
