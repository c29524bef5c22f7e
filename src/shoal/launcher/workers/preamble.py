"""Reading from a script's source whether its workers may be forked from the template.

Libraries read variables and make loggers as they load. So a process that already has torch suits
only a script that does nothing before it imports torch. A script's *preamble* is as much of its
start as plainly does nothing: imports, docstrings and constants. Whatever else comes ends it.
"""

import ast
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

AHEAD = ("torch", "shoal")  # What the template can import for a script.
# They change nothing for each other, in whichever order they load.
_HARMLESS = {*AHEAD, "numpy", "tqdm", "typing_extensions", "yaml", *sys.stdlib_module_names}


class Preamble(NamedTuple):
    folders: list[str]  # Where the script looks for modules first.
    modules: list[str]  # Those of torch and Shoal that it imports. With neither, it is not forked.


def read_preamble(command: Sequence[str]) -> Preamble:
    """That of a script or `-m module`, with those of the modules that it imports. Runs nothing."""
    is_module = command[0] == "-m"
    folder = os.getcwd() if is_module else str(Path(command[0]).resolve().parent)
    seen: set[str] = set()

    def read(path: str, package: str | None) -> None:
        if not os.path.isfile(path):  # Reading a pipe would use up what it holds.
            raise FileNotFoundError(path)
        for statement in ast.parse(Path(path).read_bytes()).body:
            for name in _imported_by(statement, package):
                follow(name)

    def follow(name: str) -> None:
        """Read each package on the way to `name`, whose last part may be no module."""
        top, *parts = name.split(".")
        spec = PathFinder.find_spec(top, [folder])
        if top in _HARMLESS and not (spec and spec.origin):
            return seen.add(top)
        if not (spec := spec or find_spec(top)):
            raise ModuleNotFoundError(top)
        while spec:
            if spec.origin and spec.name not in seen:
                seen.add(spec.name)
                read(spec.origin, spec.parent)  # Compiled code does not parse.
            inside = list(spec.submodule_search_locations or ()) if parts else []
            if inside and parts == ["*"]:
                raise ValueError("That imports whichever modules the package lists.")
            spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", inside) if inside else None

    # Whatever cannot be read ends the preamble too. Workers show the parser's warnings themselves.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        follow(f"{command[1]}.__main__") if is_module else read(command[0], None)
    return Preamble([folder], [name for name in AHEAD if name in seen])


def _imported_by(statement: ast.stmt, package: str | None) -> list[str]:
    """Raises `ValueError` for a statement that may do more than import."""
    match statement:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            parent = resolve_name("." * level + (module or ""), package)
            return [f"{parent}.{alias.name}" for alias in names]
        case ast.Expr(value) | ast.Assign([ast.Name()], value):
            ast.literal_eval(value)
            return []
    raise ValueError("The preamble ends here.")
