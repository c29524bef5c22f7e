"""Where the script's `for … in range(…)` loops stood at a save, and whether a resume goes on there.

Nothing can move a `range` or a list forward from outside. So one that starts again is refused.
"""

import ast
import functools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, final

from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.checkpoint.script.loops import Loop

_REPAIR = (
    "Write `for epoch in loader.epochs(n)`, with a loader from `distribute`; or count on from what "
    "`restore()` returns, as in `range(step, n)`."
)
_LIST_AGAIN = (
    "The checkpoint was saved in mid-epoch, but `for {} in …` has started again at its first item, "
    "or in a new order, so it would repeat steps. "
    "Take the batches from a `DataLoader`, or save between epochs."
)
_ONE_SHORT = (
    "`save({0})` came after that turn's training, but the loop has started again at `{0}` = {1}, "
    "so it would repeat that turn. Write `save({0} + 1)`, the number that are done; and to go on "
    "from this checkpoint, start one later."
)

_PURE = "len", "int", "min", "max"
_GLOBAL_DRAW = re.compile(r"(torch\.randperm|\w+\.random\.permutation)(?!.*generator=)")

# Each loop around a `save`, from the outermost in: its name; and for a `range`, its count and stop.
# A loop over a whole list has no count, and the list's length as its stop.
Counts = list[list[Any]]


@final
class Counters:
    def __init__(self) -> None:
        self.latest: Counts = []  # At the latest `save` that was inside a loop.
        self.is_one_short = False  # Whether that was given the loop's count, of a turn now done.
        self._restored: Counts = []
        self._was_one_short = False
        self._stops: dict[ast.AST, Any] = {}  # As first seen, since their variables may move on.
        self._lists: set[ast.AST] = set()  # Loops that cannot skip the items of a list themselves.

    def load(self, counts: Counts, is_one_short: bool) -> None:
        self.latest = self._restored = counts
        self.is_one_short = self._was_one_short = is_one_short

    def note(self, loops: Sequence[Loop], done: int | None) -> None:
        """`done` is the step that is being saved, if this turn has trained."""
        if loops:
            self.latest = [[loop.name, *self._count(loop, loops)] for loop in reversed(loops)]
        self.is_one_short = bool(loops) and done is not None and done == self.latest[-1][1]

    def is_in_turn(self, loops: Sequence[Loop]) -> bool:
        """Whether this is inside the loop that `save` was called in."""
        return not self._restored or any(loop.name == self._restored[-1][0] for loop in loops)

    def require_onward(self, loops: Sequence[Loop]) -> None:
        """Call this before the first step after a restore."""
        by_name = {loop.name: loop for loop in loops}
        is_same_epoch = False
        for name, then, stop in self._restored:
            if then is None:
                is_saved_in = is_same_epoch and name == self._restored[-1][0] and name in by_name
                if is_saved_in and stop and _length_of_list(by_name[name], loops) == stop:
                    message = _LIST_AGAIN.format(name.partition(": ")[2])
                    refuse("restarted_loop", message, CheckpointError)
                is_same_epoch = False
                continue
            count, own_stop = self._count(by_name[name]) if name in by_name else (None, None)
            if count is None or count > then or own_stop != stop:
                return
            # A loop that saves first, and counts on from the step, rightly takes that turn again.
            repeats_turn = name == self._restored[-1][0] and _has_fixed_start(by_name[name])
            if count < then or repeats_turn:
                message = (
                    f"The checkpoint was saved at `{name.partition(': ')[2]}` = {then}, but the "
                    f"loop has started again at {count}, so it would repeat steps. {_REPAIR}"
                )
                return refuse("restarted_loop", message, CheckpointError)
            if name == self._restored[-1][0] and self._was_one_short:
                message = _ONE_SHORT.format(name.partition(": ")[2], count)
                refuse("restarted_loop", message, CheckpointError)
            is_same_epoch = True

    def has_passed_its_epoch(self, loops: Sequence[Loop]) -> bool:
        """Whether, after a save at an epoch's last batch, the loop has gone straight to the next.

        `range(step // len(loader), n)` does so. That is refused if it skips an epoch's last lines.
        """
        saved = {name: count for name, count, _ in self._restored[:-1] if count is not None}
        for loop in loops:
            count = self._count(loop)[0]
            if count is not None and count > saved.get(loop.name, count):
                if not all(map(_only_prints, loop.rest)):
                    message = (
                        "The checkpoint was saved at the last batch of an epoch, but the loop goes "
                        "on with the next, so it would skip the code after the batch loop. Write "
                        "`for epoch in loader.epochs(n)`, with a loader from `distribute`."
                    )
                    refuse("restarted_loop", message, CheckpointError)
                return True
        return False

    def _count(self, loop: Loop, around: Sequence[Loop] = ()) -> tuple[int | None, int | None]:
        node = loop.node
        if node not in self._stops:
            self._stops[node] = [_stop(bounds, loop) for bounds in _ranges(loop)]
            if not any(isinstance(each, ast.Continue) for each in ast.walk(node)):
                self._lists.add(node)
        if not self._stops[node]:
            return None, _length_of_list(loop, around) if node in self._lists else None
        count = loop.frame.f_locals.get(loop.name.partition(": ")[2])
        return (count, self._stops[node][0]) if type(count) is int else (None, None)


