"""How much of a dataset or a `collate_fn` is copied to try it, or watched while it runs.

The user's own code and objects are, and so are a library's datasets and transforms. A library's
other objects are *handles*, such as files, locks and data frames: they are shared, and taken to
keep no state. Large tables are neither copied nor watched, but a copy cannot write to them.
"""

import array
import copy
import ctypes
import enum
import io
import itertools
import mmap
import operator
import re
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self, final

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest

from shoal import compat
from shoal.base.packages import is_library
from shoal.state import contents
from shoal.state.contents import MOST_SETTINGS, Access, globals_used, is_a, named_parts
from shoal.state.sandbox import Sandbox
from shoal.state.streams import GENERATORS, Streams, state_of
from shoal.state.tripwire import Tripped
from shoal.state.watch import Watch
from shoal.tensors.digests import digest

FILES = (io.IOBase, mmap.mmap)

_BUFFERS = (io.BytesIO, io.StringIO)
_MOST_BYTES = 1 << 16
_TABLES = (list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict, Counter)
# The Python modules of objects that only hold others, and of those that hand them out.
_HOLDERS = {
    *("builtins", "collections", "functools", "types", "argparse", "weakref", "_thread"),
    *("_contextvars", "multiprocessing.sharedctypes"),
}
_QUEUES = {"queue", "_queue", "multiprocessing.queues", "multiprocessing.managers"}
_IN_PLACE = re.compile(
    r"(?!(un)?squeeze_|requires_grad_)[a-z]\w*_|__(setitem|i(?!n|ter)[a-z]+)__"  # `add_`, `__ior__`
)


def is_from_library(value: Any) -> bool:
    return is_library(contents.origin(value).partition(".")[0])


def access(value: Any) -> Access:
    """What is hidden changes by being used, in a way that cannot be seen or undone."""
    if contents.is_immutable(value):
        return Access.SHARE
    if is_a(value, FILES):
        with suppress(ValueError, AttributeError):  # It is closed, or is mapped memory.
            if type(value) not in _BUFFERS and (value.writable() or not value.seekable()):
                return Access.HIDE
        return Access.SHARE
    if contents.is_inspectable(value) and _is_copied(value):
        return Access.COPY
    is_queue = contents.origin(value) in _QUEUES and not callable(value)
    return Access.HIDE if is_queue or is_a(value, Iterator) else Access.SHARE


def _is_copied(value: Any) -> bool:
    kind = type(value)
    if is_a(value, (Tensor, np.ndarray)):
        is_dense = kind in (Tensor, nn.Parameter) and value.is_cpu and _address(value)
        return bool(is_dense or kind is np.ndarray) and value.nbytes <= _MOST_BYTES
    if kind in _TABLES:
        return contents.size(value) <= MOST_SETTINGS
    if kind is contents.MEMOISED or is_a(value, enum.EnumType):
        return False
    if is_a(value, (type, types.ModuleType, types.FunctionType)):
        return not is_from_library(value)
    if not is_from_library(value):
        return True
    return callable(value) or is_a(value, Dataset) or contents.origin(value) in _HOLDERS


@final
class Changes:
    """Notices that a dataset has changed, cheaply enough to ask at every batch."""

    def __init__(self, dataset: Any) -> None:
        functions = [part for _, part in named_parts(dataset) if type(part) is types.FunctionType]
        own = itertools.filterfalse(is_from_library, functions)
        variables = [(each.__globals__, name) for each in own for name in globals_used(each)]
        self._watch = Watch(access, [dataset], variables)
        self._find_tensors()

    def take(self) -> bool:
        """Whether there was any since the last call."""
        if self._watch.refresh() or self._versions != [*map(compat.version, self._tensors)]:
            self._find_tensors()
            return True
        return False

    def _find_tensors(self) -> None:
        seen = self._watch.seen
        self._tensors = [each for each in seen if is_a(each, Tensor) and not each.is_inference()]
        self._versions = [*map(compat.version, self._tensors)]


