"""The plain values that steer a loop, such as a decaying rate or a batch that was fetched early.

A checkpoint cannot put them back. It notes them, and a resume in which they differ is refused.
They are compared as the loop begins its first turn, which only tracing can tell. One that differs
is excused if the loop replaces it before using it, as it may a default.
"""

import ast
import functools
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple, final

import numpy as np
import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.checkpoint.script import iterators, variables
from shoal.checkpoint.script.changes import fingerprint_tensors
from shoal.checkpoint.script.loops import JobStart, Loop, callers, name_of, parse
from shoal.checkpoint.script.steering import (
    Names,
    Steering,
    reset_in,
    set_before,
    updated_in,
    worked_out,
)
from shoal.state.contents import is_a

_NUMBERS = (int, float, np.integer, np.floating)
_MOST_ITEMS, _DEEPEST = 16, 3
_MOST_CALLS = 1 << 20  # After so many, the script is taken not to be on its way to the loop.
_IMPORTING = "<frozen importlib._bootstrap>"
_LOST = (
    "`{}` steers training, and is not what it was when the checkpoint was saved{}. Work it out "
    "from the step that `restore()` returns, or keep it in a tensor or in an object with a "
    "`state_dict`, made before `restore()`. Fetch a batch in the turn that uses it, and seed what "
    "is drawn at the top of an epoch by that epoch's number."
)
_CYCLE = itertools.cycle.__name__
_imported: dict[str, tuple[str, ...]] = {}  # By file. Each `save` would otherwise look again.

NO_VALUES: dict[str, Any] = {"rank": None, "values": {}}  # For a checkpoint that noted none.


class _Held(NamedTuple):
    """A tensor, which is read only if a checkpoint is written."""

    tensor: Tensor
    version: int


@final
class Values:
    """One checkpointer's."""

    def __init__(self, job_start: JobStart, rank: int) -> None:
        self._job_start, self._rank = job_start, rank
        self._place: list[Any] = []  # The loop of the latest `save`, and the epochs around it.
        self._outer = ""  # The loop around that one.
        self._latest: dict[str, Any] = {}
        self._changed: set[str] = set()  # By training, and so not by an edit to the script.
        self._count: int | None = None  # Of the loop's `enumerate`.
        self._needs_a_look = False  # Whether it counts, repeats or cuts short its items.
        self._saved: dict[str, Any] = {}
        self._comparison: _Comparison | None = None  # Since the latest restore.

    # ---- Saving ----

    def begin(self, loops: Sequence[Loop]) -> None:
        """Call this at the first step. What differs from now on, training has changed."""
        self._latest = self._latest or dict(_values(loops))

    def note(self, loops: Sequence[Loop]) -> None:
        self.stop()
        if loops:
            values, earlier = dict(_values(loops)), self._latest
            self._changed.update(
                name for name, value in values.items() if _differ(value, earlier.get(name, value))
            )
            self._changed.update(values.keys() & _set_each_epoch(*(each.node for each in loops)))
            self._changed.update(name for name, value in values.items() if value == _CYCLE)
            self._place, self._latest = _place(loops), values
            self._outer = _title(loops[1]) if loops[1:] else ""
            self._needs_a_look = iterators.needs_a_look(
                loops[0].node, loops[0].frame.f_code.co_filename
            )
            name = iterators.counter(loops[0])
            self._count = loops[0].frame.f_locals.get(name) if name else None

    def freeze(self) -> Callable[[], dict[str, Any]]:
        """What gives the state as it is now, even if called later."""
        changed = {name: value for name, value in self._latest.items() if name in self._changed}
        count = self._count if type(self._count) is int else None
        state: dict[str, Any] = {"place": self._place, "count": count}
        state |= {"outer": self._outer, "rank": self._rank, "needs_a_look": self._needs_a_look}
        return lambda: state | {"values": _described(changed)}

    # ---- Resuming ----

    def load(self, state: dict[str, Any]) -> None:
        """After a death or a resize this may be another replica's, whose values may be its own."""
        self._saved = state if state["rank"] == self._rank else {}
        self._changed.update(state["values"])

    def follow(self, frame: FrameType, step: int) -> None:
        """Call this after a restore. With a debugger attached, nothing is compared."""
        saved, self._saved, self._comparison = self._saved, {}, None
        has_any = saved.get("values") or saved.get("needs_a_look") or saved.get("count") is not None
        if has_any and sys.gettrace() is None:
            self._comparison = _Comparison(saved, step, self._job_start, frame)

    def on_mid_pass(self) -> None:
        """A loader has taken up a pass that has batches left."""
        if self._comparison is not None:
            self._comparison.is_mid_pass = True

    def stop(self) -> None:
        if self._comparison is not None:
            self._comparison.stop()

    def require_same(self) -> None:
        """Call this before the first step after a restore."""
        self.stop()
        if self._comparison is not None and (lost := self._comparison.lost()):
            refuse("lost_state", lost, CheckpointError)


