"""The global random streams: torch's, NumPy's and Python's, handled as one."""

import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from shoal.base.devices import has_generator
from shoal.base.digests import digest, memory_of
from shoal.state.streams import GLOBAL, mix, of_gpu

_TWISTER_BYTES = 4 * 625  # A Mersenne Twister's 624 words, and its place among them.

# The states that open passes will put back, outermost first. Like the streams, it is per process.
_suspended: list[list[dict[str, Any]]] = []
# What the next pass is to put back, after a restore into mid-epoch. Seeding by hand voids it.
_resumed: dict[int, dict[str, Any]] = {}


class _Tail:
    """The end of a step in a batch loop: from the latest `is_spent` to the next fetch."""

    start: object = None  # The streams' positions, until that fetch.
    was_quiet = False  # Whether the last tail drew nothing.


OWN_STREAMS = (
    " If a random draw decided this, as in LayerDrop or a choice of task: inside a batch loop each "
    "replica has its own random stream. Draw from a generator that all seed alike, such as one "
    "`random.Random(0)`, or use `shoal.distribute(model)`, under which all draws are shared."
)


def seed_all(*key: object) -> None:
    seed = mix(*key)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # torch reads only the low 32 bits.
    random.seed(seed)


def seed_device(device: torch.device, *key: object) -> None:
    if has_generator(device):
        of_gpu(device).seed(mix(*key))


def get_state(
    devices: Sequence[torch.device] = (), earlier: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The state of every stream, in values that can be sent or saved.

    It is quicker given an `earlier` result, if NumPy has not drawn since.
    """
    return {
        "torch": torch.get_rng_state(),
        "numpy": _numpy_state(earlier and earlier["numpy"]),
        "python": random.getstate(),
        "cuda": [*map(_gpu_state, filter(has_generator, devices))],  # For a GPU of any kind.
    }


def _numpy_state(earlier: Any) -> tuple[Any, ...]:
    if earlier:
        _, words, position, has_gauss, _ = earlier
        # Handing out a normal number that it had kept is the one draw that moves nothing.
        if not has_gauss and _numpy_memory() == words + position.to_bytes(4, sys.byteorder):
            return tuple(earlier)
    return tuple(GLOBAL["numpy"].get())


def _numpy_memory() -> bytes:
    """Its generator's words, read in place, which is far quicker than asking for them."""
    twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
    assert isinstance(twister, np.random.MT19937)
    return ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES)


def set_state(state: dict[str, Any], devices: Sequence[torch.device] = ()) -> None:
    torch.set_rng_state(state["torch"])
    GLOBAL["numpy"].set(state["numpy"])
    random.setstate(state["python"])
    for device, gpu_state in zip(filter(has_generator, devices), state["cuda"], strict=False):
        if gpu_state.shape == _gpu_state(device).shape:  # It may be from another kind of GPU.
            torch.get_device_module(device).set_rng_state(gpu_state, device)


def _gpu_state(device: torch.device) -> torch.Tensor:
    return cast(torch.Tensor, torch.get_device_module(device).get_rng_state(device))


def branch(state: dict[str, Any], devices: Sequence[torch.device], key: int) -> dict[str, Any]:
    """Another state, which follows from this one and `key`."""
    with set_aside(devices):
        seed_all(seed := digest(state), key)
        for index, device in enumerate(devices):
            seed_device(device, seed, key, index)
        return get_state(devices)


def get_shared_state() -> dict[str, Any] | None:
    """The state that the end of the batch loop will put back; None outside one."""
    return _suspended[0][0] if _suspended else _awaiting_a_pass()


def set_shared_state(state: dict[str, Any], devices: Sequence[torch.device]) -> None:
    """Outside a batch loop, the shared streams are the live ones."""
    if _suspended:
        _suspended[0][0] = state
    elif _awaiting_a_pass():
        _resumed[torch.initial_seed()] = state
    else:
        set_state(state, devices)


def digest_state(state: dict[str, Any]) -> int:
    """As good as `digest`, which would take long over the thousands of words."""
    (_, words, *rest), (_, python_words, gauss) = state["numpy"], state["python"]
    tensors = b"".join(map(memory_of, (state["torch"], *state["cuda"])))
    return xxh3_64_intdigest(tensors + words + repr((rest, hash(python_words), gauss)).encode())


def is_spent(devices: Sequence[torch.device]) -> bool:
    """Whether the next fetch will seed the streams before any draw, as it did last time."""
    was_quiet = _Tail.was_quiet and _Tail.start is None
    _Tail.start = _positions(devices)
    return was_quiet


def before_fetch(devices: Sequence[torch.device]) -> None:
    if _Tail.start is not None:
        _Tail.was_quiet, _Tail.start = _Tail.start == _positions(devices), None


def _positions(devices: Sequence[torch.device]) -> object:
    """A value that drawing changes."""
    tensors = [torch.get_rng_state(), *map(_gpu_state, filter(has_generator, devices))]
    return _numpy_memory(), random.getstate(), b"".join(map(memory_of, tensors))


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


def resume(
    state: dict[str, Any], shared: dict[str, Any] | None, devices: Sequence[torch.device]
) -> None:
    """Go on from what `get_state` and `get_shared_state` gave, whether or not a pass is open."""
    set_state(state, devices)
    _resumed.clear()
    if _suspended:
        _suspended[0][0] = shared or state
    elif shared is not None:
        _resumed[torch.initial_seed()] = shared


def _awaiting_a_pass() -> dict[str, Any] | None:
    return _resumed.get(torch.initial_seed())


@contextmanager
def set_aside(devices: Sequence[torch.device]) -> Iterator[None]:
    """Put the streams back as they were, once this and every use that began later have ended."""
    mine = [_awaiting_a_pass() or get_state(devices)]
    _resumed.clear()
    _suspended.append(mine)
    try:
        yield
    finally:
        depth = next(i for i, entry in enumerate(_suspended) if entry is mine)
        del _suspended[depth]
        if depth < len(_suspended):  # Two loaders in a `zip` end in the order that they began.
            _suspended[depth][0] = mine[0]
        else:
            set_state(mine[0], devices)
