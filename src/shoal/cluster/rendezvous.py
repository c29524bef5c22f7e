"""The key-value store through which a job's processes talk until they have a faster way."""

import errno
import itertools
import os
import secrets
import socket
import time
from dataclasses import replace
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from shoal.base import compat_distributed
from shoal.base.errors import ReplicaLostError, ShoalError, name_replicas
from shoal.cluster.addresses import LOOPBACK, is_loopback, listen, wildcard_for
from shoal.cluster.deadline import Deadline
from shoal.cluster.job import Job

_START = "the job's start"
_instances = itertools.count()  # Every process creates its strategies in the same order.


def exit_key(rank: int) -> str:
    """The key that a launcher sets when a process has exited."""
    return f"shoal/exited/{rank}"


def has_exited(store: dist.PrefixStore, rank: int) -> bool:
    return store.underlying_store.check([exit_key(rank)])


def serve_store(host: str, port: int, spans_hosts: bool = False) -> dist.TCPStore:
    """Start a store, on any free port if `port` is 0.

    It listens on loopback if `host` is, unless the job is known to span hosts.
    """
    local = is_loopback(host) and not spans_hosts
    try:
        listener = listen(host if local else wildcard_for(host), port)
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
    root = (
        compat_distributed.default_store() if job.host is None else _reach(job, job.host, timeout)
    )
    prefix = f"shoal/{job.run_id}/{next(_instances)}"
    doing = _START + _loopback_hint(job)
    session = agree_on_session(dist.PrefixStore(prefix, root), job.rank, job.size, timeout, doing)
    store = dist.PrefixStore(f"{prefix}/{session}", root)
    if job.host and not is_loopback(job.host):
        store.set("outward host", job.host)
    return store


def seen_from_outside(job: Job, store: dist.PrefixStore) -> Job:
    """The job with the name that other hosts have for the store's, if ours for it is loopback.

    A process listens on the address by which it reaches the store, so that must not be loopback.
    Call this once every process has returned from `job_store`.
    """
    if job.host and is_loopback(job.host) and store.check(["outward host"]):
        return replace(job, host=store.get("outward host").decode())
    return job


def agree_on_session(
    store: dist.PrefixStore, rank: int, size: int, timeout: float, doing: str = _START
) -> str:
    """A random name that all processes get, and that no earlier start of the job has used.

    torchrun's store outlives restarts, and no variable counts those alike on every host. So any
    key may be a dead process's, and each process trusts only an answer to its own random question.
    """
    deadline, own = Deadline(rank, [[r] for r in range(size)], timeout), secrets.token_hex(8)
    questions = [f"question/{other}" for other in range(size)]
    with _Wait(store, deadline, doing) as wait:
        store.set(questions[rank], own)
        while rank != 0 and not store.check([f"answer/{own}"]):
            wait.pause([f"answer/{own}", *questions[1:]])
        session = own if rank == 0 else store.get(f"answer/{own}").decode()
        joined = [f"{session}/joined/{other}" for other in range(size)]
        store.set(joined[rank], "")
        while not store.check(joined):
            for question, key in zip(questions, joined, strict=True) if rank == 0 else ():
                if not store.check([key]) and store.check([question]):
                    store.set(f"answer/{store.get(question).decode()}", session)
            wait.pause(joined)
    return session


def _loopback_hint(job: Job) -> str:
    """For a job whose variables were set by hand, and may be meant for several hosts."""
    is_by_hand = job.host == os.environ.get("MASTER_ADDR") and not _launcher_serves()
    if not job.host or not is_loopback(job.host) or not is_by_hand:
        return ""
    return (
        f" (MASTER_ADDR is {job.host}, which is loopback: on several hosts, give all of them the "
        "first one's real name)"
    )


def _launcher_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _reach(job: Job, host: str, timeout: float) -> dist.Store:
    """Connect to the store that process 0 or its launcher serves, or will soon."""
    if job.rank == 0 and not _launcher_serves():
        return _serve_once(host, job.port, job.spans_hosts)
    # TCPStore would retry by itself, but with pages of warnings and deaf to Ctrl-C.
    start, deadline = time.monotonic(), Deadline(1, [[0], [job.rank]], timeout)
    while True:
        try:
            socket.create_connection((host, job.port), min(timeout, 5)).close()
            return dist.TCPStore(host, job.port, timeout=timedelta(seconds=timeout))
        except OSError as error:
            hint = _loopback_hint(job) or " (is MASTER_ADDR the same on every host?)"
            doing = f"{_START}, connecting to {host}:{job.port}: {error}{hint}"
            deadline.check(doing, time.monotonic() - start, [0], {})
            time.sleep(0.05)


def all_gather_by_store(
    store: dist.PrefixStore, turn: int, payload: bytes, deadline: Deadline
) -> list[bytes]:
    """Every process's payload, by rank. Each call on one store needs a `turn` of its own."""
    keys = [f"{turn}/{rank}" for rank in range(len(deadline.members))]
    with _Wait(store, deadline, _START) as wait:
        store.set(keys[deadline.rank], payload)  # type: ignore[arg-type]
        while not store.check(keys):
            wait.pause(keys)
        return store.multi_get(keys)


class _Wait:
    """A wait for keys that other processes set, which ends in an error that names the missing."""

    def __init__(self, store: dist.PrefixStore, deadline: Deadline, doing: str) -> None:
        self._store = store
        self._deadline = deadline
        self._doing = doing
        self._start = time.monotonic()
        self._missing: list[int] = []

    def pause(self, keys: list[str]) -> None:
        """Sleep a moment, or raise. Process r is to set `keys[r]`."""
        store, waited = self._store, time.monotonic() - self._start
        if waited > 0.2:
            exited = {rank: "exited" for rank in range(len(keys)) if has_exited(store, rank)}
            self._missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            self._deadline.check(self._doing, waited, self._missing, exited)
        time.sleep(min(0.05, 0.001 + waited / 10))

    def __enter__(self) -> "_Wait":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, dist.DistError):
            # The store lives in replica 0, whose own wait may have timed out before ours.
            absent = name_replicas(self._missing)
            when = f"with {absent} still missing" if self._missing else "before all had started"
            raise ReplicaLostError(
                f"The job's store went away {when}. See the output of replica 0, or of its "
                "launcher."
            ) from None
