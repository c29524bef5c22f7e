"""Several replicas in this process: each is a thread, with its own copy of every model."""

from collections.abc import Sequence
from typing import Any, final

from torch import nn
from torch.optim import Optimizer

from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.replica import Replica
from shoal.groups.connect import alone
from shoal.replicas.context import Work, WorkerContext
from shoal.replicas.copies import Copies, ModuleCopies, ModuleProxy, OptimizerProxy
from shoal.replicas.replicating import CentralReplicator, Replicator, Trainable
from shoal.replicas.runner import ReplicaRunner
from shoal.strategies import preparing, sharded
from shoal.strategies.local import Collective, LocalReplicas


@final
class ThreadedReplicas(LocalReplicas):
    def __init__(self, context: WorkerContext, runner: ReplicaRunner, timeout: float) -> None:
        super().__init__(context, None, timeout, runner.is_concurrent)
        self._runner = runner
        self._replicator = (CentralReplicator if context.central_device else Replicator)(context)

    @property
    def own(self) -> Replica | None:
        index = self.context.running_index()
        return None if index is None else self.replicas[index]

    def run(self, work: Work) -> list[Any]:
        """The copies first take up what was done to the primary since the last run."""
        if self._runner.is_running:  # From a merge function: the copies are in mid-step.
            return self._runner.run(work)
        for copies in self._replicator.live:
            copies.before_run()
        try:
            results = self._runner.run(work)
        except BaseException:
            for replica in self.replicas:
                replica.start_afresh()  # Some got further than others.
            for copies in self._replicator.live:
                if isinstance(copies, ModuleCopies):
                    copies.invalidate()
            raise
        self._replicator.after_run()
        return results

    def for_each(self, work: Work) -> list[Any]:
        self.context.require_open("its replicas")
        index = self.context.running_index()
        return self.run(work) if index is None else [work(index)]

    def collective(self, fn: Collective, value: Any = None) -> Any:
        self.context.require_open("its collectives")
        if (index := self.context.running_index()) is not None:
            return fn(self.replicas[index], self.select(value, index))
        parts = [self.select(value, index) for index in range(self.count)]
        return self._runner.run(lambda index: fn(self.replicas[index], parts[index]))[0]

    def prepare(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        algorithm: Algorithm,
        shard: Any,
        weights: Any,
    ) -> list[Any]:
        def replicate(given: list[Trainable]) -> tuple[list[Trainable], list[Any]]:
            self._admit(*given[0], algorithm, shard, weights)
            for own, _ in given[1:]:
                if own is not given[0][0]:  # A replica built its own, and will copy the chief's.
                    sharded.load(alone(1), self.replicas[0].device, own, weights, None)
            copies = self._replicator.replicate(given)
            models, *others = self._replicator.register(given[0], copies)
            proxies = [OptimizerProxy(each, models, self.for_each) for each in others]
            return copies, [ModuleProxy(models), *proxies]

        def on_replica(index: int) -> list[Any]:
            given = self.select((model, list(optimizers)), index)
            copies, proxies = self.context.merge("prepare()", replicate, given)
            preparing.prepare(self.replicas[index], copies[index][0], copies[index][1], algorithm)
            return list(proxies)

        return list(self.for_each(on_replica)[0])

    def copies_of(self, thing: object) -> Copies | None:
        return self._replicator.copies_of(thing)

    def close(self, has_failed: bool) -> None:
        self._runner.close()
        self._replicator.close()
        super().close(has_failed)
