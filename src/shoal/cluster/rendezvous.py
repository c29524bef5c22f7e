"""The key-value store through which a job's processes talk until they have a faster way."""

import errno
import itertools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from shoal.base import compat
from shoal.base.errors import ReplicaLostError, ShoalError, name_replicas
from shoal.cluster.addresses import LOOPBACK, is_loopback
from shoal.cluster.deadline import Deadline
from shoal.cluster.job import Job

_instances = itertools.count()  # Every process creates its strategies in the same order.


def exit_key(rank: int) -> str:
    """The key that a launcher sets when a process has exited."""
    return f"shoal/exited/{rank}"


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


def exchange_notes(
    store: dist.Store,
    note: bytes,
    deadline: Deadline,
    has_exited: Callable[[int], bool] = lambda _: False,
) -> list[bytes]:
    """All-gather bytes through `store`, which must not have been used for this before."""
    ranks = range(len(deadline.members))
    keys = [str(rank) for rank in ranks]
    missing: list[int] = []
    try:
        store.set(keys[deadline.rank], note)  # type: ignore[arg-type]
        start = time.monotonic()
        while not store.check(keys):
            waited = time.monotonic() - start
            if waited > 0.2:
                exited = {rank: "exited" for rank in ranks if has_exited(rank)}
                missing = [rank for rank in ranks if not store.check([keys[rank]])]
                deadline.check("the job's start", waited, missing, exited)
            time.sleep(min(0.05, 0.001 + waited / 10))
        return store.multi_get(keys)
    except dist.DistError:
        # The store lives in replica 0, whose own wait may have timed out before ours.
        absent = [replica for rank in missing for replica in deadline.members[rank]]
        when = f"with {name_replicas(absent)} still missing" if absent else "before all had started"
        raise ReplicaLostError(
            f"The job's store went away {when}. See the output of replica 0, or of its launcher."
        ) from None


class Rendezvous:
    """One strategy's connection to the job's store, with a key prefix that no other uses."""

    def __init__(self, job: Job, timeout: float) -> None:
        self.job = job
        self.timeout = timeout
        self._deadline = Deadline(job.rank, [[rank] for rank in range(job.size)], timeout)
        self._root = compat.default_store() if job.host is None else self._reach(job.host, job.port)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"shoal/{job.run_id}/{restarts}/{next(_instances)}"
        self.store = dist.PrefixStore(prefix, self._root)
        self._rounds = itertools.count()

    def exchange(self, note: bytes) -> list[bytes]:
        """All-gather bytes: the result has every process's `note`, by rank."""
        store = dist.PrefixStore(str(next(self._rounds)), self.store)
        return exchange_notes(
            store, note, self._deadline, lambda rank: self._root.check([exit_key(rank)])
        )

    def _reach(self, host: str, port: int) -> dist.Store:
        """Connect to the store that process 0 or its launcher serves, or will soon."""
        if self.job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return _serve_once(host, port)
        # TCPStore would retry by itself, but with pages of warnings and deaf to Ctrl-C.
        start, deadline = time.monotonic(), Deadline(1, [[0], [self.job.rank]], self.timeout)
        while True:
            try:
                socket.create_connection((host, port), min(self.timeout, 5)).close()
                return dist.TCPStore(host, port, timeout=timedelta(seconds=self.timeout))
            except OSError as error:
                doing = f"the job's start (connecting to {host}:{port}: {error})"
                deadline.check(doing, time.monotonic() - start, [0], {})
                time.sleep(0.05)
