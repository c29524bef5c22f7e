"""Torch's private names for the memory behind a tensor."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage


def is_borrowed(storage: UntypedStorage) -> bool:
    """Whether its memory is another object's, such as a NumPy array's, which may still show it."""
    sample = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    return _deleter(storage) == _deleter(sample)


def _deleter(storage: UntypedStorage) -> int:
    """The function that frees its memory. In `c10::StorageImpl` that follows the address."""
    words = list((ctypes.c_size_t * 8).from_address(storage._cdata))
    return int(words[words.index(storage.data_ptr()) + 1])


class Moves:
    """Calls of `share_memory_`, which moves a tensor's memory, and frees the old.

    Sending a tensor to another process calls it too, and a pool or a queue does so from a thread
    of its own, at any moment. Code that holds `lock` may rely on addresses.
    """

    def __init__(self) -> None:
        self.count = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)  # Its holder may be left behind.
        for name in "_share_fd_cpu_", "_share_filename_cpu_":
            setattr(UntypedStorage, name, self._counted(getattr(UntypedStorage, name)))

    def _renew_lock(self) -> None:
        self.lock = threading.RLock()

    def _counted(self, move: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(move)
        def counted(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                self.count += 1
                return move(*args, **kwargs)

        return counted


watch_moves = functools.cache(Moves)  # Torch is left as it is until the first call.
