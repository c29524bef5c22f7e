"""The key-value store through which a job's processes talk until they have a faster way."""

import errno
import itertools
import os
import socket
import time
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


def has_exited(store: dist.PrefixStore, rank: int) -> bool:
    return store.underlying_store.check([exit_key(rank)])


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


def job_store(job: Job, timeout: float) -> dist.PrefixStore:
    """One strategy's connection to the job's store, with a key prefix that no other uses."""
    root = compat.default_store() if job.host is None else _reach(job, job.host, timeout)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"shoal/{job.run_id}/{restarts}/{next(_instances)}", root)


def _reach(job: Job, host: str, timeout: float) -> dist.Store:
    """Connect to the store that process 0 or its launcher serves, or will soon."""
    if job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _serve_once(host, job.port)
    # TCPStore would retry by itself, but with pages of warnings and deaf to Ctrl-C.
    start, deadline = time.monotonic(), Deadline(1, [[0], [job.rank]], timeout)
    while True:
        try:
            socket.create_connection((host, job.port), min(timeout, 5)).close()
            return dist.TCPStore(host, job.port, timeout=timedelta(seconds=timeout))
        except OSError as error:
            doing = f"the job's start (connecting to {host}:{job.port}: {error})"
            deadline.check(doing, time.monotonic() - start, [0], {})
            time.sleep(0.05)


def all_gather_by_store(
    store: dist.PrefixStore, turn: int, payload: bytes, deadline: Deadline
) -> list[bytes]:
    """Every process's payload, by rank. Each call on one store needs a `turn` of its own."""
    ranks = range(len(deadline.members))
    keys = [f"{turn}/{rank}" for rank in ranks]
    missing: list[int] = []
    try:
        store.set(keys[deadline.rank], payload)  # type: ignore[arg-type]
        start = time.monotonic()
        while not store.check(keys):
            waited = time.monotonic() - start
            if waited > 0.2:
                exited = {rank: "exited" for rank in ranks if has_exited(store, rank)}
                missing = [rank for rank in ranks if not store.check([keys[rank]])]
                deadline.check("the job's start", waited, missing, exited)
            time.sleep(min(0.05, 0.001 + waited / 10))
        return store.multi_get(keys)
    except dist.DistError:
        # The store lives in replica 0, whose own wait may have timed out before ours.
        absent = name_replicas(missing)
        when = f"with {absent} still missing" if missing else "before all had started"
        raise ReplicaLostError(
            f"The job's store went away {when}. See the output of replica 0, or of its launcher."
        ) from None
