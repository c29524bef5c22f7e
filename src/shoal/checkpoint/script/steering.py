"""Which of a script's variables steer its training, read from its source.

A variable *steers* if its value can reach a loss, a hyperparameter, or weights that are loaded. A
total that is only printed does not. This is a backward slice: it starts at those uses, and goes up
through the assignments that feed them. It follows calls within one file, and goes by names alone.
The name of an attribute, or of a dict's key, has a dot in front.
"""

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import final

Names = frozenset[str]

_STEERING_CALLS = {".backward", ".step", ".load_state_dict", ".clip_grad_norm_"}
_HYPERPARAMETERS = {"lr", "momentum", "betas", "weight_decay"}
_ADDING_CALLS = {".append", ".extend", ".add", ".update", ".insert"}
_NOTHING: Names = frozenset()


@final
class Steering:
    """One file's. With `follows_tests`, so does an `if` that decides what such a variable gets.

    Attributes:
        at_turn: For each loop, the variables whose values at the start of a turn steer.
        at_end: Likewise, when the loop has run out.
        targets: For each loop, those of its own variables that steer.
        attributes: Those that steer anywhere.
    """

    def __init__(self, tree: ast.Module, follows_tests: bool) -> None:
        self.at_turn: dict[ast.AST, Names] = {}
        self.at_end: dict[ast.AST, Names] = {}
        self.targets: dict[ast.AST, Names] = {}
        self.attributes = _NOTHING
        self._follows_tests = follows_tests
        self._functions = {f.name: f for f in ast.walk(tree) if isinstance(f, ast.FunctionDef)}
        self._needs: dict[str, Names] = {}  # What steers as each function is entered.
        self._used: set[str] = set()  # Every name that has steered, such as a function's.
        self._returns_steer = False
        known = None
        while known != (known := (len(self._used), {**self._needs})):
            for name, function in self._functions.items():
                self._returns_steer = not self._used.isdisjoint((name, f".{name}"))
                needs = self._before(function.body, _NOTHING)
                self._needs[name] = needs | self._needs.get(name, _NOTHING)
            self._before(tree.body, _NOTHING)

    def _before(self, block: Sequence[ast.AST], live: Names) -> Names:
        """What steers before the block, if `live` steers after it."""
        for node in reversed(block):
            if isinstance(node, ast.For | ast.While):
                live = self._before_loop(node, live)
            elif isinstance(node, ast.If):
                decides = self._follows_tests and any(self._feeds(n, live) for n in _parts(node))
                live = self._before(node.body, live) | self._before(node.orelse, live)
                live |= self._through_calls(node.test) | (_read(node.test) if decides else _NOTHING)
            elif isinstance(node, ast.With | ast.Try):
                live = self._before(node.body, live)
            elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
                live = self._before_statement(node, live)
            self._used |= live
            self.attributes |= {name for name in live if name[0] == "."}
        return live

    def _before_loop(self, loop: ast.For | ast.While, live: Names) -> Names:
        own = _stored(loop.target) if isinstance(loop, ast.For) else _NOTHING
        needs, earlier = _NOTHING, None
        while earlier != (earlier := needs):
            needs |= self._before(loop.body, live | needs - own)
        self.at_turn[loop], self.at_end[loop] = (live | needs) - own, live - own
        self.targets[loop] = needs & own
        return live | needs - own | (_read(loop.iter) if needs & own else _NOTHING)  # type: ignore[union-attr]

    def _before_statement(self, node: ast.AST, live: Names) -> Names:
        needs = self._through_calls(node)
        if isinstance(node, ast.Return):
            return needs | (_read(node) if self._returns_steer else _NOTHING)
        replaced: set[str] = set()
        for part in _parts(node):
            for target, value in _sets(part):
                needs |= _read(value) if self._steers(target, live | needs) else _NOTHING
                replaced |= set() if isinstance(part, ast.AugAssign | ast.Call) else _bound(target)
        return live - replaced | needs

    def _feeds(self, node: ast.AST, live: Names) -> bool:
        return any(self._steers(target, live) for target, _ in _sets(node))

    def _steers(self, target: ast.expr, live: Names) -> bool:
        return bool(_stored(target) & (live | self.attributes)) or _is_hyperparameter(target)

    def _through_calls(self, node: ast.AST) -> Names:
        needs: set[str] = set()
        for call in (part for part in _parts(node) if isinstance(part, ast.Call)):
            name = "".join(_stored(call.func))
            if name in _STEERING_CALLS:
                needs |= _read(call)
            if (function := self._functions.get(name.lstrip("."))) is None:
                continue
            inside = self._needs.get(function.name, _NOTHING)
            parameters, values = [each.arg for each in function.args.args], call.args
            if isinstance(call.func, ast.Attribute) and parameters[:1] == ["self"]:
                values = [call.func.value, *values]
            given = [*zip(parameters, values, strict=False)]
            given += [(each.arg or "", each.value) for each in call.keywords]
            needs |= inside - {*parameters}
            needs.update(*(_read(value) for parameter, value in given if parameter in inside))
        return frozenset(needs)