@final
class _Comparison:
    """It traces the script from a restore to the saved loop, and on while a value is in doubt."""

    def __init__(
        self, saved: dict[str, Any], step: int, job_start: JobStart, frame: FrameType
    ) -> None:
        self._saved, self._step, self._job_start = saved, step, job_start
        self.is_mid_pass = False  # Whether a loader has gone on in one.
        self._is_same_epoch = False
        self._before_epochs: dict[str, Any] | None = None  # The values as the outer loop began.
        self._calls = 0
        self._traced: list[FrameType] = []
        self._lines: set[int] = set()  # Where the saved loop may be.
        self._loops: Sequence[Loop] = []  # Once it is there.
        self._line = 0  # The latest that it has come to.
        self._lost: dict[str, str] = {}  # The message for each value that differs.
        self._unused: dict[str, Any] = {}  # The values as the loop began, until it uses them.
        for each in callers(frame):
            each.f_trace = self._trace(each)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in self._traced:
            frame.f_trace = None
        self._traced, self._loops, self._unused = [], [], {}

    def lost(self) -> str:
        return next(iter(self._lost.values()), "") if self._line else ""

    @compat.uncompiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._calls += 1
        if self._loops or (frame.f_back and frame.f_back.f_code.co_filename == _IMPORTING):
            return None
        return self._trace(frame) if self._calls < _MOST_CALLS else self.stop()

    def _trace(self, frame: FrameType) -> Any:
        titles, code = (self._saved["place"][0], self._saved.get("outer", "")), frame.f_code
        is_named = any(each.startswith(f"{code.co_name}: ") for each in titles)
        if not (is_named and (lines := _lines_of(code, titles))):
            return None
        self._lines |= lines
        self._traced.append(frame)
        return self._on_line

    @compat.uncompiled
    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._loops and event == "line" and frame.f_lineno in self._lines:
            loops = self._job_start.loops_around(frame, is_entering=True)
            # The loop's `rest` is now its whole body, and what that resets may yet be used first.
            loops = [each._replace(rest=()) for each in loops]
            title = _title(loops[0]) if loops else None
            if title == self._saved["place"][0]:
                self._compare(loops)
            elif title == self._saved.get("outer", "") and self._before_epochs is None:
                self._before_epochs = _described(dict(_values(loops)))
        loop = self._loops[0] if self._loops else None
        has_left = event == "return"  # From the loop's first line, if nothing follows the loop.
        if loop and frame is loop.frame and (has_left or not loop.begins_turn(frame.f_lineno)):
            self._in_loop(loop, event == "line" and loop.holds(frame.f_lineno))

    def _in_loop(self, loop: Loop, is_in_turn: bool) -> None:
        """A line of the loop is about to run; or the one that follows it."""
        steering = _steering(loop.frame)
        if self._line:
            self._excuse_replaced(steering)
        else:
            if not is_in_turn:  # No turn was left.
                needed = steering.at_end.get(loop.node, ())
                self._lost = {n: text for n, text in self._lost.items() if _root(n) in needed}
                if iterators.is_empty_cycle(loop):  # No step may follow, to be refused.
                    self.stop()
                    return refuse("lost_state", iterators.cycled(loop), CheckpointError)
            if message := self._forgotten(loop, is_in_turn):
                self._lost[loop.name] = message
        self._line = loop.frame.f_lineno
        for name in [*self._unused]:
            if _last_part(name) in steering.uses[self._line]:
                del self._unused[name]
        if not (is_in_turn and self._lost.keys() & self._unused):
            self.stop()

    def _forgotten(self, loop: Loop, is_in_turn: bool) -> str:
        """The refusal, if what wraps the loop's items has started again to ill effect."""
        if not self.is_mid_pass and _can_skip(loop):
            return ""
        count, message = self._saved["count"], iterators.cycled(loop)
        if is_in_turn and (self.is_mid_pass or self._is_same_epoch):
            message = message or iterators.capped(loop) or _miscounted(loop, count)
        if self.is_mid_pass and self._loops[1:]:
            message = message or iterators.ended(loop, self._loops[1], count)
        return message

    def _excuse_replaced(self, steering: Steering) -> None:
        for name in self._unused.keys() & steering.assigns[self._line]:
            is_sure = self._line not in steering.tests
            if is_sure or _differ(self._unused[name], dict(_values(self._loops)).get(name)):
                self._lost.pop(name, None)

    def _compare(self, loops: Sequence[Loop]) -> None:
        self._loops, self._unused = loops, dict(_values(loops))
        own = _described(self._unused)
        self._is_same_epoch = _place(loops) == self._saved["place"]
        if not self._is_same_epoch:
            own = self._carried_over(own, loops)
        for name, then in self._saved["values"].items():
            now = own.get(name, then)
            are_numbers = isinstance(then, _NUMBERS) and isinstance(now, _NUMBERS)
            is_step = type(now) is int and abs(now - self._step) <= 1  # Counted after `save`.
            if then == now == _CYCLE:
                self._lost[name] = iterators.CYCLES.format(name)
            elif are_numbers and (is_step or math.isclose(then, now, rel_tol=1e-6)):
                continue
            elif _differ(then, now):
                figures = f": it was {then}, and is {now}" if are_numbers else ""
                self._lost[name] = _LOST.format(name, figures)

    def _carried_over(self, own: dict[str, Any], loops: Sequence[Loop]) -> dict[str, Any]:
        """What a later epoch took from the one before, without what it has rightly set afresh."""
        updated = updated_in(loops[1].node) if loops[1:] else ()
        return {
            name: value
            for name, value in (self._before_epochs or {}).items()
            if _last_part(name) in updated or not _differ(value, own.get(name))
        }


