"""What `enumerate`, `islice`, `zip` and `cycle` forget, if their loop is resumed in mid-epoch.

The loader inside them goes on, but they start again. That is refused only where it would show.
"""

import ast
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from shoal.checkpoint.script.counters import evaluate, is_call_of
from shoal.checkpoint.script.loops import Loop, parse
from shoal.checkpoint.script.steering import assigned_in, conditions, names_in, worked_out
from shoal.data.plain import length_of

CYCLES = (
    "`{}` is an `itertools.cycle`, which repeats what it first got, and so cannot resume. Use a "
    "generator that does `while True: yield from loader`, made once, outside the loops."
)
_CAP_REPAIR = (
    "To end an epoch after n batches, write `if step % n == 0: break` between the training and "
    "`save(step)`; or save only between epochs."
)
_CAPPED = "`{}` has started its count again in mid-epoch, so it would run long. " + _CAP_REPAIR
_ENDED = (
    "The checkpoint was saved in an epoch's last turn, before the loop was cut short, so the "
    "loader would go on with that epoch's batches. " + _CAP_REPAIR
)
COUNTS_AGAIN = (
    "`{}` steers training, but `enumerate` or `zip` has started it again in mid-epoch. Count on "
    "from the step that `restore()` returns, as in `enumerate(loader, step % len(loader))` if "
    "`step` counts batches. " + _CAP_REPAIR
)
_WRAPPERS = "enumerate", "zip", "islice", "cycle", "tqdm"
_MOST_TURNS = 2048  # That are tried one by one.


def counter(loop: Loop) -> str:
    """The name that `enumerate` counts in, or a `range` or `count` in a `zip`."""
    return _counter(loop.node, loop.frame.f_code.co_filename)


def cycled(loop: Loop) -> str:
    """The refusal for a `cycle` that would come round, unless the script skips through it."""
    calls = _calls(loop)
    starts = (each.args[1] for each in calls if is_call_of(each, "islice") and each.args[2:])
    if any(_follows_the_step(each, loop) for each in starts):
        return ""
    for call in (each for each in calls if evaluate(each.func, loop) is itertools.cycle):
        turns, items = _length(calls[0], loop), _length(call.args[0], loop)
        if items > 1 and (turns == math.inf or turns > items):
            return CYCLES.format(ast.unparse(call))
    return ""


def is_empty_cycle(loop: Loop) -> bool:
    """Call this if no turn was left. A `cycle` that got only the end of a pass stops at once."""
    calls = _calls(loop)
    return bool(cycled(loop)) and _length(calls[0], loop) == math.inf and not _is_at_its_limit(loop)


def capped(loop: Loop) -> str:
    """The refusal for a fixed limit that would be reached."""
    for call in _calls(loop):
        fixed = [each for each in _limits(call) if not _follows_the_step(each, loop)]
        items = min((_length(e, loop) for e in call.args if not _is_range(e)), default=0)
        if any(_number(each, loop) < items for each in fixed):
            return _CAPPED.format(ast.unparse(call))
    return ""


def ended(loop: Loop, epochs: Loop, count: int | None) -> str:
    """The refusal, if the saved turn, which had this `count`, was the last of a shortened epoch."""
    name, has_ended = counter(loop), _is_at_its_limit(loop)
    # Where the loop over epochs can be left too, a `break` may only end this run of the job.
    may_stop = any(isinstance(part, ast.Break) for part, _ in conditions(epochs.node))
    known = worked_out(parse(loop.frame.f_code.co_filename), loop.node)
    lost = assigned_in(loop.node) - known - {name}
    for part, test in conditions(loop.node):
        names = names_in(test)
        if isinstance(part, ast.Break) and not names & lost and (name in names or not may_stop):
            has_ended |= evaluate(test, loop, {name: count}) is True
    return _ENDED if has_ended else ""


@functools.lru_cache(maxsize=64)
def needs_a_look(node: ast.For | ast.While, filename: str) -> bool:
    """Whether any of this can apply to the loop."""
    breaks = any(isinstance(each, ast.Break) for each in ast.walk(node))
    return breaks or not all(is_call_of(each, "tqdm") for each in _wrappers(node, filename))


