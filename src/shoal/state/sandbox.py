"""A private copy of some objects and of all that their code can reach.

Classes and functions are copied too, so that class variables and closures are the copy's own. A
global or a class's attribute is copied when code first reads it. What is hidden is replaced by a
*tripwire*, which stops the code that uses it before that can have any effect.
"""

import builtins
import functools
import operator
import re
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple, NoReturn, final

import numpy as np
from torch import Tensor, nn

from shoal import compat
from shoal.state import contents
from shoal.state.contents import MISSING, Access, Policy, is_a
from shoal.state.tripwire import Tripped, Tripwire

Variable = tuple[dict[str, Any], str]  # A Python module's globals or a class's dict, and a name.


class Change(NamedTuple):
    name: str  # As in "encoder.calls".
    holder: Any  # The copy that was changed.
    value: Any  # What it holds now, or `MISSING`.


@final
class Sandbox:
    """`policy` says what is copied, and `copy_tensor` makes each tensor's copy.

    An import really happens, inside `outside()`. `stand_in(value, tripwire)` may offer
    something better than the tripwire for a value that is hidden.
    """

    def __init__(
        self,
        policy: Policy,
        copy_tensor: Callable[[Any], Tensor],
        outside: Callable[[], AbstractContextManager[Any]] = nullcontext,
        stand_in: Callable[[Any, Any], Any] = lambda value, tripwire: tripwire,
    ) -> None:
        self.variables: dict[tuple[int, str], Variable] = {}  # Those that its code has read.
        self.memoised: list[Any] = []  # What its code has taken from memoised functions.
        self.tripped: str | None = None  # The name of the first tripwire, even if code caught it.
        self._policy = policy
        self._copy_tensor = copy_tensor
        self._outside = outside
        self._stand_in = stand_in
        self._copies: dict[int, tuple[Any, Any]] = {}  # Each original, by `id`, with its copy.
        self._namespaces: dict[int, _Globals] = {}
        self._noted: list[tuple[str, Any, list[tuple[Any, Any]]]] = []  # Copies, as they were.
        self._builtins = {"__import__": self._import, "__build_class__": __build_class__}

    def copy(self, value: Any, name: str = "") -> Any:
        """What stands for `value` in here. It is the same object every time."""
        if issubclass(type(value), contents.CONSTANTS):
            return value
        if id(value) not in self._copies:
            plain = contents.unwrapped(value)
            if plain is not value:
                twin = self.copy(plain, name)
            elif (access := contents.access_to(value, self._policy)) is Access.COPY:
                try:
                    twin = self._make(value, name)
                except Exception:  # Such as a class whose metaclass insists on something.
                    self._copies.pop(id(value), None)
                    twin = self.tripwire(name)
            else:
                twin = value if access is Access.SHARE else self._hide(value, name)
            self.put(value, twin)
        return self._copies[id(value)][1]

    def read(self, source: dict[str, Any], name: str) -> Any:
        """The copy of a global or a class's attribute. Raises `KeyError` if there is none."""
        self.variables[id(source), name] = source, name
        return self.copy(source[name], name)

    def put(self, value: Any, twin: Any) -> None:
        """Have `twin` stand for `value`, unless something does already."""
        self._copies.setdefault(id(value), (value, twin))

    def copy_apart(self, value: Any, name: str) -> Any:
        """Like `copy`, but the next call makes new copies of the data that only `value` holds."""
        known = len(self._copies)
        twin = self.copy(value, name)
        for key, (_, each) in list(self._copies.items())[known:]:
            if not is_a(each, (type, types.FunctionType, types.CellType)):
                del self._copies[key]
        return twin

    def originals(self) -> list[Any]:
        return [value for value, _ in self._copies.values()]

    def tripwire(self, name: str) -> Any:
        return Tripwire(functools.partial(self._trip, name))

    def changes(self) -> list[Change]:
        """What its code has changed since the last call of this, other than tensors' values."""
        found = []
        for name, twin, before in self._noted:
            now = _state(twin)
            if len(now) != len(before) or not all(map(operator.is_, chain(*now), chain(*before))):
                found += [Change(_join(name, k), twin, v) for k, v in _differences(before, now)]
                before[:] = now
        return found + [change for each in self._namespaces.values() for change in each.changes()]

    def close(self) -> None:
        """Let go of the copies now. They are in reference cycles, and may hold much memory."""
        for each in [*self._namespaces.values()]:
            each.close()
        for held in self._copies, self._namespaces, self._noted, self._builtins:
            held.clear()
        # Copied classes may outlive this, and must not keep the originals alive.
        self.variables, self.memoised, self._copy_tensor = {}, [], Tensor.detach

    def _hide(self, value: Any, name: str) -> Any:
        return self._stand_in(value, self.tripwire(name or type(value).__name__))

    def _trip(self, name: str) -> NoReturn:
        self.tripped = self.tripped or name
        raise Tripped(name)

    # ---- Making each kind of copy ----

    def _make(self, value: Any, name: str) -> Any:
        base: Any = contents.native_base(type(value))
        if base is type:
            return self._make_class(value)
        if base is types.ModuleType:
            return self._globals(contents.namespace(value)).as_module(value)
        if base is contents.MEMOISED:
            return self._make_memoised(value, name)
        kind = self.copy(type(value)) if not contents.is_native(type(value)) else base
        if type(kind) is Tripwire or hasattr(kind, "__del__"):
            return self.tripwire(name)
        twin = self._begin(value, kind, base, name)
        if id(value) in self._copies:  # Something that it holds has led back to it.
            return None
        self.put(value, twin)  # Before what it holds, which may lead back to it.
        self._fill(value, twin, base, name)
        self._noted.append((name, twin, _state(twin)))
        return twin

    def _begin(self, value: Any, kind: Any, base: Any, name: str) -> Any:
        """The copy, with only what cannot be added to it afterwards."""
        if is_a(value, Tensor):
            return self._copy_tensor(value)
        if base is np.ndarray:
            return value.copy()
        if base is types.FunctionType:
            return self._begin_function(value)
        if base in (tuple, frozenset):
            return base.__new__(kind, [self.copy(item, name) for item in base.__iter__(value)])
        if base is types.MappingProxyType:
            return base(self.copy(dict(value), name))
        if base not in _MADE_OF_FIELDS:
            twin = base.__new__(kind)
            if base is deque:
                deque.__init__(twin, (), value.maxlen)
            return twin
        held = [self.copy(field, name) for field in contents.fields(value).values()]
        if base in contents.BOUND_BUILTINS:
            return held[0] if type(held[0]) is Tripwire else getattr(held[0], value.__name__)
        if base is functools.partial:
            twin = base.__new__(kind, held[0])
            twin.__class__.__setstate__(twin, (*held, None))  # Its constructor copies the keywords.
            return twin
        if base is weakref.ref:
            return value if held[0] is None else weakref.ref(held[0])
        if base is ContextVar:
            twin = ContextVar(value.name, default=held[0]) if held else ContextVar(value.name)
            if value.get(MISSING) is not MISSING:
                twin.set(held[0])
            return twin
        twin = base.__new__(kind, *held)
        base.__init__(twin, *held)
        return twin

    def _begin_function(self, value: types.FunctionType) -> types.FunctionType:
        """A library's decorator keeps its own globals, and wraps the copy of what it wrapped."""
        is_shared = self._policy(value) is Access.SHARE
        scope = value.__globals__ if is_shared else self._globals(value.__globals__)
        cells = tuple(map(self.copy, value.__closure__ or (), value.__code__.co_freevars))
        twin = types.FunctionType(value.__code__, scope, value.__name__, None, cells)
        twin.__qualname__, twin.__module__ = value.__qualname__, value.__module__
        return twin

    def _fill(self, value: Any, twin: Any, base: Any, name: str) -> None:
        own = contents.namespace(twin)
        for key, attribute in contents.attributes(value).items():
            is_member = key in compat.hooks.MODULE_MEMBERS and is_a(value, nn.Module)
            own[key] = self.copy(attribute, name if is_member else _join(name, key))
        if is_a(value, nn.Module):
            self._fill_hooks(value, own, name)
        if base not in _MADE_OF_FIELDS:
            slots = contents.slots_of(type(twin))
            for key, field in contents.fields(value).items():
                if key in slots:
                    slots[key].__set__(twin, self.copy(field, _join(name, key)))
                elif key != "__closure__":
                    base.__setattr__(twin, key, self.copy(field, name))
        if add := _ADD.get(base):
            for key, item in contents.items(value):
                key, item = self.copy(key, name), self.copy(item, _join(name, key))
                add(twin, key, item) if base in contents.MAPPINGS else add(twin, item)

    def _fill_hooks(self, module: nn.Module, own: dict[str, Any], name: str) -> None:
        """One that sees nothing of the batch is copied. Any other must see the real call."""
        own |= {key: vars(module)[key] for key in compat.hooks.MODULE_HOOKS if key in vars(module)}
        for key in compat.tracing.CALL_HOOKS & own.keys():
            own[key] = hooks = OrderedDict(own[key]) if own[key] else OrderedDict()
            for number, hook in hooks.items():
                is_copied = compat.tracing.is_blind_hook(hook) or type(hook) is bool
                hooks[number] = self.copy(hook) if is_copied else self.tripwire(_join(name, key))
            self._noted.append((name, hooks, [*hooks.items()]))

    def _make_class(self, kind: type) -> Any:
        bases, meta = tuple(map(self.copy, kind.__bases__)), self.copy(type(kind))
        if Tripwire in map(type, (meta, *bases)):
            return self.tripwire(kind.__name__)
        if id(kind) in self._copies:
            return None
        # The user's metaclass and `__init_subclass__` ran for the original, and do not run again.
        maker: Any = next(each for each in meta.__mro__ if self._policy(each) is Access.SHARE)
        body = {key: vars(kind)[key] for key in _CLASS_BODY if key in vars(kind)}
        body |= {"__qualname__": kind.__qualname__, "__init_subclass__": _do_nothing}
        source, own = contents.class_dict(kind), contents.attributes(kind)
        eager = {key: value for key, value in own.items() if contents.is_data_descriptor(value)}
        # A copy has no finaliser, which would free what it shares with the original.
        lazy = own.keys() - eager.keys() - _MADE_WITH_A_CLASS - {"__del__"}
        for key in lazy - body.keys():  # `__hash__ = None` means something to Python itself.
            body[key] = None if own[key] is None else _ClassVariable(self, source, key)
        twin = maker.__new__(meta, kind.__name__, bases, body)
        maker.__init__(twin, kind.__name__, bases, body)
        self.put(kind, twin)
        for key in eager.keys() - vars(twin).keys():  # Slots have been made anew.
            type.__setattr__(twin, key, self.copy(eager[key], key))
        self._noted.append((kind.__name__, twin, _state(twin)))
        return twin

    def _make_memoised(self, memoised: Any, name: str) -> Callable[..., Any]:
        """What follows from no count, such as whether a package is installed, is really cached."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if all(map(_is_free_of_counts, (*args, *kwargs.values()))):
                with suppress(Tripped):
                    self.memoised.append(found := memoised(*args, **kwargs))
                    return self.copy(found, name)
            if any(is_a(each, Tensor) for each in (*args, *kwargs.values())):
                self._trip(name)
            with self._outside():  # What it makes is kept, as a buffer is.
                result = self.copy(memoised.__wrapped__)(*args, **kwargs)
            # The real cache may hold an earlier result, which has since been changed.
            return self._kept(result, name) if _is_value(result) else self._trip(name)

        return call

    def _kept(self, result: Any, name: str) -> Any:
        if type(result) is tuple:
            return tuple(self._kept(each, name) for each in result)
        return self.copy(result, name) if is_a(result, Tensor) else result

    # ---- Globals ----

    def _globals(self, source: dict[str, Any]) -> "_Globals":
        if id(source) not in self._namespaces:
            self._namespaces[id(source)] = _Globals(self, source, self._builtins)
        return self._namespaces[id(source)]

    def _import(self, name: str, scope: Any = None, _: Any = None, *rest: Any) -> Any:
        with self._outside():
            module = __import__(name, getattr(scope, "source", scope), None, *rest)
        return self.copy(module, name)

    def module_attribute(self, module: types.ModuleType, name: str) -> Any:
        """One that is not among its globals. A lazy package imports it now."""
        with self._outside():
            return self.copy(getattr(module, name), name)


@final
class _Globals(dict[str, Any]):
    """A Python module's globals, of which each is copied when it is first read."""

    def __init__(self, sandbox: Sandbox, source: dict[str, Any], builtins: dict[str, Any]) -> None:
        super().__init__(__name__=source.get("__name__"), __builtins__=builtins)
        self.source = source
        self._sandbox = sandbox
        self._given = dict(self)

    def __missing__(self, name: str) -> Any:
        try:
            return self._read(name)
        except KeyError:
            return self._sandbox.copy(vars(builtins)[name], name)

    def _read(self, name: str) -> Any:
        self[name] = self._given[name] = self._sandbox.read(self.source, name)
        return self[name]

    def as_module(self, module: types.ModuleType) -> Any:
        def get(_: object, name: str) -> Any:
            try:
                return self._read(name)
            except KeyError:
                return self._sandbox.module_attribute(module, name)

        twin = type("module", (), {"__getattr__": get})()
        twin.__dict__ = self
        return twin

    def close(self) -> None:
        self.clear()
        self._given.clear()

    def changes(self) -> Iterator[Change]:
        before, self._given = self._given, dict(self)
        for name, value in _differences(list(before.items()), list(self.items())):
            yield Change(name, self, value)


