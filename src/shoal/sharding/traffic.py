"""Moving one model's units: gathering their weights, and reducing their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, final

import torch
from torch import Tensor

from shoal import compat
from shoal.base.allocator import Workspace, release_freed_memory
from shoal.compat.fsdp import Exchanges, Gathering
from shoal.groups.calls import named
from shoal.sharding.collectives import SAME_PATH, AllGather, ReduceScatter
from shoal.sharding.memory import Home, Memory, clock
from shoal.step.sharded_update import TRIM_BYTES


class Load(NamedTuple):
    """The weights of a unit, as one call found them."""

    name: str
    inside: tuple[str, ...]  # The names of the units around it.
    memories: tuple[Memory, ...]

    def is_nested_with(self, other: "Load") -> bool:
        return self.name in other.inside or other.name in self.inside


@final
class Traffic:
    """Every replica makes the same calls, or all raise `MismatchError`."""

    def __init__(self, home: Home, device: torch.device, is_small: bool) -> None:
        self.home, self.device = home, device
        self._group = home.group
        self._exchanges = Exchanges(self._group.rank, self._group.size, device)
        # A small model's heap is never trimmed, so its pages are warm, where fresh ones are not.
        self._workspace = Workspace(TRIM_BYTES) if is_small else Workspace()
        self._waited_at = -1
        self._untrimmed = 0
        self._backward_id = compat.NO_BACKWARD
        # During a backward: the weights that are whole, and those that are on their way.
        self._held: dict[Load, list[Tensor]] = {}
        self._coming: dict[Load, Gathering] = {}

    def gather(self, load: Load) -> list[Tensor]:
        """Whole tensors. A backward keeps them, until it moves on to another block."""
        if compat.backward_id() == compat.NO_BACKWARD:
            return self._gather(load)
        if load not in self._held:
            self._settle_after_backward()
            self._held = {old: its for old, its in self._held.items() if old.is_nested_with(load)}
            self._held[load] = self._gather(load)
        return self._held[load]

    def prefetch(self, load: Load) -> None:
        """On the CPU nothing overlaps, so this would only take memory."""
        if self.device.type != "cpu" and load not in self._held and load not in self._coming:
            self._drop_coming()
            self._coming[load] = self._begin(load)

    def reduce(
        self, load: Load, grads: Sequence[Tensor | None], trained: int
    ) -> list[Memory | None]:
        """The true gradients, of which there can be as many as it has `trained` parameters.

        One that no replica has stays None, or Adam would move its weight.
        """
        self._settle_after_backward()
        self._held.pop(load, None)
        self._trim_heap(load)
        grads = [*map(self.home.weigh, grads)]
        mine = bytes(grad is not None for grad in grads)
        call = named(f"the backward of {load.name} {SAME_PATH}")
        exchange = partial(self._group.all_gather_bytes, call, mine)
        if self._group.on_nccl and sum(mine) == trained:
            self._group.post(exchange)  # The answers could add nothing, so the host does not wait.
            everyone = [mine]
        else:
            everyone = exchange()
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
        for index, (memory, grad, *has) in enumerate(
            zip(load.memories, grads, *everyone, strict=True)
        ):
            if any(has):
                whole = memory.rows().new_zeros(memory.shape) if grad is None else grad
                by_dtype.setdefault(memory.dtype, {})[index] = whole
        reduced: list[Memory | None] = [None] * len(grads)
        for wholes in by_dtype.values():
            like = [load.memories[index].rows() for index in wholes]
            collective = ReduceScatter(load.name, self._group, self._room_for(load))
            parts, wait = self._exchanges.reduce([*wholes.values()], like, collective)
            for index, part in zip(wholes, parts, strict=True):
                reduced[index] = Memory(part, load.memories[index].shape, self.home, wait)
        return reduced

    def settle(self) -> None:
        """Let go of all that is kept for the next block's sake."""
        self._backward_id = compat.NO_BACKWARD
        self._waited_at = -1  # Rows from `to_local()` may be written to unseen.
        self._untrimmed = 0
        self._held.clear()
        self._drop_coming()
        self._exchanges.settle()

    def _gather(self, load: Load) -> list[Tensor]:
        host = self._group.host
        if self.device.type == "cpu" and host is not None and host.size == self._group.size:
            return self._all_gather(load).in_place(load.memories)
        gathering = self._coming.pop(load) if load in self._coming else self._begin(load)
        return self._exchanges.end_gather(gathering)

    def _begin(self, load: Load) -> Gathering:
        collective, memories = self._all_gather(load), load.memories
        if any(memory.used_at > self._waited_at for memory in memories):
            self._exchanges.wait_for_writes()
            self._waited_at = next(clock)
        shapes, rows = [each.shape for each in memories], [each.rows() for each in memories]
        return self._exchanges.begin_gather(shapes, rows, collective)

    def _all_gather(self, load: Load) -> AllGather:
        self.home.require_everyone()
        for memory in load.memories:
            if not memory.is_lent:
                memory.release()
        writes = sum(memory.writes for memory in load.memories)
        name = f"{load.name} after {writes} writes, which every replica must make alike"
        return AllGather(name, self._group, self._room_for(load))

    def _room_for(self, load: Load) -> Workspace:
        """The root may be far larger than a block, and travels too seldom to keep room for."""
        return self._workspace if load.inside else Workspace(self._workspace.least_bytes)

    def _trim_heap(self, load: Load) -> None:
        """Gradients pile up as activations go, whose pages glibc would keep until the step."""
        if self.device.type == "cpu":
            self._untrimmed += sum(
                each.shape.numel() * each.dtype.itemsize for each in load.memories
            )
            if self._untrimmed >= TRIM_BYTES:
                self._untrimmed = 0
                release_freed_memory()

    def _drop_coming(self) -> None:
        while self._coming:
            self._exchanges.end_gather(self._coming.popitem()[1])

    def _settle_after_backward(self) -> None:
        if self._backward_id == compat.NO_BACKWARD:
            self._backward_id = compat.backward_id()
            compat.at_end_of_backward(self._end_backward)

    @compat.uncompiled
    def _end_backward(self) -> None:
        if not compat.defer_to_outer_backward(self._end_backward):
            self.settle()
