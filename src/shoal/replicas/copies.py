"""A model or optimizer of which each replica in this process has a copy.

Outside `run` the user sees one of them, the *primary*, and may do anything to it. Whatever changed
is carried to the others when the next `run` begins.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal import compat
from shoal.base.errors import MismatchError
from shoal.replicas.context import Work, WorkerContext
from shoal.replicas.distributed import Distributed
from shoal.replicas.watching import WatchedParameters
from shoal.state.optimizers import copy_hyperparameters
from shoal.tensors.digests import digest_each

_RETURN_THE_MODULE = frozenset(
    "train eval requires_grad_ apply to cpu cuda float double half bfloat16".split()  # noqa: SIM905
)


class Copies(ABC):
    """The user's model or optimizer, and each replica's copy of it, which may be itself."""

    def __init__(self, worker: WorkerContext, primary: Any, copies: Sequence[Any]) -> None:
        self.worker = worker
        self.primary = primary
        self.copies = copies
        self.followers = [each for each in copies if each is not primary]

    def for_replica(self, index: int | None) -> Any:
        self.worker.require_open("a proxy that its `prepare` returned")
        return self.primary if index is None else self.copies[index]

    def current(self) -> Any:
        return self.for_replica(self.worker.running_index())

    @abstractmethod
    def before_run(self) -> None:
        """Carry to the followers whatever has been done to the primary since the last run."""

    @abstractmethod
    def after_run(self) -> None:
        """Note the primary as it is, for the next `before_run` to compare with."""


class _ModuleState(NamedTuple):
    """Enough about a module to tell later what has changed."""

    structure: list[Any]
    attributes: list[dict[str, tuple[Any, Any]]]  # By submodule: values and their fingerprints.
    tensors: list[Any]  # A fingerprint for each tensor, and then one for its gradient.

    @classmethod
    def of(cls, model: nn.Module) -> "_ModuleState":
        modules, tensors = list(model.modules()), _values_and_grads(model)
        structure = [(id(module), compat.hooks.forward_hook_ids(module)) for module in modules]
        attributes = [*map(_plain_attributes, modules)]
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors[::2]]
        return cls([*structure, *dtypes], attributes, [_fingerprint(tensor) for tensor in tensors])


@final
class ModuleCopies(Copies):
    def __init__(self, worker: WorkerContext, primary: nn.Module, copies: Sequence[Any]) -> None:
        super().__init__(worker, primary, copies)
        self._seen = _ModuleState.of(primary)
        self._hashes: list[int] | None = None
        self._always_hashes = False

    def hash_tensors(self, always: bool = False) -> None:
        """Have the next run compare contents too: a write through `.data` changes no fingerprint.

        Call this when the user gets at the primary's tensors; with `always`, if they may keep them.
        """
        self._always_hashes |= always
        if self._hashes is None:
            self._hashes = self._digests()

    def invalidate(self) -> None:
        """A run failed, so the copies may differ in anything."""
        self._hashes = [-1] * len(self._seen.tensors)

    def before_run(self) -> None:
        now, hashes, self._hashes = _ModuleState.of(self.primary), self._hashes, None
        if now.structure != self._seen.structure:
            raise RuntimeError(
                "The layers, hooks or dtypes of a prepared model were changed outside `run`, where "
                "only one copy can be reached. Change them before `prepare`."
            )
        changed = [new != old for new, old in zip(now.tensors, self._seen.tensors, strict=True)]
        if hashes is not None:
            differs = map(int.__ne__, hashes, self._digests())
            changed = [one or other for one, other in zip(changed, differs, strict=True)]
        for follower in self.followers:
            _carry_attributes(now, self._seen, follower)
            if any(changed):
                pairs = zip(tensors_of(self.primary), tensors_of(follower), strict=True)
                for pair, value, grad in zip(pairs, changed[::2], changed[1::2], strict=True):
                    _carry(*pair, value, grad)
        self._seen = _ModuleState.of(self.primary) if any(changed) else now

    def after_run(self) -> None:
        self._seen = _ModuleState.of(self.primary)
        if self._always_hashes:
            self.hash_tensors()

    def _digests(self) -> list[int]:
        return digest_each(_values_and_grads(self.primary))


def _carry_attributes(now: _ModuleState, before: _ModuleState, target: nn.Module) -> None:
    """Set on `target`'s submodules the plain attributes that have changed on the primary's."""
    for module, new, old in zip(target.modules(), now.attributes, before.attributes, strict=True):
        for name, (value, fingerprint) in new.items():
            if name not in old or old[name][1] != fingerprint:
                vars(module)[name] = copy.copy(value) if type(value) in (list, dict) else value


def _plain_attributes(module: nn.Module) -> dict[str, tuple[Any, Any]]:
    items = [(k, v) for k, v in vars(module).items() if not compat.hooks.is_override(v)]
    return {k: (v, _fingerprint(v)) for k, v in items if k not in compat.hooks.MODULE_INTERNALS}


def _values_and_grads(model: nn.Module) -> list[Tensor | None]:
    pairs = ((None, None) if is_lazy(t) else (t, t.grad) for t in tensors_of(model))
    return [tensor for pair in pairs for tensor in pair]


@final
class OptimizerCopies(Copies):
    def __init__(self, worker: WorkerContext, primary: Optimizer, copies: Sequence[Any]) -> None:
        super().__init__(worker, primary, copies)
        self._seen = self._state_fingerprints()
        self._watch: WatchedParameters | None = None

    def watch_parameters(self, on_use: Callable[[], None]) -> None:
        """Until the next run, call `on_use` when the primary's parameters are taken from it."""
        self._watch = self._watch or WatchedParameters(self.primary, on_use)

    def stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.stop()

    def before_run(self) -> None:
        self.stop_watching()
        state_changed = self._state_fingerprints() != self._seen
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
        self.stop_watching()  # A merge function may have read the groups.
        self._seen = self._state_fingerprints()
        given = [[group.get("lr") for group in each.param_groups] for each in self.copies]
        if len({tuple(map(id, each)) for each in given}) == 1:
            return  # The usual case, in which a rate on a GPU need not be read.
        rates = [[float(rate or 0) for rate in each] for each in given]
        if rates.count(rates[0]) < len(rates):
            raise MismatchError(
                f"The replicas' learning rates became {rates} inside `run`. They share their "
                "schedulers, so step those once, outside `run`."
            )

    def _state_fingerprints(self) -> list[Any]:
        states = self.primary.state.values()
        return [_fingerprint(value) for state in states for value in state.values()]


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
        # The follower's gradient now counts as edited, and replicas must agree on that.
        compat.mark_changed([] if source.grad is None else [source.grad])


