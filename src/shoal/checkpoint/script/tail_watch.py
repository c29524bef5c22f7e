"""Whether the tail of a step has done anything that its checkpoint would have to hold."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import final

from shoal.checkpoint.script.loops import Loop
from shoal.checkpoint.script.tail import Ending, Line, Tail


@dataclass
class _Turn:
    loop: Loop
    doubt: Callable[[], None]
    finish: Callable[[Ending, bool], None]
    has_trained: Callable[[], bool]
    had_seen_work: bool
    before: object = None  # A fingerprint of the state, once one is needed.


@final
class TailWatch:
    """One checkpointer's. Most tails only log, so a line is examined only when it first runs."""

    def __init__(self, fingerprint: Callable[[], object]) -> None:
        self.has_seen_work = False  # Whether some tail has called a model or changed the state.
        self._fingerprint = fingerprint
        self._harmless: set[Line] = set()
        self._save_first: set[ast.AST] = set()  # Loops that train after `save`, and not before.
        self._turn: _Turn | None = None

    def applies_to(self, loop: Loop) -> bool:
        return bool(loop.rest) and loop.node not in self._save_first

    def begin(
        self,
        frame: FrameType,
        loop: Loop,
        is_written: bool,
        has_trained: Callable[[], bool],
        doubt: Callable[[], None],
        finish: Callable[[Ending, bool], None],
    ) -> None:
        """`doubt` is called once the tail does work. `finish` hears whether the state changed."""
        self.cancel()
        self._turn = _Turn(loop, doubt, finish, has_trained, self.has_seen_work)
        self._turn.before = self._fingerprint() if is_written else None
        Tail.follow(frame, loop, self)

    def cancel(self, has_trained: bool = False) -> None:
        """A tail that trains is the next step, in a loop that saves first. A resume repeats it."""
        if (turn := self._turn) is not None:
            self._turn = None
            if has_trained:
                self._save_first.add(turn.loop.node)
                self.has_seen_work = turn.had_seen_work
            if tail := Tail.current():
                tail.leave(self)
            turn.finish(Ending.LEFT_LOOP, False)

    def on_line(self, line: Line) -> None:
        if (turn := self._turn) and turn.before is None and not self.has_seen_work:
            turn.before = None if line in self._harmless else self._fingerprint()

    def on_busy(self) -> None:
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
