"""Hooking modules and optimizers so that no copy or pickle has the hook."""

import copy
import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")


class Handle(Protocol):
    def remove(self) -> None: ...


class Undo(NamedTuple):
    """The handle of something that torch gives none for."""

    remove: Callable[[], Any]


def remove_all(handles: Iterable[Handle]) -> None:
    for handle in handles:
        handle.remove()


def hook_forward(
    module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    """Call `before(module, args, kwargs)` and `after(module, args, output)` around `forward`.

    A deep copy or pickle of the module has neither hook, and loads without Shoal.
    """
    first = module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
    last = module.register_forward_hook(after)
    _keep_from_copies(module._forward_pre_hooks, first.id)
    _keep_from_copies(module._forward_pre_hooks_with_kwargs, first.id)
    _keep_from_copies(module._forward_hooks, last.id)
    return [first, last]


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """What `module.forward` is now. It follows a change of class, as when fx recompiles."""
    if "forward" in vars(module):
        return module.forward
    return lambda *args, **kwargs: type(module).forward(module, *args, **kwargs)


def replace_forward(
    module: nn.Module, forward: Callable[..., Any], **methods: Callable[..., Any]
) -> Handle:
    """Have `module`, but no copy or pickle of it, run `forward` and `methods` for its own."""
    return replace_methods(module, forward=forward, **methods)


def replace_methods(module: nn.Module, **methods: Callable[..., Any]) -> Handle:
    attributes = vars(module)
    added = methods | {
        "__getstate__": lambda: _without_overrides(type(module).__getstate__(module)),
        "__prepare_scriptable__": lambda: _scriptable_twin(module),
    }
    before = {name: attributes[name] for name in added if name in attributes}

    def undo(state: dict[str, Any]) -> None:
        for name in added:
            state.pop(name, None)
        state.update(before)

    attributes.update({name: _Override(fn).of(module, name, undo) for name, fn in added.items()})
    return Undo(lambda: undo(attributes))


def is_override(value: object) -> bool:
    """Whether `replace_forward` put it there. It is bound to that module, and to no copy."""
    return isinstance(value, _Override)


def overridden(value: Any) -> Any:
    """The method that `replace_forward` put `value` in the place of; or else `value`."""
    return value.original() if type(value) is _Override else value


def _without_overrides(state: dict[str, Any]) -> dict[str, Any]:
    while isinstance(latest := state.get("__getstate__"), _Override):
        latest.undo(state)
    return state


def _scriptable_twin(module: nn.Module) -> Any:
    """TorchScript compiles a plain copy, which shares the module's parameters and buffers."""
    shared = {id(each): each for each in [*module.parameters(), *module.buffers()]}
    twin = copy.deepcopy(module, shared)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


class _Override(functools.partial[Any]):
    """A module's own attribute that stands for one of its methods, and has its signature."""

    def of(self, module: nn.Module, name: str, undo: Callable[..., None]) -> "_Override":
        self._module, self._name, self.undo = module, name, undo
        self.__wrapped__ = getattr(module, name, self.func)
        self.__name__, self.__doc__ = name, self.__wrapped__.__doc__
        self._is_of_class = name not in vars(module)
        return self

    def original(self) -> Any:
        kind = type(self._module)  # It may have changed since, as when fx recompiles.
        if self._is_of_class and hasattr(kind, self._name):
            return types.MethodType(getattr(kind, self._name), self._module)
        return self.__wrapped__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # Some classes copy their attributes without `__getstate__`, as parametrized modules do.
        twin = copy.deepcopy(self._module, memo)
        return getattr(type(twin), self._name, lambda same: same).__get__(twin)


def after_loading(module: nn.Module, hook: Callable[[], None]) -> RemovableHandle:
    """Call `hook` after `module`, but no copy of it, has loaded a state dict."""
    handle = module.register_load_state_dict_post_hook(lambda *_: hook())
    _keep_from_copies(module._load_state_dict_post_hooks, handle.id)
    return cast(RemovableHandle, handle)


def attach(owner: nn.Module | Optimizer, thing: object) -> Handle:
    """Have `owner` hold `thing`, one of each class, where copies and pickles leave it out."""
    _keep_from_copies(_carrier(owner), -1)
    vars(_carrier(owner)).setdefault("attached", {})[type(thing)] = thing
    reference = weakref.ref(owner)
    return Undo(lambda: None if (alive := reference()) is None else detach(alive, thing))


def attached(owner: nn.Module | Optimizer, kind: type[T]) -> T | None:
    thing: T | None = vars(_carrier(owner)).get("attached", {}).get(kind)
    return thing


def detach(owner: nn.Module | Optimizer, thing: object) -> None:
    if attached(owner, type(thing)) is thing:
        del vars(_carrier(owner))["attached"][type(thing)]


def _carrier(owner: Any) -> Any:
    """A dict of hooks that every module or optimizer has, and that can carry attributes."""
    is_module = isinstance(owner, nn.Module)
    return owner._load_state_dict_post_hooks if is_module else owner._optimizer_step_pre_hooks


def _keep_from_copies(hooks: dict[int, Any], key: int) -> None:
    # `copy` and `pickle` look `__reduce_ex__` up on the instance. The dict itself has to stay,
    # because the handles of the user's own hooks refer to it.
    private = vars(hooks).setdefault("private", set())
    private.add(key)
    reference = weakref.ref(hooks)

    def reduce(protocol: int) -> tuple[Any, ...]:
        kept = [item for item in (reference() or {}).items() if item[0] not in private]
        return OrderedDict, (), None, None, iter(kept)

    vars(hooks)["__reduce_ex__"] = reduce


MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
MODULE_MEMBERS = frozenset(["_parameters", "_buffers", "_modules"])
MODULE_HOOKS = MODULE_INTERNALS - MODULE_MEMBERS
MODULE_MACHINERY = MODULE_HOOKS | {"__getstate__", "__prepare_scriptable__"}


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    fleeting = module._non_persistent_buffers_set
    return [item for item in module.named_buffers(recurse=False) if item[0] not in fleeting]


def forward_hook_ids(module: nn.Module) -> list[int]:
    return [*module._forward_pre_hooks, *module._forward_hooks, *module._backward_hooks]


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def is_last_before_step(optimizer: Optimizer, handle: RemovableHandle) -> bool:
    return bool(next(reversed(optimizer._optimizer_step_pre_hooks)) == handle.id)


def hook_step(
    optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., Any]
) -> list[RemovableHandle]:
    """Hook a step as closely as can be: after the other pre-hooks, before the other post-hooks."""
    handles = [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
    cast(OrderedDict[int, Any], optimizer._optimizer_step_post_hooks).move_to_end(
        handles[1].id, last=False
    )
    return handles


def unscale_before_step(optimizer: Optimizer) -> Handle:
    """Stop a `GradScaler` from leaving the unscaling to a fused optimizer's step."""
    attributes, name = vars(optimizer), "_step_supports_amp_scaling"
    before, attributes[name] = attributes.get(name, False), False
    return Undo(lambda: attributes.update({name: before}))


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell schedulers that it has stepped, when the call did not go through their wrapper."""
    vars(optimizer)["_opt_called"] = True


def inner_schedulers(scheduler: object) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def scheduler_classes(scheduler: object) -> str:
    """Its class, and those of the schedulers that it chains: "SequentialLR(LinearLR, StepLR)"."""
    inner = ", ".join(map(scheduler_classes, inner_schedulers(scheduler)))
    return type(scheduler).__name__ + (f"({inner})" if inner else "")


def takes_step_hooks(optimizer: object) -> bool:
    """False for a wrapper that subclasses `Optimizer` but never initialises it."""
    return isinstance(optimizer, Optimizer) and hasattr(optimizer, "_optimizer_step_pre_hooks")
