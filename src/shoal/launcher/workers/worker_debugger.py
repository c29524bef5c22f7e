"""The worker's side of `breakpoint()`, `pdb.set_trace()` and `pdb.post_mortem()`.

A worker has no standard input. So the chief's debugger asks the launcher for each line, which reads
it from the terminal.
"""

import io
import os
import sys
from types import FrameType, ModuleType
from typing import Any

# It travels in standard output, so that it cannot overtake what the debugger has printed.
REQUEST = b"\0shoal: the debugger wants a line\0"
END_OF_INPUT = b"\x04\n"
DESCRIPTOR_VARIABLE = "SHOAL_DEBUGGER_INPUT"  # Where the lines come from, if there is a terminal.


class _TypedLines(io.TextIOBase):
    """Stands in for `sys.stdin` while the debugger has the floor."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._answers = io.FileIO(descriptor, closefd=False)
        self._requests = os.dup(1)  # The script may redirect its own.

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        os.write(self._requests, REQUEST)
        line = self._answers.readline()
        return "" if line == END_OF_INPUT else line.decode(errors="replace")


class Debugger:
    """Adapts `pdb` to this worker, if it is ever imported."""

    def __init__(self) -> None:
        descriptor = os.environ.pop(DESCRIPTOR_VARIABLE, "")
        self._lines = _TypedLines(int(descriptor)) if descriptor else None
        self._is_chief = os.environ.get("RANK") == "0"
        self._passed: set[str] = set()

    def adapt(self, pdb: ModuleType) -> None:
        if not hasattr(pdb, "Pdb"):  # The script has a `pdb.py` of its own.
            return
        interact = pdb.Pdb.interaction  # Every way into the debugger stops here.

        def interaction(debugger: Any, frame: FrameType | None, *args: Any) -> None:
            has_own_input = not debugger.use_rawinput and debugger.stdin is not sys.stdin
            if has_own_input:  # As one that listens on a socket does.
                interact(debugger, frame, *args)
            elif self._lines is not None:
                usual = sys.stdin, debugger.stdin
                sys.stdin = debugger.stdin = self._lines
                try:
                    interact(debugger, frame, *args)
                finally:
                    sys.stdin, debugger.stdin = usual
            elif self._is_chief:
                self._tell(
                    frame,
                    "has no terminal to read from. Start `shoal run` on one, or set "
                    "PYTHONBREAKPOINT=0 to pass over `breakpoint()`.",
                )
                interact(debugger, frame, *args)  # Which quits, as under plain `python`.
            else:
                self._tell(
                    frame,
                    "is passed over: only replica 0 gets one. To see another's values, print "
                    "or `gather` them.",
                )
                debugger.set_continue()

        pdb.Pdb.interaction = interaction

    def _tell(self, frame: FrameType | None, what: str) -> None:
        place = f" in {os.path.basename(frame.f_code.co_filename)}" if frame else ""
        if place not in self._passed:
            self._passed.add(place)
            print(f"shoal: the debugger at a breakpoint{place} {what}", file=sys.stderr)
