"""Reading from Shoal's source which private names it borrows, so that no list can go stale."""

import ast
import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).parents[1]
_PRIVATE = re.compile(r"\b_(?!shoal)[A-Za-z]\w*")


def defined_in(tree: ast.AST) -> set[str]:
    """The names of its functions, classes and variables, and of what it stores in `self`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                names.add(name)
    return names


def borrowed_in(tree: ast.AST, own: set[str]) -> set[str]:
    """The private attributes, keywords and imports that it uses, other than its `own`."""
    names, inherited = [], []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                inherited.append(name)
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.alias(name=name)
                | ast.ImportFrom(module=str(name))
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ):
                names.append(name)
    return {*_PRIVATE.findall(" ".join(names))} - own | {*_PRIVATE.findall(" ".join(inherited))}


def borrowed_by(pattern: str) -> set[str]:
    """By the files below `shoal/` that match."""
    trees = [ast.parse(path.read_bytes()) for path in SOURCE.glob(pattern)]
    return {name for tree in trees for name in borrowed_in(tree, defined_in(tree))}


def require_in_source(names: Iterable[str], *patterns: str) -> None:
    """Each name must occur in the files that match, such as "torch/optim/*.py"."""
    absent = set(names)
    for package, _, pattern in (each.partition("/") for each in patterns):
        spec = find_spec(package)
        assert spec is not None, f"{package} is not installed"
        for path in Path(str(spec.origin)).parent.glob(pattern):
            absent.difference_update(_PRIVATE.findall(path.read_text("utf-8")))
    assert not absent, f"there is no longer any {', '.join(sorted(absent))}"
