"""Training with parameter servers, which hold the weights and take the optimizer's steps."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, final

from torch import nn
from torch.optim import Optimizer

from shoal import compat
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.local_steps import require_optimizers
from shoal.algorithms.replica import Replica
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base.errors import StallError
from shoal.base.timeline import timed
from shoal.cluster.deadline import since_debugging
from shoal.compat.hooks import Handle
from shoal.parameter_server.client import Remote, Servers, by_task, refresh
from shoal.parameter_server.server import class_name
from shoal.state.optimizers import parameters_of


class OnServers(Algorithm):
    """`optimizer.step()` pushes the gradients and hyperparameters, and pulls the new weights."""

    def __init__(self, servers: Servers, max_staleness: int | None = None) -> None:
        self.servers = servers
        self.max_staleness = max_staleness
        self.remotes = weakref.WeakKeyDictionary[nn.Module, list[Remote]]()
        self._numbers = count()

    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[Handle]:
        require_optimizers(self, optimizers)
        known = {remote.tensor: remote for each in self.remotes.values() for remote in each}
        new = self.servers.place(p for p in model.parameters() if p not in known)
        known |= {remote.tensor: remote for remote in new}
        self.remotes[model] = [known[parameter] for parameter in model.parameters()]
        handles = [] if self.asynchronous else SynchronousSGD().attach(replica, model, optimizers)
        for optimizer in optimizers:
            remotes = [known[parameter] for parameter in parameters_of(optimizer)]
            counterpart = _RemoteOptimizer(self, replica, remotes, next(self._numbers))
            handles += counterpart.attach(optimizer)
        replica.barrier()
        return [*handles, _CachedWeights(self.servers, replica, self.remotes[model])]

    def remotes_of(self, model: nn.Module) -> list[Remote]:
        if model not in self.remotes:
            raise ValueError("This model is not prepared. Pass what `strategy.prepare` returned.")
        return self.remotes[model]


# Checkpoints store the names of these two classes.


@final
class AsynchronouslyOnServers(OnServers):
    """Each worker's gradient is applied as it arrives."""

    asynchronous = True


@final
class SynchronouslyOnServers(OnServers):
    """The workers first agree on the whole batch's gradient, and the chief pushes it."""

    averages_gradients = True


@dataclass
class _CachedWeights:
    """A worker's model is only a cache of the servers' weights."""

    servers: Servers
    replica: Replica
    remotes: list[Remote]

    def remove(self) -> None:
        """It has hooked nothing: checkpoints find it among the handles."""

    def before_saving_weights(self) -> None:
        self.servers.send_edits(self.remotes)
        self.servers.pull(self.remotes)

    def after_replacing_weights(self) -> None:
        if self.replica.replica_id == 0:
            self.servers.send_edits(self.remotes)
        self.replica.barrier()
        self.servers.pull(self.remotes)


class _RemoteOptimizer:
    """Ties a worker's optimizer to its counterparts on the servers."""

    def __init__(
        self, rule: OnServers, replica: Replica, remotes: list[Remote], number: int
    ) -> None:
        self._max_staleness = rule.max_staleness
        self._servers = rule.servers
        self._replica = replica
        self._remotes = remotes
        self._remote_of = {remote.tensor: remote for remote in remotes}
        self._number = number

    def attach(self, optimizer: Optimizer) -> list[Handle]:
        if self._replica.replica_id == 0:
            kind, tasks = class_name(type(optimizer)), by_task(self._remotes)
            for task, request in tasks.items():
                request.update(groups=self._groups_on(task, optimizer), defaults=optimizer.defaults)
            self._servers.ask("create_optimizer", tasks, number=self._number, kind=kind)
        if optimizer.state:
            self._send_state(optimizer)
        return [
            compat.hooks.unscale_before_step(optimizer),  # Servers know nothing of a `GradScaler`.
            optimizer.register_step_pre_hook(self._step),
            optimizer.register_state_dict_pre_hook(self._fetch_state),
            optimizer.register_load_state_dict_post_hook(self._send_state),
        ]

    @compat.eager
    def _step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if set(parameters_of(optimizer)) != self._remote_of.keys():
            raise RuntimeError("With parameter servers, add parameter groups before `prepare`.")
        if any(map(callable, [*args[1:], *kwargs.values()])):
            raise TypeError("A parameter server cannot call a closure. Call it, and then `step()`.")
        if self._servers.is_asynchronous:
            self._push(optimizer)
            self._wait_for_the_slowest()
        else:
            self._replica.barrier()  # Nobody is still pulling, as for a checkpoint.
            if self._replica.replica_id == 0:
                self._push(optimizer)
            self._replica.barrier()
            self._servers.pull(self._remotes)
            self._replica.barrier()  # Or a slow one could pull another's edit, and make it again.

        # A pre-hook cannot cancel the local step, but it can replace its arguments, `self` among
        # them. So the step runs on a stand-in that has no parameters.
        idle = object.__new__(type(optimizer))
        groups: list[Any] = [group | {"params": []} for group in optimizer.param_groups]
        vars(idle).update(vars(optimizer), param_groups=groups)
        return (idle,), {}

    def _push(self, optimizer: Optimizer) -> None:
        servers, remotes = self._servers, self._remotes
        gradients = [parameter.grad for parameter in self._remote_of]
        is_racing = servers.is_asynchronous and self._replica.num_replicas > 1
        servers.send_edits(remotes, gradients, is_racing)
        requests = by_task(remotes, gradients=gradients, versions=[r.version for r in remotes])
        for task, request in requests.items():
            request["settings"] = self._groups_on(task, optimizer)
        refresh(remotes, servers.ask("step", requests, worker=servers.worker, number=self._number))

    @timed("waiting", "the slowest worker")
    def _wait_for_the_slowest(self) -> None:
        bound, start = self._max_staleness, time.monotonic()
        task, request = self._remotes[0].task, {"worker": self._servers.worker}
        while bound is not None and self._servers.ask("lead", {task: request})[task] > bound:
            if (waited := since_debugging(time.monotonic() - start)) > self._servers.timeout:
                raise StallError(
                    f"Replica {self._replica.replica_id} has waited {waited:.0f} s for the slowest "
                    f"worker to come within {bound} steps. Raise `max_staleness` or SHOAL_TIMEOUT."
                )
            time.sleep(min(0.05, 0.001 + waited / 10))

    def _groups_on(self, task: int, optimizer: Optimizer) -> list[dict[str, Any]]:
        groups = []
        for group in optimizer.param_groups:
            remotes = map(self._remote_of.__getitem__, group["params"])
            if keys := [remote.key for remote in remotes if remote.task == task]:
                groups.append({k: group[k] for k in group if k != "param_names"} | {"params": keys})
        return groups

    def _fetch_state(self, optimizer: Optimizer) -> None:
        keys = by_task(self._remotes, keys=[None] * len(self._remotes))
        states = self._servers.ask("get_state", keys, number=self._number)
        for parameter, remote in self._remote_of.items():
            if state := states[remote.task][remote.key]:
                optimizer.state[parameter] = state

    def _send_state(self, optimizer: Optimizer) -> None:
        if self._replica.replica_id == 0:
            states = [optimizer.state.get(parameter, {}) for parameter in self._remote_of]
            requests = by_task(self._remotes, states=states)
            self._servers.ask("set_state", requests, number=self._number)
