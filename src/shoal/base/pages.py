"""What Linux can tell of this process's pages, and do with them."""

import ctypes
import io
import mmap
import os
from pathlib import Path

import numpy as np

# The top three bits of an entry in `/proc/self/pagemap`. The third is set for a page of a file.
_PRESENT, _SWAPPED = 0b100, 0b010
_MAP_FIXED = 0x10


def copied_pages(address: int, nbytes: int) -> np.ndarray:
    """Which pages of a copy-on-write mapping were written to, counting from 0. Raises `OSError`."""
    length, start = nbytes // mmap.PAGESIZE * 8, address // mmap.PAGESIZE * 8
    with io.FileIO("/proc/self/pagemap") as file:  # `open` is watched, and would take longer.
        entries = os.pread(file.fileno(), length, start)
    flags = np.frombuffer(entries, np.uint64) >> 61
    return np.flatnonzero((flags == _PRESENT) | (flags == _SWAPPED))


def page_faults() -> int:
    """How many this process has had. No page is copied without one."""
    import resource  # Windows has none.

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def shared_mappings() -> list[range]:
    """The addresses at which a write reaches a file or another process."""
    rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    return [
        range(*(int(end, 16) for end in addresses.split(b"-")))
        for addresses, access, *_ in rows
        if access.endswith(b"s")
    ]


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def map_over(memory: mmap.mmap, descriptor: int, flags: int) -> None:
    """Make `memory` show a file instead, at the same address. Raises `OSError`."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    address, access = address_of(memory), mmap.PROT_READ | mmap.PROT_WRITE
    where = ctypes.c_void_p(address), ctypes.c_size_t(len(memory))
    if call(*where, access, flags | _MAP_FIXED, descriptor, ctypes.c_long(0)) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
