"""Which code a trial runs as it is, which it runs a copy of, and which it does not run.

Torch and a few like it are trusted to act only on what they are given. All other Python, a
library's as much as the user's, is copied with whatever it can reach. Trust goes by the name of a
package, so it does not matter how or where that is installed.
"""

import builtins
import ctypes
import logging
import sys
import types
import warnings
import weakref
from collections import OrderedDict
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal.state import contents
from shoal.state.contents import Access, is_a

_TRUSTED = """
    torch triton einops numpy packaging builtins abc bisect cmath collections contextlib
    contextvars copy ctypes dataclasses decimal enum fractions functools heapq inspect itertools
    math numbers operator re string struct types typing typing_extensions"""
# `parametrize` has a global cache, which a trial would fill. `view` defines the class that
# `os.environ` has in the whole-batch loop. The other two define modules that are tried.
_COPIED = """
    torch.nn.utils.parametrize shoal.bench shoal.libraries.view
    shoal.integrations.sentence_transformers"""
# These act on the world outside, or on state that the whole process shares.
_HIDDEN = """
    shoal logging numpy.random torch.random torch.cuda.random torch.hub
    torch.serialization torch.utils.tensorboard torch.autograd.graph"""
_SHARDS = "shoal.sharding.tensor"  # A copy has plain stand-ins for them.
_HIDDEN_VERBS = ("set_", "use_", "save", "load")
_HIDDEN_BUILTINS = [vars(builtins)[name] for name in "print input breakpoint eval exec".split()]  # noqa: SIM905
_HIDDEN_TYPES = (
    *(torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod),
    # The collector changes these, at other moments on each replica.
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet),
)
# Instances of their classes are operators, kernels or descriptions, and hold nothing of the user's.
_SHARED_OBJECTS = """
    typing typing_extensions dataclasses inspect triton torch._ops torch._library torch._dynamo
    torch._higher_order_ops torch.backends"""

# To use anything longer opens a module: watching it at every call would cost too much.
_LONGEST_CONTAINER = 256
_LARGEST_ARRAY = 1 << 13
_COMMON = frozenset([dict, OrderedDict, list, tuple, types.CellType, Tensor, nn.Parameter])
_LOGGING = "debug info warning error info_once warning_once warning_advice".split()  # noqa: SIM905


def access(value: Any) -> Access:
    if type(value) in _COMMON:
        return Access.COPY if _is_small(value) else Access.HIDE
    if contents.is_immutable(value) or value is torch.default_generator:  # The recorder sees to it.
        return Access.SHARE
    if is_a(value, types.ModuleType):
        return Access.COPY
    name = contents.origin(value)
    if name == _SHARDS:
        return Access.COPY if is_a(value, Tensor) else Access.SHARE
    if is_a(value, _HIDDEN_TYPES) or (_is_in(name, _HIDDEN) and not _is_in(name, _COPIED)):
        return Access.HIDE
    if is_a(value, (type, types.FunctionType)) or _is_native_code(value, name):
        return _access_to_code(value, name)
    if type(value) is contents.MEMOISED:
        return access(vars(value)["__wrapped__"])
    if _is_in(name, _SHARED_OBJECTS) and not is_a(value, (nn.Module, Tensor)):
        return Access.SHARE
    if is_a(value, (ctypes.CDLL, nn.UninitializedParameter, nn.UninitializedBuffer)):
        return Access.SHARE
    return Access.COPY if contents.is_inspectable(value) and _is_small(value) else Access.HIDE


def stand_in(hidden: Any, tripwire: Any) -> Any:
    """A message with nothing of the rows in it is harmless: the real call will log the same."""

    def say(*args: Any, **kwargs: Any) -> None:
        if not all(is_a(each, (*contents.CONSTANTS, type)) for each in (*args, *kwargs.values())):
            tripwire()

    if is_a(hidden, logging.Logger):
        rest = {"__getattr__": tripwire, "__setattr__": tripwire}
        return type("Logger", (), rest | dict.fromkeys(_LOGGING, staticmethod(say)))()
    return say if hidden is warnings.warn else tripwire


class Inert:
    """Stands for what is hidden from a module that the user vouches for. It takes anything."""

    def _take(self, *_: Any, **__: Any) -> "Inert":
        return self

    __call__ = __getattr__ = __enter__ = _take

    def __exit__(self, *_: object) -> None:
        pass


@cache
def is_trusted(module_name: str) -> bool:
    return _is_in(module_name, _TRUSTED) and not _is_in(module_name, _COPIED)


def _access_to_code(code: Any, name: str) -> Access:
    if is_trusted(name):
        if is_a(code, type):
            return Access.SHARE
        title = getattr(code, "__name__", "").lstrip("_")
        is_hidden = title.startswith(_HIDDEN_VERBS) and title != "set_device"
        is_hidden |= any(code is each for each in (*_HIDDEN_BUILTINS, globals))
        return Access.HIDE if is_hidden else Access.SHARE
    if contents.is_inspectable(code):
        return Access.COPY
    # C from the standard library reads clocks and writes files. Any other is taken for a kernel.
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return Access.HIDE if is_standard else Access.SHARE


def _is_native_code(value: Any, name: str) -> bool:
    is_numpy_function = name == "numpy" and callable(value)
    return is_numpy_function or contents.is_native_function(value)


def _is_small(value: Any) -> bool:
    if is_a(value, np.ndarray):
        return contents.size(value) <= _LARGEST_ARRAY
    if contents.size(value) <= _LONGEST_CONTAINER:
        return True
    return is_a(value, dict) and is_a(next(iter(dict.values(value))), (nn.Module, nn.Parameter))


@cache
def _is_in(module_name: str, packages: str) -> bool:
    """The half of a standard module that is in C has its name after an underscore."""
    return f"{module_name.lstrip('_')}.".startswith(tuple(f"{each}." for each in packages.split()))
