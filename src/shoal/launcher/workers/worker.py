"""What each launched process runs: the user's script, with a failure left in the mailbox.

The launcher can then report one traceback instead of many. This file and the ones that it loads
are run by their paths, and import neither Shoal nor torch. So the script starts as it would under
plain `python`.

Usage: worker.py SEAT (SCRIPT | -m MODULE) [ARGUMENT ...]    SEAT is its place in the mailbox.
       worker.py --template DESCRIPTOR [TITLE ...]
"""

import gc
import os
import runpy
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

# The template imports these for later workers, once all have done so with nothing changed.
LATER_MODULES = ("shoal", "torch._dynamo")

_PACKAGE = Path(__file__).parents[2]
_START_UP_SECONDS = 5.0
_LONGEST_REPORT = 5000  # Characters that fit in a note of the mailbox, however they are escaped.


def main() -> None:
    words = sys.argv[1:]
    if words[0] == "--template":
        words = load("worker_template").serve(int(words[1]))  # It returns in each forked worker.
    seat, target, *arguments = words
    pid, processes = os.getpid(), int(os.environ.get("WORLD_SIZE", 1))
    mailbox = load("mailbox", _PACKAGE / "cluster").Mailbox.of_launcher()
    tell = partial(mailbox.write, seat=int(seat))
    postpone_full_collections()
    watch_import("pdb", after=load("worker_debugger").Debugger().adapt)
    watch_import("torch.cuda", after=load("worker_gpu").prefer_own_gpu)
    report_plain_imports(tell)
    try:
        run_in_job(target, arguments, processes if os.environ.get("SHOAL_RUN") else 1)
    # As after any uncaught error, `sys.last_value` tells exit handlers not to wait for the others.
    except KeyboardInterrupt as interruption:
        sys.last_value = interruption
        sys.exit(130)
    except SystemExit as request:
        if request.code not in (None, 0):
            sys.last_value = request
        raise
    except Exception as error:
        if os.getpid() != pid:
            raise
        sys.last_value = error
        if hint := load("worker_hints").hint_for(error, processes):
            error.add_note(hint)
        text, failure = describe(error), (time.time(), type(error).__name__)
        if not tell("failure", (*failure, text)):
            print(text, file=sys.stderr)
            tell("failure", (*failure, f"...{text[-_LONGEST_REPORT:]}"))
        sys.exit(1)


def run_in_job(target: str, arguments: list[str], processes: int) -> None:
    """Under `shoal run`, a script that has ended well may still have trained all by itself."""
    pid = os.getpid()
    try:
        run_as_main(target, arguments)
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    if processes > 1 and "torch.autograd" in sys.modules and os.getpid() == pid:
        import_module("shoal.cluster.launched").require_joined(processes)


def run_as_main(target: str, arguments: list[str]) -> None:
    """Do what `python target arguments...` does, where `target` is a script or "-m"."""
    # Unlike runpy's, this module is still `__main__` for exit handlers and threads that run on.
    sys.modules["__shoal_worker__"] = sys.modules["__main__"]
    script = sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # An alias that `multiprocessing` makes when it is imported.
        sys.modules["__mp_main__"] = script
    if target == "-m":
        sys.argv = arguments
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]
    else:
        sys.argv = [target, *arguments]
        sys.path.insert(0, str(Path(target).resolve().parent))
        script.__file__ = os.path.abspath(target)
        exec(compile(Path(target).read_bytes(), script.__file__, "exec"), vars(script))


def load(name: str, folder: Path = Path(__file__).parent) -> ModuleType:
    """One of Shoal's modules. Importing it by name would import all of Shoal."""
    spec: Any = spec_from_file_location(f"shoal_{name}", folder / f"{name}.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def watch_import(
    name: str, before: Callable[[str], object] = id, after: Callable[[Any], object] = id
) -> None:
    """Call `before(name)` and `after(module)` as it loads; or only `after`, if it already has."""

    def find_spec(wanted: str, path: Any, target: object = None) -> Any:
        finders = sys.meta_path[sys.meta_path.index(hook) + 1 :] if wanted == name else []
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in finders)), None)
        if spec and spec.loader:
            spec.loader.exec_module = partial(execute, spec.loader.exec_module)
        return spec

    def execute(usual: Callable[[ModuleType], None], module: ModuleType) -> None:
        before(name)
        usual(module)
        after(module)

    hook: Any = SimpleNamespace(find_spec=find_spec)
    if name in sys.modules:
        after(sys.modules[name])
    else:
        sys.meta_path.insert(0, hook)


def report_plain_imports(tell: Callable[[str, object], bool]) -> None:
    """Tell of each of `LATER_MODULES` that loads as it would in the template."""
    variables, plain = dict(os.environ), []

    def note(name: str) -> None:
        # `logging.config` switches off the loggers of modules that are already loaded.
        if os.environ == variables and "logging.config" not in sys.modules:
            plain.append(name)
            tell("imports", plain)

    for name in LATER_MODULES:
        watch_import(name, before=note)


def postpone_full_collections() -> None:
    """They take a fifth of torch's import time, and find next to nothing. Young ones go on."""
    usual, deadline = gc.get_threshold(), time.monotonic() + _START_UP_SECONDS
    gc.set_threshold(*usual[:2], 1 << 30)
    postponed = gc.get_threshold()

    def resume(phase: str, info: object) -> None:
        # Unless the script has chosen its own thresholds meanwhile.
        if time.monotonic() > deadline and gc.get_threshold() == postponed:
            gc.set_threshold(*usual)

    gc.callbacks.append(resume)


def describe(error: Exception) -> str:
    """The traceback, without our own frames, nor the libraries' when the message is Shoal's."""
    report = traceback.TracebackException.from_exception(error)
    package = f"{_PACKAGE}{os.sep}"
    ours = f"{package}launcher{os.sep}", f"{package}check{os.sep}", "<frozen runpy>", runpy.__file__
    frames = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    deliberate = isinstance(error, (ValueError, TypeError)) or "shoal" in type(error).__module__
    if deliberate and frames and frames[-1].filename.startswith(package):
        libraries = (package, f"{os.sep}torch{os.sep}")
        while frames and any(library in frames[-1].filename for library in libraries):
            frames.pop()
    if type(error).__name__ == "BdbQuit":
        own = [frame for frame in frames if Path(frame.filename).name not in ("bdb.py", "pdb.py")]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        return f"The debugger ended the script{place}: it was told to quit, or had no terminal."
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format())


if __name__ == "__main__":
    main()
