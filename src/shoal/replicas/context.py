"""Whose code is running: one replica's, or code that speaks for all of this process's replicas."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, final

import torch

from shoal.base import compat
from shoal.base.errors import MismatchError
from shoal.groups.group import Group, named
from shoal.groups.threads import ThreadGroup
from shoal.parameter_server.client import Servers
from shoal.replicas.distributed import regroup, select


class Site:
    """This process's part of a strategy, as far as values need to know it."""

    def __init__(
        self,
        strategy: object,
        workers: Group,
        threads: Sequence[ThreadGroup],
        devices: Sequence[torch.device],
        central_device: torch.device | None = None,
    ) -> None:
        self.strategy = strategy
        self.workers = workers  # This process among the job's.
        self.threads = threads  # Its replicas among themselves.
        self.devices = devices
        self.central_device = central_device  # Where the one copy of each variable lives, if any.
        self.ids = workers.members[workers.rank]
        self.size = sum(map(len, workers.members))
        self.contexts = [ReplicaContext(self, index) for index in range(len(devices))]
        self.variables: dict[str, Any] = {}  # For get-or-create.
        self.servers: Servers | None = None  # Where variables live, under that strategy.
        self.is_asynchronous = False
        self.module_names: Counter[str] = Counter()

    def own_context(self) -> "ReplicaContext | None":
        """The replica whose code is running, or None in cross-replica code."""
        if state.site is self:
            return state.replica
        return self.contexts[0] if len(self.contexts) == 1 else None

    @contextmanager
    def acting(self, replica: "ReplicaContext | None", in_run: bool = False) -> Iterator[None]:
        before = state.site, state.replica, state.in_run
        state.site, state.replica, state.in_run = self, replica, in_run
        try:
            yield
        finally:
            state.site, state.replica, state.in_run = before


@final
class ReplicaContext:
    """What `shoal.replica_context()` returns."""

    def __init__(self, site: Site, index: int) -> None:
        self._site = site
        self._index = index
        self.replica_id = site.ids[index]
        self.num_replicas = site.size
        self.device = site.devices[index]

    def merge_call(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Pause until all of this process's replicas are here, and call `fn` once for them all.

        The call is `fn(strategy, *args, **kwargs)`, in cross-replica context, with `PerReplica`
        values wherever the replicas' arguments differ. Each gets back its part of the result.
        """
        site = self._site

        def merge(everyone: list[Any]) -> Any:
            merged_args, merged_kwargs = regroup(everyone)
            return fn(site.strategy, *merged_args, **merged_kwargs)

        result = self._once("merge_call()", merge, [list(args), dict(kwargs or {})])
        return select(result, self._index, len(site.devices))

    @compat.eager
    def _once(self, doing: str, fn: Callable[[list[Any]], Any], offer: Any) -> Any:
        """`fn(every local replica's offer)`, run by the first in cross-replica context."""
        site, call = self._site, named(doing)
        if site.own_context() is not self:
            raise RuntimeError(
                f"{doing} belongs in the replica's own code: inside a function given to "
                "`strategy.run`, on the context that `shoal.replica_context()` returns there."
            )
        threads = site.threads[self._index]
        result: tuple[Any, Exception | None] = None, None
        offers = threads.swap(call, offer)
        if offers is None:
            threads.raise_mismatch(doing, "Replicas made different calls", "Make the same in each.")
        if self._index == 0:
            try:
                with site.acting(None):
                    result = fn(offers), None
            except Exception as error:
                result = None, error  # Every replica gets it, so each may catch it and go on.
        results = threads.swap(call, result)
        if results is None:
            raise MismatchError(f"Replicas parted in the middle of {doing}.")
        value, failure = results[0]
        if failure is not None:
            raise failure
        return value


class _State(threading.local):
    def __init__(self) -> None:
        self.site: Site | None = None
        self.replica: ReplicaContext | None = None
        self.in_run = False
        self.scopes: tuple[tuple[str, str], ...] = ()  # (kind, name), for `shoal.naming`.


state = _State()

_latest: Callable[[], Site | None] = lambda: None  # noqa: E731


def remember_latest(site: Site) -> None:
    global _latest
    _latest = weakref.ref(site)


def current_site() -> Site | None:
    """The strategy in scope. A process that is one replica of a job is always in its scope."""
    if state.site is not None:
        return state.site
    site = _latest()
    return (
        site
        if site is not None and len(site.devices) == 1 and (site.size > 1 or site.servers)
        else None
    )


def replica_context() -> ReplicaContext | None:
    """The replica whose code is running; None in cross-replica code, or without a strategy."""
    site = state.site or _latest()
    return site.own_context() if site is not None else None
