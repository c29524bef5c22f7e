"""Putting stand-ins in the place of functions, under every name that they have."""

import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from types import MethodType, ModuleType
from typing import Any

Function = Callable[..., Any]

# Scripts that use these have imported them by now.
_SLOW_TO_IMPORT = ("cv2", "h5py", "pandas", "pyarrow")


class _StandIn(functools.partial[Any]):
    """Like a builtin, and unlike a function, it is no method when a class holds it."""

    def __get__(self, instance: object, owner: object = None) -> Function:
        return self

    def __reduce__(self) -> Any:
        real = self.args[1]
        return pkgutil.resolve_name, (f"{real.__module__}:{real.__name__}",)


class _MethodStandIn(_StandIn):
    def __get__(self, instance: object, owner: object = None) -> Function:
        return self if instance is None else MethodType(self, instance)


def patch(hooks: Mapping[Function, str], first: object, undo: ExitStack) -> None:
    """Until `undo` is closed, a call of each named function is `hook(first, real, ...)`."""
    stand_ins: dict[int, _StandIn] = {}

    def replace(holder: Any, name: str, real: Function) -> None:
        undo.callback(setattr, holder, name, inspect.getattr_static(holder, name))
        setattr(holder, name, stand_ins[id(real)])

    for hook, targets in hooks.items():
        for holder, name, real in _installed(targets):
            kind = _MethodStandIn if isinstance(holder, type) else _StandIn
            stand_in = stand_ins.setdefault(id(real), kind(hook, first, real))
            attributes = () if isinstance(real, type) else ("__dict__",)
            functools.update_wrapper(stand_in, real, updated=attributes)
            replace(holder, name, real)
            for able in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
                if real in able:
                    able.add(stand_in)
                    undo.callback(able.discard, stand_in)
    for module in _python_modules():  # As after `from os import remove`.
        if not stand_ins.keys().isdisjoint(map(id, vars(module).values())):
            for name, value in [*vars(module).items()]:
                if id(value) in stand_ins:
                    replace(module, name, value)


def _installed(targets: str) -> Iterator[tuple[Any, str, Function]]:
    for target in targets.split():
        package, (place, _, name) = target.partition(".")[0], target.rpartition(".")
        if package in sys.modules or package not in _SLOW_TO_IMPORT:
            with suppress(ImportError, AttributeError):
                real = getattr(holder := pkgutil.resolve_name(place), name)
                yield holder, name, getattr(real, "__func__", real)  # pybind11 wraps methods.


def _python_modules() -> Iterator[ModuleType]:
    """Those of other classes are lazy, and a look inside would import more."""
    for name, module in [*sys.modules.items()]:
        is_others = type(module) is ModuleType and not name.startswith(__package__)
        if is_others and (name == "__main__" or str(vars(module).get("__file__")).endswith(".py")):
            yield module
