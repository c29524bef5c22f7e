"""The entries that no algorithm bears on."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch.optim.lr_scheduler import LRScheduler

from shoal.checkpoint.entries.entry import About, Entry, tensor_misfits, unshared
from shoal.checkpoint.record import Record
from shoal.data import randomness
from shoal.strategies.local import LocalReplicas
from shoal.values.distributed import Distributed
from shoal.values.options import Aggregation, Synchronization
from shoal.values.variables import ServerVariable

log = logging.getLogger("shoal")


@final
class VariableEntry(Entry):
    kind = "variable"

    def states(self) -> list[Any]:
        parts = self.thing._local_results() if self.thing.is_initialized else [None]
        return [parts[index % len(parts)] for index in range(self.local.count)]

    def load(self, states: Sequence[Any]) -> None:
        if states[0] is None:
            return
        if not self.thing.is_initialized:
            self.thing.initialize()
        if isinstance(self.thing, ServerVariable):
            return self.thing._write_all("copy_", states[0])
        for part, state in zip(self.thing._local_results(), states, strict=False):
            part.detach().copy_(state)

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        if state is not None and self.thing.is_initialized:
            yield from tensor_misfits("it", state, self.thing._any_tensor())

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """A variable that is combined when read must read as it did."""
        how = self.thing.aggregation
        if states[0] is None or self.thing.synchronization is not Synchronization.ON_READ:
            return states[:1] * size
        if how is Aggregation.SUM:
            return [sum(states[1:], states[0]), *[torch.zeros_like(states[0])] * (size - 1)]
        return [torch.stack(states).mean(0) if how is Aggregation.MEAN else states[0]] * size


@final
class DatasetEntry(Entry):
    kind = "dataset"

    def about(self) -> About:
        return {"sizes": self.thing._source.sizes_behind_position()}

    def states(self) -> list[Any]:
        return [self.thing.state_dict()] * self.local.count

    def load(self, states: Sequence[Any]) -> None:
        self.thing.load_state_dict(states[0])

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        for name, size in self.about()["sizes"].items():
            if state["batches"] and (saved := about["sizes"].get(name, size)) != size:
                yield f"it was saved in mid-epoch, when the {name} was {saved} and not {size}"


@final
class RandomEntry(Entry):
    """The global streams, which are the process's, and that of each replica's GPU."""

    kind = "random"

    def states(self) -> list[Any]:
        devices = self.local.site.devices
        state = randomness.get_lasting_state(devices)
        version, words, gauss = state["python"]
        shared = state | {"python": (version, torch.tensor(words, device="cpu"), gauss)}
        gpus = iter(state["cuda"])
        return [shared | {"cuda": [next(gpus)] if d.type == "cuda" else []} for d in devices]

    def load(self, states: Sequence[Any]) -> None:
        version, words, gauss = states[0]["python"]
        gpus = [gpu for state in states for gpu in state["cuda"]]
        state = states[0] | {"python": (version, tuple(words.tolist()), gauss), "cuda": gpus}
        devices, state = self.local.site.devices, unshared(state)
        if "branch" in state:
            state = randomness.branch(state, devices, state["branch"])
        randomness.set_lasting_state(state, devices)

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """A shared stream stays shared. Where each had its own, newcomers get theirs."""
        if all(state is states[0] for state in states):
            return states[:1] * size
        return [*states[:size], *(states[0] | {"branch": r} for r in range(len(states), size))]


@final
class ObjectEntry(Entry):
    """Anything with a `state_dict`. Only loading shows whether it fits, so that can be undone."""

    kind = "object"

    def __init__(self, name: str, thing: Any, local: LocalReplicas) -> None:
        super().__init__(name, thing, local)
        is_each = isinstance(thing, Distributed)
        self._holders = [local.select(thing, index) for index in range(local.count * is_each or 1)]
        if not all(hasattr(self._holders[0], m) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"`{name}` is a {type(self._holders[0]).__name__}, which has no `state_dict` and "
                "`load_state_dict`. Pass a model, an optimizer, a `shoal.Variable`, what "
                "`distribute_dataset` returned, or an object of your own with those two methods."
            )
        Record.of({name: self.states()[0]})  # Fail now, rather than at the first save.

    def about(self) -> About:
        return {"class": type(self._holders[0]).__name__}

    def states(self) -> list[Any]:
        states = [holder.state_dict() for holder in self._holders]
        if isinstance(self.thing, LRScheduler):  # Its functions are settings, which code gives.
            states = [{k: v for k, v in state.items() if not callable(v)} for state in states]
        return states * (self.local.count // len(states))

    def load(self, states: Sequence[Any]) -> None:
        for holder, state in zip(self._holders, states, strict=False):
            holder.load_state_dict(unshared(state))

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        if isinstance(self.thing, LRScheduler) and about["class"] != self.about()["class"]:
            yield f"it is {about['class']} in the checkpoint, and {self.about()['class']} here"

    def resize(self, states: list[Any], size: int) -> list[Any]:
        if any(state is not states[0] for state in states):
            log.warning(
                "shoal: `%s` differed between the %d replicas that saved it, and all now take "
                "replica 0's. For a total that survives resizing, use a sync-on-read variable.",
                self.name,
                len(states),
            )
        return states[:1] * size
