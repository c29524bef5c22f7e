"""The *form* of a module: all about it, short of its tensors' values, that a plan may rest on."""

from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from shoal.base import compat, compat_tracing
from shoal.training.model_watch import ModelWatch
from shoal.whole.arguments import CONSTANTS

_requires_grad = attrgetter("requires_grad")


def _dicts(module: nn.Module) -> Iterable[dict[Any, Any]]:
    return [vars(module), *compat_tracing.members(module), *compat_tracing.call_hooks(module)]


class Form:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._watch = ModelWatch(module, _dicts)
        self._describe()

    def refresh(self) -> bool:
        """Bring `key` up to date. Returns whether anything was touched, if only to no effect."""
        if not (self._watch.has_changed() or self._switches() != self._seen):
            return False
        self._watch.look(self._module)
        self._describe()
        return True

    def _switches(self) -> list[Any]:
        return [
            *map(_requires_grad, self._parameters),
            *map(any, map(compat_tracing.gradient_hooks, self._parameters)),
            *map(bool, compat_tracing.GLOBAL_MODULE_HOOKS),
        ]

    def _describe(self) -> None:
        self._parameters = list(self._module.parameters())
        self._seen = self._switches()
        self.key = hash((*self._seen, *map(_describe_module, self._module.modules())))


def _describe_module(module: nn.Module) -> Hashable:
    attributes = {k: v for k, v in vars(module).items() if k not in compat.MODULE_INTERNALS}
    for members in compat_tracing.members(module):
        attributes |= members
    hooks = tuple(map(bool, compat_tracing.call_hooks(module)))
    return type(module), hooks, *((name, _describe(value)) for name, value in attributes.items())


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        shape = None if nn.parameter.is_lazy(value) or value.is_nested else value.shape
        return type(value), shape, value.dtype, value.requires_grad, value.is_leaf
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    if isinstance(value, CONSTANTS):
        return repr(value)
    return id(type(value)), getattr(value, "__code__", None)
