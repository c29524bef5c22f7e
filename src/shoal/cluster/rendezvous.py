"""The key-value store through which a job's processes talk until they have a faster way."""

import errno
import hmac
import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from shoal import compat
from shoal.base import environment
from shoal.base.errors import MismatchError, ReplicaLostError, ShoalError, name_replicas
from shoal.cluster import addresses
from shoal.cluster.addresses import LOOPBACK, is_address, is_loopback
from shoal.cluster.deadline import Deadline
from shoal.cluster.job import Job
from shoal.cluster.secret import REPAIR, find_secret, sign
from shoal.cluster.signed_store import SignedStore
from shoal.cluster.spec import hosts_of

_START = "the job's start"
_DOUBT_SECONDS = 2.0  # For a process to replace a greeting that is not its own.
_instances = itertools.count()  # Every process creates its strategies in the same order.


def exits(store: dist.Store, generation_key: bytes) -> SignedStore:
    """Where a launcher sets each process's rank, once that has exited."""
    return SignedStore(store, sign(generation_key, "exits"))


def has_exited(store: SignedStore, rank: int) -> bool:
    key = environment.generation_key()
    return bool(key) and exits(store.plain, key).check([str(rank)])


def serve_store(address: str, port: int) -> dist.TCPStore:
    """Start a store at that address alone, on any free port if `port` is 0."""
    try:
        listener = addresses.listen(address, port)
    except OSError as error:
        reason = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error})"
        raise ShoalError(
            f"Port {port} {reason}. Choose another with --port or MASTER_PORT; "
            "with neither, `shoal run` picks a free one."
        ) from None
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # The user's own `init_process_group` shares it.
        master_listen_fd=listener.detach(),
    )


_serve_once = cache(serve_store)


def job_store(job: Job, timeout: float) -> SignedStore:
    """One strategy's connection to the job's store, with a key that no other has."""
    secret, doing = find_secret(), _START + _loopback_hint(job)
    plain = _reach(job, job.host, timeout) if job.host else compat.distributed.default_store()
    name = f"{job.run_id}/{next(_instances)}"
    store = start_session(plain, secret, name, job.rank, job.size, timeout, doing)
    if job.host and not is_loopback(job.host):
        store.set("outward host", job.host)
    return store


def seen_from_outside(job: Job, store: SignedStore) -> Job:
    """The job with the name that other hosts have for the store's, if ours for it is loopback.

    A process listens on the address by which it reaches the store, so that must not be loopback.
    Call this once every process has returned from `job_store`.
    """
    if job.host and is_loopback(job.host) and store.check(["outward host"]):
        return replace(job, host=store.get("outward host").decode())
    return job


def start_session(
    plain: dist.Store,
    secret: bytes,
    name: str,
    rank: int,
    size: int,
    timeout: float,
    doing: str = _START,
) -> SignedStore:
    """A store under a random key that all processes get, and that no earlier start has used.

    torchrun's store outlives restarts, and no variable counts those alike on every host. So any
    entry may be a dead process's, or a copy of one, and each process trusts only an answer to its
    own random question.
    """
    deadline, own = Deadline(rank, [[r] for r in range(size)], timeout), secrets.token_hex(16)
    store = SignedStore(plain, sign(secret, "store", name))
    questions = [f"question/{other}" for other in range(size)]
    with _Wait(store, deadline, doing) as wait:
        wait.greet(dist.PrefixStore(f"shoal/greetings/{name}", plain), secret)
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
    return store.within(session)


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


def _store_address(job: Job, host: str) -> str:
    """Where process 0 serves the store, for a process on its host."""
    if is_loopback(host) and not job.spans_hosts:
        return host if is_address(host) else LOOPBACK
    peers = hosts_of(job.cluster) if job.cluster else []
    return addresses.address_to_serve(host, addresses.gloo_interface(), peers)


