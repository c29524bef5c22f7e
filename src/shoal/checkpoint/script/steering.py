"""Which of a script's variables steer its training, read from its source.

A variable *steers* if its value can reach a loss, a hyperparameter, or weights that are loaded. A
total that is only printed does not. This is a backward slice: it starts at those uses, and goes up
through the assignments that feed them. It follows calls, and goes by names alone:

- `rate` is a variable, and `step()` a call of a function or method.
- `args.rate` is an attribute or key of that variable, and `load().rate` one of that call's result.
- `.rate` is one of any object.
"""

import ast
import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, final

from torch import Tensor

Names = frozenset[str]

_STEERING_CALLS = {"backward()", "step()", "load_state_dict()", "clip_grad_norm_()"}
_ADDING_CALLS = {"append()", "extend()", "add()", "update()", "insert()"}
_PASSING_CALLS = {"list()", "iter()", "next()", "zip()", "enumerate()", "reversed()"}
_NOTHING: Names = frozenset()


@final
class Steering:
    """One file's. With `follows_tests`, so does an `if` that decides what such a variable gets.

    An argument steers too, if it does so in a function of that name in one of the `imported` files.

    Attributes:
        at_turn: For each loop, the variables whose values at the start of a turn steer.
        at_end: Likewise, when the loop has run out.
        targets: For each loop, those of its own variables that steer.
        attributes: Those that steer, of objects that outlast a turn or a call.
        groups: The names that an optimizer's `param_groups`, or one of those, goes by.
        uses: For each line, the names whose present values it steers by.
        assigns: For each line, what it assigns to, as the source spells it.
        tests: The lines with an `if`, whose assignments may not happen.
    """

    def __init__(self, tree: ast.Module, follows_tests: bool, imported: Iterable[Self]) -> None:
        self.at_turn: dict[ast.AST, Names] = {}
        self.at_end: dict[ast.AST, Names] = {}
        self.targets: dict[ast.AST, Names] = {}
        self.attributes = _NOTHING
        self.uses = defaultdict[int, Names](frozenset)
        self.assigns = defaultdict[int, Names](frozenset)
        self.tests = {
            n for each in ast.walk(tree) if type(each) is ast.If for n in _lines(each.test)
        }
        self._follows_tests = follows_tests
        functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
        self._functions = defaultdict[str, list[ast.FunctionDef]](list)
        for function in functions:
            self._functions[f"{function.name}()"].append(function)
        self._getters = {f"{each.name}()" for each in functions if _is_getter(each)}
        self.groups = self._parameter_groups(tree)
        self._needs = dict.fromkeys(functions, _NOTHING)  # What steers as each is entered.
        for function, needs in (pair for each in imported for pair in each._needs.items()):
            if given := {n for n in needs if n.partition(".")[0] in _parameters(function)}:
                self._functions[f"{function.name}()"].append(function)
                self._needs[function] = frozenset(given)
        self._used: set[str] = set()  # Every name that has steered, such as a function's.
        known = None
        while known != (known := (len(self._used), self.attributes, {**self._needs})):
            for function in functions:
                names = function.name, f".{function.name}", f"{function.name}()"
                self._returns_steer = not self._used.isdisjoint(names)
                self._needs[function] |= self._lasting(self._before(function.body, _NOTHING))
            self._before(tree.body, _NOTHING)

    def _before(self, block: Sequence[ast.AST], live: Names) -> Names:
        """What steers before the block, if `live` steers after it."""
        for node in reversed(block):
            if isinstance(node, ast.For | ast.While):
                live = self._before_loop(node, self._before(node.orelse, live) | live)
            elif isinstance(node, ast.If):
                decides = self._follows_tests and any(self._feeds(n, live) for n in _parts(node))
                live = self._before(node.body, live) | self._before(node.orelse, live)
                live = self._before_statement(node.test, live, steers=decides)
            elif isinstance(node, ast.With):
                live = self._before(node.body, live)
            elif isinstance(node, ast.Try):
                live = self._before(node.finalbody, live)
                blocks = [node.body + node.orelse, *(each.body for each in node.handlers)]
                live = _NOTHING.union(*(self._before(each, live) for each in blocks))
            elif isinstance(node, ast.Match):
                live = _NOTHING.union(*(self._before(each.body, live) for each in node.cases))
            elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
                steers = isinstance(node, ast.Return) and self._returns_steer
                live = self._before_statement(node, live, steers)
        return live

    def _before_loop(self, loop: ast.For | ast.While, live: Names) -> Names:
        own = _stored(loop.target) if isinstance(loop, ast.For) else _NOTHING
        needs, earlier = _NOTHING, None
        while earlier != (earlier := needs):
            needs |= self._before(loop.body, live | needs - own)
        self.at_turn[loop], self.at_end[loop] = self._lasting(live | needs) - own, live - own
        self.targets[loop] = needs & own
        live |= needs - own
        return self._before_statement(loop.iter, live, bool(needs & own)) if own else live  # type: ignore[union-attr]

    def _before_statement(self, node: ast.AST, live: Names, steers: bool) -> Names:
        """If it `steers` as a whole, so does all that it reads."""
        needs = self._through_calls(node) | (_read(node) if steers else _NOTHING)
        sources: dict[str, str] = {}  # For each variable that it replaces, the new value's name.
        assigned = set()
        for part in _parts(node):
            replaces = not isinstance(part, ast.AugAssign | ast.Call)
            for target, value in _sets(part):
                if self._steers(target, live | needs):
                    needs |= _read(value) | (_NOTHING if replaces else _stored(target))
                if replaces:
                    sources |= dict.fromkeys(_bound(target), _name(value))
                    assigned |= {*_bound(target), ast.unparse(target)}
        for line in _lines(node):
            self.uses[line] |= _of_any_object(needs)
            self.assigns[line] |= assigned
        moved = {name for owner in sources for name in live if name.startswith(f"{owner}.")}
        parts = (name.partition(".") for name in moved)
        needs |= {f"{sources[owner]}.{attribute}" for owner, _, attribute in parts}
        needs = frozenset(name for name in needs if not self._is_of_new_object(name))
        self._used |= _of_any_object(needs)
        return live.difference(moved, assigned) | needs

    def _is_of_new_object(self, name: str) -> bool:
        """As the `loss` of a model's output is, which has nothing to do with a `self.loss`."""
        owner, dot, _ = name.partition(".")
        return bool(dot) and owner.endswith("()") and owner not in self._getters

    def _lasting(self, live: Names) -> Names:
        """Other code may know these variables' objects by other names."""
        self.attributes |= {name for name in _of_any_object(live) if name[0] == "."}
        return live

    def _feeds(self, node: ast.AST, live: Names) -> bool:
        return any(self._steers(target, live) for target, _ in _sets(node))

    def _steers(self, target: ast.expr, live: Names) -> bool:
        stored = _stored(target)
        is_hyperparameter = stored & self.groups and not _bound(target)
        return bool(is_hyperparameter or stored & (_of_any_object(live) | self.attributes))

    def _through_calls(self, node: ast.AST) -> Names:
        needs: set[str] = set()
        for call in (part for part in _parts(node) if isinstance(part, ast.Call)):
            if _name(call) in _STEERING_CALLS:
                needs |= _read(call)
            for function, given in self._callees(call):
                inside = self._needs[function]
                needs |= inside - _parameters(function)
                needs.update(*(_read(value) for parameter, value in given if parameter in inside))
        return frozenset(needs)

    def _callees(
        self, call: ast.Call
    ) -> Iterator[tuple[ast.FunctionDef, list[tuple[str, ast.expr]]]]:
        """Each function that it may call, with what it gives to each parameter."""
        owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        functions = self._functions.get(_name(call), [])
        for function in [f for f in functions if _is_method(f) == bool(owner)] or functions:
            values = [*owner, *call.args] if _is_method(function) else call.args
            given = [*zip((each.arg for each in function.args.args), values, strict=False)]
            yield function, given + [(each.arg or "", each.value) for each in call.keywords]

    def _parameter_groups(self, tree: ast.Module) -> Names:
        pairs: list[tuple[Iterable[str], Names]] = []
        for node in _parts(tree):
            if isinstance(node, ast.Call):
                given = [pair for _, arguments in self._callees(node) for pair in arguments]
                pairs += [({parameter}, _passed_on(value)) for parameter, value in given]
            else:
                pairs += [(_stored(target), _passed_on(value)) for target, value in _sets(node)]
        return _spread(".param_groups", pairs)


