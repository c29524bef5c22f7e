"""The entry point of the `shoal` command.

It is outside the package, so that it runs before torch is imported, which takes seconds. For
`shoal run` it starts the template first, so that the two import torch at the same time.
"""

import argparse
import gc
import sys
from contextlib import suppress
from importlib.util import find_spec, module_from_spec
from typing import Any


def main() -> None:
    gc.disable()  # Collecting during the imports finds next to nothing, and delays every job.
    # These are the two halves of `import shoal`. Between them its modules load without torch.
    spec: Any = find_spec("shoal")
    package = sys.modules["shoal"] = module_from_spec(spec)
    if sys.argv[1:2] == ["run"] and (guess := guess_job(sys.argv[2:])):
        from shoal.launcher.workers.template import start_early

        start_early(*guess)
    spec.loader.exec_module(package)
    from shoal import cli

    gc.freeze()
    gc.enable()
    cli.main()


def guess_job(words: list[str]) -> tuple[list[str], int] | None:
    """What `shoal run WORDS...` runs, and in how many processes here; None if that is not plain."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-n", "--replicas", type=int, default=1)
    parser.add_argument("--ps", type=int, default=0)
    for option in ("--max-lost", "--max-restarts", "--grace", "--timeout", "--port"):
        parser.add_argument(option)
    parser.add_argument("--all-output", action="store_true")
    parser.add_argument("-m", "--module", action="store_const", const=["-m"], default=[])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    with suppress(argparse.ArgumentError):
        options, others = parser.parse_known_args(words)
        if options.command and not others and options.replicas + options.ps > 0:
            return options.module + options.command, options.replicas + options.ps
    return None


if __name__ == "__main__":
    main()
