"""Whose code is running: one replica's, or code that speaks for all of this process's replicas."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, final
from weakref import WeakValueDictionary

import torch

from shoal import compat
from shoal.base.errors import MismatchError
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.threads import ThreadGroup
from shoal.replicas.distributed import regroup, select
from shoal.tensors.cuda_streams import current_streams, on_streams

Work = Callable[[int], Any]  # It is given a replica's index among those of this process.
Scopes = tuple[tuple[str, str], ...]  # The kind and name of each open scope of `shoal.naming`.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.worker: WorkerContext | None = None  # That of the open `scope` or `run`.
        self.index: int | None = None  # The running replica's; None in cross-replica code.
        self.in_run = False
        self.scopes: Scopes = ()


state = _ThreadState()

# Oldest first. Weak, so that a strategy which nothing uses can be collected without `close`.
_open_workers: "WeakValueDictionary[int, WorkerContext]" = WeakValueDictionary()


@final
@dataclass(eq=False, repr=False)
class WorkerContext:
    """This process's part of a strategy: which replicas it holds, and where variables live."""

    strategy: object
    group: Group  # This process among the job's.
    threads: Sequence[ThreadGroup]  # Each local replica's end of the group that those form.
    devices: Sequence[torch.device]
    central_device: torch.device | None  # Holds each variable's one copy, under central storage.
    new_remote_variable: Callable[[], Any] | None  # Makes an empty one, if they live on servers.

    def __post_init__(self) -> None:
        self.count = len(self.devices)
        self.ids = self.group.members[self.group.rank]  # The local replicas' numbers in the job.
        self.size = sum(map(len, self.group.members))  # How many replicas the job has.
        self.contexts = [ReplicaContext(self, index) for index in range(self.count)]
        self.variables: dict[str, Any] = {}  # For `get_variable`.
        self.is_closed = False
        _open_workers[id(self)] = self

    def close(self) -> None:
        self.is_closed = True
        _open_workers.pop(id(self), None)

    def require_open(self, doing: str) -> None:
        if self.is_closed:
            raise RuntimeError(
                f"The strategy is closed, so {doing} cannot be used. Create a new strategy, and "
                "give it your own model and loader again."
            )

    def running_index(self) -> int | None:
        """The index of the replica whose code is running, or None in cross-replica code."""
        if state.worker is self:
            return state.index
        return 0 if self.count == 1 else None

    def running_ids(self) -> Sequence[int]:
        """The replicas for which the running code speaks."""
        index = self.running_index()
        return self.ids if index is None else [self.ids[index]]

    @contextmanager
    def acting_as(self, index: int | None, in_run: bool = False) -> Iterator[None]:
        """Make the block a replica's code; or, given None, cross-replica code."""
        before = state.worker, state.index, state.in_run
        state.worker, state.index, state.in_run = self, index, in_run
        try:
            yield
        finally:
            state.worker, state.index, state.in_run = before

    def run_as(self, index: int, work: Work, scopes: Scopes) -> Any:
        """Call `work(index)` on this thread, as that replica's part of a `run`."""
        before = state.worker, state.index, state.in_run, state.scopes
        grad_enabled, device, number = torch.is_grad_enabled(), self.devices[index], self.ids[index]
        state.worker, state.index, state.in_run = self, index, True
        state.scopes = (*scopes, ("replica", f"replica_{number}")) if number else scopes
        try:
            with self._backward_on_this_thread(), _as_current(device):
                return work(index)
        finally:
            state.worker, state.index, state.in_run, state.scopes = before
            if torch.is_grad_enabled() != grad_enabled:
                torch.set_grad_enabled(grad_enabled)

    def _backward_on_this_thread(self) -> AbstractContextManager[Any]:
        """Autograd would run a GPU's backward on a thread of its own, which is no replica's.

        Hooks and recomputed layers would not find their copy there. And replicas that waited for
        one another in it would hold up a thread that every backward on that GPU needs.
        """
        return torch.autograd.set_multithreading_enabled(False) if self.count > 1 else nullcontext()

    @compat.eager
    def merge(self, doing: str, fn: Callable[[list[Any]], Any], value: Any) -> Any:
        """Call `fn(every local replica's value)` once, in cross-replica context.

        Every local replica calls this, and gets the result or the exception. Code that is
        cross-replica already calls it once, with one value for them all.
        """
        self.require_open(doing)
        if (index := self.running_index()) is None:
            return fn([value])
        threads, call = self.threads[index], named(doing)
        outcome: tuple[Any, Exception | None] = None, None
        offer = value, current_streams([self.devices[index]])
        if (offers := threads.all_gather_object(call, offer)) is None:
            threads.raise_mismatch(doing, "Replicas made different calls", "Make the same in each.")
        if index == 0:
            values, streams = zip(*offers, strict=True)
            try:
                with self.acting_as(None), on_streams(chain.from_iterable(streams)):
                    outcome = fn(list(values)), None
            except Exception as error:
                outcome = None, error  # Every replica gets it, so each may catch it and go on.
        if (outcomes := threads.all_gather_object(call, outcome)) is None:
            raise MismatchError(f"Replicas parted in the middle of {doing}.")
        result, failure = outcomes[0]
        if failure is not None:
            raise failure
        return result


@final
class ReplicaContext:
    """One replica, from inside `run`. It has a `replica_id`, `num_replicas` and `device`."""

    def __init__(self, worker: WorkerContext, index: int) -> None:
        self._worker = worker
        self._index = index
        self.replica_id = worker.ids[index]
        self.num_replicas = worker.size
        self.device = worker.devices[index]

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
        worker = self._worker
        if worker.running_index() != self._index:
            raise RuntimeError(
                "merge_call() belongs in the replica's own code: inside a function given to "
                "`strategy.run`, on the context that `shoal.replica_context()` returns there."
            )

        def call(everyone: list[Any]) -> Any:
            merged_args, merged_kwargs = regroup(everyone)
            return fn(worker.strategy, *merged_args, **merged_kwargs)

        result = worker.merge("merge_call()", call, [list(args), dict(kwargs or {})])
        return select(result, self._index, worker.count)


def _as_current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def scoped(name: str, *kinds: str) -> str:
    """`name`, after the open scopes of these kinds."""
    return "/".join([*(scope for kind, scope in state.scopes if kind in kinds), name])


def latest_worker() -> WorkerContext | None:
    """That of the newest strategy which is still open."""
    return next(reversed(list(_open_workers.values())), None)


def worker_in_scope() -> WorkerContext | None:
    """That of the strategy in scope. A process that is one replica of a job is always in it."""
    if state.worker is not None or (worker := latest_worker()) is None:
        return state.worker
    is_in_a_job = worker.size > 1 or worker.new_remote_variable is not None
    return worker if worker.count == 1 and is_in_a_job else None


def replica_context() -> ReplicaContext | None:
    """The replica whose code is running; None in cross-replica code, or without a strategy."""
    worker = state.worker or latest_worker()
    if worker is None or (index := worker.running_index()) is None:
        return None
    return worker.contexts[index]