@functools.lru_cache(maxsize=64)
def worked_out(tree: ast.Module, loop: ast.For | ast.While) -> Names:
    """What the script computes, outside this loop, from the step that it restores."""
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    scope = [tree, *(each for each in functions if loop in ast.walk(each))][-1]
    inside, near = set(ast.walk(loop)), set(ast.walk(scope))
    pairs = [
        ({n for n in _stored(target) if node in near or n[0] == "."}, _of_any_object(_read(value)))
        for node in _parts(tree)
        if node not in inside
        for target, value in _sets(node)
    ]
    return _spread("restore()", pairs)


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
    return _of_any_object(_NOTHING.union(*map(_read, targets), *map(_stored, targets)))


@functools.lru_cache(maxsize=4096)
def names_in(code: ast.AST) -> Names:
    """The variables, attributes and calls that it reads."""
    return _of_any_object(_read(code))


def assigned_in(code: ast.AST) -> Names:
    return _NOTHING.union(*(_stored(target) for n in _parts(code) for target, _ in _sets(n)))


def conditions(loop: ast.For | ast.While) -> Iterator[tuple[ast.AST, ast.expr]]:
    """Each part that trains, skips training or leaves the loop, with the test for reaching it.

    A variable that the loop sets in one place, as in `is_last = i == 9`, is written out.
    """
    training = [n for n in _parts(loop) if _name(n) in ("step()", "backward()")]
    last = max((each.lineno for each in training), default=0)  # type: ignore[attr-defined]
    sets = [(_name(t), value) for n in _parts(loop) if n is not loop for t, value in _sets(n)]
    counts, updated = Counter(name for name, _ in sets), updated_in(loop)
    values = {name: value for name, value in sets if counts[name] == 1 and name not in updated}

    class WriteOut(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            if (value := values.pop(node.id, None)) is None:
                return node
            result, values[node.id] = self.visit(copy.deepcopy(value)), value
            return result

    def within(node: ast.AST, tests: list[ast.expr], is_own: bool) -> Iterator[Any]:
        skips = isinstance(node, ast.Continue) and node.lineno < last
        leaves = is_own and (skips or isinstance(node, ast.Break))
        if leaves or isinstance(node, ast.Return) or node in training:
            yield node, WriteOut().visit(copy.deepcopy(ast.BoolOp(ast.And(), tests)))
        is_own &= node is loop or not isinstance(node, ast.For | ast.While)
        for part in ast.iter_child_nodes(node):
            if isinstance(node, ast.If) and part is not node.test:
                test = node.test if part in node.body else ast.UnaryOp(ast.Not(), node.test)
                yield from within(part, [*tests, test], is_own)
            elif not isinstance(part, ast.FunctionDef):
                yield from within(part, tests, is_own)

    return within(loop, [], True)


def set_before(inner: ast.AST, scope: ast.AST) -> Names:
    """The variables that `scope` assigns in the lines above the loop `inner`."""
    above = (n for n in ast.walk(scope) if getattr(n, "lineno", 0) < inner.lineno)  # type: ignore[attr-defined]
    return _NOTHING.union(*(_stored(target) for node in above for target, _ in _sets(node)))


def updated_in(code: ast.AST) -> Names:
    """The variables whose new values it makes from their old ones, as in `rate *= 0.9`."""
    names = _NOTHING
    for node in _parts(code):
        for target, value in _sets(node):
            own = _stored(target)
            names |= own if type(node) is ast.AugAssign else own & _of_any_object(_read(value))
    return names


def filters_its_items(loop: ast.For | ast.While) -> bool:
    """Whether it skips items, and only for what they hold, as in `if loss.isnan(): continue`."""
    if not isinstance(loop, ast.For) or _read(loop.iter) & {"range()", "trange()", "count()"}:
        return False
    is_counted = "enumerate()" in _read(loop.iter)
    items = getattr(loop.target, "elts", [])[1:] if is_counted else [loop.target]
    pairs = [(_stored(t) - updated_in(loop), _read(v)) for n in _parts(loop) for t, v in _sets(n)]
    derived = {name for item in items for own in _stored(item) for name in _spread(own, pairs)}
    ifs = (each for each in ast.walk(loop) if isinstance(each, ast.If))
    tests = [each.test for each in ifs if ast.Continue in map(type, each.body + each.orelse)]
    return bool(tests) and all(_read(test) & derived for test in tests)


def _spread(first: str, pairs: Sequence[tuple[Iterable[str], Names]]) -> Names:
    """All that gets its value from `first`. Each pair has what is assigned, and from what."""
    names, count = {first}, 0
    while count != (count := len(names)):
        names.update(*(stored for stored, read in pairs if read & names))
    return frozenset(names)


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
    elif _name(node) in _ADDING_CALLS and isinstance(method := node.func, ast.Attribute):  # type: ignore[attr-defined]
        yield method.value, node


def _name(node: ast.AST) -> str:
    """A variable's or a call's. For anything else it is empty."""
    if isinstance(node, ast.Call):
        return f"{getattr(node.func, 'attr', _name(node.func))}()"
    return "dict()" if isinstance(node, ast.Dict) else getattr(node, "id", "")


def _bound(target: ast.AST) -> set[str]:
    names = (each for each in ast.walk(target) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}


def _stored(target: ast.AST) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return _NOTHING.union(*map(_stored, target.elts))
    if isinstance(target, ast.Subscript | ast.Starred):
        return _stored(target.value)
    if isinstance(target, ast.Attribute):
        return frozenset({f".{target.attr}"})
    return frozenset({target.id}) if isinstance(target, ast.Name) else _NOTHING


def _passed_on(value: ast.AST) -> Names:
    """The containers of which it gives the very items, as `zip(a, b)` and `a[0]` do."""
    if isinstance(value, ast.Call) and _name(value) in _PASSING_CALLS:
        return _NOTHING.union(*map(_passed_on, value.args))
    return _NOTHING if isinstance(_key(value), str) else _stored(value)


def _key(node: ast.AST) -> object:
    """The constant in `table["key"]` or `table.get("key")`."""
    keys = node.args[:1] if _name(node) == "get()" else [getattr(node, "slice", None)]  # type: ignore[attr-defined]
    return next((each.value for each in keys if isinstance(each, ast.Constant)), None)


@functools.lru_cache(maxsize=4096)
def _parts(node: ast.AST) -> list[ast.AST]:
    """Those that assign or call."""
    kinds = ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr, ast.For, ast.Call
    return [part for part in ast.walk(node) if isinstance(part, kinds)]


@functools.lru_cache(maxsize=4096)
def _read(node: ast.AST) -> Names:
    called = {part.func for part in _parts(node) if isinstance(part, ast.Call)}
    names = {_name(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Call)}
    for part in ast.walk(node):
        # The `sum` in `loss.sum()` is not the one that a meter keeps.
        if isinstance(part, ast.Attribute) and not (part in called and hasattr(Tensor, part.attr)):
            names.add(f"{_name(part.value)}.{part.attr}")
        elif (key := _key(part)) is not None:
            table = getattr(getattr(part, "func", part), "value", part)
            names.add(f"{_name(table)}.{key}")
    inner = (_read(part.value) for part in _parts(node) if isinstance(part, ast.NamedExpr))
    return _NOTHING.union(names - _bound(node), *inner)


@functools.lru_cache(maxsize=4096)
def _of_any_object(names: Names) -> Names:
    return frozenset(name[max(0, name.find(".")) :] for name in names)


def _lines(node: ast.AST) -> range:
    return range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]


def _parameters(function: ast.FunctionDef) -> set[str]:
    return {each.arg for each in function.args.args + function.args.kwonlyargs}


def _is_method(function: ast.FunctionDef) -> bool:
    return any(each.arg in ("self", "cls") for each in function.args.args[:1])


def _is_getter(function: ast.FunctionDef) -> bool:
    results = (each.value for each in ast.walk(function) if isinstance(each, ast.Return))
    return any(isinstance(each, ast.Attribute | ast.Subscript) for each in results)
