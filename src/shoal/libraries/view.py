"""Hiding the launcher's variables and torch's default process group, from libraries alone.

The answer depends on who asks. The script and torch are told the truth, so the script's own
`init_process_group`, its collectives and its `log-{RANK}.txt` all keep working. But a group that
Accelerate has opened would not exist in one process, so it is hidden from the script too.
"""

import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist

from shoal.base.packages import is_library

_PLACE_IN_JOB = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|SLURM_(PROCID|LOCALID|NTASKS)"
    r"|(OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI)_(LOCAL_)?(RANK|SIZE)"
)
# These start or join processes themselves. Shown none, Lightning would start a job in each replica.
_LAUNCHERS = {"torch", "shoal", "lightning", "lightning_fabric", "pytorch_lightning", "ray"}
# These are libraries even if they are installed as editable, as a user's own project is.
_KNOWN = {"accelerate", "sentence_transformers", "torchmetrics", "transformers", "trl"}
_OPENS_A_GROUP = re.compile(b"init_process_group|init_device_mesh")

_accelerates_groups: list[Any] = []
_scripts: list[set[str]] = []  # For each block that hides the job, the packages that run it.
# A library that finds no `RANK` may set it to 0. It must read that back, and the script must not.
_set_by_libraries: dict[str, str] = {}
# `is_initialized` reads `WORLD` of this class. To replace the function would miss a library that
# has imported it by name, and `torch.compile` would no longer know it.
_Groups: Any = type(dist.GroupMember)
_real_world = _Groups.WORLD
_IS_INITIALIZED = dist.is_initialized.__code__


@contextmanager
def hiding_the_job() -> Iterator[None]:
    """In this block, installed packages see no job.

    Those of the caller and of `__main__` count as the script, even if they are installed.
    """
    script = {_caller(beyond="shoal"), _package_of(vars(sys.modules["__main__"]))} - _KNOWN
    if not _scripts:
        os.environ.__class__, _Groups.WORLD = _Environment, _real_world.getter(_world)
    _scripts.append(script)
    if "accelerate" in sys.modules and dist.is_initialized() and not _may_open_a_group(script):
        _accelerates_groups.append(dist.group.WORLD)
    try:
        if ignite := sys.modules.get("ignite.distributed"):
            ignite.sync()  # It remembers any process group that it found before now.
        yield
    finally:
        _scripts.remove(script)
        if not _scripts:
            os.environ.__class__, _Groups.WORLD = _RealEnvironment, _real_world
            _set_by_libraries.clear()
            _accelerates_groups.clear()


def _may_open_a_group(script: set[str]) -> bool:
    """Whether the script's source names a function that does. A notebook's cannot be read."""
    for name, module in [*sys.modules.items()]:
        package = name.partition(".")[0]
        if package in _KNOWN | _LAUNCHERS or package in sys.stdlib_module_names:
            continue
        path = str(inspect.getattr_static(module, "__file__", ""))  # A module may be lazy.
        # `is_library` is too slow to ask of every package.
        if path.endswith(".py") and (package in script or "-packages" not in path):
            with suppress(OSError), open(path, "rb") as source:
                if _OPENS_A_GROUP.search(source.read()):
                    return True
    return not hasattr(sys.modules["__main__"], "__file__")


def _world(kind: type) -> Any:
    group = _real_world.fget(kind)
    if group is None or sys._getframe(1).f_code is not _IS_INITIALIZED:
        return group
    # The compiler asks in the name of a model's code, which may be a library's. Collectives that
    # it compiles ask for themselves.
    is_collective = sys._getframe(2).f_globals.get("__package__") == dist.__name__
    is_compiler = torch.compiler.is_compiling() and not is_collective
    is_unasked_for = group in _accelerates_groups and _caller() not in _LAUNCHERS
    return None if is_compiler or is_unasked_for or _is_asked_by_a_library() else group


_RealEnvironment: Any = type(os.environ)


class _Environment(_RealEnvironment):  # type: ignore[misc]
    """`get`, `in`, `copy`, `setdefault` and `os.getenv` all come down to these methods."""

    def __getitem__(self, name: str) -> Any:
        return _set_by_libraries[name] if _is_hidden(name) else super().__getitem__(name)

    def __setitem__(self, name: str, value: str) -> None:
        if _is_hidden(name):
            _set_by_libraries[name] = value
        else:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if _is_hidden(name):
            del _set_by_libraries[name]
        else:
            super().__delitem__(name)

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys([*super().__iter__(), *_set_by_libraries])
        return (name for name in names if name in self)


def _is_hidden(name: object) -> bool:
    return bool(_PLACE_IN_JOB.fullmatch(str(name))) and _is_asked_by_a_library()


def _is_asked_by_a_library() -> bool:
    package = _caller()
    if not _scripts or package in _LAUNCHERS or package in _scripts[-1]:
        return False
    return package in _KNOWN or is_library(package)


def _caller(beyond: str = "") -> str:
    """The package of the innermost code that is neither this module's nor Python's own."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    modules = (frame.f_globals for frame in frames if frame.f_code is not _IS_INITIALIZED)
    packages = (_package_of(module) for module in modules if module is not globals())
    others = (each for each in packages if each != beyond and each not in sys.stdlib_module_names)
    return next(others, "__main__")


def _package_of(module: dict[str, Any]) -> str:
    return str(module.get("__package__") or module.get("__name__")).partition(".")[0]