def _reach(job: Job, host: str, timeout: float) -> dist.Store:
    """Connect to the store that process 0 or its launcher serves, or will soon."""
    if not _launcher_serves() and (job.rank == 0 or addresses.leads_to_loopback(host)):
        address = _store_address(job, host)
        is_elsewhere = addresses.leads_to_loopback(host) and address not in addresses.resolve(host)
        if is_elsewhere and host == environment.variable("MASTER_ADDR"):
            os.environ["MASTER_ADDR"] = address  # For the script's own `init_process_group`.
        if job.rank == 0:
            return _serve_once(address, job.port)
        host = address
    # TCPStore would retry by itself, but with pages of warnings and deaf to Ctrl-C.
    start, deadline = time.monotonic(), Deadline(1, [[0], [job.rank]], timeout)
    while True:
        try:
            socket.create_connection((host, job.port), min(timeout, 5)).close()
            return dist.TCPStore(host, job.port, timeout=timedelta(seconds=timeout))
        except OSError as error:
            hint = _loopback_hint(job) or (
                " (is MASTER_ADDR the same on every host? If it is loopback on the first, name "
                "that host's interface in GLOO_SOCKET_IFNAME)"
            )
            doing = f"{_START}, connecting to {host}:{job.port}: {error}{hint}"
            deadline.check(doing, time.monotonic() - start, [0], {})
            time.sleep(0.05)


def all_gather_by_store(
    store: SignedStore, turn: int, payload: bytes, deadline: Deadline
) -> list[bytes]:
    """Every process's payload, by rank. Each call on one store needs a `turn` of its own."""
    keys = [f"{turn}/{rank}" for rank in range(len(deadline.members))]
    with _Wait(store, deadline, _START) as wait:
        store.set(keys[deadline.rank], payload)
        while not store.check(keys):
            wait.pause(keys)
        return store.multi_get(keys)


class _Wait:
    """A wait for keys that other processes set, which ends in an error that names the missing."""

    def __init__(self, store: SignedStore, deadline: Deadline, doing: str) -> None:
        self._store = store
        self._deadline = deadline
        self._doing = doing
        self._start = time.monotonic()
        self._missing: list[int] = []
        self._is_stranger: Callable[[int], bool] = lambda rank: False
        self._strangers: dict[int, float] = {}  # With the time at which each was first seen.

    def greet(self, plain: dist.Store, secret: bytes) -> None:
        """Processes with different secrets see none of each other's entries. This will say why."""

        def greeting(salt: bytes) -> bytes:
            return salt + sign(secret, "greeting", salt)

        def is_stranger(rank: int) -> bool:
            given = plain.get(str(rank)) if plain.check([str(rank)]) else greeting(own_salt)
            return not hmac.compare_digest(given, greeting(given[: len(own_salt)]))

        own_salt, self._is_stranger = secrets.token_bytes(16), is_stranger
        plain.set(str(self._deadline.rank), greeting(own_salt))  # type: ignore[arg-type]

    def pause(self, keys: list[str]) -> None:
        """Sleep a moment, or raise. Process r is to set `keys[r]`."""
        store, waited = self._store, time.monotonic() - self._start
        if waited > 0.2:
            exited = {rank: "exited" for rank in range(len(keys)) if has_exited(store, rank)}
            self._missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            strangers = filter(self._is_stranger, self._missing)
            self._strangers = {rank: self._strangers.get(rank, waited) for rank in strangers}
            if any(waited > since + _DOUBT_SECONDS for since in self._strangers.values()):
                raise self._other_secret()
            self._deadline.check(self._doing, waited, self._missing, exited)
        time.sleep(min(0.05, 0.001 + waited / 10))

    def _other_secret(self) -> MismatchError:
        who = name_replicas(self._strangers)
        return MismatchError(f"This process has another secret than {who}. {REPAIR}")

    def __enter__(self) -> "_Wait":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, dist.DistError):
            if self._strangers:
                raise self._other_secret() from None
            # The store lives in replica 0, whose own wait may have timed out before ours.
            absent = name_replicas(self._missing)
            when = f"with {absent} still missing" if self._missing else "before all had started"
            raise ReplicaLostError(
                f"The job's store went away {when}. See the output of replica 0, or of its "
                "launcher."
            ) from None
