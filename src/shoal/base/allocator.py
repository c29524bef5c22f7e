"""Stopping glibc from giving back, at every step, memory that the next step needs again.

`zero_grad` frees the gradients and backward allocates them anew. If the system gets the pages in
between, it must clear and map each again, which can take a quarter of a step.
"""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # As in malloc.h.
_LEAST_THRESHOLD = 32 << 20  # What glibc would work up to by itself.
_LEAST_MAPPED = 1 << 20  # Smaller holes in the heap are soon filled.
_ALIGNMENT = 64  # As torch's own.
_USERS_OWN = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")

_threshold = 0


def keep_freed_memory(largest_bytes: int) -> None:
    """Reuse blocks of up to this size. Larger ones, such as a dataset, still go back when freed."""
    global _threshold
    wanted = min(max(_LEAST_THRESHOLD, largest_bytes + (1 << 20)), (1 << 31) - 1)
    if wanted <= _threshold or _is_users_choice() or platform.libc_ver()[0] != "glibc":
        return
    _threshold, mallopt = wanted, ctypes.CDLL(None).mallopt
    mallopt(_TRIM_THRESHOLD, -1)
    if not mallopt(_MMAP_THRESHOLD, wanted):
        mallopt(_MMAP_THRESHOLD, _LEAST_THRESHOLD)  # Older releases take no more.


def release_freed_memory() -> None:
    """Give back what is kept. Whatever needs it again must fault the pages in anew."""
    if platform.libc_ver()[0] == "glibc" and not _is_users_choice():
        ctypes.CDLL(None).malloc_trim(0)


def in_huge_pages(nbytes: int, is_inherited: bool = False) -> mmap.mmap:
    """Memory that is quick to touch for the first time, and goes back to the system when freed.

    Unless it `is_inherited`, forks do not get it, and so cause no copy-on-write.
    """
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    for advice in ["MADV_HUGEPAGE"] if is_inherited else ["MADV_HUGEPAGE", "MADV_DONTFORK"]:
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return memory


class Workspace:
    """Memory that is handed out again once no tensor lies in it. Fresh pages must be cleared."""

    def __init__(self, least_bytes: int = _LEAST_MAPPED) -> None:
        self.least_bytes = least_bytes  # Less is taken from the heap.
        self._memory: mmap.mmap | None = None

    def take(self, nbytes: int) -> mmap.mmap:
        # Each tensor refers to it, besides this object and the argument.
        if self._memory is None or len(self._memory) < nbytes or sys.getrefcount(self._memory) > 2:
            self._memory = in_huge_pages(nbytes, is_inherited=True)
        return self._memory


def transient(
    wanted: Sequence[tuple[int, torch.dtype]], device: torch.device, room: Workspace | None = None
) -> list[Tensor]:
    """Flat tensors of these lengths and dtypes, which will be freed at about the same time.

    In glibc's heap, longer-lived tensors would settle in the hole that they leave, the next ones
    would not fit there, and the heap would grow.
    """
    room = room or Workspace()
    spans = [-(-length * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for length, dtype in wanted]
    if device.type != "cpu" or sum(spans) < room.least_bytes:
        return [torch.empty(length, dtype=dtype, device=device) for length, dtype in wanted]
    memory = room.take(sum(spans))
    return [
        torch.frombuffer(memory, dtype=dtype, count=length, offset=offset)
        for (length, dtype), offset in zip(wanted, accumulate(spans, initial=0), strict=False)
    ]


def _is_users_choice() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_tuned = "glibc.malloc.trim_threshold" in tunables or "glibc.malloc.mmap_" in tunables
    return is_tuned or any(name in os.environ for name in _USERS_OWN)
