"""The replicas of this process: what they share, and the plain case in which there is one."""

import itertools
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.replica import Replica
from shoal.base import timeline
from shoal.data import randomness
from shoal.data.dataset import Consumers, DistributedDataset
from shoal.data.source import Readers, Source
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.nested import NestedGroup
from shoal.groups.threads import ThreadGroup
from shoal.parameter_server.client import Servers
from shoal.peers.store import PeerStore
from shoal.replicas.context import Work, WorkerContext, state
from shoal.replicas.copies import Copies
from shoal.replicas.distributed import regroup, select
from shoal.replicas.updates import ModelVariables
from shoal.state.optimizers import steps
from shoal.strategies import preparing, sharded
from shoal.strategies.links import Links
from shoal.whole.context import Context

Collective = Callable[[Replica, Any], Any]


class LocalReplicas:
    """What a strategy's methods, and checkpoints, act on. It owns all that `close` frees.

    As it stands the process is the replica, so calls go straight to it: no threads, copies or
    proxies. `ThreadedReplicas` has several.
    """

    def __init__(
        self,
        context: WorkerContext,
        servers: Servers | None,
        timeout: float,
        is_concurrent: bool = False,
    ) -> None:
        self.context = context
        self.count = context.count
        self.workers = workers = context.group
        self.servers = servers
        timeline.open_for(context.ids, context.size, _clock_offset(workers))
        # A prepared model holds its replica, and so this store, the context and the strategy.
        self.store = PeerStore(workers, timeout, context.running_ids)
        on_gpus = all(device.type == "cuda" for device in context.devices)
        on_gpus &= workers.size == 1 or workers.on_gpus
        self.replicas = [
            Replica(
                _job_group(threads, workers),
                device,
                self.store,
                threads.rank == 0,
                is_concurrent,
                on_gpus,
            )
            for threads, device in zip(context.threads, context.devices, strict=True)
        ]
        self.variables = ModelVariables(context)
        # The whole-batch loop runs the user's script once for each replica.
        self.whole = Context(self.replicas[0]) if self.count == 1 and servers is None else None
        self.checkpointers = weakref.WeakSet[Any]()  # They are in a layer above this one.
        self._datasets = itertools.count()
        self._links = Links(workers, self.store, servers)

    @property
    def own(self) -> Replica | None:
        """The replica whose code is running, or None if the code speaks for several."""
        return self.replicas[0]

    def run(self, work: Work) -> list[Any]:
        """`work(index)` as each replica's own code, for `strategy.run`."""
        try:
            return [self.context.run_as(0, work, state.scopes)]
        except BaseException:
            self.replicas[0].start_afresh()
            raise

    def for_each(self, work: Work) -> list[Any]:
        """`work(index)` for each replica that the running code speaks for."""
        self.context.require_open("its replicas")
        return [work(0)]

    def collective(self, fn: Collective, value: Any = None) -> Any:
        """`fn(replica, its part of value)` for the same. All get one result, which is returned."""
        self.context.require_open("its collectives")
        return fn(self.replicas[0], value if type(value) is Tensor else select(value, 0, 1))

    def prepare(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        algorithm: Algorithm,
        shard: Any,
        weights: Any,
    ) -> list[Any]:
        """The model and optimizers as the user is to hold them: themselves, or proxies."""
        model, optimizers = self.select((model, optimizers), 0)
        sharder = self._admit(model, optimizers, algorithm, shard, weights)
        preparing.prepare(self.replicas[0], model, optimizers, algorithm, sharder)
        return [model, *optimizers]

    def copies_of(self, thing: object) -> Copies | None:
        """The copies that `prepare` made of a model or optimizer, given its proxy or any one."""
        return None

    def select(self, nest: Any, index: int) -> Any:
        return select(nest, index, self.count)

    def require_outside_run(self, method: str) -> None:
        self.context.require_open(f"`{method}`")
        if state.in_run and state.worker is self.context:
            raise RuntimeError(
                f"`{method}` speaks for all replicas, so it belongs outside `run`, or in a "
                "function given to `merge_call`. Within a replica, combine with `all_reduce` or "
                "`mean`."
            )

    def require_whole_process(self, method: str) -> None:
        """The running code must speak for every local replica, as an only replica's always does."""
        (self.require_outside_run if self.count > 1 else self.context.require_open)(method)

    def dataset(self, make_source: Callable[[Readers], Source]) -> DistributedDataset:
        self.require_whole_process("distribute_dataset")
        context = self.context
        source = make_source(Readers(range(context.ids[0], context.ids[-1] + 1), context.size))
        consumers = Consumers(self.workers, self.replicas, partial(_bundle, context))
        return DistributedDataset(source, consumers, next(self._datasets))

    def close(self, has_failed: bool) -> None:
        """Free everything, whichever part raises. After a failure, wait for no other process."""
        self.context.close()
        with ExitStack() as stack:  # The last added runs first.
            for replica in self.replicas:
                stack.callback(replica.group.close)
            stack.callback(self._links.close, may_wait=not has_failed)
            for replica in self.replicas:
                stack.callback(replica.close)
            if self.whole is not None:
                stack.push(self.whole.files)
                stack.push(self.whole.patches)
            if not has_failed:
                self.workers.settle()
            stack.callback(steps.stop)
            stack.callback(randomness.end_all_of, self.workers)
            for checkpointer in self.checkpointers:
                stack.callback(checkpointer._close)

    def _admit(
        self, model: Any, optimizers: Sequence[Any], algorithm: Algorithm, shard: Any, weights: Any
    ) -> sharded.Sharder | None:
        """The part of `prepare` that happens once in a process, before anything is changed."""
        self.context.require_open("`prepare`")
        preparing.check_arguments(self.replicas[0], model, optimizers, algorithm)
        if self.count > 1 and self.context.central_device and not algorithm.averages_gradients:
            raise ValueError(f"{algorithm} needs weights on each replica. Use MirroredStrategy.")
        sharder = sharded.plan(self.whole, model, algorithm, shard)
        sharder = sharded.load(self.workers, self.replicas[0].device, model, weights, sharder)
        self.variables.add(model)
        return sharder


def _bundle(context: WorkerContext, shares: list[Any]) -> Any:
    context.require_open("its datasets")
    return regroup(shares, batches=True)


def _clock_offset(workers: Group) -> int:
    """What turns this host's clock into the chief's. All leave a collective at about one moment."""
    if not workers.spans_hosts:
        return 0
    call, moments = named("creating the strategy"), []
    for _ in range(7):
        workers.all_gather_bytes(call)
        moments.append(time.monotonic_ns())
    chiefs = all_gather_json(workers, call, moments)[0]
    return statistics.median_low(map(int.__sub__, chiefs, moments))


def _job_group(threads: ThreadGroup, workers: Group) -> Group:
    """A replica's group of all the job's replicas."""
    if workers.size == 1:
        return threads
    if max(map(len, workers.members)) == 1:
        return workers
    return NestedGroup.of_threads(threads, workers)