@final
class Copy:
    """`value` is a copy of `original`. A `with` block puts back the streams and files they share.

    One that is not `strict` shares the user's classes, so that its results can be handed to the
    user. It also shares what a strict one raises `Tripped` for.
    """

    def __init__(self, original: Any, strict: bool) -> None:
        self.streams = Streams.of(original)
        self.sandbox = Sandbox(self._access, self._copy_tensor)
        self.files: list[tuple[Any, int]] = []  # Each with its position at the start.
        self.guard = _Guard()
        self._is_strict = strict
        self._checks: list[tuple[Any, Callable[[], bool]]] = []  # Whether a copy is as it was.
        self._random_state = self.streams.get_state()
        self.value = self.sandbox.copy(original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.streams.set_state(self._random_state)
        for file, position in self.files:
            with suppress(ValueError):  # It has been closed.
                file.seek(position)

    def overwritten(self) -> Any:
        """A tensor, table or generator whose copy has changed, which the sandbox cannot see."""
        for original, is_same in self._checks:
            with suppress(Exception):  # An array that took an item's place has no truth value.
                if is_same():
                    continue
            return original
        return None

    def _access(self, value: Any) -> Access:
        found = access(value)
        if found is Access.HIDE or is_a(value, type):
            return found if self._is_strict else Access.SHARE
        # When a copy is collected, it must not close the handles that it shares.
        if type(value) is types.FunctionType and value.__name__ == "__del__":
            self.sandbox.put(value, lambda _: None)
        elif found is Access.COPY:
            finaliser = getattr(type(value), "__del__", None)
            if finaliser is None or (self._is_strict and not is_from_library(finaliser)):
                return found
        elif (twin := self._stand_in(value)) is not value:
            self.sandbox.put(value, twin)
        return Access.SHARE

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        twin = tensor.detach().clone()
        if type(tensor) is nn.Parameter:
            twin = nn.Parameter(twin, tensor.requires_grad)
        return self._checked(tensor, twin, digest)  # type: ignore[no-any-return]

    def _checked(self, value: Any, twin: Any, describe: Callable[[Any], Any]) -> Any:
        before = describe(twin)
        self._checks.append((value, lambda: describe(twin) == before))
        return twin

    def _stand_in(self, value: Any) -> Any:
        """What takes the place of a thing that the sandbox does not copy."""
        kind = type(value)
        if kind in _TABLES:
            twin = _lazy_table(value, self.sandbox.copy)
            self._checks.append((value, partial(operator.eq, twin, value)))
            return twin
        if kind in GENERATORS and not self.streams.has(value):
            return self._checked(value, copy.deepcopy(value), state_of)
        if is_a(value, (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)):
            return self._checked(value, kind.from_buffer_copy(value), bytes)
        if kind in (bytearray, array.array):
            return self._checked(value, copy.copy(value), xxh3_64_intdigest)
        if kind is contents.MEMOISED and not is_from_library(value.__wrapped__):
            return cache(
                lambda *args, **named: self.sandbox.copy(value.__wrapped__)(*args, **named)
            )
        if is_a(value, (Tensor, np.ndarray)) and self._is_strict:
            return self.guard.protect(value)
        if is_a(value, FILES):
            with suppress(OSError, ValueError):
                value = copy.copy(value) if kind in _BUFFERS else value
                self.files.append((value, value.tell()))
        return value


def _lazy_table(table: Any, copy_item: Callable[[Any], Any]) -> Any:
    """A shallow copy, whose items are copied as they are looked up."""
    kind = type(table)

    def copying(look_up: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: copy_item(look_up(*args))

    names = [name for name in ("__getitem__", "get") if hasattr(kind, name)]
    lazy = type(kind.__name__, (kind,), {name: copying(getattr(kind, name)) for name in names})
    if kind is defaultdict:
        return lazy(table.default_factory, table)
    return lazy(table, table.maxlen) if kind is deque else lazy(table)


class _Guard(TorchFunctionMode):
    """While it is entered, a write to a protected tensor or array raises before it happens."""

    def __init__(self) -> None:
        self._spans: list[range] = []

    def protect(self, table: Any) -> Any:
        if start := _address(table):
            is_tensor = isinstance(table, Tensor)
            size = table.untyped_storage().nbytes() if is_tensor else table.nbytes
            self._spans.append(range(start, start + size))
        return table if isinstance(table, Tensor) else _read_only(table)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        writes = _IN_PLACE.fullmatch(getattr(func, "__name__", "")) or kwargs.get("inplace")
        if self._is_protected(args[0] if writes and args else kwargs.get("out")):
            raise Tripped("a large tensor")
        result = func(*args, **kwargs)
        is_exported = type(result) is np.ndarray and self._is_protected(result)
        return _read_only(result) if is_exported else result

    def _is_protected(self, value: Any) -> bool:
        address = _address(value)
        return any(address in span for span in self._spans)


def _address(value: Any) -> int:
    """Where an array's or a dense tensor's memory begins; 0 for anything else."""
    if type(value) in (Tensor, nn.Parameter):
        with suppress(RuntimeError):
            return int(value.untyped_storage().data_ptr())
    return int(value.ctypes.data) if isinstance(value, np.ndarray) else 0


def _read_only(values: Any) -> Any:
    view = values.view()
    view.flags.writeable = False
    return view
