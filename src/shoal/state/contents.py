"""What an object holds. It is read from the object's memory, so no method of the user's runs."""

import ctypes
import enum
import functools
import gc
import operator
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from threading import local
from typing import Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor, nn

from shoal import compat

MISSING: Any = object()

# Values that cannot change, and so can be compared between calls.
CONSTANTS = (
    *(bool, int, float, complex, str, bytes, type(None), np.number, np.bool_),
    *(torch.dtype, torch.device, enum.Enum),
)
# The others here cannot change either, but are compared by identity.
_UNCHANGING = (
    *CONSTANTS,
    enum.EnumType,
    type(types.new_class("Example", (TypedDict,))),
    *(range, slice, types.EllipsisType, types.NotImplementedType, types.CodeType, re.Pattern),
    *(types.GenericAlias, types.UnionType, operator.attrgetter, operator.itemgetter),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(np.dtype, np.ufunc, torch.Size, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    type(sys.version_info),
    type(vars(functools._CacheInfo)["hits"]),  # A field of a named tuple.
)

MEMOISED: type = type(functools.cache(len))
_FOREIGN_FUNCTION = ctypes.CFUNCTYPE(None).__base__
BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
MAPPINGS = (dict, OrderedDict, defaultdict, types.MappingProxyType)
COLLECTIONS = (list, tuple, set, frozenset, deque)

# The types written in C that we can see into, with what each holds beside attributes and items.
_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((object, type, types.SimpleNamespace, types.ModuleType, local), ()),
    **dict.fromkeys((*MAPPINGS, *COLLECTIONS, np.ndarray, compat.TensorBase), ()),
    **dict.fromkeys((weakref.ref, ContextVar, MEMOISED), ()),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    **dict.fromkeys(BOUND_BUILTINS, ("__self__",)),
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    defaultdict: ("default_factory",),
}
ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType)  # No search enters these.
MOST_SETTINGS = 64  # A longer container holds data, and not settings.
_MOST_PARTS = 4096
_ENTRY_POINTS = ("__getitem__", "__iter__", "__call__", "forward")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Bits of a class's `__flags__`.


class Access(enum.Enum):
    """What a sandbox does with an object. A watch looks only into those that are copied."""

    COPY = enum.auto()
    SHARE = enum.auto()  # It cannot change, or is trusted not to.
    HIDE = enum.auto()


Policy = Callable[[Any], Access]


def access_to(value: Any, policy: Policy) -> Access:
    """A trusted function's closure is looked into: a decorator keeps the user's code there."""
    access = policy(value)
    is_closure = type(value) is types.FunctionType and value.__closure__
    return Access.COPY if is_closure and access is Access.SHARE else access


def by_class(question: compat.F) -> compat.F:
    """Remember the answers of a function of one class."""
    return cast(compat.F, functools.lru_cache(maxsize=1024)(question))


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, which would ask a proxy or a lazy object for its class."""
    return issubclass(type(value), kinds)


def is_immutable(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _UNCHANGING) or kind is object


def is_inspectable(value: Any) -> bool:
    """Whether all that it holds can be seen. A lock, a file or an iterator hides its state in C."""
    if is_a(value, type):
        return not is_native(value)
    if is_a(value, np.ndarray):
        return type(value) is np.ndarray and not value.dtype.hasobject
    if is_a(value, BOUND_BUILTINS):
        return not is_native_function(value)
    return native_base(type(value)) in _FIELDS


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    is_mutable = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return not is_mutable or type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def is_native_function(value: Any) -> bool:
    """Whether it is a function written in C, as against a method of some object."""
    if type(value) is not types.BuiltinFunctionType:
        return is_a(value, _FOREIGN_FUNCTION) or type(value).__name__.startswith("cython_function")
    owner = value.__self__
    return value.__module__ is not None or owner is None or is_a(owner, (type, types.ModuleType))


@by_class
def native_base(kind: type) -> type:
    """The class written in C whose memory an instance has."""
    if issubclass(kind, Tensor):
        return compat.TensorBase
    while not is_native(kind):
        kind = kind.__base__ or object
    return kind


def is_data_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__set__")


def class_dict(kind: type) -> dict[str, Any]:
    """The dict of which `vars(kind)` is a read-only view."""
    return gc.get_referents(vars(kind))[0]  # type: ignore[no-any-return]


def origin(value: Any) -> str:
    """The name of the Python module that defines a function, a class, or an object's class."""
    if type(value) is types.FunctionType:
        name = dict.get(value.__globals__, "__name__")  # `functools.wraps` changes `__module__`.
    elif is_a(value, types.ModuleType):
        name = namespace(value).get("__name__")
    elif is_a(value, type) or (is_native_function(value) and not is_a(value, _FOREIGN_FUNCTION)):
        owner = getattr(value, "__self__", None) if type(value) is type(len) else None
        name = value.__module__ or (origin(owner) if owner is not None else None)
    else:
        name = type(value).__module__
    return name if type(name) is str else ""


