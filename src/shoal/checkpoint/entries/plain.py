"""The entries that no algorithm bears on."""

from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from shoal import compat
from shoal.checkpoint.entries.entry import (
    About,
    Entry,
    Frozen,
    refuse_differing,
    tensor_misfits,
    unshared,
)
from shoal.checkpoint.format.records import Record
from shoal.data.dataset import DistributedDataset
from shoal.replicas.distributed import Distributed, local_results
from shoal.replicas.variables import Aggregation, Synchronization
from shoal.strategies.local import LocalReplicas


@final
class VariableEntry(Entry):
    kind = "variable"

    def states(self) -> list[Any]:
        parts = local_results(self.thing if self.thing.is_initialized else None, self.local.count)
        return [parts[index % len(parts)] for index in range(self.local.count)]

    def load(self, states: Sequence[Any]) -> None:
        if states[0] is None:
            return
        if not self.thing.is_initialized:
            self.thing.initialize()
        self.thing.load_components(states)

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        if state is not None and self.thing.is_initialized:
            yield from tensor_misfits("it", state, self.thing)

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """A variable that is combined when read must read as it did."""
        how = self.thing.aggregation
        if states[0] is None or self.thing.synchronization is not Synchronization.ON_READ:
            return states[:1] * size
        if how is Aggregation.SUM:
            return [sum(states[1:], states[0]), *[torch.zeros_like(states[0])] * (size - 1)]
        return [torch.stack(states).mean(0) if how is Aggregation.MEAN else states[0]] * size


@final
class LoaderEntry(Entry):
    """A place in the data. It is the same on every replica, and its `state_dict` is a copy."""

    kind = "dataset"

    def states(self) -> list[Any]:
        return [self.thing.state_dict()] * self.local.count

    def freeze(self, copies_weights: bool) -> Frozen:
        """With data of its own, each worker also has its own sampler's state."""
        states = self.states()
        own = states[0]["carried"] if self._is_own else None
        return Frozen(states.copy, hash(frozenset(own.items())) if own else 0)

    def load(self, states: Sequence[Any]) -> None:
        self.thing.load_state_dict(states[0])

    def about(self) -> About:
        return {"sizes": self.thing.sizes_behind_position()}

    def form(self) -> object:
        return self.about()

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        makers, sizes = ["`distribute`", "`distribute_dataset`"], self.about()["sizes"]
        if (was_whole := "order" in state) == isinstance(self.thing, DistributedDataset):
            then, now = makers if was_whole else makers[::-1]
            yield f"it came from {then} in the checkpoint, and from {now} here"
        elif is_mid_pass(state):
            yield from (f"it was {each}" for each in size_misfits(about["sizes"], sizes))
        elif state.get("carried") and self._is_own:
            then, now = (each.get("number of workers") for each in (about["sizes"], sizes))
            if then != now:
                yield f"each of {then} workers saved its own loader's state, and there are {now}"

    @property
    def _is_own(self) -> bool:
        return isinstance(self.thing, DistributedDataset) and self.thing._source.is_own


def is_mid_pass(state: Any) -> bool:
    """For the state of a loader of either kind."""
    return bool(state.get("order") or state.get("batches"))


def size_misfits(saved: dict[str, Any], own: dict[str, Any]) -> Iterator[str]:
    for name, size in own.items():
        if (then := saved.get(name, size)) != size:
            yield f"saved in mid-epoch, when the {name} was {then} and not {size}"


class _Own(Entry):
    """Something of the user's, of which Shoal cannot know how to merge the replicas' states."""

    def resize(self, states: list[Any], size: int) -> list[Any]:
        if any(state is not states[0] for state in states):
            refuse_differing(f"`{self.name}`", len(states))
        return states[:1] * size


@final
class TensorEntry(_Own):
    kind = "tensor"

    def states(self) -> list[Any]:
        return [self.thing] * self.local.count

    def load(self, states: Sequence[Any]) -> None:
        self.thing.detach().copy_(states[0])

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        return tensor_misfits("it", state, self.thing)

    def _tensors(self) -> dict[str, Tensor]:
        return {self.name: self.thing}


@final
class GeneratorEntry(_Own):
    kind = "generator"

    def states(self) -> list[Any]:
        return [self.thing.get_state()] * self.local.count

    def load(self, states: Sequence[Any]) -> None:
        self.thing.set_state(states[0].clone())

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        return tensor_misfits("its state", state, self.thing.get_state())


@final
class ObjectEntry(_Own):
    """Anything with a `state_dict`. Only loading shows whether it fits, so that can be undone."""

    kind = "object"

    def __init__(self, name: str, thing: Any, local: LocalReplicas) -> None:
        super().__init__(name, thing, local)
        count = local.count if isinstance(thing, Distributed) else 1
        self._holders = [local.select(thing, index) for index in range(count)]
        if not all(hasattr(self._holders[0], m) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"`{name}` is a {type(self._holders[0]).__name__}, which has no `state_dict` and "
                "`load_state_dict`. Pass a model, an optimizer, a `shoal.Variable`, what "
                "`distribute(loader)` or `distribute_dataset` returned, or an object of your own "
                "with those two methods."
            )
        Record.of({name: self.states()[0]})  # Fail now, rather than at the first save.

    def about(self) -> About:
        return {"class": compat.hooks.scheduler_classes(self._holders[0])}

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

    def _tensors(self) -> dict[str, Tensor]:
        return Record.of({self.name: self.states()[0]}).tensors
