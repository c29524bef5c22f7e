"""Following the *tail* of a step: the code between `save` and the next turn of the loop.

A resumed run begins with that next turn, so a checkpoint must hold whatever the tail does, such as
an evaluation's draws or a scheduler's step. Python has one way to hear of a loop's next turn, which
is the tracing that debuggers use. It is on only for as long as the tail runs.
"""

import sys
import threading
from collections.abc import Callable
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any, Protocol, final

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


class Listener(Protocol):
    def on_line(self, line: Line) -> None:
        """It is about to run."""

    def on_busy(self) -> None:
        """The tail has called a model, so it is more than a line of logging."""

    def on_end(self, ending: Ending, lines: set[Line]) -> None: ...


@final
class Tail:
    """All checkpointers that save in one turn share it."""

    def __init__(self, loop: Loop) -> None:
        self.then: Callable[[], None] | None = None  # To call last, if the loop goes on.
        self._loop = loop
        self._listeners: list[Listener] = []
        self._lines: set[Line] = set()
        self._has_raised = False

    @staticmethod
    def current() -> "Tail | None":
        tail: Tail | None = getattr(_thread, "tail", None)
        return tail

    @classmethod
    def follow(cls, frame: FrameType, loop: Loop, listener: Listener) -> None:
        """With a debugger attached, the tail is taken to be empty."""
        tail = cls.current()
        if tail and (tail._loop.node is not loop.node or loop.frame.f_trace != tail._on_event):
            tail._end(Ending.LEFT_LOOP)
            tail = None
        if tail is None and sys.gettrace() is not None:
            return listener.on_end(Ending.NEXT_TURN, set())
        _thread.tail = tail = tail or cls(loop)
        tail._listeners.append(listener)
        for each in callers(frame):
            each.f_trace = tail._on_event
            if each is loop.frame:
                break
        sys.settrace(tail._on_call)

    def leave(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners.remove(listener)
        if not self._listeners and self.then is None:
            self._end(Ending.LEFT_LOOP)

    @compat.uncompiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code is _CALLING_A_MODULE:
            # Only the loop's own lines matter now. A frame has no attribute "call", so for each
            # new one this tracer returns None, and being written in C it costs next to nothing.
            sys.settrace(getattr)
            for listener in self._listeners:
                listener.on_busy()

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
            for listener in self._listeners:
                listener.on_line(line)

    def _end(self, ending: Ending) -> None:
        _thread.tail = None
        if self._loop.frame.f_trace == self._on_event:  # Otherwise a debugger has taken over.
            self._loop.frame.f_trace = None
            sys.settrace(None)
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener.on_end(ending, self._lines)
        if self.then is not None and ending is Ending.NEXT_TURN:
            self.then()
