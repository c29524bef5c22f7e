"""The *form* of a module: all about it, short of its tensors' values, that a plan may rest on."""

from collections.abc import Callable, Hashable, Sequence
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


@final
class FormWatch:
    """It looks at nothing before the first `refresh`: most modules only run inside another.

    Like layers read the same outside themselves, so a model's modules have those watches `shared`.
    The attributes of a module that `is_vouched` for are no part of its form.
    """

    def __init__(
        self, module: nn.Module, shared: Outside, is_vouched: bool, on_change: Callable[[], None]
    ) -> None:
        self.key: Hashable = None
        self._module = module
        self._shared = shared
        self._is_vouched = is_vouched
        self._on_change = on_change
        self._outside: Outside = {}
        self._is_touched = False

    def refresh(self) -> None:
        """Bring `key` up to date."""
        has_changed = self.key is None
        if not has_changed:
            is_touched, self._is_touched = self.contents.refresh() or self._is_touched, False
            has_moved = self._memory.has_changed() if is_touched else self._memory.has_moved()
            has_changed = has_moved or self._flags() != self._seen
        if has_changed:
            self._on_change()  # This may wrap new layers, which changes their form.
            self._look()
        rest = () if self._is_vouched else (self.contents.key, _differences(self._outside))
        self.key = self._outline, *rest

    def learn(self, variables: Sequence[Variable], objects: Sequence[Any]) -> None:
        """A trial has read these."""
        named: dict[Any, Variable] = {(id(scope), name): (scope, name) for scope, name in variables}
        held = {id(each): each for each in objects}
        if new := frozenset([*named, *held]).difference(*self._outside):
            if new not in self._shared:
                roots = [each for key, each in held.items() if key in new]
                watch = Watch(access, roots, [each for key, each in named.items() if key in new])
                self._shared[new] = watch, watch.key
            (watch := self._shared[new][0]).refresh()
            self._outside[new] = watch, watch.key

    def of_others(self) -> Hashable:
        """The differences in what only other modules have read."""
        return () if len(self._shared) == len(self._outside) else _differences(self._shared)

    def newly_kept(self) -> list[SplitTensor]:
        """Those that the module has come to hold since `refresh`."""
        before = self.contents.seen
        if not self.contents.refresh():
            return []
        self._is_touched, old = True, set(map(id, before))
        return [v for v in self.contents.seen if type(v) is SplitTensor and id(v) not in old]

    def _flags(self) -> list[int]:
        """Hooks count only by their number, or one that is added for each call would be new."""
        return [
            self._module.training,
            *map(len, self._hooks),
            *map(_requires_grad, self._parameters),
            *map(any, map(compat.tracing.gradient_hooks, self._parameters)),
        ]

    def _look(self) -> None:
        if self.key is None:
            self.contents = Watch(access, [self._module])
        self.contents.refresh()
        modules = self._module.modules()
        self._hooks = [each for module in modules for each in compat.tracing.call_hooks(module)]
        self._hooks += compat.tracing.GLOBAL_MODULE_HOOKS
        self._parameters = list(self._module.parameters())
        self.has_parameters = bool(self._parameters)
        self._memory, self._seen = ModelWatch(self._module), self._flags()
        self._outline = hash((*self._seen,))


def _differences(outside: Outside) -> Hashable:
    """Only what has changed since it was first read counts, so to learn of more changes nothing."""
    found = []
    for number, (watch, first) in enumerate(outside.values()):
        watch.refresh()
        if watch.key != first:
            found.append((number, watch.key))
    return (*found,)