@final
class _ClassVariable:
    """A method or other attribute of a copied class, which is itself copied when it is read."""

    __slots__ = ("_name", "_sandbox", "_source")

    def __init__(self, sandbox: Sandbox, source: dict[str, Any], name: str) -> None:
        self._sandbox, self._source, self._name = sandbox, source, name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self._sandbox.read(self._source, self._name)
        bind = getattr(type(value), "__get__", None)
        return value if bind is None else bind(value, instance, owner)


def is_sandboxed(frame: types.FrameType) -> bool:
    return type(frame.f_globals) is _Globals


_MADE_OF_FIELDS = frozenset(
    [
        *(types.MethodType, functools.partial, property, staticmethod, classmethod),
        *(weakref.ref, ContextVar, *contents.BOUND_BUILTINS),
    ]
)
_ADD: dict[Any, Callable[..., Any]] = {
    **{base: vars(base).get("__setitem__", dict.__setitem__) for base in contents.MAPPINGS[:3]},
    **{list: list.append, deque: deque.append, set: set.add},
}
_CLASS_BODY = ("__module__", "__slots__", "__orig_bases__", "__doc__")
_MADE_WITH_A_CLASS = frozenset(["_abc_impl", "__abstractmethods__", "_backward_cls"])


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}".lstrip(".") if type(key) is str else name


def _state(twin: Any) -> list[tuple[Any, Any]]:
    return [(None, twin.tobytes())] if type(twin) is np.ndarray else contents.parts(twin)


def _is_same(new: Any, old: Any) -> bool:
    is_constant = type(new) is type(old) and is_a(new, contents.CONSTANTS)
    return new is old or (is_constant and bool(new == old))


def _differences(before: list[tuple[Any, Any]], now: list[tuple[Any, Any]]) -> Iterator[Any]:
    old, new = dict(before), dict(now)
    for key in old | new:
        if not _is_same(value := new.get(key, MISSING), old.get(key, MISSING)):
            yield key, value


def _is_free_of_counts(argument: Any) -> bool:
    """A count may be the trial's own, also in a message. A version such as "2.9" is none."""
    if type(argument) is str:
        return not re.search(r"(?<![\w.])\d+(?![\w]|\.\d)", argument)
    return argument is None or type(argument) is bool


def _is_value(result: Any) -> bool:
    if type(result) is tuple:
        return all(map(_is_value, result))
    return contents.is_immutable(result) or is_a(result, (Tensor, types.FunctionType, type))
