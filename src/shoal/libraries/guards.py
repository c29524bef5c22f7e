"""Code that the chief runs by itself under a library's *guard*, as in `if is_main_process:`.

Nothing marks where such a block ends. So before a step that takes all replicas, the chief finds out
whether the others come to the same lines, or have gone on to wait somewhere else.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import final

from shoal.groups.calls import named
from shoal.whole.context import Context

_WAITING = named("`wait_for_everyone()` or `main_process_first()`")


@final
class Guards:
    def __init__(self, context: Context) -> None:
        self.context, self.group = context, context.replica.group
        self._takes_turns = False

    def is_chief(self) -> bool:
        self.context.has_guards = True
        return self.group.rank == 0

    def is_apart(self, is_for_all: bool = False) -> bool:
        """Whether the others will not join this replica here. `is_for_all` rules a guard out."""
        context = self.context
        if self._takes_turns or context.scope != "whole batch" or not context.creator.is_running:
            return True
        must_ask = not is_for_all and (self.group.rank > 0 or context.has_guards)
        return must_ask and not context.journal.is_common(_site())

    def wait(self, is_for_all: bool = False) -> None:
        """A barrier, after which the chief's draws count for all. Under a guard there is none."""
        if not self.is_apart(is_for_all):
            self.context.take_chiefs_streams(_WAITING)

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        if self.is_apart():
            yield
            return
        if self.group.rank:
            self.group.all_gather_bytes(_WAITING)
        self._takes_turns = True
        try:
            yield
        finally:
            self._takes_turns = False
            if not self.group.rank:
                self.group.all_gather_bytes(_WAITING)
        self.wait(is_for_all=True)  # The others may have loaded what the chief drew or computed.


def _site() -> int:
    """A digest of the lines that led here. Shoal's and torch's may differ by replica."""
    lines = []
    for frame, line in walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("shoal", "torch"):
            lines.append(line)
        if frame.f_code.co_name == "<module>":
            break
    return hash((*lines,))
