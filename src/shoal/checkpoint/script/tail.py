"""Following the *tail* of a step: the code between `save` and the next turn of the loop.

A resumed run begins with that next turn, so a checkpoint must hold whatever the tail does, such as
an evaluation's draws or a scheduler's step. Python has one way to hear of a loop's next turn, which
is the tracing that debuggers use. It is on only for as long as the tail runs.
"""

import ast
import dis
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, final

from torch import nn

from shoal import compat
from shoal.checkpoint.script.loops import Loop, callers

_CALLING_A_MODULE = nn.Module.__call__.__code__
_thread = threading.local()

Line = tuple[CodeType, int]


class Ending(Enum):
    NEXT_TURN = auto()
    LEFT_LOOP = auto()  # By `break` or `return`.
    RAISED = auto()


@final
class Tail:
    """All checkpointers that save in one turn share it."""

    def __init__(self, loop: Loop) -> None:
        self.then: Callable[[], None] | None = None  # To call last, if the loop goes on.
        self._loop = loop
        self._watches: list[TailWatch] = []
        self._lines: set[Line] = set()
        self._has_raised = False

    @staticmethod
    def current() -> "Tail | None":
        tail: Tail | None = getattr(_thread, "tail", None)
        return tail

    @classmethod
    def follow(cls, frame: FrameType, loop: Loop, watch: "TailWatch") -> None:
        """With a debugger attached, the tail is taken to be empty."""
        tail = cls.current()
        if tail and (tail._loop.node is not loop.node or loop.frame.f_trace != tail._on_event):
            tail._end(Ending.LEFT_LOOP)
            tail = None
        if tail is None and sys.gettrace() is not None:
            return watch.on_end(Ending.NEXT_TURN, set())
        _thread.tail = tail = tail or cls(loop)
        tail._watches.append(watch)
        for each in callers(frame):
            each.f_trace = tail._on_event
            if each is loop.frame:
                break
        sys.settrace(tail._on_call)

    def leave(self, watch: "TailWatch") -> None:
        if watch in self._watches:
            self._watches.remove(watch)
        if not self._watches and self.then is None:
            self._end(Ending.LEFT_LOOP)

    @compat.uncompiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code is _CALLING_A_MODULE:
            # Only the loop's own lines matter now. A frame has no attribute "call", so for each
            # new one this tracer returns None, and being written in C it costs next to nothing.
            sys.settrace(getattr)
            for watch in self._watches:
                watch.on_busy()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        loop, line = self._loop, (frame.f_code, frame.f_lineno)
        if event == "exception":
            self._has_raised |= not issubclass(argument[0], StopIteration)
        elif frame is loop.frame and (event == "return" or not loop.holds(frame.f_lineno)):
            self._end(Ending.RAISED if self._has_raised else Ending.LEFT_LOOP)
        elif frame is loop.frame and loop.begins_turn(frame.f_lineno):
            self._end(Ending.NEXT_TURN)
        elif event == "line" and line not in self._lines:
            self._lines.add(line)
            for watch in self._watches:
                watch.on_line(line)

    def _end(self, ending: Ending) -> None:
        _thread.tail = None
        if self._loop.frame.f_trace == self._on_event:  # Otherwise a debugger has taken over.
            self._loop.frame.f_trace = None
            sys.settrace(None)
        watches, self._watches = self._watches, []
        for watch in watches:
            watch.on_end(ending, self._lines)
        if self.then is not None and ending is Ending.NEXT_TURN:
            self.then()


@dataclass
class _Turn:
    loop: Loop
    doubt: Callable[[], None]
    finish: Callable[[Ending, bool], None]
    has_trained: Callable[[], bool]
    had_seen_work: bool
    is_noted: bool  # Whether survivors could write this step.
    before: object = None  # A fingerprint of the state, once one is needed.


@final
class TailWatch:
    """Whether a tail has done anything that one checkpointer's step would have to hold.

    A line that has changed nothing so far may do so later, as a moving average does after a
    warm-up. So it is examined at every step that may be written; at others, only when it is new.
    """

    def __init__(self, fingerprint: Callable[[], object]) -> None:
        self.has_seen_work = False  # Whether some tail has called a model or changed the state.
        self._fingerprint = fingerprint
        self._harmless: set[Line] = set()
        self.save_first: set[ast.AST] = set()  # Loops that train after `save`, and not before.
        self._turn: _Turn | None = None

    def applies_to(self, loop: Loop) -> bool:
        return bool(loop.rest) and loop.node not in self.save_first

    def begin(
        self,
        frame: FrameType,
        loop: Loop,
        is_written: bool,
        is_noted: bool,
        has_trained: Callable[[], bool],
        doubt: Callable[[], None],
        finish: Callable[[Ending, bool], None],
    ) -> None:
        """`doubt` is called once the tail does work. `finish` hears whether the state changed."""
        self.cancel()
        self._turn = _Turn(loop, doubt, finish, has_trained, self.has_seen_work, is_noted)
        self._turn.before = self._fingerprint() if is_written else None
        Tail.follow(frame, loop, self)

    def cancel(self, has_trained: bool = False) -> None:
        """A tail that trains is the next step, in a loop that saves first. A resume repeats it."""
        if (turn := self._turn) is not None:
            self._turn = None
            if has_trained:
                self.save_first.add(turn.loop.node)
                self.has_seen_work = turn.had_seen_work
            if tail := Tail.current():
                tail.leave(self)
            turn.finish(Ending.LEFT_LOOP, False)

    def on_line(self, line: Line) -> None:
        """It is about to run."""
        if (turn := self._turn) and turn.before is None and not self.has_seen_work:
            is_trusted = line in self._harmless and not turn.is_noted
            turn.before = None if is_trusted or _only_reads(*line) else self._fingerprint()

    def on_busy(self) -> None:
        """The tail has called a model, so it is more than a line of logging."""
        if self._turn:
            self.has_seen_work = True
            self._turn.doubt()

    def on_end(self, ending: Ending, lines: set[Line]) -> None:
        if (turn := self._turn) is None:
            return
        if turn.has_trained():
            return self.cancel(has_trained=True)
        self._turn, has_changed = None, False
        if ending is Ending.LEFT_LOOP:  # What it did on its way out, no resume has to repeat.
            self.has_seen_work = turn.had_seen_work
        elif turn.before is not None and (has_changed := turn.before != self._fingerprint()):
            self.has_seen_work = True
            turn.doubt()
        elif turn.before is not None:
            self._harmless |= lines
        turn.finish(ending, has_changed)


@lru_cache(4096)
def _only_reads(code: CodeType, line: int) -> bool:
    """Whether a line is like `if step % 100 == 0:`, with no call and no write to an object."""
    return not any(
        each.opname.startswith(("CALL", "FOR_ITER", "STORE_ATTR", "STORE_S", "DELETE"))
        or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        for each in dis.get_instructions(code)
        if each.positions and each.positions.lineno == line
    )
