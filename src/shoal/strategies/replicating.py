"""`prepare`, for a process with several replicas: making the copies, and keeping track of them."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal.algorithms.synchronous.steps import leave_alone
from shoal.strategies.copies import (
    Copies,
    ModuleCopies,
    OptimizerCopies,
    copy_optimizer,
    tensors_of,
)
from shoal.values.context import Site

Trainable = tuple[nn.Module, list[Optimizer]]


class Replicator:
    """Gives each replica a whole copy. The first replica's is the user's own, and the primary."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._copies: list[weakref.ref[Copies]] = []

    @property
    def live(self) -> list[Copies]:
        return [copies for ref in self._copies.copy() if (copies := ref()) is not None]

    def replicate(self, given: Sequence[Trainable]) -> list[Trainable]:
        """One model and its optimizers for each replica. Those that were given apart stay so."""
        first = given[0][0]
        return [
            each if index == 0 or each[0] is not first else self._copy(each, index)
            for index, each in enumerate(given)
        ]

    def register(self, primary: Trainable, copies: Sequence[Trainable]) -> list[Copies]:
        sets: list[Copies] = [ModuleCopies(self._site, primary[0], [model for model, _ in copies])]
        for index, optimizer in enumerate(primary[1]):
            sets.append(OptimizerCopies(self._site, optimizer, [each[index] for _, each in copies]))
        self._copies += [weakref.ref(each, self._copies.remove) for each in sets]
        return sets

    def before_run(self) -> None:
        for copies in self.live:
            copies.before_run()

    def after_run(self) -> None:
        for copies in self.live:
            copies.after_run()

    def _copy(self, trainable: Trainable, index: int) -> Trainable:
        memo = self._memo(index)
        for buffer in filter(is_lazy, trainable[0].buffers()):  # `deepcopy` refuses these.
            memo[id(buffer)] = nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)
        model = copy.deepcopy(trainable[0], memo)
        return model, [copy_optimizer(optimizer, memo) for optimizer in trainable[1]]

    def _memo(self, index: int) -> dict[int, Any]:
        """What earlier models' tensors became on this replica, in case the new one shares some."""
        return {
            id(source): target
            for each in self.live
            if isinstance(each, ModuleCopies)
            for source, target in zip(
                tensors_of(each.primary), tensors_of(each.copies[index]), strict=True
            )
        }


@final
class CentralReplicator(Replicator):
    """Keeps the user's model and optimizers as the one copy, on the central device.

    A replica's parameters are views of that copy, or a cache of it if they are on another device.
    """

    def replicate(self, given: Sequence[Trainable]) -> list[Trainable]:
        model, optimizers = given[0]
        model.cpu()  # With several devices, that is where the variables live.
        copies, memos = [], [self._memo(index) for index in range(len(given))]
        for memo, device in zip(memos, self._site.devices, strict=True):
            for parameter in model.parameters():
                if is_lazy(parameter):
                    raise ValueError("Run one batch through a lazy model before `prepare`.")
                near = parameter.is_cpu and device.type == "cpu"
                view = parameter.detach() if near else parameter.detach().to(device)
                memo.setdefault(id(parameter), nn.Parameter(view, parameter.requires_grad))
            copies.append(copy.deepcopy(model, memo))
        delegates = [[_Delegate(self._site, o, memo) for o in optimizers] for memo in memos]
        return list(zip(copies, delegates, strict=True))  # type: ignore[arg-type]

    def after_run(self) -> None:
        for each in self.live:
            if isinstance(each, ModuleCopies):  # Buffers and gradients are made on the replicas.
                first, central = each.copies[0], each.primary
                for source, target in zip(first.buffers(), central.buffers(), strict=True):
                    target.copy_(source)
                _take_gradients(first.parameters(), central.parameters())
        super().after_run()


class _Delegate(Optimizer):
    """A replica's optimizer, which has the central one take a single step for all."""

    def __init__(self, site: Site, central: Optimizer, memo: dict[int, Any]) -> None:
        groups = [g | {"params": [memo[id(p)] for p in g["params"]]} for g in central.param_groups]
        super().__init__(groups, {})
        self._site = site
        self._central = central
        leave_alone(central)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None and isinstance(self._central, torch.optim.LBFGS):
            raise TypeError("LBFGS evaluates the model many times a step. Use MirroredStrategy.")
        loss = closure() if closure is not None else None
        replica = self._site.own_context()
        assert replica is not None
        replica._once("optimizer.step()", self._step_centrally, _parameters(self))
        return loss

    @torch.no_grad()
    def _step_centrally(self, everyone: list[list[Tensor]]) -> None:
        central = _parameters(self._central)
        _take_gradients(everyone[0], central)
        for ours, theirs in zip(self.param_groups, self._central.param_groups, strict=True):
            theirs.update({name: value for name, value in ours.items() if name != "params"})
        self._central.step()
        for parameter, *caches in zip(central, *everyone, strict=True):
            for cache in caches:
                if cache.device != parameter.device:
                    cache.copy_(parameter)


def _take_gradients(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.grad = None if source.grad is None else source.grad.to(target.device)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
