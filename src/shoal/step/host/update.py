"""The update that the replicas of a host divide among them."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, final

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shoal import compat
from shoal.base import forks, pages
from shoal.base.allocator import release_freed_memory
from shoal.base.errors import MismatchError
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.regions import RegionError
from shoal.state.optimizers import parameters_of
from shoal.step.host.fused_steps import FusedStep, Needs, find_needs, plan_steps
from shoal.step.host.memory import Allocation, Region, movability, move_out
from shoal.step.host.shards import Shard, are_apart, can_be_cut, divide, gradients
from shoal.step.host.twin import TwinUpdate
from shoal.step.host.weights import HostWeights
from shoal.tensors.digests import digest, persistent_checksum

# These treat every element independently. Their subclasses may not.
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)

_WEIGHTS = named("optimizer.step(), copying the new weights")
_STATE = named("optimizer.step(), sharing its state")
_CACHE_LINE = 64


@final
class HostUpdate(TwinUpdate):
    """Does each update once a host, rather than once a replica.

    The replicas of a host hold the same weights and gradients, so they divide the elements among
    them. Each steps its shards by a fused kernel, or else by a *twin*: a shallow copy of the user's
    optimizer that holds only those. The user's optimizer is untouched, so a step that raises leaves
    it whole. Weights are written once for all (`weights.py`), or else copied to the others.

    The optimizer's state exists once too, in a region (`memory.py`), so `state_dict()` needs
    no collective. After an edit, replicas compare their states and move them to a new region. If
    that would leave something behind on the old memory, they go back to the plain update.

    A kernel may round otherwise than the optimizer's loop. So it stands in for that only if this
    host `is_alone`, with no other whose replicas might run the loop.
    """

    def __init__(self, host: Group, is_alone: bool) -> None:
        self._host = host
        self._is_alone = is_alone
        self._is_on = True
        self._weights = HostWeights(host)
        self._twin: Any = None
        self._state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)  # By a shard's weights.
        self._shards: list[Shard] = []
        self._divided: list[Tensor] = []  # The parameters that the shards are of.
        self._updated: list[Tensor] = []  # Those of them that have gradients.
        self._layouts: list[torch.layout | None] = []  # Of the gradients at the last step.
        self._copy_weights: Callable[[], None] = lambda: None
        self._sum_private: Callable[[], int] = int  # A checksum of the weights that are copied.
        self._needs: Needs | None = None  # What the next two were planned for.
        self._fused: list[FusedStep] = []
        self._unfused: list[Shard] = []
        self._is_stepping = False
        self._fingerprint: list[object] | None = None
        self._shared_entries = -1
        self._region: Region | None = None  # Of the state.
        self._held: list[Tensor] = []  # The user's tensors of state, by their slots in it.
        self._moves = compat.storage.watch_moves()
        # Counts and a checksum, as they were when nothing was found to have changed.
        self._moves_seen = self._checksum = 0
        self._faults_and_forks = 0, 0
        self._has_new_state = bytearray(host.size)  # A flag a replica, sent with the weights.

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        return type(optimizer) in _ELEMENTWISE and not optimizer.defaults.get("differentiable")

    def invalidate(self) -> None:
        self._fingerprint = None

    def is_stale(self, optimizer: Optimizer) -> bool:
        if not self._is_on:
            return False
        with self._moves.lock:
            self._moves_seen = self._moves.count
            if self._is_rearranged(optimizer) or self._sum_private() != self._checksum:
                return True
        if (counts := (pages.page_faults(), forks.count())) != self._faults_and_forks:
            was_forked = any(region.was_forked for region in self._regions())
            if was_forked or self._weights.edited() or self._is_state_edited():
                return True
            self._faults_and_forks = counts
        return False

    def begin(self, optimizer: Optimizer, is_stale: bool) -> None:
        """Make ready for one step. Gradients are global, and so the same on every replica."""
        if not self._is_on:
            return
        twin, groups = self._twin or self.target(optimizer), optimizer.param_groups
        twin.__dict__ = vars(optimizer).copy()
        parameters = chain.from_iterable(map(itemgetter("params"), groups))
        layouts = [None if (grad := each.grad) is None else grad.layout for each in parameters]
        if is_stale or layouts != self._layouts:
            with self._moves.lock:
                if torch.sparse_coo in layouts or not self._catch_up(optimizer, layouts, is_stale):
                    return self.stop(optimizer)

        self._is_stepping = True
        self._weights.steps += 1
        if (needs := find_needs(optimizer, self._is_alone)) != self._needs:
            rank, self._needs = self._host.rank, needs
            mine = [s for s in self._shards if s.owner == rank and s.parameter.grad is not None]
            self._fused, self._unfused = plan_steps(needs, mine, self._state)
        twin.state, twin.param_groups = self._state, []
        if self._unfused:
            twin.param_groups = [group | {"params": []} for group in groups]
            for shard, grad in zip(self._unfused, gradients(self._unfused), strict=True):
                shard.weights.grad = grad
                twin.param_groups[shard.group]["params"].append(shard.weights)

    def finish(self, optimizer: Optimizer) -> None:
        if not self._is_stepping:
            return
        self._is_stepping = False
        with self._moves.lock:
            if has_moved := self._moves.count != self._moves_seen:  # By another thread.
                self._plan_copying()
            for fused in self._fused:
                fused.step(optimizer)
            for shard in self._unfused:
                shard.weights.grad = None
            flags = self._has_new_state
            flags[self._host.rank] = sum(map(len, self._state.values())) != self._shared_entries
            self._copy_weights()  # Even with none to copy, it waits until all have written theirs.
            self._checksum = self._sum_private()
            compat.mark_changed(self._updated)
            if has_moved:
                self._update_those_that_left()
            if any(flags):
                self._share_state(optimizer)
                release_freed_memory()  # Weights and state were private at first.
                if has_moved:
                    self.invalidate()  # The new fingerprint would hide it.

    def stop(self, optimizer: Optimizer) -> None:
        if self._is_on:
            self.release(optimizer)
            self._host.barrier()  # No twin may write to the shared state until all have copied it.

    def release(self, optimizer: Optimizer) -> None:
        if self._is_on:
            self._drop_shards()
            for tensor in *self._held, *self._divided:
                move_out(tensor)
            self._weights = HostWeights(self._host)
            self._is_on, self._twin = False, None
            self._divided, self._updated, self._held = [], [], []

    def _drop_shards(self) -> None:
        self._shards, self._fused, self._unfused, self._needs = [], [], [], None
        self._fingerprint, self._region = None, None
        self._state.clear()
        self._copy_weights, self._sum_private = lambda: None, int

    def _update_those_that_left(self) -> None:
        """A tensor that left its region in the middle of the step took the old values with it."""
        for shard in self._shards:
            if shard.is_shared and not Allocation.of(shard.parameter):
                shard.cut(shard.parameter.data).copy_(shard.weights)
        for slot, tensor in enumerate(self._held):
            if self._region and not Allocation.of(tensor):
                tensor.data.copy_(Allocation(self._region, slot).for_update(tensor))

    def _regions(self) -> list[Region]:
        return [*self._weights.regions, *filter(None, [self._region])]

    def _is_state_edited(self) -> bool:
        return self._region is not None and len(self._region.edited_pages()) > 0

    def _is_rearranged(self, optimizer: Optimizer) -> bool:
        return self._weights.has_restless or self._fingerprint != self._take_fingerprint(optimizer)

    def _take_fingerprint(self, optimizer: Optimizer) -> list[object]:
        return [
            *map(Tensor.data_ptr, self._divided),
            *map(Tensor.size, self._divided),
            *map(Tensor.stride, self._divided),
            *map(id, chain.from_iterable(map(dict.values, optimizer.state.values()))),
            *map(Tensor.data_ptr, self._held),
        ]

    def _catch_up(
        self, optimizer: Optimizer, layouts: list[torch.layout | None], is_stale: bool
    ) -> bool:
        """Follow whatever has changed since the last step. False if the update cannot go on."""
        known = set(map(id, self._divided))
        newcomers = [
            p for p in parameters_of(optimizer) if p.grad is not None and id(p) not in known
        ]
        if is_stale or newcomers:
            mine = bool(newcomers) or self._is_rearranged(optimizer) or self._is_state_edited()
            answers = all_gather_json(self._host, _STATE, [mine, is_stale or digest(newcomers)])
            if len({theirs for _, theirs in answers}) > 1:  # If stale, the step has compared them.
                raise MismatchError(
                    "A parameter that had no gradient until now differs between replicas. Load or "
                    "edit weights in the same way on every replica."
                )
            if any(must_plan for must_plan, _ in answers) and not self._plan(optimizer):
                return False
            try:
                for region in self._regions():
                    region.leave_to_children(self._host)
            except RegionError:
                return False
            self._weights.take_up_edits(self._shards)
        if self._fingerprint is None or layouts != self._layouts:
            self._layouts, self._needs = layouts, None
            self._plan_copying()
        return True

    def _plan_copying(self) -> None:
        """Set up the copying of the private weights that have gradients."""
        updated = [shard for shard in self._shards if shard.parameter.grad is not None]
        self._updated = [shard.parameter for shard in updated if shard.start == 0]
        private = [shard for shard in updated if not shard.is_shared]
        flags = torch.frombuffer(self._has_new_state, dtype=torch.uint8).split(1)
        self._copy_weights = self._host.persistent_broadcast(
            _WEIGHTS,
            [*flags, *(shard.weights for shard in private)],
            [*range(self._host.size), *(shard.owner for shard in private)],
        )
        # Copying would hide a write through `.data` that differs between replicas.
        self._sum_private = persistent_checksum(
            [shard.weights for shard in self._shards if not shard.is_shared]
        )

    def _plan(self, optimizer: Optimizer) -> bool:
        """Divide the parameters afresh, and give the twin its shards of the optimizer's state."""
        known = set(map(id, self._divided))
        chosen = [
            (parameter, index)
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if parameter.grad is not None or id(parameter) in known
        ]
        parameters = [parameter for parameter, _ in chosen]
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        suitable = all(map(can_be_cut, parameters, states))
        suitable = suitable and are_apart([*parameters, *chain(*map(dict.values, states))])
        contents = digest([sorted(state.items()) for state in states])
        answers = all_gather_json(self._host, _STATE, [suitable, contents])
        if any(theirs != contents for _, theirs in answers):
            raise MismatchError(
                "Replicas have different optimizer state. Call `load_state_dict`, or edit the "
                "state, in the same way on every replica."
            )
        if not all(suitable for suitable, _ in answers):
            return False

        self._drop_shards()
        self._divided = parameters
        targets = self._weights.share(self._divided)
        division = divide([parameter.numel() for parameter in self._divided], self._host.size)
        for (parameter, group), state, shared, cuts in zip(
            chosen, states, targets, division, strict=True
        ):
            for cut in cuts:
                self._shards.append(shard := Shard(parameter, shared, group, cut))
                if shard.owner == self._host.rank:
                    self._state[shard.weights] = {k: shard.cut(v).clone() for k, v in state.items()}
        self._shared_entries = -1
        return True

    def _share_state(self, optimizer: Optimizer) -> None:
        """Move the twins' state, some of which they have just created, into shared memory."""
        host, entries = self._host, self._list_entries()
        self._region, self._needs, self._held = None, None, []
        if entries:
            with suppress(RegionError):  # Then assemble the state privately, and stop sharing.
                self._region = Region(host, [like.nbytes for *_, like in entries], _CACHE_LINE)
        region = self._region
        homes = [Allocation(region, slot) if region else None for slot in range(len(entries))]

        wholes = []
        for (shards, name, like), home in zip(entries, homes, strict=True):
            holders = shards if like.ndim else shards[:1]
            whole = home.for_update(like) if home else torch.empty_like(like, device="cpu")
            wholes.append(whole)
            for shard in holders:
                if shard.owner == host.rank:
                    state = self._state[shard.weights]
                    state[name] = shard.cut(whole).copy_(state[name])
            if home is None:
                host.broadcast_many(
                    _STATE, [p.cut(whole) for p in holders], [p.owner for p in holders]
                )
        host.barrier()

        can_move, is_shared = movability(), all(homes)
        for (shards, name, like), home, whole in zip(entries, homes, wholes, strict=True):
            state = optimizer.state[shards[0].parameter]
            shown = home.for_user(like) if home else whole
            if state.setdefault(name, shown) is not shown:  # The user may hold the old tensor.
                if can_move(state[name]):
                    state[name].data = shown
                else:
                    state[name].data.copy_(whole)
                    is_shared = False
            self._held.append(state[name])
        self._shared_entries = sum(map(len, self._state.values()))
        self._fingerprint = self._take_fingerprint(optimizer)
        if not all(all_gather_json(host, _STATE, is_shared)):
            self.release(optimizer)

    def _list_entries(self) -> list[tuple[list[Shard], str, Tensor]]:
        """Each tensor of state: its parameter's shards, its name, and a meta tensor like it."""
        parameters = [list(each) for _, each in groupby(self._shards, lambda s: id(s.parameter))]
        mine = {
            index: [
                (name, str(v.dtype).removeprefix("torch."), v.ndim) for name, v in state.items()
            ]
            for index, (first, *_) in enumerate(parameters)
            if first.owner == self._host.rank and (state := self._state.get(first.weights))
        }
        everyone = all_gather_json(self._host, _STATE, mine)
        entries = []
        for index, shards in enumerate(parameters):
            for name, dtype, ndim in everyone[shards[0].owner].get(str(index), []):
                model = shards[0].parameter if ndim else torch.empty((), device="meta")
                like = torch.empty_like(model, dtype=getattr(torch, dtype), device="meta")
                entries.append((shards, name, like))
        return entries