def _fingerprint(value: Any) -> Any:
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
        return repr(self._copies.primary)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copies.current().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._copies.current(), memo)

    def _for_replica(self, index: int) -> Any:
        return self._copies.for_replica(index)

    def _local_results(self) -> Sequence[Any]:
        return tuple(self._copies.copies)


@final
class ModuleProxy(Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copies.current()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _RETURN_THE_MODULE:
            module = self._handed_out() if name == "apply" else self._copies.current()
            return lambda *args, **kwargs: (getattr(module, name)(*args, **kwargs), self)[1]
        if name == "training":
            return self._copies.current().training
        return getattr(self._handed_out(always=name.endswith("parameters")), name)

    def __getitem__(self, key: Any) -> Any:
        return self._handed_out()[key]

    def __iter__(self) -> Any:
        return iter(self._handed_out())

    def __len__(self) -> int:
        return len(self._copies.primary)

    def __bool__(self) -> bool:
        return bool(self._copies.primary)

    def _handed_out(self, always: bool = False) -> Any:
        """The current copy, for a caller that may write to its tensors."""
        if self._copies.worker.running_index() is None:
            self._copies.hash_tensors(always)
        return self._copies.current()


@final
class OptimizerProxy(Proxy):
    """Outside `run`, `step` and `zero_grad` act on every copy."""

    def __init__(self, copies: Copies, model: Copies, for_each: Callable[[Work], Any]) -> None:
        super().__init__(copies)
        vars(self).update(_model=model, _for_each=for_each)
        # A `GradScaler` could tell only the primary its scale.
        compat.hooks.unscale_before_step(cast(Optimizer, self))

    @property
    def param_groups(self) -> Any:
        if self._copies.worker.running_index() is None:
            # A `GradScaler` unscales without changing a fingerprint.
            self._copies.watch_parameters(self._model.hash_tensors)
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
        return self._for_each(lambda _: getattr(self._copies.current(), method)(*args, **kwargs))[0]
