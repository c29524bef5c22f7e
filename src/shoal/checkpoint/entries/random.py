"""The entry that every checkpoint has: the global random streams."""

import json
import struct
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, final

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shoal.checkpoint.entries.entry import About, Entry, Frozen
from shoal.data import randomness
from shoal.groups.group import join_payloads, split_payloads
from shoal.state.streams import State, Streams, refreshed
from shoal.strategies import seed
from shoal.strategies.local import LocalReplicas
from shoal.tensors.devices import has_generator
from shoal.tensors.digests import memory_of

_PYTHON_WORDS = struct.Struct("<625I")


@final
class RandomEntry(Entry):
    """The process's streams and each replica's GPU's: as they are, and as replicas share them."""

    kind = "random"
    resumes_training = False  # As opposed to loading weights, to start from or to evaluate.
    _own: State | None = None  # As `freeze` last found them.
    _shared: State | None = None
    _packed_shared = b""

    def __init__(self, name: str, thing: Any, local: LocalReplicas) -> None:
        super().__init__(name, thing, local)
        self._seed = seed.of_job()
        self._seed.end_set_up(local.workers, local.context.devices)

    def about(self) -> About:
        return self._seed.about()

    def seed_wanted_by(self, about: About) -> int | None:
        """The seed with which the script must start again, if it is to resume that checkpoint."""
        devices = self.local.context.devices
        return self._seed.wanted_by(about, devices) if self.resumes_training else None

    def states(self) -> list[Any]:
        return self._states_of(self._streams.get_state(), randomness.get_shared_state())

    def freeze(self, copies_weights: bool) -> Frozen:
        """In a per-replica loop these go to the others after every step, so that must be quick."""
        if (shared := randomness.get_shared_state()) is not self._shared:  # Once an epoch.
            self._shared, self._packed_shared = shared, _pack(shared) if shared else b""
        own = self._own = refreshed(self._own, self._streams)
        packed = join_payloads([_pack(own), self._packed_shared])
        states = partial(self._states_of, own, shared)
        return Frozen(states, xxh3_64_intdigest(packed), len(packed), packed=packed)

    def unpack(self, packed: bytes) -> list[Any]:
        own, shared = split_payloads(packed)
        return self._states_of(_unpack(own), _unpack(shared) if shared else None)

    def load(self, states: Sequence[Any]) -> None:
        devices, own = self.local.context.devices, self._join([state["own"] for state in states])
        self._seed.note_draws(devices)
        self._seed.is_settled |= self.resumes_training
        if "branch" in states[0]:
            own = randomness.branch(own, devices, states[0]["branch"])
        shared = states[0]["shared"] and self._join([state["shared"] for state in states])
        randomness.resume(own, shared, devices)
        self._own = None

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """A shared stream stays shared. Where each had its own, newcomers get theirs."""
        # The whole-batch loop needs one stream, even if the chief has drawn a little by itself.
        must_share = self.local.whole is not None and bool(self.local.whole.models)
        is_shared = states[0]["shared"] is None and all(state is states[0] for state in states)
        if must_share or is_shared:
            return states[:1] * size
        return [*states[:size], *(states[0] | {"branch": r} for r in range(len(states), size))]

    def _states_of(self, own: State, shared: State | None) -> list[Any]:
        parts = self._split(own)
        shared_parts = [None] * len(parts) if shared is None else self._split(shared)
        return [{"own": a, "shared": b} for a, b in zip(parts, shared_parts, strict=True)]

    @cached_property
    def _streams(self) -> Streams:
        return Streams.of_process(self.local.context.devices)

    def _split(self, state: State) -> list[Any]:
        """Each replica's part, as checkpoints store it."""
        version, words, gauss = state["python"]
        common = {
            "torch": _as_tensor(state["torch"]),
            "numpy": state["numpy"],
            "python": (version, torch.from_numpy(np.array(words, np.int64)), gauss),
        }
        gpus = (_as_tensor(each) for name, each in state.items() if name not in common)
        devices = self.local.context.devices
        return [common | {"cuda": [next(gpus)] if has_generator(d) else []} for d in devices]

    def _join(self, parts: list[Any]) -> State:
        first, state = parts[0], self._streams.get_state()
        gpus = [gpu for part in parts for gpu in part["cuda"]]
        for name, gpu in zip([name for name in state if name not in first], gpus, strict=False):
            if gpu.nbytes == len(state[name]):  # It may be from another kind of GPU.
                state[name] = bytes(memory_of(gpu))
        version, words, gauss = first["python"]
        return state | {
            "torch": bytes(memory_of(first["torch"])),
            "numpy": first["numpy"],
            "python": (version, tuple(words.tolist()), gauss),
        }


def _pack(state: State) -> bytes:
    (kind, numpy_words, *rest), (version, words, gauss) = state["numpy"], state["python"]
    torchs = {name: each for name, each in state.items() if isinstance(each, bytes)}
    outline = json.dumps([kind, rest, version, gauss, list(torchs)]).encode()
    return join_payloads([outline, numpy_words, _PYTHON_WORDS.pack(*words), *torchs.values()])


def _unpack(packed: bytes) -> State:
    outline, numpy_words, words, *torchs = split_payloads(packed)
    kind, rest, version, gauss, names = json.loads(outline)
    return dict(zip(names, torchs, strict=True)) | {
        "numpy": (kind, numpy_words, *rest),
        "python": (version, _PYTHON_WORDS.unpack(words), gauss),
    }


def _as_tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
