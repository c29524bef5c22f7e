"""The shared-memory kernel. Every collective raises whatever the owner or a signal raises."""

from mmap import mmap
from typing import Any, final

from shoal.groups.calls import Call

PAYLOAD_BYTES: int

def region_bytes(size: int, /) -> int: ...
def flag_nonzero_rows(memory: memoryview, flags: memoryview, /) -> None:
    """`memory` has a row for each of the cleared `flags`. Set those whose row has a bit set."""

def configure(
    dlpack: object, tensor: type, parameter: type, is_neg: object, mark_changed: object, /
) -> None:
    """Say how to read tensors. Unless `dlpack` is DLPack's table of C functions, none is read."""

@final
class Channel:
    """It calls its owner's `_on_wait(call, seconds)` during a wait. `_mismatch(call)` must raise,
    as must `_on_closed(call)`, which is for a rank that has left or is a forked child."""

    round: int  # The last that this rank announced.
    waited_ns: int  # In all, for other ranks to arrive.

    def __new__(
        cls, region: mmap, rank: int, size: int, spin_ns: int, owner: Any, /
    ) -> Channel: ...
    def all_gather(self, call: Call, payload: bytes, /) -> list[bytes] | None:
        """Every rank's payload, or None if keys differ."""

    def run(self, call: Call, kind: int, segments: bytes, dtype: int = 0, op: int = 0, /) -> bool:
        """A collective of channel.h, on an array of its `struct segment`."""

    def try_reduce(self, call: Call, tensors: list[Any], op: int, /) -> bool:
        """All-reduce; or False, with nothing sent, unless they are contiguous, alike and apart."""

    def try_all_reduce(self, tensor: Any, op: Any, /) -> bool:
        """Likewise for one. It asks the owner's `_plan` for the call and op, and remembers them."""

    def states(self) -> str:
        """For each rank, "+" if it has reached the present round; else "x" if it left, or "?"."""

    def leave(self) -> None:
        """Take part in nothing more, and let go of the region. A forked child tells nobody."""
