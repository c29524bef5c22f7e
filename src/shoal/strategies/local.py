"""The replicas of this process: their groups, their threads, and their copies of each model."""

import re
import secrets
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.synchronous import SynchronousSGD
from shoal.base import environment, timeline
from shoal.groups.group import Group, named
from shoal.groups.messages import all_gather_json
from shoal.groups.nested import NestedGroup
from shoal.groups.table import Table
from shoal.groups.threads import ThreadGroup
from shoal.peers.directory import Directory
from shoal.peers.store import PeerStore
from shoal.peers.wire import key_of
from shoal.replicas import variables
from shoal.replicas.context import Site, remember_latest
from shoal.replicas.copies import Copies, ModuleProxy, OptimizerProxy, Proxy
from shoal.replicas.distributed import select
from shoal.replicas.naming import scoped
from shoal.replicas.replicating import CentralReplicator, Replicator, Trainable
from shoal.replicas.runner import Team, Work
from shoal.strategies import preparing


class LocalReplicas:
    def __init__(
        self,
        strategy: object,
        devices: Sequence[torch.device],
        workers: Group,
        central: torch.device | None,
        concurrent: bool,
        on_one_device: bool,
        timeout: float,
    ) -> None:
        self.count = len(devices)
        self.on_one_device = on_one_device
        self._tables: list[Table] = []
        threads = [
            ThreadGroup(i, self.count, self._tables, on_one_device) for i in range(self.count)
        ]
        self.site = Site(strategy, workers, threads, devices, central)
        timeline.open_for(self.site.ids, self.site.size, _clock_offset(workers))
        self.key = _agree_on_key(workers)
        origin = workers.origin
        directory = (
            None if origin is None else Directory(origin.store, origin.job, origin.processes)
        )
        self.store = PeerStore(workers, directory, self.key, timeout, partial(_running, self.site))
        self.replicas = [
            Replica(_group(own, workers), device, self.store, own.rank == 0)
            for own, device in zip(threads, devices, strict=True)
        ]
        self._team = Team(self.site, self._tables, concurrent, timeout)
        self._replicator = (Replicator if central is None else CentralReplicator)(self.site)
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._variables: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        remember_latest(self.site)

    @property
    def own(self) -> Replica | None:
        """The replica whose code is running, or None in cross-replica code."""
        if self.count == 1:
            return self.replicas[0]
        context = self.site.own_context()
        return None if context is None else self.replicas[context._index]

    def run(self, work: Work) -> list[Any]:
        """`work(index)` on every replica, with their copies brought up to date first."""
        if self._tables:  # From a merge function: the copies are in the middle of their own work.
            return self._team.run(work)
        self._replicator.before_run()
        try:
            results = self._team.run(work)
        except BaseException:
            for replica in self.replicas:
                replica.start_afresh()  # Some got further than others.
            self._replicator.after_failure()
            raise
        self._replicator.after_run()
        return results

    def each(self, fn: Callable[[Replica, Any], Any], value: Any = None) -> Any:
        """A collective whose result is the same everywhere, from a replica or for all of them."""
        if (replica := self.own) is not None:
            index = self.replicas.index(replica)
            return fn(replica, value if type(value) is torch.Tensor else self.select(value, index))
        return self.together(fn, [self.select(value, index) for index in range(self.count)])

    def on_copies(self, fn: Callable[[Replica, Any], None], model: Any) -> None:
        """`fn(replica, its copy of model)`, from a replica or for all of them."""
        if self.own is not None:
            self.each(fn, model)
        else:
            self.run(lambda index: fn(self.replicas[index], self.select(model, index)))

    def together(self, fn: Callable[[Replica, Any], Any], values: Sequence[Any]) -> Any:
        if self.count == 1:
            return fn(self.replicas[0], values[0])
        return self._team.run(lambda index: fn(self.replicas[index], values[index]))[0]

    def select(self, nest: Any, index: int) -> Any:
        return select(nest, index, self.count)

    def prepare(
        self, model: nn.Module, optimizers: Sequence[Optimizer], algorithm: Algorithm
    ) -> list[Any]:
        """The model and optimizers as the user is to hold them: themselves, or proxies."""

        def replicate(given: list[Trainable]) -> tuple[list[Trainable], list[Any]]:
            preparing.check_arguments(*given[0], algorithm)
            is_shared = self.count > 1 and self.site.central_device is not None
            if is_shared and not isinstance(algorithm, SynchronousSGD):
                raise ValueError(
                    f"{algorithm} needs weights on each replica. Use MirroredStrategy."
                )
            self._names[given[0][0]] = self._new_name(given[0][0])
            if self.count == 1:
                return given, [model, *optimizers]
            copies = self._replicator.replicate(given)
            modules, *others = self._replicator.register(given[0], copies)
            return copies, [
                ModuleProxy(modules),
                *(OptimizerProxy(o, modules, self._call) for o in others),
            ]

        def on_replica(index: int) -> list[Any]:
            given = tuple(self.select(each, index) for each in (model, list(optimizers)))
            copies, results = self.site.contexts[index]._once("prepare()", replicate, given)
            own_model, own_optimizers = copies[index]
            preparing.prepare(self.replicas[index], own_model, own_optimizers, algorithm)
            timeline.training_begins()
            return list(results)

        context = self.site.own_context()
        return on_replica(context._index) if context else list(self.run(on_replica)[0])

    def copies_of(self, thing: object) -> Copies | None:
        """The copies that `prepare` made of a model or optimizer, given its proxy or any one."""
        if isinstance(thing, Proxy):
            return cast(Copies, thing._copies)
        live = self._replicator.live
        return next((c for c in live if any(thing is one for one in (c.primary, *c.copies))), None)

    def variables_of(self, model: nn.Module) -> dict[str, variables.Variable]:
        copies = self.copies_of(model)
        primary = model if copies is None else copies.primary
        if primary not in self._names:
            raise ValueError("This model is not prepared. Pass what `strategy.prepare` returned.")
        is_mirrored = copies is not None and self.site.central_device is None
        holders = copies.copies if copies is not None and is_mirrored else [primary]
        known = self._variables.setdefault(primary, {})
        for name, _ in primary.named_parameters():
            if name not in known:
                parts = [holder.get_parameter(name) for holder in holders]
                full_name = f"{self._names[primary]}/{name.replace('.', '/')}"
                known[name] = variables.over(self.site, full_name, parts)
        return dict(known)

    def _call(self, fn: Callable[[], Any]) -> Any:
        return self.run(lambda _: fn())[0]

    def _new_name(self, model: nn.Module) -> str:
        """Such as "encoder/linear", and "encoder/linear_1" for the next."""
        kind = getattr(model, "cls_to_become", None) or type(model)
        name = scoped(
            re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower(), "name", "variable"
        )
        earlier = self.site.module_names[name]
        self.site.module_names[name] += 1
        return f"{name}_{earlier}" if earlier else name


def _agree_on_key(workers: Group) -> bytes:
    """What requests between processes must carry: from `SHOAL_SECRET`, or else the chief's draw."""
    secret = environment.secret()
    drawn = workers.all_gather_bytes(
        named("creating the strategy"), b"" if secret else secrets.token_bytes(32)
    )
    return key_of(secret) if secret else drawn[0]


def _clock_offset(workers: Group) -> int:
    """What turns this host's clock into the chief's. All leave a meeting at about one moment."""
    if not workers.spans_hosts:
        return 0
    call, moments = named("creating the strategy"), []
    for _ in range(7):
        workers.all_gather_bytes(call)
        moments.append(time.monotonic_ns())
    chiefs = all_gather_json(workers, call, moments)[0]
    return statistics.median_low(map(int.__sub__, chiefs, moments))


def _running(site: Site) -> Sequence[int]:
    """The replicas for which the running code speaks."""
    context = site.own_context()
    return site.ids if context is None else [context.replica_id]


def _group(threads: ThreadGroup, workers: Group) -> Group:
    """A replica's group of all the job's replicas."""
    if workers.size == 1:
        return threads
    if max(map(len, workers.members)) == 1:
        return workers
    return NestedGroup.of_threads(threads, workers)
