"""The random stream on which an optimizer steps.

Inside a batch loop each replica has a stream of its own, for dropout. An optimizer that rounded or
added noise from that would leave each with other weights. So its step runs on the stream that
replicas share, as it would in one process.
"""

from collections.abc import Sequence
from typing import final

import torch

from shoal.data import randomness
from shoal.state.streams import State, Streams


@final
class SharedStream:
    """The step's `StepStream`."""

    def __init__(self, device: torch.device, is_first_in_process: bool) -> None:
        self._devices = [device]
        self._streams = Streams.of_process(self._devices)
        self._advances = is_first_in_process  # A process's replicas have one stream between them.
        self._offered: State = {}
        self._seed: int | None = None  # To draw from instead, if replicas were seeded differently.
        self._own: State = {}
        self._start = 0
        self._depth = 0  # Torch calls its hooks again where a subclass calls `super().step()`.

    def offer(self) -> int:
        if self._depth:
            return 0
        self._offered = randomness.get_shared_state() or self._streams.get_state()
        self._seed = None
        return randomness.digest_state(self._offered)

    def agree(self, offers: Sequence[int]) -> None:
        if len(set(offers)) > 1:
            self._seed = offers[0]

    def enter(self) -> None:
        if not self._offered:
            self.offer()
        self._depth += 1
        if self._depth > 1:
            return
        self._own = self._streams.get_state()
        if self._seed is None:
            self._streams.set_state(self._offered)
        else:
            randomness.seed_all(self._seed)
            randomness.seed_device(self._devices[0], self._seed)
        self._start = randomness.digest_state(self._streams.get_state())

    def leave(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        offered, self._offered = self._offered, {}
        after = self._streams.get_state()
        self._streams.set_state(self._own)
        if self._advances and randomness.digest_state(after) != self._start:
            if self._seed is not None:
                after = randomness.branch(offered, self._devices, self._seed)
            randomness.set_shared_state(after, self._devices)
