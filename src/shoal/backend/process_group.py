"""The process group that sends each call to shared memory, Gloo or NCCL."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import compat
from shoal.backend.dispatcher import COUNTER_BYTES, Dispatcher
from shoal.backend.plans import METHODS, Method
from shoal.backend.work import Work
from shoal.base import environment
from shoal.cluster.addresses import LOOPBACK, gloo_interface
from shoal.cluster.rendezvous import start_session
from shoal.groups.bootstrap import Bootstrap
from shoal.groups.connect import choose_transport

NAME = "shoal"


@final
class ShoalProcessGroup(dist.ProcessGroup):
    """One rank's end of a group. Torch creates it, in `init_process_group` and `new_group`.

    Shared-memory collectives run in the order of their calls, and a blocking collective of either
    kind starts after those before it. A barrier ends after every earlier collective.

    DDP calls these methods from C++ in the middle of a compiled forward, where `torch.compile`
    would take them for the user's code. So each is `eager`.
    """

    @compat.eager
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        given = None if timeout == dist.default_pg_timeout else timeout.total_seconds()
        timeout = timedelta(seconds=environment.timeout(given))
        self._store, self._place = store, (rank, size)
        compat.c10d.keep_alive_in_ddp(Work)
        # A group that is made again, or a job that restarts, gets the store with its old keys.
        # Like any of torch's groups this one needs no secret, but it uses one that the job has.
        secret = environment.generation_key() or environment.secret()
        seconds = timeout.total_seconds()
        signed = self._signed = start_session(store, secret, NAME, rank, size, seconds)
        bootstrap = Bootstrap(signed, rank, size, seconds, choose_transport(None))
        self._shared: Dispatcher | None = None  # None on all ranks, if Gloo must do it all.
        transport, counters = bootstrap.transport, COUNTER_BYTES * size
        may_share = transport == "shm" or (transport == "auto" and not bootstrap.spans_hosts)
        if may_share and (region := bootstrap.map_memory(counters)[0]):
            spec = bootstrap.spec([[r] for r in range(size)], "shm")
            group = bootstrap.shared_group(spec, region)
            self._shared = Dispatcher(group, memoryview(region)[-counters:])
        self._used_stock = False  # Since the last barrier. It is the same on every rank.
        # Our own base class would hand calls back to us, so they go to a plain twin.
        self._stock: Any = dist.ProcessGroup(signed.unsigned(), rank, size)
        address = None if gloo_interface() or bootstrap.spans_hosts else LOOPBACK
        for_nccl = signed.unsigned() if torch.cuda.is_available() else None
        compat.distributed.attach_backends([self._stock, self], signed, address, timeout, for_nccl)
        if self._shared:
            self._shared.group.barrier()  # Nobody may take the store away while others read it.

    @property
    def transport(self) -> str:
        """What carries the hot collectives of CPU tensors: "shm" or "gloo"."""
        return "shm" if self._shared else "gloo"

    @compat.eager
    def getBackendName(self) -> str:
        return NAME

    @compat.eager
    def get_group_store(self) -> dist.Store:
        return self._store

    @compat.eager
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

        with compat.c10d.profiler_span("shoal:barrier", []):
            blocking = _is_blocking(opts)
            is_timed = blocking and opts.timeout > timedelta(0)  # Only a wait can keep to that.
            work = dispatcher.submit(run, [], blocking and not is_timed, earlier is None)
            if is_timed:
                work.wait(opts.timeout)
            return work

    @compat.eager
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        """Newer torch's `gather` into one tensor. Gloo lacks it, so it gathers into views."""
        opts = opts or dist.GatherOptions()
        rank, size = self._place
        outputs = [list(output.data.view(size, *input.shape))] if rank == opts.rootRank else []
        return self.gather(outputs, [input], opts)

    gather_into_tensor = gather_single

    @compat.eager
    def shutdown(self) -> None:
        """Finish what was started, then leave: ranks that wait for this one raise."""
        if self._shared:
            self._shared.drain()
        self._leave()
        self._stock.shutdown()

    @compat.eager
    def abort(self) -> None:
        self._leave()
        self._stock.abort()

    def _leave(self) -> None:
        if self._shared:
            self._shared.close()
        self._shared = None


def _is_blocking(options: object) -> bool:
    return not getattr(options, "asyncOp", True)


def _route(name: str, method: Method | None) -> Callable[..., Any]:
    @compat.eager
    def collective(self: ShoalProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        of = method and method.read(arguments, keywords, *self._place)
        plan = method.planner(of) if method and of else None
        options = of.options if of else keywords.get("opts", arguments[-1] if arguments else None)
        if dispatcher := self._shared:
            if of and plan and plan.in_shared_memory:
                with compat.c10d.profiler_span(f"shoal:{plan.name}", of.outputs):
                    task = partial(plan.in_shared_memory, dispatcher.group)
                    return dispatcher.submit(task, of.outputs, _is_blocking(options))
            if _is_blocking(options):
                dispatcher.drain()
            self._used_stock = True
        if plan and plan.on_gloo:
            return plan.on_gloo(self._stock)
        return getattr(self._stock, name)(*arguments, **keywords)

    return collective


for _name, _method in METHODS.items():
    if hasattr(dist.ProcessGroup, _name):
        setattr(ShoalProcessGroup, _name, _route(_name, _method))