def unwrapped(value: Any) -> Any:
    """The user's own function, for one that Shoal or the compiler has put in its place."""
    while (
        inner := compat.tracing.uncompiled_function(compat.hooks.overridden(value))
    ) is not value:
        value = inner
    return value


def namespace(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, or an empty dict if it has none."""
    kind = type(value)
    if not kind.__dictoffset__ and not issubclass(kind, local):
        return {}
    try:
        return native_base(kind).__getattribute__(value, "__dict__")  # type: ignore[no-any-return,call-arg]
    except AttributeError:
        return {}


def attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__`. A module's hooks and Shoal's own additions are left out."""
    found = dict(namespace(value))
    if is_a(value, type):
        found.pop("__slotnames__", None)  # The `copy` module's cache.
    elif is_a(value, nn.Module):
        for name in compat.hooks.MODULE_MACHINERY:
            found.pop(name, None)
    return found


def fields(value: Any) -> dict[str, Any]:
    """What it holds in slots, or in the part of it that is written in C."""
    kind, found = type(value), {}
    base = native_base(kind)
    for name in _FIELDS.get(base, ()):
        with suppress(ValueError):  # A cell is empty.
            found[name] = base.__getattribute__(value, name)  # type: ignore[call-arg]
    if base is weakref.ref:
        found["target"] = weakref.ref.__call__(value)
    elif base is ContextVar:
        with suppress(LookupError):
            found["value"] = value.get()
    elif kind is not base and not issubclass(kind, (Tensor, type)):
        for name, slot in slots_of(kind).items():
            with suppress(AttributeError):  # It has no value yet.
                found[name] = slot.__get__(value)
    return found


@by_class
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def items(value: Any) -> list[tuple[Any, Any]]:
    """A container's keys or positions, each with its item."""
    base: Any = native_base(type(value))
    if base in MAPPINGS:
        return list(base.items(value))
    return list(enumerate(list(base.__iter__(value)))) if base in COLLECTIONS else []


def size(value: Any) -> int:
    """The number of a container's items, or of an array's elements."""
    base: Any = native_base(type(value))
    if base in MAPPINGS or base in COLLECTIONS:
        return int(base.__len__(value))
    return int(value.size) if base is np.ndarray else 0


def parts(value: Any) -> list[tuple[Any, Any]]:
    """All that it holds, each with its name, key or position. A function's globals are not here."""
    if (kind := type(value)) is dict or kind is OrderedDict:
        return [*value.items()]
    return [*attributes(value).items(), *fields(value).items(), *items(value)]


def named_parts(root: Any) -> Iterator[tuple[str, Any]]:
    """What `root` holds, nearest first, each under the first path that leads to it.

    Checkpoints store generators under these paths, and rows' draws are seeded by them. So neither
    the steps of a path nor their order may change.
    """
    pending, seen = deque([("", root)]), {id(root)}
    while pending:
        path, part = pending.popleft()
        yield path, part
        for name, child in _steps_from(part).items():
            if id(child) not in seen and not is_a(child, ATOMS) and len(seen) < _MOST_PARTS:
                seen.add(id(child))
                pending.append((f"{path}.{name}", child))


def _steps_from(part: Any) -> dict[Any, Any]:
    if is_a(part, (list, tuple, dict, Tensor, np.ndarray)):
        return dict(items(part)) if size(part) <= MOST_SETTINGS else {}
    if is_a(part, functools.partial):
        return fields(part)
    if type(part) is types.MethodType:
        return {"self": part.__self__}
    if type(part) is types.FunctionType:
        cells = zip(part.__code__.co_freevars, part.__closure__ or (), strict=True)
        return globals_used(part) | {name: each for name, cell in cells for _, each in parts(cell)}
    methods = {name: getattr(type(part), name, None) for name in _ENTRY_POINTS}
    written = {name: each for name, each in methods.items() if type(each) is types.FunctionType}
    return namespace(part) | written


def globals_used(function: types.FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return {name: scope[name] for each in (code, *inner) for name in each.co_names if name in scope}
