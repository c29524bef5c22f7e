"""A model or optimizer of which each replica in this process has a copy.

Outside `run` the user sees one of them, the *primary*, and may do anything to it. Whatever changed
is carried to the others when the next `run` begins.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal.base import compat
from shoal.base.digests import digest
from shoal.base.errors import MismatchError
from shoal.base.optimizers import copy_hyperparameters
from shoal.replicas.context import Site
from shoal.replicas.distributed import Distributed

_RETURN_THE_MODULE = frozenset(
    "train eval requires_grad_ apply to cpu cuda float double half bfloat16".split()  # noqa: SIM905
)


def copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """Unlike `deepcopy`, this keeps a subclass's attributes, and drops a scheduler's `step`."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(
        copy.deepcopy({k: v for k, v in vars(optimizer).items() if k != "step"}, memo)
    )
    return twin


class Copies(Distributed):
    def __init__(self, site: Site, primary: Any, copies: Sequence[Any]) -> None:
        self.site = site
        self.primary = primary
        self.copies = copies
        self.followers = [each for each in copies if each is not primary]

    def current(self) -> Any:
        replica = self.site.own_context()
        return self.primary if replica is None else self.copies[replica._index]

    def before_run(self) -> None:
        raise NotImplementedError

    def after_run(self) -> None:
        raise NotImplementedError


class _Look(NamedTuple):
    """Enough about a module to tell later what has changed."""

    structure: list[Any]
    attributes: list[dict[str, tuple[Any, Any]]]  # For each submodule: values, and their marks.
    tensors: list[Any]  # A mark for each tensor, and then one for its gradient.

    @classmethod
    def at(cls, model: nn.Module) -> "_Look":
        modules, tensors = list(model.modules()), _values_and_grads(model)
        structure = [(id(module), compat.forward_hook_ids(module)) for module in modules]
        attributes = [
            {k: (v, _mark(v)) for k, v in vars(module).items() if k not in compat.MODULE_INTERNALS}
            for module in modules
        ]
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors[::2]]
        return cls([*structure, *dtypes], attributes, [_mark(tensor) for tensor in tensors])


@final
class ModuleCopies(Copies):
    def __init__(self, site: Site, primary: nn.Module, copies: Sequence[nn.Module]) -> None:
        super().__init__(site, primary, copies)
        self._seen = _Look.at(primary)
        self._contents: list[int] | None = None
        self._is_held = False

    def expose(self, for_good: bool = False) -> None:
        """The user has the primary's tensors, and may write to them in ways that leave no mark."""
        self._is_held |= for_good
        if self._contents is None:
            self._contents = self._digests()

    def distrust(self) -> None:
        """A run failed, so the copies may differ in anything."""
        self._contents = [-1] * len(self._seen.tensors)

    def before_run(self) -> None:
        now, contents, self._contents = _Look.at(self.primary), self._contents, None
        if now.structure != self._seen.structure:
            raise RuntimeError(
                "The layers, hooks or dtypes of a prepared model were changed outside `run`, where "
                "only one copy can be reached. Change them before `prepare`."
            )
        changed = [new != old for new, old in zip(now.tensors, self._seen.tensors, strict=True)]
        if contents is not None:
            differs = map(int.__ne__, contents, self._digests())
            changed = [one or other for one, other in zip(changed, differs, strict=True)]
        for follower in self.followers:
            carry_attributes(now, self._seen, follower)
            if any(changed):
                pairs = zip(tensors_of(self.primary), tensors_of(follower), strict=True)
                for pair, value, grad in zip(pairs, changed[::2], changed[1::2], strict=True):
                    _carry(*pair, value, grad)
        self._seen = _Look.at(self.primary) if any(changed) else now

    def after_run(self) -> None:
        self._seen = _Look.at(self.primary)
        if self._is_held:
            self.expose()

    def _digests(self) -> list[int]:
        return [digest(tensor) for tensor in _values_and_grads(self.primary)]


def carry_attributes(now: _Look, before: _Look, target: nn.Module) -> None:
    """Set on `target`'s submodules the plain attributes that have changed on the primary's."""
    for module, new, old in zip(target.modules(), now.attributes, before.attributes, strict=True):
        for name, (value, mark) in new.items():
            if name not in old or old[name][1] != mark:
                vars(module)[name] = copy.copy(value) if type(value) in (list, dict) else value


def _values_and_grads(model: nn.Module) -> list[Tensor | None]:
    pairs = ((None, None) if is_lazy(t) else (t, t.grad) for t in tensors_of(model))
    return [tensor for pair in pairs for tensor in pair]


