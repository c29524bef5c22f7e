"""The shared-memory kernel. Every collective raises whatever `on_wait` or a signal raises.

`on_wait` gets the seconds waited so far, or -1 if this rank has left and cannot wait at all.
"""

from collections.abc import Callable
from mmap import mmap
from typing import final

NOTE_BYTES: int

def region_bytes(size: int, /) -> int: ...

@final
class Channel:
    def __new__(
        cls,
        region: mmap,
        rank: int,
        size: int,
        spin_seconds: float,
        on_wait: Callable[[float], None],
        /,
    ) -> Channel: ...
    def meet(self, key: int, note: bytes, /) -> list[bytes] | None:
        """Every rank's note, or None if keys differ."""

    def reduce(self, key: int, dtype: int, op: int, /, *address_and_bytes: int) -> bool:
        """Combine the segments in place; False if keys or segments differ."""

    def spread(self, key: int, /, *address_bytes_and_root: int) -> bool:
        """Copy each segment from its root; False if keys or segments differ."""

    def missing(self) -> list[int]:
        """The ranks that have not reached the present round."""

    def departed(self) -> list[int]:
        """The ranks that have left for good."""

    def leave(self) -> None: ...
