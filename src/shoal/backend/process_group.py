"""The process group that sends each call to shared memory, Gloo or NCCL."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist

from shoal.backend import collectives
from shoal.backend.dispatcher import COUNTER_BYTES, Dispatcher, Task
from shoal.base import compat, environment
from shoal.groups.bootstrap import Bootstrap
from shoal.groups.connect import choose_transport, own_address

NAME = "shoal"

# Every collective but the barrier, with its shared-memory form if it has one, under each name that
# some release of torch calls it by. Sends and receives go to Gloo or NCCL with no help from us.
_COLLECTIVES: dict[str, Callable[..., Task | None] | None] = {
    "allreduce": collectives.all_reduce,
    "allreduce_coalesced": None,
    "broadcast": collectives.broadcast,
    "reduce": collectives.reduce,
    "allgather": collectives.all_gather,
    "allgather_coalesced": None,
    "all_gather_single": collectives.all_gather_single,
    "_allgather_base": collectives.all_gather_single,
    "all_gather_single_coalesced": None,
    "allgather_into_tensor_coalesced": None,
    "gather": None,
    "scatter": None,
    "reduce_scatter": None,
    "reduce_scatter_single": collectives.reduce_scatter_single,
    "_reduce_scatter_base": collectives.reduce_scatter_single,
    "reduce_scatter_single_coalesced": None,
    "reduce_scatter_tensor_coalesced": None,
    "alltoall": None,
    "all_to_all_single": None,
    "alltoall_base": None,
}


@final
class ShoalProcessGroup(dist.ProcessGroup):
    """One rank's end of a group. Torch creates it, in `init_process_group` and `new_group`.

    Shared-memory collectives run in the order of their calls, and a blocking collective of either
    kind starts after those before it. A barrier ends after every earlier collective.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        given = None if timeout == dist.default_pg_timeout else timeout.total_seconds()
        timeout = timedelta(seconds=environment.timeout(given))
        self._store = store
        # A group that is destroyed and made again gets the same store, with the old keys in it.
        prefix = f"shoal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{size}"
        store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/visits/{rank}', 1)}", store)
        bootstrap = Bootstrap(store, rank, size, timeout.total_seconds(), choose_transport(None))
        self._shared = _share_memory(bootstrap, size)
        self._used_stock = False  # Since the last barrier. It is the same on every rank.
        # Our own base class would hand calls back to us, so they go to a plain twin.
        self._stock: Any = dist.ProcessGroup(store, rank, size)
        address = own_address(None, not bootstrap.spans_hosts)
        compat.attach_backends(
            [self._stock, self], store, address, timeout, torch.cuda.is_available()
        )
        if self._shared:
            self._shared.group.barrier()  # Nobody may take the store away while others read it.

    @property
    def transport(self) -> str:
        """What carries the hot collectives of CPU tensors: "shm" or "gloo"."""
        return "shm" if self._shared else "gloo"

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def barrier(self, opts: Any = None, **keywords: Any) -> Any:  # type: ignore[override]
        arguments = () if opts is None else (opts,)
        if (dispatcher := self._shared) is None:
            return self._stock.barrier(*arguments, **keywords)
        # Only Gloo's own barrier knows when Gloo's earlier collectives have ended.
        earlier = self._stock.barrier(*arguments, **keywords) if self._used_stock else None
        self._used_stock = False

        def run() -> None:
            dispatcher.group.barrier()
            if earlier is not None:
                earlier.wait()

        return dispatcher.submit(Task(run, []), _is_blocking(opts), prompt=earlier is None)

    def shutdown(self) -> None:
        """Finish what was started, then leave: ranks that wait for this one raise."""
        if self._shared:
            self._shared.drain()
        self._leave()
        self._stock.shutdown()

    def abort(self) -> None:
        self._leave()
        self._stock.abort()

    def _leave(self) -> None:
        if self._shared:
            self._shared.close()
        self._shared = None


def _share_memory(bootstrap: Bootstrap, size: int) -> Dispatcher | None:
    """The dispatcher of a shared-memory group; or None, on all ranks, if Gloo must do it all."""
    if bootstrap.transport == "gloo" or (bootstrap.transport == "auto" and bootstrap.spans_hosts):
        return None
    region, _, _ = bootstrap.map_memory(COUNTER_BYTES * size)
    if region is None:
        return None
    group = bootstrap.shared_group(bootstrap.spec([[r] for r in range(size)], "shm"), region)
    return Dispatcher(group, memoryview(region)[-COUNTER_BYTES * size :])


def _is_blocking(options: object) -> bool:
    return not getattr(options, "asyncOp", True)


def _route(name: str, plan: Callable[..., Task | None] | None) -> Callable[..., Any]:
    def collective(self: ShoalProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if dispatcher := self._shared:
            group, options = dispatcher.group, arguments[-1] if arguments else None
            blocking = _is_blocking(options)
            # Torch's shorthand overloads, which take no options, are left to it.
            if plan and hasattr(options, "asyncOp") and (task := plan(group, *arguments)):
                return dispatcher.submit(task, blocking)
            if blocking:
                dispatcher.drain()
            self._used_stock = True
        return getattr(self._stock, name)(*arguments, **keywords)

    return collective


for _name, _plan in _COLLECTIVES.items():
    if hasattr(dist.ProcessGroup, _name):
        setattr(ShoalProcessGroup, _name, _route(_name, _plan))
