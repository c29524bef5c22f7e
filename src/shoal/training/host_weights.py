"""Weights that exist once a host.

A *region* is shared memory that each replica maps twice. The update writes new weights through one
mapping. The user's parameters lie in the other, which is copy-on-write: they show the new weights
with no copy, while an edit by hand, even through `.data`, stays in this replica's own pages. So
`p.mul_(0.9)` applies once, however many replicas run it. The next step asks the system which pages
those are, takes the edit up, and drops them.

Regions are written to only inside a step, which all replicas take together. So a parameter that is
left in one, after its optimizer or strategy has gone, is as good as private.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.base import compat, pages
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.regions import RegionError, share_region, tensor_in
from shoal.training.shards import Shard, flat

_SHARING = named("optimizer.step(), sharing the weights")
_HOME = "_shoal_home"  # An attribute of the storage, which no copy or pickle has.
_MOVABLE = "movable"
_LEAST_BYTES = 16 << 10  # A parameter takes whole pages, and a small one is copied in no time.
_LEAST_REGION_BYTES = 512 << 10  # Copying less is quicker than asking the system about edits.

# Taking up an edit costs several times what copying does. So a parameter is *restless*, and goes
# back to being copied, once it has been edited or replaced this often, at most this far apart.
_RESTLESS_EDITS, _RESTLESS_STEPS = 4, 8

_regions = weakref.WeakSet["_Region"]()


class _Region:
    """Slots of whole pages, one for each parameter. Every replica of the host makes it at once."""

    def __init__(self, host: Group, name: str, sizes: Sequence[int]) -> None:
        self.host, self.name = weakref.ref(host), name
        lengths = [-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes]
        self.starts = [0, *accumulate(lengths)]
        meet, access = (
            partial(host.all_gather_bytes, _SHARING),
            (mmap.ACCESS_WRITE, mmap.ACCESS_COPY),
        )
        self.shared, self.view = share_region(meet, host.rank, self.starts[-1], access)
        self.address = torch.frombuffer(self.view, dtype=torch.uint8).data_ptr()
        self.was_forked = False
        self._edited: set[int] = set()
        self._faults = -1
        _regions.add(self)

    def edited_slots(self) -> set[int]:
        if (faults := pages.page_faults()) != self._faults:
            self._faults = faults
            copied = pages.copied_pages(self.address, len(self.view)) * mmap.PAGESIZE
            before = copied.searchsorted(self.starts) if len(copied) else ()
            self._edited = {i for i in range(len(before) - 1) if before[i] < before[i + 1]}
        return self._edited

    def drop_edits(self, slot: int) -> None:
        start, stop = self.starts[slot : slot + 2]
        self.view.madvise(mmap.MADV_DONTNEED, start, stop - start)
        self._edited.discard(slot)

    def shows_edits(self) -> bool:
        """Try it, since some sandboxes have no page map, and others an empty one."""
        try:
            was_clean = not self.edited_slots()
            self.view[0] = 1
            return was_clean and self.edited_slots() == {0}
        except OSError:
            return False
        finally:
            self.drop_edits(0)


def _before_fork() -> None:
    """Copy every page, so that the child keeps the weights as they are now."""
    for region in list(_regions):
        region.was_forked = True
        region.view[:: mmap.PAGESIZE] = region.view[:: mmap.PAGESIZE]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


class _Home(NamedTuple):
    region: _Region
    slot: int

    @staticmethod
    def of(parameter: Tensor) -> "_Home | None":
        home: _Home | None = vars(parameter.untyped_storage()).get(_HOME)
        is_there = home and parameter.data_ptr() == home.region.address + home.offset
        return home if is_there else None

    @property
    def offset(self) -> int:
        return self.region.starts[self.slot]


class HostWeights:
    """One optimizer's use of regions. Two that step one parameter find it in the same place."""

    def __init__(self, host: Group) -> None:
        self.is_stale = False  # Some parameter has become restless.
        self._host = host
        self._homes: dict[int, _Home] = {}  # By the parameter's `id`, as are the edits.
        self._edits: dict[int, tuple[int, int]] = {}  # The step of the latest, and the streak.
        self._steps = 0
        self._updated: dict[_Region, dict[int, list[Shard]]] = {}  # By slot.

    def share(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Move what can be moved. Every replica calls this, with no shard left on the parameters.

        Returns the tensor through which to update each, or None for one that stays private.
        """
        for parameter in parameters:
            if self._homes.get(id(parameter)) not in (None, _Home.of(parameter)):
                self._note_edit(parameter)
        self.is_stale, self._homes, self._updated = False, {}, {}
        files = pages.private_file_mappings()
        mine = [secrets.token_hex(8), *(self._describe(each, files) for each in parameters)]
        (name, *_), *columns = zip(*all_gather_json(self._host, _SHARING, mine), strict=True)

        movers = []
        for parameter, answers in zip(parameters, map(set, columns), strict=True):
            if answers == {_MOVABLE}:
                movers.append(parameter)
            elif len(answers) == 1 and None not in answers and (home := _Home.of(parameter)):
                self._homes[id(parameter)] = home
            else:
                _move_out(parameter)
        if sum(parameter.nbytes for parameter in movers) >= _LEAST_REGION_BYTES:
            self._move_in(movers, name)
        homes = [self._homes.get(id(parameter)) for parameter in parameters]
        return [
            home and tensor_in(home.region.shared, home.offset, parameter)
            for home, parameter in zip(homes, parameters, strict=True)
        ]

    def select(self, shards: Sequence[Shard]) -> None:
        """Take these to be all shards of the parameters that the coming steps update."""
        self._updated = {}
        for shard in shards:
            if home := self._homes.get(id(shard.parameter)):
                self._updated.setdefault(home.region, {}).setdefault(home.slot, []).append(shard)

    def before_update(self) -> None:
        """Each shard's owner takes up its own edits, as it would if weights were private."""
        self._steps += 1
        for region, slots in self._updated.items():
            region.was_forked = False
            for slot in region.edited_slots() & slots.keys():
                parameter = slots[slot][0].parameter
                for shard in slots[slot]:
                    if shard.owner == self._host.rank:
                        shard.weights.copy_(shard.cut(parameter.detach()))
                region.drop_edits(slot)
                self._note_edit(parameter)

    def after_update(self) -> None:
        for region, slots in self._updated.items():
            for slot in slots if region.was_forked else ():
                region.drop_edits(slot)  # Another thread forked, and copied half-updated pages.

    def release(self, parameters: Sequence[Tensor]) -> None:
        self._homes, self._updated = {}, {}
        for parameter in parameters:
            _move_out(parameter)

    def _describe(self, parameter: Tensor, files: Sequence[range]) -> str | None:
        """Where it lives, if that is among this host's replicas; or whether it may move there."""
        if self._edits.get(id(parameter), (0, 0))[1] >= _RESTLESS_EDITS:
            return None
        if (home := _Home.of(parameter)) and home.region.host() is self._host:
            return f"{home.region.name} {home.slot}"
        # Memory that torch did not allocate is also in use elsewhere, as by a NumPy array.
        storage, address = parameter.untyped_storage(), parameter.data_ptr()
        is_ours = storage.resizable() or any(address in each for each in files)
        is_worth_it = parameter.nbytes >= _LEAST_BYTES and parameter.grad is not None
        is_free = is_worth_it and is_ours and not storage.is_shared() and _is_alone(parameter)
        return _MOVABLE if is_free else None

    def _move_in(self, parameters: Sequence[Tensor], name: str) -> None:
        host = self._host
        try:
            region = _Region(host, name, [parameter.nbytes for parameter in parameters])
        except RegionError:
            return
        is_usable = region.shows_edits()
        for parameter, offset in zip(parameters, region.starts, strict=False):
            both = tensor_in(region.shared, offset, parameter), parameter.detach()
            target, source = (flat(each).tensor_split(host.size)[host.rank] for each in both)
            target.copy_(source)
        if all(all_gather_json(host, _SHARING, is_usable)):
            for slot, parameter in enumerate(parameters):
                home = self._homes[id(parameter)] = _Home(region, slot)
                parameter.data = tensor_in(region.view, home.offset, parameter)
                vars(parameter.untyped_storage())[_HOME] = home

    def _note_edit(self, parameter: Tensor) -> None:
        latest, streak = self._edits.get(id(parameter), (0, 0))
        streak = streak + 1 if self._steps - latest <= _RESTLESS_STEPS else 1
        self._edits[id(parameter)] = self._steps, streak
        self.is_stale |= streak >= _RESTLESS_EDITS


def _is_alone(parameter: Tensor) -> bool:
    """Another tensor on the same memory, as in a kept `state_dict()`, would be left behind."""
    return compat.storage_users(parameter) == 2  # It, and the storage object that asks.


def _move_out(parameter: Tensor) -> None:
    if _Home.of(parameter) and _is_alone(parameter):
        with torch.inference_mode(False):
            parameter.data = parameter.detach().clone()
