"""The objects with a training state that a script's variables hold, by their names there."""

import functools
import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, Sampler

from shoal.checkpoint.script.loops import callers
from shoal.state import contents
from shoal.state.contents import is_a

_MOST_PARTS, _MOST_ITEMS, _DEEPEST = 4096, 64, 3
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w+)")
_CONTAINERS = (dict, list, tuple)
_NOT_ENTERED = (
    *contents.CONSTANTS,
    *(type, types.ModuleType, types.FunctionType, Tensor, Dataset, Sampler),
)


def calling_frame() -> types.FrameType:
    """That of the script's code, which has called into Shoal or torch."""
    frame = sys._getframe()
    while _is_a_librarys(frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def find(frame: types.FrameType, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """What the code around `frame` can reach, nearest first. What is wanted is not looked into."""
    found: dict[str, Any] = {}
    pending, seen = deque((name, value, 0) for name, value in _variables(frame)), set[int]()
    while pending and len(seen) < _MOST_PARTS:
        name, value, depth = pending.popleft()
        if id(value) in seen or is_a(value, (*contents.CONSTANTS, type, types.ModuleType)):
            continue
        seen.add(id(value))
        if is_wanted(value):
            names = (name + "_" * count for count in itertools.count())
            found[next(each for each in names if each not in found)] = value
        elif depth < _DEEPEST:
            pending += ((f"{name}.{key}", part, depth + 1) for key, part in parts(value))
    return found


def is_none(frame: types.FrameType, name: str) -> bool:
    return next((value is None for own, value in _variables(frame) if own == name), False)


def imported_files(frame: types.FrameType) -> list[str]:
    """The user's other files, from which the code's globals have a function, class or module."""
    kinds = types.FunctionType, type, types.ModuleType
    names = {contents.origin(each) for each in [*frame.f_globals.values()] if is_a(each, kinds)}
    modules = [sys.modules.get(name) for name in sorted(names) if not _is_library(name)]
    files = [str(contents.namespace(each).get("__file__")) for each in modules]
    own = frame.f_code.co_filename
    return [f for f in files if f.endswith(".py") and f != own and not _INSTALLED.search(f)]


def _variables(frame: types.FrameType) -> Iterator[tuple[str, Any]]:
    """Those of the calls that lead here from the script's start, or from a library that runs it."""
    frames = itertools.takewhile(lambda each: not _is_a_librarys(each), callers(frame))
    # The script itself may be installed, but a test runner or a parser of arguments is not it.
    own = [each for each in frames if _installed_package(each) in ("", _installed_package(frame))]
    for scope in [*(each.f_locals for each in own), *(each.f_globals for each in own)]:
        # A notebook keeps its earlier results under such names.
        yield from ((name, value) for name, value in [*scope.items()] if name[0] != "_")


def _installed_package(frame: types.FrameType) -> str:
    is_main = frame.f_globals.get("__name__") == "__main__"
    match = None if is_main else _INSTALLED.search(frame.f_code.co_filename)
    return match[1] if match else ""


def _is_a_librarys(frame: types.FrameType) -> bool:
    return _is_library(str(frame.f_globals.get("__name__")))


@functools.cache
def _is_library(module: str) -> bool:
    """Whether it is Python's, torch's or Shoal's own. None of those holds a script's state."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("shoal", "torch")


def is_entered(container: Any) -> bool:
    """Whether it may hold objects with a state, as against rows, their indices or file names."""
    items = [part for _, part in parts(container)]
    return not all(is_a(each, contents.CONSTANTS) for each in items)


def parts(value: Any) -> list[tuple[Any, Any]]:
    if is_a(value, _CONTAINERS):
        items = contents.items(value) if contents.size(value) <= _MOST_ITEMS else []
        return [(key, part) for key, part in items if type(key) in (str, int)]
    is_closed = _is_library(contents.origin(value)) and type(value) is not types.SimpleNamespace
    if is_closed or is_a(value, _NOT_ENTERED):
        return []
    return [*contents.attributes(value).items(), *contents.fields(value).items()]