def has_updated_hyperparameters(loop: Loop) -> bool:
    """Whether this turn has passed a line such as `group["lr"] *= 0.9`."""
    above = (each for each in loop.node.body if (each.end_lineno or 0) < loop.frame.f_lineno)
    return any(updated_in(each) & _steering(loop.frame).groups for each in above)


def for_another_size(state: dict[str, Any]) -> dict[str, Any]:
    """Tensors and lists may be a replica's own part of the data."""
    values = state["values"].items()
    return state | {"values": {name: each for name, each in values if isinstance(each, _NUMBERS)}}


def _steering(frame: FrameType, follows_tests: bool = True) -> Steering:
    if (filename := frame.f_code.co_filename) not in _imported:
        _imported[filename] = tuple(variables.imported_files(frame))
    return _steering_in(filename, follows_tests, *_imported[filename])


@functools.lru_cache(maxsize=64)
def _steering_in(filename: str, follows_tests: bool, *imported: str) -> Steering:
    others = [_steering_in(each, follows_tests) for each in imported]
    return Steering(parse(filename), follows_tests, others)


def _can_skip(loop: Loop) -> bool:
    return any(type(each) is ast.Continue for each in ast.walk(loop.node))


def _miscounted(loop: Loop, saved: int | None) -> str:
    """The refusal, if the count is wrong and that matters. For `i % 4` it may be off by four."""
    name = iterators.counter(loop)
    count = loop.frame.f_locals.get(name)
    if saved is None or type(count) is not int or not (gap := saved + 1 - count):
        return ""
    steers = name in _steering(loop.frame, False).targets.get(loop.node, ())
    is_wrong = steers or iterators.decides_otherwise(loop, count, gap)
    return iterators.COUNTS_AGAIN.format(name) if is_wrong else ""


