"""Starting the template while `shoal run` itself is still importing torch.

`shoal/__init__.py` imports this first, since no code of ours runs sooner under `python -m shoal`.
In any other program it does nothing. The options have not been parsed yet, so the number of
processes is a guess, and a template that turns out to have the wrong variables is replaced.
"""

import argparse
import atexit
import os
import sys
from contextlib import suppress

from shoal.launcher.template import CAN_FORK, Template, import_variables

_started: list[Template] = []


def take(variables: dict[str, str]) -> Template | None:
    """The template that was started early, if there is one and it has these variables."""
    template = _started.pop() if _started else None
    if template is not None and template.variables != variables:
        template.close()
        return None
    return template


def guess_processes(words: list[str]) -> int | None:
    """How many `shoal run WORDS...` starts on this host. None where that takes more to tell."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-n", "--replicas", type=int, default=1)
    parser.add_argument("--ps", type=int, default=0)
    for option in ("--max-lost", "--max-restarts", "--grace", "--timeout", "--port"):
        parser.add_argument(option)
    parser.add_argument("-m", "--module", "--all-output", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    with suppress(argparse.ArgumentError):
        options, others = parser.parse_known_args(words)
        if options.command and not others and options.replicas + options.ps > 0:
            return int(options.replicas + options.ps)
    return None


def _is_shoal_run() -> bool:
    if sys.argv[1:2] != ["run"] or len(sys.orig_argv) < len(sys.argv):
        return False
    return os.path.basename(sys.orig_argv[-len(sys.argv)]) in ("shoal", "_shoal_command")


if CAN_FORK and _is_shoal_run() and (processes := guess_processes(sys.argv[2:])):
    _started.append(Template(import_variables(processes), sys.argv[2:]))
    atexit.register(_started[0].close)
