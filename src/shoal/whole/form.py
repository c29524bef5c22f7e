"""The *form* of a module: all about it, short of its tensors' values, that a plan may rest on."""

from collections.abc import Hashable
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

from torch import Tensor, nn

from shoal.base import compat_tracing
from shoal.training.model_watch import ModelWatch
from shoal.whole.arguments import CONSTANTS
from shoal.whole.surroundings import Surroundings

_requires_grad = attrgetter("requires_grad")
_LONGEST_WATCHED = 256  # A longer container, such as a vocabulary, holds no switches.


class Form:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._watch = ModelWatch(module)
        self._describe()

    def refresh(self) -> bool:
        """Bring `key` up to date. Returns whether anything was touched, if only to no effect."""
        values = self._values()
        is_same = len(values) == len(self._seen) and all(map(is_, values, self._seen))
        if is_same and not self._watch.has_moved():
            return False
        self._watch.look(self._module)
        self._describe()
        return True

    def _values(self) -> list[Any]:
        return [
            *chain.from_iterable(self._views),
            *map(call, self._getters),
            *map(_requires_grad, self._parameters),
            *map(any, map(compat_tracing.gradient_hooks, self._parameters)),
        ]

    def _describe(self) -> None:
        surroundings, modules = Surroundings(self._module), list(self._module.modules())
        hooks = [each for module in modules for each in compat_tracing.call_hooks(module)]
        hooks += compat_tracing.GLOBAL_MODULE_HOOKS
        members = {id(each) for module in modules for each in compat_tracing.members(module)}
        state = [
            each.values() if isinstance(each, dict) else each
            for _, each in surroundings.containers
            if len(each) <= _LONGEST_WATCHED or id(each) in members
        ]
        self._views = [*state, *(each.values() for each in hooks)]
        self._getters = [variable.get for variable in surroundings.variables]
        self._parameters = list(self._module.parameters())
        self._seen = self._values()
        # A hook counts only by being there, or one that is added for each call would be new.
        described = [_describe(value) for view in state for value in view]
        others = self._seen[sum(map(len, self._views)) :]
        self.key = hash((*described, *map(bool, hooks), *map(_describe, others)))


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        shape = None if nn.parameter.is_lazy(value) or value.is_nested else value.shape
        return type(value), shape, value.dtype, value.requires_grad, value.is_leaf
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    if isinstance(value, CONSTANTS):
        return repr(value)
    return id(type(value)), getattr(value, "__code__", None)
