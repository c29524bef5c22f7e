"""What happens around an optimizer's step, so that it is the same step on every replica."""

import warnings
import weakref
from collections.abc import Callable
from functools import cache
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from shoal.algorithms.algorithm import Replica
from shoal.algorithms.synchronous.exchange import GradientExchange
from shoal.algorithms.synchronous.gradients import Gradient, TrackedModel
from shoal.algorithms.synchronous.shared_update import SharedUpdate
from shoal.base import compat
from shoal.base.digests import digest, digest_text
from shoal.base.errors import MismatchError, ShoalError, contrast, holders
from shoal.base.optimizers import parameters_of
from shoal.groups.group import named
from shoal.groups.messages import all_gather_json
from shoal.groups.reductions import weighted_mean

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_WEIGHTS_CHANGED, _PLAN_IS_STALE = 1, 2
_PLAIN = frozenset([float, int, bool, str, type(None)])
_parameters = itemgetter("params")


class StepGuards:
    """Guards every optimizer that steps a replica's prepared parameters, given to us or not."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._exchange = replica.service(GradientExchange)
        self._guards: list[weakref.ref[_Guard]] = []
        self._exchange.before_exchange.append(self._find_new_parameters)
        _watchers.append(weakref.ref(self, _watchers.remove))
        _watch_all_optimizers()

    def guard(self, optimizer: Optimizer) -> list[RemovableHandle]:
        if optimizer in _guarded:
            return []
        _guarded.add(optimizer)
        guard = _Guard(self._replica, optimizer)
        self._guards.append(weakref.ref(guard, self._guards.remove))
        return guard.handles

    @property
    def is_training(self) -> bool:
        return self._replica.group.size > 1 and self._replica.ledger.in_pass

    def concerns(self, optimizer: Optimizer) -> bool:
        models = (tracked.model() for _, tracked in self._exchange.models)
        ours = {id(p) for model in models if model is not None for p in model.parameters()}
        return any(id(p) in ours for p in parameters_of(optimizer))

    def _find_new_parameters(self) -> None:
        for reference in self._guards.copy():
            if (guard := reference()) is not None and guard.has_grown():
                guard.find_new_parameters(in_backward=True)


# A hook on all optimizers notices the first step of one that `prepare` was not given.
_guarded: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_unrelated: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_watchers: list[weakref.ref[StepGuards]] = []


@cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


@compat.eager
def _before_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if optimizer in _guarded or optimizer in _unrelated:
        return
    everyone = [guards for watcher in _watchers.copy() if (guards := watcher())]
    for guards in everyone:
        if guards.concerns(optimizer):
            guards.guard(optimizer)  # An optimizer's own hooks run after the global ones.
            return
    leave_alone(optimizer)
    if any(guards.is_training for guards in everyone):
        warnings.warn(
            f"This {type(optimizer).__name__} steps on distributed batches, but none of its "
            "parameters is in a prepared model, so each replica trains its own. Put them in a "
            "module and give it to `strategy.prepare`.",
            stacklevel=4,
        )


def guard_from_next_step(optimizer: Optimizer) -> None:
    _unrelated.discard(optimizer)


def leave_alone(optimizer: Optimizer) -> None:
    _unrelated.add(optimizer)


class _Guard:
    def __init__(self, replica: Replica, optimizer: Optimizer) -> None:
        self._replica = replica
        self._exchange = replica.service(GradientExchange)
        self._optimizer = weakref.ref(optimizer)
        self._ids: list[int] = []
        self._count = 0
        self._gradients: list[Gradient] = []
        self._models: list[TrackedModel] = []  # Their hooks must last as long as the optimizer.
        self._parameters: list[Tensor] = []
        self._settings = _Settings()
        host = replica.group.host
        self._shared = SharedUpdate(host) if host and SharedUpdate.suits(optimizer) else None
        self.handles = compat.hook_step(optimizer, self._before, self._after)
        self.find_new_parameters()
        self._weights = self._mark_weights()

    def has_grown(self) -> bool:
        optimizer = self._optimizer()
        groups = optimizer.param_groups if optimizer else ()
        return sum(map(len, map(_parameters, groups))) > self._count

    def find_new_parameters(self, in_backward: bool = False) -> None:
        """Follow the optimizer's parameters, which the user may add to at any time."""
        optimizer = self._optimizer()
        groups = list(map(_parameters, optimizer.param_groups)) if optimizer else []
        ids = [*map(len, groups), *map(id, chain.from_iterable(groups))]
        if ids == self._ids:
            return
        self._ids, self._count = ids, sum(map(len, groups))
        parameters = [
            p for group in groups for p in group if p.is_floating_point() or p.is_complex()
        ]
        self._gradients = [
            self._exchange.find(p) or self._adopt(p, in_backward) for p in parameters
        ]
        self._parameters, held = parameters, set(map(id, parameters))
        self._models = [m for _, m in self._exchange.models if held & m.by_parameter.keys()]
        if self._shared:
            self._shared.invalidate()

    def _adopt(self, parameter: Tensor, in_backward: bool) -> Gradient:
        """Track a parameter that was added after `prepare`, starting from replica 0's value."""
        models = [tracked for _, tracked in self._exchange.models]
        owner, name = (self._models or models)[-1], "a parameter added after prepare"
        for tracked in models:
            model = tracked.model()
            for candidate, held in model.named_parameters() if model is not None else ():
                if held is parameter:
                    owner, name = tracked, candidate
        call = named(f"adding `{name}`, of shape {tuple(parameter.shape)}")
        self._replica.group.broadcast_many(call, [parameter.data], [0])
        gradient = self._exchange.add(owner, name, parameter)
        if in_backward and parameter.grad is not None:
            gradient.weigh(self._exchange.factor(self._replica.ledger.for_backward(), owner.summed))
        return gradient

    @compat.eager
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments:
        if compat.backward_id() != -1:
            raise ShoalError(
                "`optimizer.step()` was called during `backward`, while gradients are only this "
                "replica's. Step after `backward` has returned."
            )
        if self._shared and not compat.is_last_before_step(optimizer, self.handles[0]):
            self._shared.stop(optimizer)  # A later hook may change what the step does.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._agree(optimizer)
        elif len(args) > 1:
            args = (args[0], self._global(optimizer, closure), *args[2:])
        else:
            kwargs = kwargs | {"closure": self._global(optimizer, closure)}
        # The step function runs on whatever is first in its arguments.
        return ((self._shared.twin_of(optimizer), *args[1:]) if self._shared else args), kwargs

    @compat.eager
    def _after(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._shared:
            self._shared.finish(optimizer)
        self._weights = self._mark_weights()

    def _mark_weights(self) -> list[int]:
        parameters = self._parameters
        return [*map(compat.version, parameters), *map(compat.storage_id, parameters)]

    def _check_weights(self) -> None:
        """Someone has changed weights by hand. That is fine only if all did the same."""
        for gradient in self._gradients:
            if not gradient.is_hooked():
                raise ShoalError(
                    f"`{gradient.name}` changed dtype or device after `prepare`, which lost its "
                    "gradient hook. Convert the model first, and then prepare it."
                )
        group, call = self._replica.group, named("comparing weights")
        everyone = all_gather_json(group, call, [digest(p) for p in self._parameters])
        for gradient, digests in zip(self._gradients, zip(*everyone, strict=True), strict=True):
            if len(set(digests)) > 1:
                raise MismatchError(
                    f"`{gradient.name}` was changed outside the optimizer, and now differs between "
                    f"{' and '.join(holders(dict(enumerate(digests))).values())}. Load or edit "
                    "weights in the same way on every replica."
                )

    def _global(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure as one process would have it: global gradients, and the global loss."""
        ledger, group = self._replica.ledger, self._replica.group
        stated = ledger.stated

        @compat.eager
        def evaluate() -> Any:
            if stated is not None:
                ledger.weighed(stated)
            loss = closure()
            self._agree(optimizer)
            parts = ledger.for_mean().parts
            if not any(model.summed for model in self._models):
                return weighted_mean(group, loss, parts)
            counted = tuple(map(bool, parts))
            return loss if loss is None else weighted_mean(group, loss, counted) * sum(counted)

        return evaluate

    def _agree(self, optimizer: Optimizer) -> None:
        self.find_new_parameters()
        settings = 0 if self._replica.group.size == 1 else self._settings.digest(optimizer)
        changes = _WEIGHTS_CHANGED * (self._weights != self._mark_weights())
        changes |= _PLAN_IS_STALE * (self._shared is not None and self._shared.is_stale(optimizer))
        reports = self._exchange.settle(self._gradients, settings, changes)
        if len(reports) > 1 and len({(each.settings, len(each.codes)) for each in reports}) > 1:
            self._explain_settings(optimizer)
        for report in reports:
            changes |= report.changes
        if changes & _WEIGHTS_CHANGED:
            self._check_weights()
        if self._shared:
            self._shared.begin(optimizer, bool(changes & _PLAN_IS_STALE))

    def _explain_settings(self, optimizer: Optimizer) -> NoReturn:
        mine = {"the number of parameter groups": str(len(optimizer.param_groups))}
        for index, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                shown = value.tolist() if isinstance(value, Tensor) else _comparable(value)
                shown = len(value) if name == "params" else shown
                mine[f"`{name}` of parameter group {index}"] = str(shown)
        everyone = all_gather_json(self._replica.group, named("comparing hyperparameters"), mine)
        columns = {name: [each.get(name) for each in everyone] for one in everyone for name in one}
        differences = (f"{n} is {contrast(v)}" for n, v in columns.items() if len(set(v)) > 1)
        raise MismatchError(
            f"Replicas have different hyperparameters: {next(differences, 'their order differs')}. "
            "Set them from values that all share: give a scheduler `strategy.mean(loss)`, not the "
            "local loss, and step it on every replica."
        )


class _Settings:
    """A digest of the hyperparameters, which stands for as long as they are the same objects."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._digest = 0

    def digest(self, optimizer: Optimizer) -> int:
        values = list(chain.from_iterable(map(dict.values, optimizer.param_groups)))
        if len(values) != len(self._values) or not all(map(is_, values, self._values)):
            groups = optimizer.param_groups
            own = [v for g in groups for k, v in g.items() if k not in ("params", "param_names")]
            comparable = [v if type(v) in _PLAIN else _comparable(v) for v in own]
            self._digest = digest_text(repr(comparable)) >> 1
            is_immutable = all(map(is_, own, comparable))
            self._values = values if is_immutable else []
        return self._digest


def _comparable(value: Any) -> Any:
    """The value if its `repr` is exact and the same on every replica; otherwise its digest."""
    if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
        return value
    return float(value) if isinstance(value, float) else digest(value)
