"""The update that the replicas of a host divide among them."""

import mmap
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, groupby
from typing import Any, final

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shoal.base import compat
from shoal.base.allocator import release_freed_memory
from shoal.base.digests import digest
from shoal.base.errors import MismatchError
from shoal.base.optimizers import parameters_of
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.groups.regions import RegionError, share_region, tensor_in
from shoal.training.fused_steps import FusedStep, Needs, find_needs, plan_steps
from shoal.training.host_weights import HostWeights
from shoal.training.shards import Shard, are_apart, can_be_cut, divide
from shoal.training.updates import Update

# These treat every element independently. Their subclasses may not.
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)

_WEIGHTS = named("optimizer.step(), copying the new weights")
_STATE = named("optimizer.step(), sharing its state")


@final
class HostUpdate(Update):
    """Does each update once a host, rather than once a replica.

    The replicas of a host hold the same weights and gradients, so they divide the elements among
    them. Each steps its shards by a fused kernel, or else by a *twin*: a shallow copy of the user's
    optimizer that holds only those. The user's optimizer is untouched, so a step that raises leaves
    it whole. Weights are written once for all (`host_weights.py`), or else copied to the others.

    The optimizer's state exists once, in shared memory. Twins write to it; the user's optimizer
    shows all of it through a copy-on-write mapping, so that `state_dict()` needs no collective and
    an edit stays private until the next step takes it up.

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
        self._needs: Needs | None = None  # What the next two were planned for.
        self._fused: list[FusedStep] = []
        self._unfused: list[Shard] = []
        self._is_stepping = False
        self._fingerprint: list[object] | None = None
        self._shared_entries = -1
        self._view: mmap.mmap | None = None
        self._held: list[Tensor] = []  # The state that the user's optimizer was given to show.
        self._has_new_state = bytearray(host.size)  # A flag a replica, sent with the weights.

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        return type(optimizer) in _ELEMENTWISE and not optimizer.defaults.get("differentiable")

    def invalidate(self) -> None:
        self._fingerprint = None

    def is_stale(self, optimizer: Optimizer) -> bool:
        return self._is_on and (
            self._weights.is_stale or self._fingerprint != self._take_fingerprint(optimizer)
        )

    def target(self, optimizer: Optimizer) -> Optimizer:
        """What the step is to run on. `begin` decides what it holds."""
        if self._twin is None:
            self._twin = object.__new__(type(optimizer))
            self._twin.__dict__ = dict(vars(optimizer))
        return self._twin if self._is_on else optimizer

    def begin(self, optimizer: Optimizer, is_stale: bool) -> None:
        """Make ready for one step. Gradients are global, and so the same on every replica."""
        if not self._is_on:
            return
        twin: Any = self.target(optimizer)
        twin.__dict__ = vars(optimizer).copy()
        groups = optimizer.param_groups
        grads = [parameter.grad for group in groups for parameter in group["params"]]
        layouts = [None if grad is None else grad.layout for grad in grads]
        if is_stale or layouts != self._layouts:
            if torch.sparse_coo in layouts or not self._choose_shards(optimizer, is_stale):
                return self.stop(optimizer)
            self._layouts = layouts

        self._is_stepping = True
        self._weights.before_update()
        if (needs := find_needs(optimizer, self._is_alone)) != self._needs:
            rank, self._needs = self._host.rank, needs
            mine = [s for s in self._shards if s.owner == rank and s.parameter.grad is not None]
            self._fused, self._unfused = plan_steps(optimizer, needs, mine, self._state)
        twin.state, twin.param_groups = self._state, []
        if self._unfused:
            twin.param_groups = [group | {"params": []} for group in groups]
            for shard in self._unfused:
                shard.weights.grad = shard.gradient()
                twin.param_groups[shard.group]["params"].append(shard.weights)

    def finish(self, optimizer: Optimizer) -> None:
        if not self._is_stepping:
            return
        self._is_stepping = False
        for fused in self._fused:
            fused.step(optimizer.param_groups[fused.group])
        for shard in self._unfused:
            shard.weights.grad = None
        flags = self._has_new_state
        flags[self._host.rank] = sum(map(len, self._state.values())) != self._shared_entries
        self._copy_weights()  # Even with none to copy, it waits until all have written theirs.
        self._weights.after_update()
        compat.mark_changed(self._updated)
        if any(flags):
            self._share_state(optimizer)
            release_freed_memory()  # Weights and state were private at first.
        elif self._view is not None:
            self._view.madvise(mmap.MADV_DONTNEED)  # Drop any pages copied by a write to `.data`.

    def stop(self, optimizer: Optimizer) -> None:
        if self._is_on:
            self.release(optimizer)
            self._host.barrier()  # No twin may write to the shared state until all have copied it.

    def release(self, optimizer: Optimizer) -> None:
        if self._is_on:
            for parameter in self._divided:
                if state := optimizer.state.get(parameter):
                    state.update({k: v.clone() for k, v in state.items() if isinstance(v, Tensor)})
            self._drop_shards()
            self._weights.release(self._divided)
            self._is_on, self._view, self._twin = False, None, None
            self._divided, self._updated, self._held = [], [], []

    def _drop_shards(self) -> None:
        self._shards, self._fused, self._unfused, self._needs = [], [], [], None
        self._state.clear()
        self._copy_weights = lambda: None

    def _take_fingerprint(self, optimizer: Optimizer) -> list[object]:
        return [
            *map(Tensor.data_ptr, self._divided),
            *map(Tensor.size, self._divided),
            *map(Tensor.stride, self._divided),
            *map(id, chain.from_iterable(map(dict.values, optimizer.state.values()))),
            *map(compat.version, self._held),
        ]

    def _choose_shards(self, optimizer: Optimizer, is_stale: bool) -> bool:
        """Set up the copying of whatever has a gradient, dividing afresh if that is needed."""
        self._needs = None
        known = set(map(id, self._divided))
        parameters = parameters_of(optimizer)
        has_newcomer = any(p.grad is not None and id(p) not in known for p in parameters)
        if (is_stale or has_newcomer) and not self._plan(optimizer):
            return False
        updated = [shard for shard in self._shards if shard.parameter.grad is not None]
        self._weights.select(updated)
        self._updated = [shard.parameter for shard in updated if shard.start == 0]
        private = [shard for shard in updated if not shard.is_shared]
        flags = torch.frombuffer(self._has_new_state, dtype=torch.uint8).split(1)
        self._copy_weights = self._host.persistent_broadcast(
            _WEIGHTS,
            [*flags, *(shard.weights for shard in private)],
            [*range(self._host.size), *(shard.owner for shard in private)],
        )
        return True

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
        suitable = all(map(can_be_cut, parameters, states)) and are_apart(parameters)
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
        sizes = [-(-like.nbytes // 64) * 64 for _, _, like in entries]
        shared = self._view = self._needs = None
        try:
            if sum(sizes):
                access = mmap.ACCESS_WRITE, mmap.ACCESS_COPY
                meet = partial(host.all_gather_bytes, _STATE)
                shared, self._view = share_region(meet, host.rank, sum(sizes), access)
        except RegionError:
            pass  # Assemble the state privately instead, and stop sharing.

        offset = 0
        for (shards, name, like), size in zip(entries, sizes, strict=True):
            holders = shards if like.ndim else shards[:1]
            whole = _tensor_in(shared, offset, like)
            for shard in holders:
                if shard.owner == host.rank:
                    state = self._state[shard.weights]
                    state[name] = shard.cut(whole).copy_(state[name])
            if shared is None:
                host.broadcast_many(
                    _STATE, [p.cut(whole) for p in holders], [p.owner for p in holders]
                )
            shown = whole if shared is None else _tensor_in(self._view, offset, like)
            optimizer.state[shards[0].parameter][name] = shown
            offset += size
        host.barrier()
        self._shared_entries = sum(map(len, self._state.values()))
        values = [value for state in optimizer.state.values() for value in state.values()]
        self._held = [value for value in values if isinstance(value, Tensor)]
        self._fingerprint = self._take_fingerprint(optimizer)
        if shared is None and offset:
            self.stop(optimizer)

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


def _tensor_in(region: mmap.mmap | None, offset: int, like: Tensor) -> Tensor:
    if region is None or like.numel() == 0:
        return torch.empty_like(like, device="cpu")
    return tensor_in(region, offset, like)