@functools.lru_cache(maxsize=64)
def worked_out(tree: ast.Module, loop: ast.For | ast.While) -> Names:
    """What the script computes, outside this loop, from the step that it restores."""
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    scope = [tree, *(each for each in functions if loop in ast.walk(each))][-1]
    inside, near = set(ast.walk(loop)), set(ast.walk(scope))
    pairs = [
        ({name for name in _stored(target) if node in near or name[0] == "."}, _read(value))
        for node in ast.walk(tree)
        if node not in inside
        for target, value in _sets(node)
    ]
    names, count = {".restore"}, 0
    while count != (count := len(names)):
        names.update(*(stored for stored, read in pairs if read & names))
    return frozenset(names)


@functools.lru_cache(maxsize=64)
def reset_in(block: tuple[ast.stmt, ...]) -> Names:
    """The variables that it may set to a constant, as in `total = 0`."""
    plain = [n for statement in block for n in _parts(statement) if isinstance(n, ast.Assign)]
    pairs = [pair for node in plain for pair in _sets(node)]
    return _NOTHING.union(*(_stored(t) for t, value in pairs if isinstance(value, ast.Constant)))


def changed_in_place(loop: ast.AST) -> Names:
    """The variables that it writes into, as in `total += x`, `table[i] = x` or `mean.lerp_(x)`."""
    targets = [target for node in _parts(loop) for target, _ in _sets(node)]
    calls = [node.func for node in _parts(loop) if isinstance(node, ast.Call)]
    targets += [f.value for f in calls if isinstance(f, ast.Attribute) and f.attr.endswith("_")]
    return _NOTHING.union(*map(_read, targets), *map(_stored, targets))


def periods(loop: ast.AST, name: str) -> list[ast.expr]:
    """Each `n` in a test such as `if name % n == 0`, where that decides on an optimizer's step."""
    tests = [n.test for n in ast.walk(loop) if isinstance(n, ast.If) and ".step" in _read(n)]
    sums = [n for test in tests for n in ast.walk(test) if isinstance(n, ast.BinOp)]
    return [each.right for each in sums if type(each.op) is ast.Mod and name in _read(each.left)]


def set_before(inner: ast.AST, scope: ast.AST) -> Names:
    """The variables that `scope` assigns in the lines above the loop `inner`."""
    above = (n for n in ast.walk(scope) if getattr(n, "lineno", 0) < inner.lineno)  # type: ignore[attr-defined]
    return _NOTHING.union(*(_stored(target) for node in above for target, _ in _sets(node)))


def _sets(node: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Each thing that the node assigns or adds to, with the code that gives the value."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            else:
                yield target, node.value
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.For):
        yield node.target, node.iter
    elif isinstance(node, ast.Call) and _stored(node.func) & _ADDING_CALLS:
        yield node.func.value, node  # type: ignore[attr-defined]


def _bound(target: ast.AST) -> set[str]:
    names = (each for each in ast.walk(target) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}


def _stored(target: ast.expr) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return _NOTHING.union(*map(_stored, target.elts))
    if isinstance(target, ast.Subscript | ast.Starred):
        return _stored(target.value)
    if isinstance(target, ast.Attribute):
        return frozenset({f".{target.attr}"})
    return frozenset({target.id}) if isinstance(target, ast.Name) else _NOTHING


@functools.lru_cache(maxsize=4096)
def _parts(node: ast.AST) -> list[ast.AST]:
    """Those that assign or call."""
    kinds = ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr, ast.For, ast.Call
    return [part for part in ast.walk(node) if isinstance(part, kinds)]


@functools.lru_cache(maxsize=4096)
def _read(node: ast.AST) -> Names:
    parts = [each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)]
    keys = [each.slice for each in ast.walk(node) if isinstance(each, ast.Subscript)]
    texts = {f".{key.value!s}" for key in keys if isinstance(key, ast.Constant)}
    return _NOTHING.union(texts, *map(_stored, parts)) - _bound(node)


def _is_hyperparameter(target: ast.expr) -> bool:
    key = target.slice if isinstance(target, ast.Subscript) else None
    return isinstance(key, ast.Constant) and key.value in _HYPERPARAMETERS
