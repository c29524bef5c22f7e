"""The shared-memory kernel. Every collective raises whatever `on_wait` or a signal raises.

`on_wait` gets the seconds waited so far, or -1 if this rank has left or is a forked child.
`on_mismatch` must raise.
"""

from collections.abc import Callable
from mmap import mmap
from typing import Any, final

PAYLOAD_BYTES: int

def region_bytes(size: int, /) -> int: ...
def memfd_create(name: str, /) -> int:
    """As `os.memfd_create`, which not every build of Python has."""

def checksum(*address_and_bytes: int) -> int:
    """64 bits that depend on the contents and the order of these stretches of memory."""

def configure(
    dlpack: object,
    tensor_type: type,
    parameter_type: type,
    is_negated: Callable[[Any], bool],
    mark_changed: Callable[[Any], None],
    /,
) -> bool:
    """Say how to read tensors. False if `dlpack` is no table of DLPack's C functions."""

@final
class Channel:
    call: Any  # What is under way, for the callbacks. Only `try_all_reduce` sets it by itself.
    round: int  # The last that this rank announced.
    waited_ns: int  # In all, for other ranks to arrive.

    def __new__(
        cls,
        region: mmap,
        rank: int,
        size: int,
        spin_seconds: float,
        on_wait: Callable[[float], None],
        on_mismatch: Callable[[], object] = ...,
        plan: Callable[[Any, Any], tuple[Any, int, int]] = ...,
        /,
    ) -> Channel: ...
    def all_gather(self, key: int, payload: bytes, /) -> list[bytes] | None:
        """Every rank's payload, or None if keys differ."""

    def reduce(self, key: int, dtype: int, op: int, /, *address_and_bytes: int) -> bool:
        """Combine the segments in place; False if keys or segments differ."""

    def reduce_scatter(self, key: int, dtype: int, op: int, /, *address_and_bytes: int) -> bool:
        """Fill the first segment with all ranks' parts for this one, of their second, combined."""

    def broadcast(self, key: int, /, *address_bytes_and_root: int) -> bool:
        """Copy each segment from its root; False if keys or segments differ."""

    def try_reduce(self, key: int, op: int, tensors: list[Any], /) -> bool:
        """`reduce`; or False, with nothing sent, unless they are contiguous, alike and apart."""

    def try_all_reduce(self, tensor: Any, op: Any, /) -> bool:
        """Likewise for one tensor. It asks `plan` for the call, key and op, and remembers them."""

    def missing(self) -> list[int]:
        """The ranks that have not reached the present round."""

    def departed(self) -> list[int]:
        """The ranks that have left for good."""

    def leave(self) -> None:
        """Take part in nothing more, and let go of the region. A forked child tells nobody."""
