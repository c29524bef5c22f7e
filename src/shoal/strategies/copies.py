"""A model or optimizer of which each replica in this process has a copy.

Outside `run` the user sees one of them, the *primary*, and may do anything to it. Whatever changed
is carried to the others when the next `run` begins.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal.base import compat
from shoal.base.digests import digest
from shoal.base.errors import MismatchError
from shoal.values.context import Site
from shoal.values.distributed import Distributed

_SETTING_TYPES = frozenset([bool, int, float, str, tuple, type(None)])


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


@final
class ModuleCopies(Copies):
    def __init__(self, site: Site, primary: nn.Module, copies: Sequence[nn.Module]) -> None:
        super().__init__(site, primary, copies)
        self._seen = self._look()
        self._contents: list[int] | None = None

    def expose(self) -> None:
        """The user is about to hold the primary's tensors, and may write through `.data`."""
        if self._contents is None:
            self._contents = self._digests()

    def before_run(self) -> None:
        (settings, marks), (old_settings, old_marks) = self._look(), self._seen
        contents, self._contents = self._contents, None
        if len(marks) != len(old_marks) or len(settings) != len(old_settings):
            raise RuntimeError(
                "Layers or parameters were added to or removed from one copy of a prepared model. "
                "Change the model before `prepare`, or inside `strategy.run`."
            )
        changed = [new != old for new, old in zip(marks, old_marks, strict=True)]
        if contents is not None:
            differs = map(int.__ne__, contents, self._digests())
            changed = [one or other for one, other in zip(changed, differs, strict=True)]
        for follower in self.followers:
            if settings != old_settings:
                for module, new, old in zip(
                    follower.modules(), settings, old_settings, strict=True
                ):
                    vars(module).update({k: v for k, v in new.items() if old.get(k) is not v})
            if any(changed):
                pairs = zip(tensors_of(self.primary), tensors_of(follower), strict=True)
                for pair, value, grad in zip(pairs, changed[::2], changed[1::2], strict=True):
                    _carry(*pair, value, grad)
        self._seen = settings, marks

    def after_run(self) -> None:
        self._seen = self._look()

    def _look(self) -> tuple[list[dict[str, Any]], list[Any]]:
        settings = [
            {k: v for k, v in vars(module).items() if type(v) in _SETTING_TYPES and k[0] != "_"}
            for module in self.primary.modules()
        ]
        return settings, [_mark(tensor) for tensor in self._values_and_grads()]

    def _digests(self) -> list[int]:
        return [digest(tensor) for tensor in self._values_and_grads()]

    def _values_and_grads(self) -> list[Tensor | None]:
        return [
            each
            for tensor in tensors_of(self.primary)
            for each in ((None, None) if is_lazy(tensor) else (tensor, tensor.grad))
        ]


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
            for ours, theirs in zip(self.primary.param_groups, follower.param_groups, strict=True):
                theirs.update({k: v for k, v in ours.items() if k != "params"})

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
        return [_mark(v) if isinstance(v, Tensor) else id(v) for s in states for v in s.values()]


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


def _mark(tensor: Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    storage = 0 if tensor.is_sparse else compat.storage_id(tensor)
    return id(tensor), compat.version(tensor), storage, tensor.requires_grad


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
        module = (
            self._copies.current() if name in ("train", "eval", "training") else self._exposed()
        )
        if name in ("train", "eval", "requires_grad_", "apply"):  # These return the module itself.
            return lambda *args, **kwargs: (getattr(module, name)(*args, **kwargs), self)[1]
        return getattr(module, name)

    def __getitem__(self, key: Any) -> Any:
        return self._exposed()[key]

    def __iter__(self) -> Any:
        return iter(self._exposed())

    def __len__(self) -> int:
        return len(self._copies.primary)

    def __bool__(self) -> bool:
        return bool(self._copies.primary)

    def _exposed(self) -> Any:
        if self._copies.site.own_context() is None:
            self._copies.expose()
        return self._copies.current()


@final
class OptimizerProxy(Proxy):
    """Outside `run`, `step` and `zero_grad` act on every copy."""

    def __init__(self, copies: Copies, run: Callable[..., Any]) -> None:
        super().__init__(copies)
        vars(self)["_run"] = run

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