@functools.lru_cache(maxsize=64)
def _set_each_epoch(inner: ast.AST, *outer: ast.AST) -> Names:
    return set_before(inner, outer[-1]) if outer else frozenset()


@functools.lru_cache(maxsize=64)
def _header(node: ast.For | ast.While) -> str:
    return ast.unparse(node.iter) if isinstance(node, ast.For) else ""


def _title(loop: Loop) -> str:
    return f"{loop.name} {_header(loop.node)}"


def _place(loops: Sequence[Loop]) -> list[Any]:
    counts = [each.frame.f_locals.get(each.name.partition(": ")[2]) for each in loops[1:]]
    return [_title(loops[0]), *(c for c in counts if type(c) is int)]


@functools.lru_cache(maxsize=64)
def _lines_of(code: CodeType, titles: tuple[str, ...]) -> set[int]:
    nodes = (n for n in ast.walk(parse(code.co_filename)) if isinstance(n, ast.For | ast.While))
    loops = (node for node in nodes if f"{name_of(node, code)} {_header(node)}" in titles)
    return {line for node in loops for line in range(node.lineno, (node.end_lineno or 0) + 1)}


def _root(name: str) -> str:
    return name.partition(".")[0]


def _last_part(name: str) -> str:
    return name[max(0, name.rfind(".")) :]


def _values(loops: Sequence[Loop]) -> Iterator[tuple[str, Any]]:
    frames = {each.frame: each for each in reversed(loops)}  # The innermost loop of each.
    for frame, loop in frames.items():
        steering, own = _steering(frame), frame.f_locals
        exempt = worked_out(parse(frame.f_code.co_filename), loop.node)
        exempt |= reset_in(loop.rest)
        for name in steering.at_turn.get(loop.node, frozenset()) - exempt:
            if name in own or name in frame.f_globals:
                value = own[name] if name in own else frame.f_globals[name]
                yield name, _sample(value)
                if not is_a(value, (list, tuple)):
                    yield from _numbers_in(name, value, steering.attributes - exempt, _DEEPEST)


def _numbers_in(name: str, value: Any, wanted: Names, depth: int) -> Iterator[tuple[str, Any]]:
    """Only numbers, since anything else that an object holds is as likely a cache."""
    if is_a(value, _NUMBERS):
        yield name, _sample(value)
    elif depth and not hasattr(type(value), "state_dict"):
        for key, part in variables.parts(value):
            if f".{key}" in wanted:
                yield from _numbers_in(f"{name}.{key}", part, wanted, depth - 1)


def _sample(value: Any, depth: int = 2) -> Any:
    """A copy of a little of it, which later changes do not reach."""
    if is_a(value, _NUMBERS):
        return value.item() if is_a(value, np.number) else value
    if type(value) is Tensor and value.layout is torch.strided and not value.is_inference():
        return _Held(value.detach(), compat.version(value))
    if is_a(value, np.ndarray):
        value = value.flat[:_MOST_ITEMS].tolist()
    if depth and is_a(value, (list, tuple, deque)):
        return [_sample(each, depth - 1) for each in itertools.islice(value, _MOST_ITEMS)]
    return None if value is None else type(value).__name__


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) != len(other) or any(map(_differ, one, other))
    if isinstance(one, _Held) and isinstance(other, _Held):
        return compat.storage_id(one.tensor) != compat.storage_id(other.tensor)
    return isinstance(one, _Held) or isinstance(other, _Held) or repr(one) != repr(other)


def _described(values: dict[str, Any]) -> dict[str, Any]:
    def described(value: Any) -> Any:
        if isinstance(value, _Held):
            if compat.version(value.tensor) != value.version:
                raise LookupError  # It has since been changed in place.
            return f"tensor {fingerprint_tensors([value.tensor])}"
        return [*map(described, value)] if isinstance(value, list) else value

    state = {}
    for name, value in sorted(values.items()):
        with suppress(LookupError):
            state[name] = described(value)
    return state
