"""What Linux can tell of this process's pages."""

import mmap
import os
from pathlib import Path

import numpy as np

# The top three bits of an entry in `/proc/self/pagemap`. The third is set for a page of a file.
_PRESENT, _SWAPPED = 0b100, 0b010


def copied_pages(address: int, nbytes: int) -> np.ndarray:
    """Which pages of a copy-on-write mapping were written to, counting from 0. Raises `OSError`."""
    descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
    try:
        entries = os.pread(descriptor, nbytes // mmap.PAGESIZE * 8, address // mmap.PAGESIZE * 8)
    finally:
        os.close(descriptor)
    flags = np.frombuffer(entries, np.uint64) >> 61
    return np.flatnonzero((flags == _PRESENT) | (flags == _SWAPPED))


def page_faults() -> int:
    """How many this process has had. No page is copied without one."""
    import resource  # Windows has none.

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def private_file_mappings() -> list[range]:
    """The addresses at which files are mapped copy-on-write, as safetensors maps weights."""
    rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    return [
        range(*(int(end, 16) for end in addresses.split(b"-")))
        for addresses, access, _, _, inode, *_ in rows
        if access.endswith(b"p") and inode != b"0"
    ]
