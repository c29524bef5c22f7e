"""The *form* of a module: all about it, short of its tensors' values, that a plan may rest on."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, final

from torch import nn

from shoal import compat
from shoal.state.sandbox import Variable
from shoal.state.watch import Watch
from shoal.step.model_watch import ModelWatch
from shoal.whole.split.tensor import SplitTensor
from shoal.whole.trial.trust import access

_requires_grad = attrgetter("requires_grad")

# Watches on what code has read outside its module, such as globals, each with its first key.
Outside = dict[frozenset[Any], tuple[Watch, int]]


def differences(outside: Outside) -> Hashable:
    """Only what has changed since it was first read counts, so to learn of more changes nothing."""
    found = []
    for number, (watch, first) in enumerate(outside.values()):
        watch.refresh()
        if watch.key != first:
            found.append((number, watch.key))
    return (*found,)


@final
class Form:
    def __init__(self, module: nn.Module) -> None:
        self.key: Hashable = None
        self._module = module
        self._watch = Watch(access, [module])
        self._memory = ModelWatch(module)
        self._outside: Outside = {}
        self._is_touched = False
        self._look()

    @property
    def is_complete(self) -> bool:
        return self._watch.is_complete

    def refresh(self) -> bool:
        """Bring `key` up to date. Returns whether layers, parameters or hooks have changed."""
        is_touched, self._is_touched = self._watch.refresh() or self._is_touched, False
        has_moved = self._memory.has_changed() if is_touched else self._memory.has_moved()
        if has_changed := has_moved or self._flags() != self._seen:
            self._look()
        self.key = self.outline, self._watch.key, differences(self._outside)
        return has_changed

    def learn(self, variables: Sequence[Variable], objects: Sequence[Any], shared: Outside) -> None:
        """A trial has read these. Like layers read the same, so they share one watch."""
        named: dict[Any, Variable] = {(id(scope), name): (scope, name) for scope, name in variables}
        held = {id(each): each for each in objects}
        if new := frozenset([*named, *held]).difference(*self._outside):
            if new not in shared:
                roots = [each for key, each in held.items() if key in new]
                watch = Watch(access, roots, [each for key, each in named.items() if key in new])
                shared[new] = watch, watch.key
            (watch := shared[new][0]).refresh()
            self._outside[new] = watch, watch.key

    def rest_of(self, shared: Outside) -> Hashable:
        """The differences in what only other modules have read."""
        return () if len(shared) == len(self._outside) else differences(shared)

    def newly_kept(self) -> list[SplitTensor]:
        """Those that the module has come to hold since `refresh`."""
        before = self._watch.seen
        if not self._watch.refresh():
            return []
        self._is_touched, old = True, set(map(id, before))
        return [v for v in self._watch.seen if type(v) is SplitTensor and id(v) not in old]

    def _flags(self) -> list[int]:
        """Hooks count only by their number, or one that is added for each call would be new."""
        return [
            self._module.training,
            *map(len, self._hooks),
            *map(_requires_grad, self._parameters),
            *map(any, map(compat.tracing.gradient_hooks, self._parameters)),
        ]

    def _look(self) -> None:
        modules = self._module.modules()
        self._hooks = [each for module in modules for each in compat.tracing.call_hooks(module)]
        self._hooks += compat.tracing.GLOBAL_MODULE_HOOKS
        self._parameters = list(self._module.parameters())
        self._memory.look(self._module)
        self._seen = self._flags()
        self.outline = hash((*self._seen,))  # Without its attributes.
