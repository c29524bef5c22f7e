"""`prepare`, for a process with several replicas: making the copies, and keeping track of them."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal import compat
from shoal.replicas.context import WorkerContext
from shoal.replicas.copies import Copies, ModuleCopies, OptimizerCopies, Proxy, tensors_of
from shoal.replicas.variables import Variable
from shoal.state.optimizers import copy_hyperparameters, parameters_of
from shoal.step.optimizer_finder import optimizer_finder

Trainable = tuple[nn.Module, list[Optimizer]]


class Replicator:
    """Gives each replica a whole copy. The first replica's is the user's own, and the primary."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._copies: list[weakref.ref[Copies]] = []
        self._handles: list[compat.hooks.Handle] = []  # Of hooks on the user's own models.

    @property
    def live(self) -> list[Copies]:
        return [copies for ref in self._copies.copy() if (copies := ref()) is not None]

    def copies_of(self, thing: object) -> Copies | None:
        if isinstance(thing, Proxy):
            return cast(Copies, thing._copies)
        return next((c for c in self.live if id(thing) in map(id, (c.primary, *c.copies))), None)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for each in self.live:
            if isinstance(each, OptimizerCopies):
                each.stop_watching()

    def replicate(self, given: Sequence[Trainable]) -> list[Trainable]:
        """One model and its optimizers for each replica. One that built its own keeps that."""
        copies = list(given)
        for index, (model, optimizers) in enumerate(given):
            if index and model is given[0][0]:
                memo = self._memo(model, index)
                twin = _copy_model(model, memo)
                copies[index] = twin, [_copy_optimizer(each, memo) for each in optimizers]
        return copies

    def register(self, primary: Trainable, copies: Sequence[Trainable]) -> list[Copies]:
        (model, optimizers), (models, theirs) = primary, zip(*copies, strict=True)
        sets: list[Copies] = [ModuleCopies(self._worker, model, models)]
        for optimizer, *twins in zip(optimizers, *theirs, strict=True):
            sets.append(OptimizerCopies(self._worker, optimizer, twins))
        self._copies += [weakref.ref(each, self._copies.remove) for each in sets]
        return sets

    def after_run(self) -> None:
        for copies in self.live:
            copies.after_run()

    def _memo(self, model: nn.Module, index: int) -> dict[int, Any]:
        """For `deepcopy`: what must not be copied, or has been as part of an earlier model."""
        held = [value for module in model.modules() for value in vars(module).values()]
        memo: dict[int, Any] = {id(value): value for value in held if isinstance(value, Variable)}
        for each in self.live:
            if isinstance(each, ModuleCopies):
                earlier = map(id, tensors_of(each.primary))
                memo.update(zip(earlier, tensors_of(each.copies[index]), strict=True))
        return memo


def _copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """Unlike `deepcopy`, this keeps a subclass's attributes, and drops a scheduler's `step`."""
    twin = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(twin).update(copy.deepcopy(attributes, memo))
    return twin


def _copy_model(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    for buffer in model.buffers():
        lazy: Any = type(buffer) if is_lazy(buffer) else None  # `deepcopy` refuses these.
        if lazy:
            memo[id(buffer)] = lazy(device=buffer.device, dtype=buffer.dtype)
    twin = copy.deepcopy(model, memo)
    for source, target in zip(model.parameters(), twin.parameters(), strict=True):
        compat.hooks.copy_gradient_hooks(source, target)
    return twin


@final
class CentralReplicator(Replicator):
    """Keeps the user's model and optimizers as the one copy, on the central device.

    A replica's parameters are views of that copy, or a cache of it if they are on another device.
    """

    def replicate(self, given: Sequence[Trainable]) -> list[Trainable]:
        model, optimizers = given[0]
        model.cpu()  # With several devices, that is where the variables live.
        copies, memos = [], [self._memo(model, index) for index in range(len(given))]
        for memo, device in zip(memos, self._worker.devices, strict=True):
            for parameter in model.parameters():
                if is_lazy(parameter):
                    raise ValueError("Run one batch through a lazy model before `prepare`.")
                near = parameter.is_cpu and device.type == "cpu"
                view = parameter.detach() if near else parameter.detach().to(device)
                memo.setdefault(id(parameter), nn.Parameter(view, parameter.requires_grad))
            copies.append(_copy_model(model, memo))
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                self._handles += compat.hooks.hook_forward(
                    module, self._refuse_in_run, lambda *_: None
                )
        forwarders = [
            [_ForwardingOptimizer(self._worker, o, memo) for o in optimizers] for memo in memos
        ]
        return list(zip(copies, forwarders, strict=True))  # type: ignore[arg-type]

    def after_run(self) -> None:
        """The primary does not run, so it takes from the first replica what running changed."""
        for each in self.live:
            first, central = each.copies[0], each.primary
            if isinstance(each, OptimizerCopies):
                copy_hyperparameters(first, central)
                continue
            for source, target in zip(first.modules(), central.modules(), strict=False):
                target.training = source.training
            if not _are_views(list(first.parameters()), list(central.parameters())):
                raise RuntimeError(
                    "Under central storage, change a model's layers before `prepare`."
                )
            for source, target in zip(first.buffers(), central.buffers(), strict=True):
                target.copy_(source)
            _take_gradients(first.parameters(), central.parameters())
        super().after_run()

    def _refuse_in_run(self, *_: object) -> None:
        if self._worker.running_index() is not None:
            raise RuntimeError(
                "This layer belongs to the central copy. Inside `run`, reach it through what "
                "`prepare` returned."
            )


def _are_views(views: Sequence[Tensor], originals: Sequence[Tensor]) -> bool:
    return len(views) == len(originals) and all(
        view.device != original.device or compat.shares_memory(view, original)
        for view, original in zip(views, originals, strict=True)
    )


class _ForwardingOptimizer(Optimizer):
    """A replica's optimizer, which has the central one take a single step for all."""

    def __init__(self, worker: WorkerContext, central: Optimizer, memo: dict[int, Any]) -> None:
        groups = [g | {"params": [memo[id(p)] for p in g["params"]]} for g in central.param_groups]
        super().__init__(groups, {})
        self._worker = worker
        self._central = central
        optimizer_finder.expect(central)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_central"):
            raise RuntimeError("Under central storage, add parameter groups before `prepare`.")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self._central.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._central.load_state_dict(state_dict)
        copy_hyperparameters(self._central, self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None and isinstance(self._central, torch.optim.LBFGS):
            raise TypeError("LBFGS evaluates the model many times a step. Use MirroredStrategy.")
        loss = closure() if closure is not None else None
        self._worker.merge("optimizer.step()", self._step_centrally, parameters_of(self))
        return loss

    @torch.no_grad()
    def _step_centrally(self, everyone: list[list[Tensor]]) -> None:
        central = parameters_of(self._central)
        _take_gradients(everyone[0], central)
        copy_hyperparameters(self, self._central)
        self._central.step()
        compat.hooks.mark_stepped(self._central)
        for parameter, *caches in zip(central, *everyone, strict=True):
            for cache in caches:
                if cache.device != parameter.device:
                    cache.copy_(parameter)


def _take_gradients(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.requires_grad_(source.requires_grad)
        target.grad = None if source.grad is None else source.grad.to(target.device)
