"""Repairs for errors that a script meets only as a worker. `worker.py` loads this by its path."""

import os
import re
import sys
import traceback
from types import BuiltinFunctionType

_CHANGES_A_PATH = re.compile(r"\b(remove|unlink|rmtree|rmdir|rename|replace|move)\(")

_NO_INPUT = (
    "Workers have no standard input, so `input()` cannot be answered. Pass the value as an "
    "argument or an environment variable, or run the script with plain `python`."
)
_OWN_DDP = (
    "The script has its own DDP code, which the launcher's RANK and WORLD_SIZE switch on, and "
    "which may be the cause. Shoal takes its place, so turn that code off or remove it: "
    "`init_process_group`, `DistributedDataParallel`, and seeds that go by the rank."
)
_SHARED_PATH = (
    "Every replica runs this line, so another may have made or removed the path first: Shoal "
    "makes such a change once only from the first `distribute` on. Call `shoal.distribute` before "
    "this line, or let it be repeated, as `exist_ok=True` and `missing_ok=True` do."
)
_ANOTHERS_GPU = (
    'Each replica has a GPU of its own, and a tensor here is on another\'s. Write "cuda" with no '
    "number. In a thread that the script has started, that means GPU 0, so there write "
    "`shoal.get_strategy().device`."
)


def hint_for(error: Exception, processes: int) -> str:
    """The likely cause and its repair, or ""."""
    if isinstance(error, EOFError) and error.args == ("EOF when reading a line",):
        return _NO_INPUT
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A script may import Shoal only further down, beside its call of `distribute`.
    if "shoal" not in sys.modules and not any("shoal" in code.co_names for code in codes):
        return ""
    if processes > 1 and _may_have_lost_a_race(error):
        return _SHARED_PATH
    if processes > 1 and "same device" in str(error) and len(_gpus_named_by(error)) > 1:
        return _ANOTHERS_GPU
    if any(code.co_name == "init_process_group" for code in codes) or _has_only_its_own_group():
        return _OWN_DDP
    return ""


def _gpus_named_by(error: Exception) -> set[str]:
    return set(re.findall(r"cuda:\d+", str(error)))


def _may_have_lost_a_race(error: Exception) -> bool:
    if not isinstance(os.mkdir, BuiltinFunctionType):  # Shoal has begun to watch files.
        return False
    if isinstance(error, FileNotFoundError):  # From reading, it means just what it says.
        lines = (frame.line or "" for frame in traceback.extract_tb(error.__traceback__))
        return any(map(_CHANGES_A_PATH.search, lines))
    return isinstance(error, FileExistsError)


def _has_only_its_own_group() -> bool:
    """What follows `init_process_group` may fail too, as `torch.cuda.set_device` does on a CPU."""
    dist, launched = map(sys.modules.get, ["torch.distributed", "shoal.cluster.launched"])
    if not (dist and dist.is_available() and dist.is_initialized()):
        return False
    return "shoal" not in dist.get_backend() and not (launched and launched.has_strategy.is_set())
