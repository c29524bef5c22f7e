"""Saving the objects that training changes, although the checkpointer was not given them.

Schedulers and scalers are always saved. Anything else, such as a moving average, a second optimizer
or a generator, is *watched*, and saved from when it has changed. So a frozen teacher costs nothing.
"""

import re
import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, final

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, Sampler

from shoal import compat
from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.checkpoint.entries import Entry, entries_of
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.script import loaders, variables
from shoal.checkpoint.script.changes import fingerprint, fingerprint_tensors
from shoal.compat.sharding import is_shard
from shoal.data.carried import outline
from shoal.state import contents
from shoal.state.contents import is_a, named_parts
from shoal.state.optimizers import parameters_of
from shoal.state.streams import GENERATORS, state_of
from shoal.strategies.local import LocalReplicas
from shoal.tensors.digests import digest

_UNFOLLOWED = (
    "`{}` was begun before the Checkpointer was made, so its place in the data cannot be saved. "
    "Call `iter` on the loader after `restore()`."
)
_NOT_RESTORED = (
    "Training had changed `{}`, so the checkpoint holds it, but the script did not have it at "
    "`restore()`. Make it before that, under the same name."
)
_STEPPED_TWICE = (
    "`{}` was restored, and the script then stepped it forward as well. Delete the code that does."
)


@dataclass
class _Watch:
    thing: Callable[[], Any]  # A weak reference, where the thing takes one.
    fingerprint: int | None
    is_early: bool  # Whether the script had it at `restore`.
    entries: Sequence[Entry] = ()  # Once it is saved.
    is_restored: bool = False


