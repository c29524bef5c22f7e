"""The Python state that a module's code can reach, other than through its arguments.

That is its attributes, the containers and objects in them, and the global, closure and class
variables of the user's own code. A plan may rest on any of it, and a trial may change any of it.
"""

import dis
import random
import site
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from shoal.base import compat, compat_tracing
from shoal.whole.arguments import CONSTANTS

MISSING = object()

_DEPTH = 3  # How far to follow containers, objects and calls.
# Where code lies that is not the user's.
_LIBRARIES = (
    *(sysconfig.get_path("stdlib"), "<frozen", *site.getsitepackages()),
    *(site.getusersitepackages(), str(Path(__file__).parents[1])),
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class Variable(NamedTuple):
    """A name that is no object's attribute. Its value is `MISSING` while it is unbound."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]


class Surroundings:
    def __init__(self, module: nn.Module) -> None:
        self.containers: list[tuple[str, Any]] = []  # Dicts, lists, sets and deques, with names.
        self.variables: list[Variable] = []
        self.generators: list[Any] = []  # Of random numbers.
        self.iterators: list[str] = []  # The names of those, and of open files.
        self._seen: set[object] = set()
        for prefix, each in module.named_modules():
            self.containers.append((prefix, vars(each)))
            self.containers += [(prefix, members) for members in compat_tracing.members(each)]
            for key, value in vars(each).items():
                if key not in compat.MODULE_INTERNALS:
                    self._visit(member_name(prefix, key), value, _DEPTH)
            self._visit_class(type(each))

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, type) and depth:
            self._visit_class(value)
        if isinstance(value, (*CONSTANTS, Tensor, nn.Module)) or not self._is_new(id(value)):
            return
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, Iterator):
            self.iterators.append(name)
        elif not depth:
            return
        elif isinstance(value, (dict, list, set, deque, tuple)):
            if not isinstance(value, tuple):
                self.containers.append((name, value))
            items = value.items() if isinstance(value, dict) else ((None, item) for item in value)
            for key, item in items:
                self._visit(member_name(name, key), item, depth - 1)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, (MethodType, staticmethod, classmethod)):
            self._visit(name, value.__func__, depth)
        elif _is_plain_object(value):
            self._visit(name, vars(value), depth)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not self._is_new(base) or not _is_users_class(base):
                continue
            for key, value in vars(base).items():
                name = f"{base.__name__}.{key}"
                if isinstance(value, (FunctionType, staticmethod, classmethod)):
                    if key != "__init__":
                        self._visit(name, value, _DEPTH)
                elif not key.startswith("__"):
                    get, put = partial(vars(base).get, key, MISSING), partial(setattr, base, key)
                    self._add(Variable(name, get, put), _DEPTH)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        if (wrapped := vars(function).get("__wrapped__")) is not None:
            self._visit(code.co_name, wrapped, depth)
        if not _is_users(code):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new(id(cell)):
                put = partial(setattr, cell, "cell_contents")
                self._add(Variable(name, partial(_contents, cell), put), depth)
        for name in _globals_used(code):
            self._add_global(function.__globals__, name, depth)
            imported = function.__globals__.get(name)
            if isinstance(imported, ModuleType) and _is_users_file(vars(imported).get("__file__")):
                for key in code.co_names:  # As in `config.warm_up`.
                    if key in vars(imported):
                        self._add_global(vars(imported), key, depth)

    def _add_global(self, namespace: dict[str, Any], name: str, depth: int) -> None:
        def put(value: Any) -> None:
            namespace.pop(name) if value is MISSING else namespace.update({name: value})

        if self._is_new((id(namespace), name)):
            self._add(Variable(name, partial(namespace.get, name, MISSING), put), depth)

    def _add(self, variable: Variable, depth: int) -> None:
        value = variable.get()
        if not isinstance(value, (ModuleType, FunctionType, type)):
            self.variables.append(variable)
        self._visit(variable.name, value, depth - isinstance(value, FunctionType))


def member_name(name: str, key: object) -> str:
    return f"{name}.{key}".lstrip(".") if isinstance(key, str) else name


def _is_plain_object(value: Any) -> bool:
    """Such as a configuration or a meter. Other threads may be using a logger or a lock."""
    is_shared = type(value).__module__.startswith(("logging", "builtins", "threading", "shoal."))
    return not is_shared and type(getattr(value, "__dict__", None)) is dict


@lru_cache(maxsize=256)
def _is_users_class(kind: type) -> bool:
    methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
    return kind.__module__ == "__main__" or any(_is_users(each.__code__) for each in methods)


def _is_users(code: CodeType) -> bool:
    return _is_users_file(code.co_filename)


def _is_users_file(path: str | None) -> bool:
    """Installed libraries keep caches and flags in globals, which are their own business."""
    return path is not None and not path.startswith(_LIBRARIES)


@lru_cache(maxsize=4096)
def _globals_used(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*names, *(name for each in inner for name in _globals_used(each))]


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # It is empty.
        return cell.cell_contents
    return MISSING
