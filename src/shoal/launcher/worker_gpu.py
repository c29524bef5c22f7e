"""Making "cuda" mean a worker's own GPU, in a script that uses it before it imports Shoal.

From that import on, `strategies/devices.py` does the same under any launcher. Like `worker.py`,
this imports neither Shoal nor torch.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any


def install() -> None:
    if devices := sys.modules.get("shoal.strategies.devices"):
        devices.prefer_own_gpu()  # The template imported it, outside of any job.
    elif "torch.cuda" in sys.modules:  # The worker is a fork of the template.
        _when_it_starts(sys.modules["torch.cuda"])
    else:
        sys.meta_path.insert(0, _ImportWatch())


def _when_it_starts(cuda: Any) -> None:
    def choose() -> None:
        if "shoal" not in sys.modules and (local_rank := os.environ.get("LOCAL_RANK")):
            cuda.set_device(int(local_rank) % cuda.device_count())

    if hasattr(cuda, "_lazy_call"):
        cuda._lazy_call(choose)


class _ImportWatch:
    """An import hook that acts once, as soon as `torch.cuda` has loaded."""

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name != "torch.cuda":
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_choose(module: Any) -> None:
            execute(module)
            _when_it_starts(module)

        spec.loader.exec_module = execute_and_choose
        return spec  # type: ignore[no-any-return]