@final
class Found:
    """`named` gives the objects that this or another checkpointer restores."""

    def __init__(self, local: LocalReplicas, named: Callable[[], list[Any]]) -> None:
        self._local, self._named = local, named
        self._watches: dict[str, _Watch] = {}
        self._saved: dict[str, list[Any]] = {}  # As `summary` gave it in the run that was restored.
        self._offered: dict[str, list[Entry]] = {}  # To the restore that is under way.
        self._rebound = ""  # A variable that is given a new container from time to time.
        self._covered: set[int] = set()  # The ids of named objects, and their tensors' addresses.
        self._shapes: set[torch.Size] = set()  # Of the named parameters.

    @property
    def entries(self) -> list[Entry]:
        return [entry for watch in self._watches.values() for entry in watch.entries]

    @property
    def names(self) -> list[str]:
        return [name for name, watch in self._watches.items() if watch.entries]

    def look(self, frame: FrameType, is_early: bool = False) -> list[Any]:
        """Watch what the script's variables now hold. Returns the loaders among that."""
        self._cover()
        found = variables.find(frame, self._is_wanted)
        watched = {id(watch.thing()) for watch in self._watches.values()}
        for name, thing in found.items():
            # A tensor that the loop has made is a batch, a loss or the like.
            is_new = id(thing) not in watched and (is_early or type(thing) is not Tensor)
            if is_new and not is_a(thing, loaders.KINDS) and not self._is_covered(thing):
                self._watch(name, thing, is_early)
        return [thing for thing in found.values() if is_a(thing, loaders.KINDS)]

    def digest_data(self, frame: FrameType) -> dict[str, int]:
        """By variable, what no checkpoint holds: datasets, tables, and layers that are frozen."""

        def is_data(value: Any) -> bool:
            is_table = is_a(value, (list, tuple, dict)) and not variables.is_entered(value)
            return is_table or is_a(value, (Dataset, Tensor, np.ndarray, nn.Module, *loaders.KINDS))

        def digest_of(value: Any) -> int:
            if is_a(value, nn.Module):
                return fingerprint_tensors(self._own_tensors(value))
            is_loader = is_a(value, loaders.KINDS)
            roots = (
                [getattr(value, n, None) for n in ("dataset", "sampler")] if is_loader else [value]
            )
            tables = (part for root in roots for _, part in named_parts(root))
            return digest([outline(each) for each in tables])

        found = variables.find(frame, is_data).items()
        return {name: digest_of(each) for name, each in found if not self._is_covered(each)}

    def candidates(self) -> list[Entry]:
        """Entries for all that a checkpoint may turn out to hold."""
        things = {name: watch.thing() for name, watch in self._watches.items()}
        self._offered = {n: self._entries_of(n, t) for n, t in things.items() if _is_savable(t)}
        return [entry for entries in self._offered.values() for entry in entries]

    def expect(self, summary: dict[str, list[Any]]) -> None:
        self._saved = summary

    def note_restored(self, restored: Sequence[Entry]) -> None:
        offered, self._offered = self._offered, {}
        for name, entries in offered.items():
            if entries[0] in restored:
                self._watches[name].entries, self._watches[name].is_restored = entries, True

    def count_from_now(self, of_the_loop: Container[str]) -> None:
        """What the script changes before it trains, it will change again on a resume.

        That does not go for the variables `of_the_loop`, whose first turn is under way.
        """
        for name, watch in self._watches.items():
            if not watch.entries and name.rpartition(".")[2] not in of_the_loop:
                watch.fingerprint = self._fingerprint(watch.thing())

    def require_restored(self) -> None:
        """Call this before the first step after a restore."""
        for name, (then, was_early) in self._saved.items():
            watch = self._watches.get(name)
            if watch is None or (thing := watch.thing()) is None:
                is_lost = was_early or variables.is_none(variables.calling_frame(), name)
            elif is_a(thing, LRScheduler):  # An epoch may have ended since.
                is_lost = self._fingerprint(thing) not in (then, then + 1)
                if is_lost and watch.is_restored:
                    return refuse("restarted_loop", _STEPPED_TWICE.format(name), CheckpointError)
            else:  # The script may have loaded it from a file of its own.
                is_lost = not watch.is_restored and self._fingerprint(thing) != then
            if is_lost:
                refuse("lost_state", _NOT_RESTORED.format(name), CheckpointError)

    def adopt(self, group: CheckpointGroup) -> bool:
        """Begin to save what has changed. Every process calls this, and learns if anything has."""
        for name, watch in [*self._watches.items()]:
            if (thing := watch.thing()) is None or self._is_covered(thing):
                del self._watches[name]
        changed = [name for name, watch in self._watches.items() if self._is_owed(watch)]
        everyone = group.all_gather([[*self._watches], changed], "Checkpointer.save()").values()
        for name, watch in [*self._watches.items()]:
            if not all(name in theirs for theirs, _ in everyone):  # As a metric on the chief alone.
                del self._watches[name]
            elif not any(name in theirs for _, theirs in everyone):
                continue
            elif _is_savable(thing := watch.thing()):
                watch.entries = watch.entries or self._entries_of(name, thing)
            else:
                refuse("lost_state", _UNFOLLOWED.format(name), CheckpointError)
        return any(theirs for _, theirs in everyone)

    def unsaved(self) -> str:
        """The name of something that a snapshot lacks, if there is any."""
        owed = (name for name, watch in self._watches.items() if self._is_owed(watch))
        return self._rebound or next(owed, "")

    def fingerprint_with(self, entries: Sequence[Entry]) -> list[int | None]:
        """Of what is saved, and of what is only watched, since it has not changed so far."""
        unsaved = [watch.thing() for watch in self._watches.values() if not watch.entries]
        saved = fingerprint([each.states_to_note() for each in entries])
        return [saved, *(self._fingerprint(each) for each in unsaved if each is not None)]

    def summary(self) -> dict[str, list[Any]]:
        watches = [(name, self._watches[name]) for name in self.names]
        return {name: [self._fingerprint(w.thing()), w.is_early] for name, w in watches}

    def _watch(self, name: str, thing: Any, is_early: bool) -> None:
        if (now := self._fingerprint(thing)) is None:
            return
        earlier = self._watches.get(name)
        if earlier and not is_early and type(thing) is type(earlier.thing()) and _tensors(thing):
            now, is_early, self._rebound = earlier.fingerprint, earlier.is_early, name
        try:
            reference: Callable[[], Any] = weakref.ref(thing)
        except TypeError:
            reference = lambda: thing  # noqa: E731
        self._watches[name] = _Watch(reference, now, is_early)

    def _is_owed(self, watch: _Watch) -> bool:
        if watch.entries or (thing := watch.thing()) is None:
            return False
        is_ours = id(getattr(thing, "optimizer", None)) in self._covered
        is_always = (is_a(thing, LRScheduler) and is_ours) or is_a(thing, GradScaler)
        if is_a(thing, Optimizer):  # Even with no state, it may be accumulating.
            is_always = any(_address(each) in self._covered for each in parameters_of(thing))
        return is_always or self._fingerprint(thing) != watch.fingerprint

    def _entries_of(self, name: str, thing: Any) -> list[Entry]:
        if type(thing) in GENERATORS or _tensors(thing):
            thing = _InPlace(thing)
        entries = entries_of("found-" + re.sub(r"[^\w.]", "_", name), thing, self._local)
        for entry in entries:
            entry.is_optional = True
        return entries

    def _cover(self) -> None:
        named = self._named()
        models = [each for each in named if isinstance(each, nn.Module)]
        tensors = [t for model in models for t in (*model.parameters(), *model.buffers())]
        tensors += [each for each in named if is_a(each, Tensor)]
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        inner = [each for thing in named for each in compat.hooks.inner_schedulers(thing)]
        self._covered = {*map(id, named + inner), *map(_address, tensors)}
        optimizers = [each for each in named if isinstance(each, Optimizer)]
        trained = [parameter for each in optimizers for parameter in parameters_of(each)]
        self._shapes = {each.shape for each in tensors + trained if not is_lazy(each)}

    def _is_wanted(self, value: Any) -> bool:
        kinds = nn.Module, Optimizer, LRScheduler, compat.loading.LoaderIterator, *loaders.KINDS
        if is_a(value, kinds) or type(value) in (Tensor, nn.Parameter, *GENERATORS):
            return True
        if tensors := _tensors(value):  # As a moving average that is kept by hand.
            return all(not is_lazy(each) and each.shape in self._shapes for each in tensors)
        kind = type(value)
        if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
            return False
        # A trainer's state would hold the model a second time, so its parts are taken instead.
        parts = contents.attributes(value).values()
        holds_model = any(is_a(each, nn.Module) and id(each) in self._covered for each in parts)
        is_shoals = contents.origin(value).partition(".")[0] == "shoal"
        return not (holds_model or is_shoals or is_a(value, (Dataset, Sampler)))

    def _is_covered(self, thing: Any) -> bool:
        if id(thing) in self._covered or thing is torch.default_generator:
            return True
        if is_a(thing, Tensor):
            return _address(thing) in self._covered or thing.grad_fn is not None
        if is_a(thing, nn.Module):
            return not self._own_tensors(thing)
        return any(_address(each) in self._covered for each in _tensors(thing))

    def _own_tensors(self, model: nn.Module) -> list[Tensor]:
        tensors = (*model.parameters(), *model.buffers())
        return [each for each in tensors if _address(each) not in self._covered]

    def _fingerprint(self, thing: Any) -> int | None:
        """A digest of a sample of its state; None if that cannot be saved."""
        if is_a(thing, LRScheduler):
            return int(thing.last_epoch)
        if is_a(thing, compat.loading.LoaderIterator):
            return compat.loading.batches_taken(thing)
        if is_a(thing, nn.Module):
            return fingerprint_tensors(self._own_tensors(thing))
        if type(thing) in GENERATORS:
            return digest(state_of(thing))
        with suppress(Exception):  # It is any object that happens to have such methods.
            is_state = is_a(thing, Tensor) or _tensors(thing)
            return fingerprint(thing if is_state else thing.state_dict())
        return None


@final
class _InPlace:
    """A `state_dict` for a generator of any kind, or for a container of tensors."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def state_dict(self) -> dict[str, Any]:
        return {"state": _tensors(self._thing) or state_of(self._thing)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if type(self._thing) in GENERATORS:
            GENERATORS[type(self._thing)](self._thing).set(state["state"])
        else:
            for own, saved in zip(_tensors(self._thing), state["state"], strict=True):
                own.detach().copy_(saved)


def _is_savable(thing: Any) -> bool:
    return thing is not None and not is_a(thing, compat.loading.LoaderIterator)


def _tensors(value: Any) -> list[Tensor]:
    """The items of a dict or list, if all are tensors."""
    if not is_a(value, (dict, list)):
        return []
    items = dict.values(value) if is_a(value, dict) else value
    is_of_tensors = all(type(each) in (Tensor, nn.Parameter) or is_shard(each) for each in items)
    return [*items] if is_of_tensors else []


def _address(tensor: Tensor) -> int:
    is_plain = compat.holds_own_data(tensor) and not is_lazy(tensor) and not tensor.is_sparse
    return compat.storage_id(tensor) if is_plain and tensor.layout is torch.strided else id(tensor)
