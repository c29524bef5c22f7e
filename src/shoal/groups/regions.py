"""Memory that several processes map, and that vanishes with the last of them."""

import json
import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack


class RegionError(OSError):
    """Some process could not map the region. Every process raises this, with the same text."""


def share_region(
    all_gather: Callable[[bytes], list[bytes]],
    rank: int,
    nbytes: int,
    access: tuple[int, ...] = (mmap.ACCESS_WRITE,),
) -> list[mmap.mmap]:
    """Map the same new, zeroed memory in every process, once for each kind of `access`.

    Every process calls this. `all_gather` passes a payload from each to all.
    """
    with ExitStack() as stack:
        address, failure, maps = b"", b"", []
        try:
            if rank == 0:
                descriptor, address = create_memory(nbytes)
                stack.callback(os.close, descriptor)
        except (OSError, AttributeError) as error:  # Only Linux has `memfd_create`.
            failure = str(error).encode()
        address = all_gather(address)[0]
        try:
            if address:
                descriptor = open_memory(address)
                stack.callback(os.close, descriptor)
                maps = [mmap.mmap(descriptor, nbytes, access=kind) for kind in access]
        except OSError as error:
            failure = str(error).encode()
        for who, text in enumerate(all_gather(failure)):
            if text:
                raise RegionError(f"shared memory failed on replica {who}: {text.decode()}")
    return maps


def create_memory(nbytes: int) -> tuple[int, bytes]:
    """A descriptor of new memory, and the address by which others open it while that is open."""
    # A memfd has no file to leave behind, and is not bound by the size of /dev/shm.
    name = f"shoal-{secrets.token_hex(8)}"
    descriptor = os.memfd_create(name)
    try:
        os.posix_fallocate(descriptor, 0, nbytes)  # Fail now, not with a bus error at first touch.
    except OSError:
        os.close(descriptor)
        raise
    return descriptor, json.dumps([os.getpid(), descriptor, name]).encode()


def open_memory(address: bytes) -> int:
    pid, descriptor, name = json.loads(address)
    path = f"/proc/{int(pid)}/fd/{int(descriptor)}"
    # In another container or on another machine, the same path is some unrelated file.
    if not os.readlink(path).startswith(f"/memfd:{name}"):
        raise OSError("the processes do not see the same /proc")
    return os.open(path, os.O_RDWR)
