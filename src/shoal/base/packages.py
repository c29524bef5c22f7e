"""Telling a library's code from the user's."""

import os
import sys
from functools import cache
from importlib import metadata


@cache
def is_library(package: str) -> bool:
    """Whether an installed distribution lists it. One that is installed as editable does not."""
    if package in sys.stdlib_module_names or package in ("torch", "numpy", "shoal"):
        return True
    if package in ("__main__", "__mp_main__"):
        return False
    # A folder of the user's may have the name of an installed package, such as `datasets`.
    module = sys.modules.get(package)
    found = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
    beside = metadata.distributions(path=[os.path.dirname(each) for each in found])
    records = ("\n" + (each.read_text("RECORD") or "") for each in beside)
    return any(f"\n{package}/" in files or f"\n{package}.py," in files for files in records)
