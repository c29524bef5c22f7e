"""Memory that exists once a host, and acts as if each replica had its own.

A *region* is shared memory that each replica maps twice. The update writes through one mapping. The
user's tensors lie in the other, which is copy-on-write: they show the new values with no copy,
while an edit by hand, even through `.data`, stays in this replica's own pages. The next step asks
the system which pages those are.

Regions are written to only inside a step, which all replicas take together. So a tensor that is
left in one, after its optimizer or strategy has gone, is as good as private.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal import compat
from shoal.base import forks, pages
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.regions import RegionError, new_memory

_SHARING = named("optimizer.step(), sharing memory")
_HOME = "_shoal_home"  # An attribute of the storage, which no copy or pickle has.


class Region:
    """A slot for each of `sizes`. Every replica of the host makes it, or raises `RegionError`."""

    def __init__(self, host: Group, sizes: Sequence[int], alignment: int) -> None:
        self.host = weakref.ref(host)
        self.starts = [0, *accumulate(_round_up(size, alignment) for size in sizes)]
        nbytes = _round_up(self.starts[-1] or 1, mmap.PAGESIZE)
        # These only reserve the addresses, at which `_map` puts one memory after another.
        self.shared, self.view = (mmap.mmap(-1, nbytes) for _ in range(2))
        self.address = pages.address_of(self.view)
        self._forks = forks.count()
        with new_memory(partial(host.all_gather_bytes, _SHARING), host.rank, nbytes, self._map):
            pass
        answers = all_gather_json(host, _SHARING, self._shows_edits() and secrets.token_hex(8))
        if not all(answers):
            raise RegionError("some replica cannot tell which pages it has written to")
        self.name: str = answers[0]

    @property
    def was_forked(self) -> bool:
        return self._forks != forks.count()

    def leave_to_children(self, host: Group) -> None:
        """If any replica has forked, go on in a copy, so that the child's values stay as they are.

        Every replica calls this, or raises `RegionError`. Addresses and edits are kept.
        """
        if not any(all_gather_json(host, _SHARING, self.was_forked)):
            return
        count, nbytes = forks.count(), len(self.view)

        def copy_my_part(descriptor: int) -> None:
            start, stop = (nbytes * rank // host.size for rank in (host.rank, host.rank + 1))
            while start < stop:
                start += os.pwrite(descriptor, memoryview(self.shared)[start:stop], start)

        meet = partial(host.all_gather_bytes, _SHARING)
        with new_memory(meet, host.rank, nbytes, copy_my_part) as descriptor:
            by_page = np.frombuffer(self.view, np.uint8).reshape(-1, mmap.PAGESIZE)
            edits = by_page[edited := self.edited_pages()]
            self._map(descriptor)
            by_page[edited] = edits
        self._forks = count

    def edited_pages(self) -> np.ndarray:
        return pages.copied_pages(self.address, len(self.view))

    def edited_slots(self) -> set[int]:
        """For slots of whole pages."""
        if not len(edited := self.edited_pages()):
            return set()
        slots = np.searchsorted(self.starts, edited * mmap.PAGESIZE, side="right") - 1
        return set(np.unique(slots).tolist())

    def _map(self, descriptor: int) -> None:
        pages.map_over(self.shared, descriptor, mmap.MAP_SHARED)
        pages.map_over(self.view, descriptor, mmap.MAP_PRIVATE)

    def _shows_edits(self) -> bool:
        """Try it, since some sandboxes have no page map or count no faults."""
        try:
            was_clean, faults = not len(self.edited_pages()), pages.page_faults()
            self.view[0] = 0
            return was_clean and pages.page_faults() > faults and len(self.edited_pages()) == 1
        except OSError:
            return False
        finally:
            self.view.madvise(mmap.MADV_DONTNEED)


class Allocation(NamedTuple):
    """A tensor's place in a region."""

    region: Region
    slot: int

    @staticmethod
    def of(tensor: Tensor) -> "Allocation | None":
        home: Allocation | None = vars(tensor.untyped_storage()).get(_HOME)
        is_there = home and tensor.data_ptr() == home.region.address + home.offset
        return home if is_there else None

    @property
    def offset(self) -> int:
        return self.region.starts[self.slot]

    def for_update(self, like: Tensor) -> Tensor:
        return self._tensor_in(self.region.shared, like)

    def for_user(self, like: Tensor) -> Tensor:
        tensor = self._tensor_in(self.region.view, like)
        vars(tensor.untyped_storage())[_HOME] = self
        return tensor

    def drop_edits(self) -> None:
        length = self.region.starts[self.slot + 1] - self.offset
        self.region.view.madvise(mmap.MADV_DONTNEED, self.offset, length)

    def _tensor_in(self, memory: mmap.mmap, like: Tensor) -> Tensor:
        """Laid out as `like`, in a storage of its own: `torch.save` writes whole storages."""
        with torch.inference_mode(False):
            if not (count := like.numel()):
                return torch.empty_like(like, device="cpu")
            flat = torch.frombuffer(memory, dtype=like.dtype, count=count, offset=self.offset)
            return flat.as_strided(like.shape, like.stride()).detach()


def movability() -> Callable[[Tensor], bool]:
    """A test of whether a tensor can be given other memory, and nothing be left on the old."""
    mappings = pages.shared_mappings()

    def can_move(tensor: Tensor) -> bool:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        if not is_alone(tensor) or storage.is_shared():
            return False
        if storage.resizable() or Allocation.of(tensor):
            return True
        return not compat.storage.is_borrowed(storage) and not any(address in m for m in mappings)

    return can_move


def move_out(tensor: Tensor) -> None:
    if Allocation.of(tensor) and is_alone(tensor):
        with torch.inference_mode(False):
            tensor.data = tensor.detach().clone()


def is_alone(tensor: Tensor) -> bool:
    """Another tensor on the same memory, as in a kept `state_dict()`, would be left behind."""
    return compat.storage_users(tensor) == 1


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
