"""The global random streams in a batch loop: each replica's own, and the state that all share."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from shoal.state.streams import State, Streams, digest_state, seed_all, seed_device
from shoal.tensors.digests import digest


@dataclass(eq=False)
class _Suspension:
    state: State  # To be put back.
    devices: Sequence[torch.device]
    owner: object


# Those of open passes, outermost first. Like the streams, it is per process.
_suspended: list[_Suspension] = []
# What the next pass is to put back, after a restore into mid-epoch. Seeding by hand voids it.
_resumed: dict[int, State] = {}

OWN_STREAMS = (
    " If a random draw decided this, as in LayerDrop or a choice of task: inside a batch loop each "
    "replica has its own random stream. Draw from a generator that all seed alike, such as one "
    "`random.Random(0)`, or use `shoal.distribute(model)`, under which all draws are shared."
)


def branch(state: State, devices: Sequence[torch.device], key: int) -> State:
    """Another state, which follows from this one and `key`."""
    with set_aside(devices):
        seed_all(seed := digest_state(state), key)
        for index, device in enumerate(devices):
            seed_device(device, seed, key, index)
        return Streams.of_process(devices).get_state()


def get_shared_state() -> State | None:
    """The state that the end of the batch loop will put back; None outside one."""
    return _suspended[0].state if _suspended else _awaiting_a_pass()


def set_shared_state(state: State, devices: Sequence[torch.device]) -> None:
    """Outside a batch loop, the shared streams are the live ones."""
    if _suspended:
        _suspended[0].state = state
    elif _awaiting_a_pass():
        _resumed[torch.initial_seed()] = state
    else:
        Streams.of_process(devices).set_state(state)


def advice() -> str:
    """For an error about replicas that went different ways, if chance may have led them there."""
    seed = torch.initial_seed()  # The last that `seed_all` used.
    fresh = np.random.RandomState(seed >> 31 & 0xFFFFFFFF)
    is_untouched = (
        random.getstate() == random.Random(seed).getstate()
        and digest(np.random.get_state()) == digest(fresh.get_state())
        and torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
    )
    return OWN_STREAMS if _suspended and not is_untouched else ""


def resume(state: State, shared: State | None, devices: Sequence[torch.device]) -> None:
    """Go on from a saved own and shared state, whether or not a pass is open."""
    Streams.of_process(devices).set_state(state)
    _resumed.clear()
    if _suspended:
        _suspended[0].state = shared or state
    elif shared is not None:
        _resumed[torch.initial_seed()] = shared


def _awaiting_a_pass() -> State | None:
    return _resumed.get(torch.initial_seed())


@contextmanager
def set_aside(devices: Sequence[torch.device], owner: object = None) -> Iterator[None]:
    """Put the streams back as they were, once this and every use that began later have ended."""
    mine = _Suspension(
        _awaiting_a_pass() or Streams.of_process(devices).get_state(), devices, owner
    )
    _resumed.clear()
    _suspended.append(mine)
    try:
        yield
    finally:
        if mine in _suspended:
            _end(mine)


def end_all_of(owner: object) -> None:
    """Or a pass that was left open would end when it is collected, in the middle of other work."""
    for each in [each for each in _suspended if each.owner is owner]:
        _end(each)


def _end(suspension: _Suspension) -> None:
    del _suspended[depth := _suspended.index(suspension)]
    if depth < len(_suspended):  # Two loaders in a `zip` end in the order that they began.
        _suspended[depth].state = suspension.state
    else:
        Streams.of_process(suspension.devices).set_state(suspension.state)