def _ranges(loop: Loop) -> list[list[ast.expr]]:
    """The arguments of each `range` in its first line, which may be inside a progress bar."""
    parts = ast.walk(loop.node.iter) if isinstance(loop.node, ast.For) else ()
    calls = [each for each in parts if isinstance(each, ast.Call) and each.args]
    return [call.args for call in calls if is_call_of(call, "range", "trange")]


def _length_of_list(loop: Loop, around: Sequence[Loop]) -> int | None:
    """If the loop takes all of a variable's list or tensor. A slice may be the script's resume."""
    source = loop.node.iter if isinstance(loop.node, ast.For) else None
    if source and _is_drawn_anew(source, *(each.node for each in around)):
        return -1
    if not isinstance(source, ast.Name):
        return None
    items = loop.frame.f_locals.get(source.id, loop.frame.f_globals.get(source.id))
    return len(items) if isinstance(items, (list, tuple, Tensor)) else None


@functools.lru_cache(maxsize=64)
def _is_drawn_anew(source: ast.expr, *around: ast.AST) -> bool:
    """Whether it draws a permutation, other than a seeded one of which it skips the first part."""
    calls = [each for each in ast.walk(source) if isinstance(each, ast.Call)]
    draws = [each for each in calls if is_call_of(each, "randperm", "permutation")]
    skips = any(is_call_of(each, "islice") and len(each.args) > 2 for each in calls)
    skips |= any(isinstance(each, ast.Slice) and each.lower for each in ast.walk(source))
    is_global = any(_GLOBAL_DRAW.match(ast.unparse(each)) for each in draws)
    is_seeded = not is_global or any("seed" in ast.unparse(each) for each in around)
    return bool(draws) and not (skips and is_seeded)


def _has_fixed_start(loop: Loop) -> bool:
    bounds = _ranges(loop)[0]
    return len(bounds) == 1 or isinstance(bounds[0], ast.Constant)


def _stop(bounds: list[ast.expr], loop: Loop) -> int | None:
    try:
        return int(evaluate(bounds[:2][-1], loop))
    except (TypeError, ValueError):
        return None


def evaluate(expression: ast.expr, loop: Loop, given: Mapping[str, Any] = {}) -> Any:
    """`...` if working it out again fails, or might have an effect."""
    try:
        code = _compiled(expression)
        return eval(code, loop.frame.f_globals, ChainMap({**given}, loop.frame.f_locals))
    except Exception:  # Its variables have changed since the loop began.
        return ...


@functools.lru_cache(maxsize=256)
def _compiled(expression: ast.expr) -> CodeType:
    calls = (each for each in ast.walk(expression) if isinstance(each, ast.Call | ast.NamedExpr))
    is_pure = all(ast.unparse(getattr(each, "func", each)) in _PURE for each in calls)
    return compile(ast.unparse(expression) if is_pure else "...", "<loop>", "eval")


def _only_prints(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and is_call_of(statement.value, "print")


def is_call_of(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names
