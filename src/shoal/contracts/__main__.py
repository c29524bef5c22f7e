"""`python -m shoal.contracts [NAME...]` prints a line for each contract, or for those named."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from unittest import SkipTest

from shoal.contracts import BROKEN, HOLDS, SKIPPED, of_libraries
from shoal.contracts.of_torch import autograd, dispatcher, distributed, imports, memory, modules

# Autograd's first contract needs a process that has not yet run a backward.
_FAMILIES = imports, autograd, memory, dispatcher, modules, distributed, of_libraries


def _outcome(contract: Callable[[], None]) -> str:
    try:
        contract()
    except SkipTest as skip:
        return f"{SKIPPED}: {skip}"
    except Exception as error:
        reason = " ".join(str(error).split()) or traceback.extract_tb(error.__traceback__)[-1].line
        return f"{BROKEN}: {type(error).__name__}: {reason}"
    return HOLDS


def main(*names: str) -> None:
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print too, some of them from C++.
    for module in _FAMILIES:
        for name, value in list(vars(module).items()):
            is_own = inspect.isfunction(value) and value.__module__ == module.__name__
            if is_own and not name.startswith("_") and (name in names or not names):
                print(name, end="\t", file=report, flush=True)
                print(_outcome(value), file=report, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
