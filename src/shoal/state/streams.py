"""The one way to save, seed and put back generators of random numbers, of any kind."""

import ctypes
import json
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from shoal.state.contents import named_parts
from shoal.tensors.devices import has_generator
from shoal.tensors.digests import digest_text, memory_of

State = dict[str, Any]  # By stream, in values that can be compared and saved.

_TWISTER_BYTES = 4 * 625  # A Mersenne Twister's 624 words, and its place among them.


class Stream(NamedTuple):
    generator: Any
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


@final
class Streams:
    """Some generators, by name."""

    def __init__(self, streams: dict[str, Stream]) -> None:
        self._streams = streams

    @classmethod
    def of(cls, holder: Any) -> "Streams":
        """Those that `holder` can reach, and torch's, NumPy's and Python's global ones."""
        found = {
            path: GENERATORS[type(part)](part)
            for path, part in named_parts(holder)
            if type(part) in GENERATORS and part is not torch.default_generator
        }
        return cls(GLOBAL | found)

    @classmethod
    def of_torch(cls, devices: Iterable[torch.device] = ()) -> "Streams":
        """Its default generators, for the CPU and for these devices."""
        on_gpus = {str(each): _of_gpu(each) for each in devices if has_generator(each)}
        return cls({"torch": GLOBAL["torch"]} | on_gpus)

    @classmethod
    def of_process(cls, devices: Iterable[torch.device] = ()) -> "Streams":
        """Torch's, NumPy's and Python's global ones; and these GPUs', named alike on any host."""
        gpus = enumerate(filter(has_generator, devices))
        return cls(GLOBAL | {f"gpu {index}": _of_gpu(each) for index, each in gpus})

    def has(self, generator: Any) -> bool:
        return any(stream.generator is generator for stream in self._streams.values())

    def without_global(self) -> "Streams":
        return Streams({name: each for name, each in self._streams.items() if name not in GLOBAL})

    def get_state(self) -> State:
        return {name: each.get() for name, each in self._streams.items()}

    def set_state(self, state: State) -> None:
        """Set those streams that `state` has."""
        for name in state.keys() & self._streams.keys():
            self._streams[name].set(state[name])

    def seed(self, *key: object) -> None:
        for name, stream in self._streams.items():
            stream.seed(mix(key, name))

    @contextmanager
    def set_aside(self) -> Iterator[State]:
        """Put the streams back afterwards, into the state that this gives."""
        state = self.get_state()
        try:
            yield state
        finally:
            self.set_state(state)


def mix(*key: object) -> int:
    """A 63-bit seed that depends on all of `key`."""
    return digest_text(repr(key)) >> 1


def seed_all(*key: object) -> None:
    """Seed the global streams. Stored positions rest on this, so its draws may never change."""
    seed = mix(*key)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # torch reads only the low 32 bits.
    random.seed(seed)


def seed_device(device: torch.device, *key: object) -> None:
    if has_generator(device):
        _of_gpu(device).seed(mix(*key))


def refreshed(earlier: State | None, streams: Streams) -> State:
    """`streams.get_state()`. NumPy is slow to ask, so it is not, unless it has drawn since."""
    if earlier is None:
        return streams.get_state()
    _, words, position, has_gauss, _ = kept = earlier["numpy"]
    twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
    assert isinstance(twister, np.random.MT19937)
    memory = ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES)
    # Handing out a normal number that it had kept is the one draw that moves nothing.
    if has_gauss or memory != words + position.to_bytes(4, sys.byteorder):
        return streams.get_state()
    return {name: kept if name == "numpy" else s.get() for name, s in streams._streams.items()}


def digest_state(state: State) -> int:
    """Of a process's streams. `digest` would take long over the thousands of words."""
    (_, words, *rest), (_, python_words, gauss) = state["numpy"], state["python"]
    torchs = b"".join(each for each in state.values() if isinstance(each, bytes))
    return xxh3_64_intdigest(torchs + words + repr((rest, hash(python_words), gauss)).encode())


def state_of(generator: Any) -> Any:
    return GENERATORS[type(generator)](generator).get()


def _of_gpu(device: torch.device) -> Stream:
    module = torch.get_device_module(device)
    put = partial(module.set_rng_state, device=device)

    def seed(number: int) -> None:
        put(torch.Generator(device).manual_seed(number).get_state())

    return _in_bytes(None, partial(module.get_rng_state, device), put, seed)


def _of_torch(generator: torch.Generator) -> Stream:
    return _in_bytes(generator, generator.get_state, generator.set_state, generator.manual_seed)


def _in_bytes(generator: Any, get: Any, put: Any, seed: Callable[[int], object]) -> Stream:
    def get_state() -> bytes:
        state = get()  # It must outlive the view of its memory.
        return bytes(memory_of(state))

    def set_state(state: bytes) -> None:
        put(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return Stream(generator, get_state, set_state, seed)


def _of_python(generator: Any) -> Stream:
    return Stream(generator, generator.getstate, generator.setstate, generator.seed)


def _of_random_state(generator: Any) -> Stream:
    whole_state = partial(generator.get_state, legacy=False)
    if (kind := whole_state()["bit_generator"]) != "MT19937":  # Only that has the tuple below.
        return _in_json(generator, whole_state, generator.set_state, getattr(np.random, kind))

    def get_state() -> tuple[Any, ...]:
        name, words, *rest = generator.get_state()
        return name, words.tobytes(), *rest

    def set_state(state: tuple[Any, ...]) -> None:
        name, words, *rest = state
        generator.set_state((name, np.frombuffer(words, np.uint32).tolist(), *rest))

    return Stream(generator, get_state, set_state, lambda seed: generator.seed(seed % 2**32))


def _of_numpy(generator: np.random.Generator) -> Stream:
    bits = generator.bit_generator
    return _in_json(generator, lambda: bits.state, partial(setattr, bits, "state"), type(bits))


def _in_json(generator: Any, get: Any, put: Any, bit_generator: Any) -> Stream:
    return Stream(
        generator,
        lambda: json.dumps(get(), default=np.ndarray.tolist),
        lambda state: put(json.loads(state)),
        lambda seed: put(bit_generator(seed).state),
    )


GENERATORS: dict[type, Callable[[Any], Stream]] = {
    torch.Generator: _of_torch,
    random.Random: _of_python,
    np.random.RandomState: _of_random_state,
    np.random.Generator: _of_numpy,
}
GLOBAL = {
    "torch": _of_torch(torch.default_generator),
    "numpy": _of_random_state(np.random.rand.__self__),  # type: ignore[attr-defined]
    "python": _of_python(random.seed.__self__),  # type: ignore[attr-defined]
}