@final
class OptimizerCopies(Copies):
    def __init__(self, site: Site, primary: Optimizer, copies: Sequence[Optimizer]) -> None:
        super().__init__(site, primary, copies)
        self._seen = self._look()

    def before_run(self) -> None:
        state_changed = self._look() != self._seen
        for follower in self.followers:
            if _sizes(follower) != _sizes(self.primary):
                raise RuntimeError(
                    "Parameters were added to one copy of a prepared optimizer. "
                    "Call `add_param_group` inside `strategy.run`."
                )
            if state_changed and isinstance(follower, type(self.primary)):
                follower.load_state_dict(copy.deepcopy(self.primary.state_dict()))
            copy_hyperparameters(self.primary, follower)

    def after_run(self) -> None:
        self._seen = self._look()
        rates = [[float(g.get("lr") or 0) for g in each.param_groups] for each in self.copies]
        if rates.count(rates[0]) < len(rates):
            raise MismatchError(
                f"The replicas' learning rates became {rates} inside `run`. They share their "
                "schedulers, so step those once, outside `run`."
            )

    def _look(self) -> list[Any]:
        states = self.primary.state.values()
        return [_mark(value) for state in states for value in state.values()]


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


@torch.no_grad()
def _carry(source: Tensor, target: Tensor, value: bool, grad: bool) -> None:
    if value:
        if not compat.shares_memory(source, target):
            target.copy_(source)
        target.requires_grad_(source.requires_grad)
    if grad:
        target.grad = None if source.grad is None else source.grad.to(target.device, copy=True)
        compat.mark_changed([] if source.grad is None else [source.grad])  # Edited on all alike.


def _mark(value: Any) -> Any:
    """Something that changes when `value` is replaced, or is edited in an ordinary way."""
    if isinstance(value, Tensor) and not is_lazy(value):
        storage = 0 if value.is_sparse else compat.storage_id(value)
        return id(value), compat.version(value), storage, value.requires_grad
    if type(value) in (list, dict):
        return [*map(id, value.values() if isinstance(value, dict) else value)]
    return id(value)


def _sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


class Proxy(Distributed):
    """What `prepare` returns: the running replica's copy, or the primary outside `run`."""

    def __init__(self, copies: Copies) -> None:
        vars(self)["_copies"] = copies

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that schedulers and the like accept it.
        return type(self._copies.primary)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._copies.current(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._copies.current(), name, value)

    def __repr__(self) -> str:
        return repr(self._copies.current())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copies.current().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._copies.current(), memo)

    def _for_replica(self, index: int) -> Any:
        return self._copies.copies[index]

    def _local_results(self) -> Sequence[Any]:
        return tuple(self._copies.copies)


@final
class ModuleProxy(Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copies.current()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _RETURN_THE_MODULE:
            method = getattr(self._exposed() if name == "apply" else self._copies.current(), name)
            return lambda *args, **kwargs: (method(*args, **kwargs), self)[1]
        if name == "training":
            return self._copies.current().training
        return getattr(self._exposed(for_good=name.endswith("parameters")), name)

    def __getitem__(self, key: Any) -> Any:
        return self._exposed()[key]

    def __iter__(self) -> Any:
        return iter(self._exposed())

    def __len__(self) -> int:
        return len(self._copies.primary)

    def __bool__(self) -> bool:
        return bool(self._copies.primary)

    def _exposed(self, for_good: bool = False) -> Any:
        if self._copies.site.own_context() is None:
            self._copies.expose(for_good)
        return self._copies.current()


@final
class OptimizerProxy(Proxy):
    """Outside `run`, `step` and `zero_grad` act on every copy."""

    _step_supports_amp_scaling = False  # A `GradScaler` could tell only the primary its scale.

    def __init__(self, copies: Copies, model: Copies, run: Callable[..., Any]) -> None:
        super().__init__(copies)
        vars(self).update(_model=model, _run=run)

    @property
    def param_groups(self) -> Any:
        if self._copies.site.own_context() is None:
            self._model.expose()  # Unscaling gradients leaves no mark on them.
        return self._copies.current().param_groups

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":  # A scheduler wraps ours.
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_each("step", args, kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._on_each("zero_grad", args, kwargs)

    def _on_each(self, method: str, args: Any, kwargs: Any) -> Any:
        def call() -> Any:
            return getattr(self._copies.current(), method)(*args, **kwargs)

        return self._run(call) if self._copies.site.own_context() is None else call()