def decides_otherwise(loop: Loop, count: int, gap: int) -> bool:
    """Whether, in some turn that is left, the loop would step or end by a `count` that is short."""
    name, calls = counter(loop), _calls(loop)
    left = _length(calls[0], loop) - gap
    changing = assigned_in(loop.node) - {name}

    def outcome(test: ast.expr, index: int) -> Any:
        """True or False; or else all that is known of it."""
        if isinstance(test, ast.BoolOp):
            parts, settles = [outcome(e, index) for e in test.values], type(test.op) is ast.Or
            if any(each is settles for each in parts):
                return settles
            return parts if any(type(each) is not bool for each in parts) else not settles
        if isinstance(test, ast.UnaryOp) and type(test.op) is ast.Not:
            part = outcome(test.operand, index)
            return not part if type(part) is bool else part
        if _follows_the_step(test, loop):
            return None
        value = ... if names_in(test) & changing else evaluate(test, loop, {name: index})
        if isinstance(value, int | float | str | None):
            return bool(value)
        return index if name in names_in(test) else None

    tests = [test for _, test in conditions(loop.node) if name in names_in(test)]
    # Further on, only those near a number that a test has can be special.
    numbers = {_number(e, loop) for t in tests for e in ast.walk(t) if isinstance(e, ast.expr)}
    near = {int(n) - gap + off for n in numbers - {math.inf} for off in range(-2, 3)}
    turns = [i for i in {*range(count, count + _MOST_TURNS), *near} if 0 <= i - count < left]
    return any(outcome(test, i) != outcome(test, i + gap) for test in tests for i in turns)


def _is_at_its_limit(loop: Loop) -> bool:
    calls = _calls(loop)
    return any(_number(each, loop) <= 0 for call in calls for each in _limits(call))


def _follows_the_step(expression: ast.expr, loop: Loop) -> bool:
    """If so, the script has allowed for a resume."""
    return bool(names_in(expression) & worked_out(parse(loop.frame.f_code.co_filename), loop.node))


def _calls(loop: Loop) -> list[ast.Call]:
    return _wrappers(loop.node, loop.frame.f_code.co_filename)


@functools.lru_cache(maxsize=64)
def _wrappers(node: ast.For | ast.While, filename: str) -> list[ast.Call]:
    """The calls around the loop's items, outermost first, as in `bar = tqdm(zip(a, b))` above."""
    blocks = (getattr(each, "body", None) for each in ast.walk(parse(filename)))
    block: Any = next((each for each in blocks if type(each) is list and node in each), [node])

    def within(source: ast.expr, above: list[ast.stmt]) -> Iterator[ast.Call]:
        if isinstance(source, ast.Call) and source.args and is_call_of(source, *_WRAPPERS):
            yield source
            for each in source.args:
                yield from within(each, above)
        elif isinstance(source, ast.Name) and above:
            *above, last = above
            if source.id not in assigned_in(last):
                yield from within(source, above)
            elif isinstance(last, ast.Assign):
                yield from within(last.value, above)

    return [*within(node.iter, block[: block.index(node)])] if isinstance(node, ast.For) else []


@functools.lru_cache(maxsize=64)
def _counter(node: ast.For | ast.While, filename: str) -> str:
    calls = (each for each in _wrappers(node, filename) if is_call_of(each, "enumerate", "zip"))
    if call := next(calls, None):
        targets = getattr(node.target, "elts", [])  # type: ignore[union-attr]
        for target, source in zip(targets, call.args, strict=False):
            is_count = is_call_of(source, "count") and len(source.args) < 2  # type: ignore[attr-defined]
            if is_call_of(call, "enumerate") or is_count or _is_range(source):
                return ast.unparse(target)
    return ""


def _is_range(source: ast.expr) -> bool:
    return isinstance(source, ast.Call) and is_call_of(source, "range") and len(source.args) < 3


def _limits(call: ast.Call) -> list[ast.expr]:
    """The numbers of items after which it stops."""
    spans = [call.args[1:3]] if is_call_of(call, "islice") else []
    spans += [each.args for each in call.args if _is_range(each)]  # type: ignore[attr-defined]
    return [s[0] if len(s) == 1 else ast.BinOp(s[1], ast.Sub(), s[0]) for s in spans if s]


def _number(expression: ast.expr, loop: Loop) -> float:
    return value if isinstance(value := evaluate(expression, loop), int) else math.inf


def _length(source: ast.expr, loop: Loop) -> float:
    """Of a whole pass. It is infinite if it is not known."""
    if isinstance(source, ast.Call) and is_call_of(source, *_WRAPPERS):
        if is_call_of(source, "cycle"):
            return math.inf
        fixed = (each for each in _limits(source) if not _follows_the_step(each, loop))
        return min([*(_length(e, loop) for e in source.args), *(_number(e, loop) for e in fixed)])
    items = evaluate(source, loop)
    return length_of(items) or math.inf
