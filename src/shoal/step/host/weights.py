"""Weights that exist once a host, in the regions of `memory.py`.

An edit by hand stays in this replica's own pages, so `p.mul_(0.9)` applies once, however many
replicas run it. The next step copies it into the region, and drops those pages.
"""

import gc
import mmap
from collections.abc import Sequence

from torch import Tensor

from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.regions import RegionError
from shoal.step.host.memory import Allocation, Region, is_alone, movability, move_out
from shoal.step.host.shards import Shard, flat

_SHARING = named("optimizer.step(), sharing the weights")
_MOVABLE = "movable"
_LEAST_BYTES = 16 << 10  # A parameter takes whole pages, and a small one is copied in no time.

# Taking up an edit costs several times what copying does. So a parameter is *restless*, and goes
# back to being copied, once it has been edited or replaced this often, at most this far apart.
_RESTLESS_EDITS, _RESTLESS_STEPS = 4, 8


class HostWeights:
    """One optimizer's use of regions. Two that step one parameter find it in the same place."""

    def __init__(self, host: Group) -> None:
        self.steps = 0
        self.has_restless = False
        self.regions: list[Region] = []
        self._host = host
        self._homes: dict[int, Allocation] = {}  # By the parameter's `id`, as are the edits.
        self._edits: dict[int, tuple[int, int]] = {}  # The step of the latest, and the streak.

    def share(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Move what can be moved. Every replica calls this, with no shard left on the parameters.

        Returns the tensor through which to update each, or None for one that stays private.
        """
        for parameter in parameters:
            if self._homes.get(id(parameter)) not in (None, Allocation.of(parameter)):
                self._note_edit(parameter)
        self.has_restless, self._homes = False, {}
        if not self.steps and not all(map(is_alone, parameters)):
            gc.collect()  # What else lies on that memory may be garbage, as a trial's copy is.
        mine = [*map(self._describe, parameters, map(movability(), parameters))]
        columns = zip(*all_gather_json(self._host, _SHARING, mine), strict=True)

        movers = []
        for parameter, answers in zip(parameters, map(set, columns), strict=True):
            if answers == {_MOVABLE}:
                movers.append(parameter)
            elif len(answers) == 1 and None not in answers and (home := Allocation.of(parameter)):
                self._homes[id(parameter)] = home
            else:
                move_out(parameter)
        if movers:
            self._move_in(movers)
        homes = [self._homes.get(id(parameter)) for parameter in parameters]
        self.regions = [*dict.fromkeys(home.region for home in homes if home)]
        return [home and home.for_update(p) for home, p in zip(homes, parameters, strict=True)]

    def edited(self) -> dict[int, Allocation]:
        """The homes of the parameters that this replica has written to, by their `id`."""
        slots = {region: region.edited_slots() for region in self.regions}
        homes = self._homes.items() if any(slots.values()) else ()
        return {key: home for key, home in homes if home.slot in slots[home.region]}

    def take_up_edits(self, shards: Sequence[Shard]) -> None:
        """Replicas have made the same ones, so each copies those in its own shards."""
        edited = self.edited()
        for shard in shards:
            if id(shard.parameter) in edited and shard.owner == self._host.rank:
                shard.weights.copy_(shard.cut(shard.parameter.detach()))
        for shard in shards:
            if home := edited.pop(id(shard.parameter), None):
                home.drop_edits()
                self._note_edit(shard.parameter)

    def _describe(self, parameter: Tensor, can_move: bool) -> str | None:
        """Where it lives, if that is among this host's replicas; or whether it may move there."""
        if self._edits.get(id(parameter), (0, 0))[1] >= _RESTLESS_EDITS:
            return None
        if (home := Allocation.of(parameter)) and home.region.host() is self._host:
            return f"{home.region.name} {home.slot}"
        is_worth_it = parameter.nbytes >= _LEAST_BYTES and parameter.grad is not None
        return _MOVABLE if is_worth_it and can_move else None

    def _move_in(self, parameters: Sequence[Tensor]) -> None:
        host = self._host
        try:
            region = Region(host, [parameter.nbytes for parameter in parameters], mmap.PAGESIZE)
        except RegionError:
            return
        for slot, parameter in enumerate(parameters):
            home = self._homes[id(parameter)] = Allocation(region, slot)
            both = home.for_update(parameter), parameter.detach()
            target, source = (flat(each).tensor_split(host.size)[host.rank] for each in both)
            target.copy_(source)
        host.barrier()
        for parameter in parameters:
            parameter.data = self._homes[id(parameter)].for_user(parameter)

    def _note_edit(self, parameter: Tensor) -> None:
        latest, streak = self._edits.get(id(parameter), (0, 0))
        streak = streak + 1 if self.steps - latest <= _RESTLESS_STEPS else 1
        self._edits[id(parameter)] = self.steps, streak
        self.has_restless |= streak >= _RESTLESS_EDITS
