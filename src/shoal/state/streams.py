"""The one way to save, seed and put back generators of random numbers, of any kind."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np
import torch

from shoal.tensors.devices import has_generator
from shoal.tensors.digests import digest_text, memory_of

State = dict[str, Any]  # By stream, in values that can be compared and saved.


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
    def of_torch(cls, devices: Iterable[torch.device] = ()) -> "Streams":
        """Its default generators, for the CPU and for these devices."""
        on_gpus = {str(each): of_gpu(each) for each in devices if has_generator(each)}
        return cls({"torch": GLOBAL["torch"]} | on_gpus)

    @classmethod
    def of_process(cls, devices: Iterable[torch.device] = ()) -> "Streams":
        """Torch's, NumPy's and Python's global ones; and these GPUs', named alike on any host."""
        gpus = enumerate(filter(has_generator, devices))
        return cls(GLOBAL | {f"gpu {index}": of_gpu(each) for index, each in gpus})

    def has(self, generator: Any) -> bool:
        return any(stream.generator is generator for stream in self._streams.values())

    def have_drawn_globally(self, since: State) -> bool:
        return any(stream.get() != since[name] for name, stream in GLOBAL.items())

    def without_global(self) -> "Streams":
        return Streams({name: each for name, each in self._streams.items() if name not in GLOBAL})

    def get_state(self, known: State | None = None) -> State:
        """Streams whose state is `known` are not asked for it."""
        known = known or {}
        return {name: known.get(name) or each.get() for name, each in self._streams.items()}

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


def state_of(generator: Any) -> Any:
    return GENERATORS[type(generator)](generator).get()


def of_gpu(device: torch.device) -> Stream:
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
        return Stream(
            generator,
            lambda: json.dumps(whole_state(), default=np.ndarray.tolist),
            lambda state: generator.set_state(json.loads(state)),
            lambda seed: generator.set_state(getattr(np.random, kind)(seed).state),
        )

    def get_state() -> tuple[Any, ...]:
        name, words, *rest = generator.get_state()
        return name, words.tobytes(), *rest

    def set_state(state: tuple[Any, ...]) -> None:
        name, words, *rest = state
        generator.set_state((name, np.frombuffer(words, np.uint32).tolist(), *rest))

    return Stream(generator, get_state, set_state, lambda seed: generator.seed(seed % 2**32))


def _of_numpy(generator: np.random.Generator) -> Stream:
    bits = generator.bit_generator
    return Stream(
        generator,
        lambda: json.dumps(bits.state, default=np.ndarray.tolist),
        lambda state: setattr(bits, "state", json.loads(state)),
        lambda seed: setattr(bits, "state", type(bits)(seed).state),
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
