"""When two replicas' calls are the same call, and which calls are none of the script's."""

import os
import re
import site
import socket
import sys
import time
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from shoal.tensors.digests import digest_text

_CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
_SYSTEM = tuple(
    os.path.join(folder, "")
    for folder in ("/dev", "/proc", "/sys", "/etc", _CACHE, *site.getsitepackages())
)
# These keep caches, locks and temporary files, and expect other processes to as well.
_SELF_RELIANT = re.compile(
    r"(importlib|linecache|inspect|tempfile|filelock|triton|wandb|shoal\.checkpoint"
    r"|torch\.(hub|_inductor|_dynamo\.convert_frame|distributed\.checkpoint|utils\.cpp_extension))"
    r"(\.|$)"
)
_LOADING = re.compile(r"(datasets|shoal\.data|shoal\.whole\.loading|torch\.utils\.data)(\.|$)")
_SHOAL = os.path.join(Path(__file__).parents[2], "")  # Its workers run as `__main__`.
_GO_BETWEENS = {*sys.stdlib_module_names, "torch", "numpy", "safetensors", "psutil"}
_EVENTS = re.compile(r"(?<=\.tfevents\.)\d+\.[^/]*?\.\d+\.\d+")  # Time, host, process, counter.
UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def is_system(path: str) -> bool:
    return path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")


def is_setting(path: str) -> bool:
    """Libraries keep caches and settings in hidden folders of the user's home."""
    return path.startswith(os.path.expanduser("~/."))


class Caller(NamedTuple):
    site: int  # A digest of the lines that led here.
    is_rotating: bool = False  # Whether `logging` is rotating its files.
    is_loading: bool = False  # Each replica may load other rows, so it is left alone.


def caller() -> Caller | None:
    """Who is using a file.

    None if the call is Shoal's own, Python's as it prints a traceback, or that of a library that
    looks after itself.
    """
    frame: FrameType | None = sys._getframe()
    lines, is_rotating, asker, package = [], False, None, None
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(__package__):
            is_ours = frame.f_code.co_filename.startswith(_SHOAL)
            package = "shoal" if is_ours else module.partition(".")[0]
            asker = asker or (None if package in _GO_BETWEENS else package)
            if _LOADING.match(module):
                return Caller(0, is_loading=True)
            if asker == "shoal" or _SELF_RELIANT.match(module):
                return None
            is_rotating |= module == "logging.handlers"
            if package not in ("shoal", "torch"):  # Their paths to a hook may differ by replica.
                lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return Caller(digest_text(str(lines)), is_rotating) if package else None


def timeless(path: str) -> str:
    """The path, less any time of about now, and a host's name or process's id that follows it.

    Other numbers stay, since they may tell replicas' own files apart.
    """
    now = time.time()
    days = [time.localtime(now + hours * 3600) for hours in (-24, 0, 24)]
    forms = "%Y[-_.]?%m[-_.]?%d", "%y%m%d", "%m[-_]?%d[-_]?(?:%Y)?", "%d[-_]?%m[-_]?%Y", "%b%d"
    dates = "|".join(time.strftime(form, day) for form in forms for day in days)
    clock = r"[-_T /]\d\d[-_:.h]?\d\d(?:[-_:.m]?\d\d(?:\.\d{6})?)?"
    seconds = rf"(?:{int(now) // 10**5 - 1}|{int(now) // 10**5})\d{{5}}(?:\d{{3}}|\.\d{{3,}})?"
    process = rf"(?:[-_.](?:{re.escape(socket.gethostname())}|{os.getpid()}))*"
    stamp = rf"(?<!\d)(?:(?:{dates})(?:{clock}|\d{{6}})|{seconds}){process}(?!\d)"
    return re.sub(stamp, "*", _EVENTS.sub("*", path))
