"""Noticing that something has changed in some objects, cheaply enough to ask at every call."""

import enum
import gc
import types
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from itertools import chain, repeat
from operator import call, is_
from threading import local
from typing import Any, final

import numpy as np
from torch import Tensor, nn

from shoal.state import contents
from shoal.state.contents import MISSING, Access, Policy, is_a
from shoal.state.sandbox import Variable

try:
    from shoal.state._addresses import held_by
except ImportError:  # A digest that equals no other has every object looked at.
    held_by = lambda _: object()  # noqa: E731

MOST_OBJECTS = 1 << 18


@final
class Watch:
    """Watches what a sandbox with this `policy` would copy of the `roots` and the `variables`.

    `key` describes all of it but tensors' values. It comes back when the objects do, as when a
    model returns to training, and means nothing in another process.
    """

    def __init__(
        self, policy: Policy, roots: Iterable[Any] = (), variables: Sequence[Variable] = ()
    ) -> None:
        self._policy = policy
        self._roots = list(roots)
        self._scopes = [scope for scope, _ in variables]
        self._names = [name for _, name in variables]
        self.seen: list[Any] = []  # All that the objects held when it last looked.
        self._guarded: object = None  # The `_guard` under which all was found as it was `seen`.
        self._walk()

    def refresh(self) -> bool:
        """Bring `key` up to date. Returns whether anything was touched, if only to no effect."""
        if (guard := self._guard()) == self._guarded:
            return False
        is_touched = self._compare()
        self._guarded = None if is_touched else guard  # By now there may be other holders.
        return is_touched

    def _compare(self) -> bool:
        values, seen = self._values(), self.seen
        if len(values) != len(seen) or (self._measures and self._measure() != self._measures):
            self._walk()
            return True
        if all(map(is_, values, seen)):
            return False
        changed = [i for i, is_same in enumerate(map(is_, values, seen)) if not is_same]
        if all(_is_leaf(values[i]) and _is_leaf(seen[i]) for i in changed):  # Such as a counter.
            for index in changed:
                self._described[index] = self._describe(values[index])
            self.seen, self.key = values, hash((self._outline, *self._described))
        else:
            self._walk()
        return True

    def _guard(self) -> Any:
        """It changes whenever `_values` or `_measure` would, and takes a fraction of their time."""
        if not (self._names or self._proxies or self._readers):
            return held_by(self._holders)
        variables = map(dict.get, self._scopes, self._names, repeat(MISSING))
        others = [*variables, *chain.from_iterable(self._proxies)]
        return held_by(self._holders), held_by([others]), *map(call, self._readers)

    def _values(self) -> list[Any]:
        """What each object holds, in one list. The collector knows that, and is quick to say."""
        values = gc.get_referents(*self._holders)
        if self._mappings:
            values += chain.from_iterable(self._mappings)
        if self._names:
            values += map(dict.get, self._scopes, self._names, repeat(MISSING))
        return values

    def _measure(self) -> list[Any]:
        return [*map(len, self._sized), *map(call, self._readers)]

    def _walk(self) -> None:
        self._holders: list[Any] = []
        self._mappings: list[Any] = []  # The collector leaves out keys that are strings.
        self._proxies: list[Any] = []  # Those of them that are no dicts.
        self._sized: list[Any] = []  # Or an item could move from one list to the next unseen.
        self._readers: list[Any] = []
        self._access: dict[int, tuple[Any, Access]] = {}
        pending = [*self._roots, *map(dict.get, self._scopes, self._names)]
        names: list[Any] = []
        while pending and len(self._access) < MOST_OBJECTS:
            value = pending.pop()
            if id(value) not in self._access and not _is_leaf(value):
                self._access[id(value)] = value, (access := contents.access_to(value, self._policy))
                if (plain := contents.unwrapped(value)) is not value:
                    pending.append(plain)
                elif access is Access.COPY and not is_a(value, types.ModuleType):
                    names.append((*contents.attributes(value),))
                    pending += self._enter(value)
                elif is_a(value, type) and nn.Module in value.__mro__[1:]:  # It may be patched.
                    self._holders.append(contents.class_dict(value))
        self.is_complete = not pending
        self.seen, self._measures = self._values(), self._measure()
        self._described = list(map(self._describe, self.seen))
        self._outline = hash((*names, *self._measures))
        self.key = hash((self._outline, *self._described))

    def _enter(self, value: Any) -> list[Any]:
        """Begin to watch an object. Returns what it holds."""
        base: Any = contents.native_base(type(value))
        if base is type:  # What its attributes hold matters only once code has read them.
            self._holders.append(own := contents.class_dict(value))
            return [*value.__bases__, *filter(contents.is_data_descriptor, own.values())]
        held = [type(value), *[part for _, part in contents.parts(value)]]
        if base is np.ndarray:
            self._readers.append(value.tobytes)
        elif base is ContextVar:
            self._readers.append(lambda: self._describe(contents.fields(value).get("value")))
        elif base is not types.FunctionType and not is_a(value, Tensor):
            self._holders.append(value)
        if base in contents.MAPPINGS:
            self._mappings.append(base.keys(value))
            held += base.keys(value)
            if base is types.MappingProxyType:
                self._proxies.append(value)
        elif base is type(value) and base in contents.COLLECTIONS:
            self._sized.append(value)
        if type(value).__dictoffset__ or base is local:
            self._holders.append(contents.namespace(value))
        return held

    def _describe(self, value: Any) -> Hashable:
        if issubclass(kind := type(value), contents.CONSTANTS):
            return id(kind), id(value) if issubclass(kind, enum.Enum) else repr(value)
        if issubclass(kind, Tensor):
            shape = None if nn.parameter.is_lazy(value) or value.is_nested else value.shape
            return id(kind), shape, value.dtype, value.requires_grad, value.is_leaf
        if kind is types.FunctionType:
            return id(value.__code__)
        if kind in contents.BOUND_BUILTINS:
            return str(value.__qualname__)
        _, access = self._access.get(id(value), (None, None))
        return id(value if access is Access.SHARE or issubclass(kind, _NAMED) else kind)


_NAMED = (type, types.ModuleType)


def _is_leaf(value: Any) -> bool:
    if issubclass(kind := type(value), Tensor):
        return not (vars(value) or issubclass(kind, nn.Parameter))
    return issubclass(kind, contents.CONSTANTS)
