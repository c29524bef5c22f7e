"""Memory that several processes map, and that vanishes with the last of them."""

import ctypes
import json
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_MFD_CLOEXEC = 1


class RegionError(OSError):
    """Some process could not map the region. Every process raises this, with the same text."""


@contextmanager
def new_memory(
    all_gather: Callable[[bytes], list[bytes]], rank: int, nbytes: int, use: Callable[[int], None]
) -> Iterator[int]:
    """A descriptor of the same new, zeroed memory in every process, once all have run `use` on it.

    Every process calls this. `all_gather` passes a payload from each to all.
    """
    with ExitStack() as stack:
        address, failure = b"", b""
        try:
            if rank == 0:
                descriptor, address = create_memory(nbytes)
                stack.callback(os.close, descriptor)
        except OSError as error:
            failure = str(error).encode()
        address = all_gather(address)[0]
        try:
            if address:
                descriptor = open_memory(address)
                stack.callback(os.close, descriptor)
                use(descriptor)
        except OSError as error:
            failure = str(error).encode()
        for who, text in enumerate(all_gather(failure)):
            if text:
                raise RegionError(f"shared memory failed on replica {who}: {text.decode()}")
        yield descriptor


def create_memory(nbytes: int) -> tuple[int, bytes]:
    """A descriptor of new memory, and the address by which others open it while that is open."""
    descriptor = create_memfd(name := f"shoal-{secrets.token_hex(8)}")
    try:
        os.posix_fallocate(descriptor, 0, nbytes)  # Fail now, not with a bus error at first touch.
    except OSError:
        os.close(descriptor)
        raise
    return descriptor, json.dumps([os.getpid(), descriptor, name]).encode()


def create_memfd(name: str) -> int:
    """An empty file in memory. It leaves nothing behind, and is not bound by /dev/shm's size."""
    if sys.platform != "linux":
        raise OSError("only Linux has `memfd_create`")
    # A Python that was built for an old C library, as conda-forge's is, lacks `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def open_memory(address: bytes | str) -> int:
    """A descriptor of the memory at `address`. Raises `OSError` if it is no longer there."""
    pid, descriptor, name = json.loads(address)
    # The path may lead to some unrelated file: in another container, or because the owner has just
    # reused the number. So take hold of the file first, and then check the one that we hold.
    # With O_PATH that does nothing to it, even if it is a pipe or a device.
    held = os.open(f"/proc/{int(pid)}/fd/{int(descriptor)}", os.O_PATH)
    try:
        if not os.readlink(f"/proc/self/fd/{held}").startswith(f"/memfd:{name}"):
            raise OSError("the processes do not see the same /proc")
        return reopen(held)
    finally:
        os.close(held)


def reopen(descriptor: int) -> int:
    """Open the same file anew. Unlike a duplicate, the result has locks of its own."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
