"""Whose the steps in a folder are, so that no job deletes another run's.

A checkpointer owns a folder's steps if it wrote or restored the newest, which `Folder` checks. This
module knows the two other ways to come by them:

- It is made after another has finished there, and saves the same model, as in a second phase.
- It *follows* a *leader*: a checkpointer with another folder, through which the job restored its
  objects. So the one for the best model follows the one for resuming. The leader's folder has a
  record of the step from which the follower's are this run's.
"""

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, final
from weakref import WeakSet

import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shoal.base.errors import CheckpointError
from shoal.checkpoint.folder import Folder, Replay
from shoal.checkpoint.location import Location

_clock = itertools.count(1)
_living = WeakSet["Ownership"]()
_uses: Any = WeakIdKeyDictionary()  # By model and then by folder. They outlast a checkpointer.


class _Use(NamedTuple):
    """The latest write or restore."""

    step: int
    own_from: int
    time: int


def folders_in_use() -> set[Location]:
    return {each._folder.path for each in _living}


@final
class Ownership:
    """One checkpointer's. Every process tells its own of each restore and write."""

    def __init__(self, folder: Folder, objects: Mapping[str, Any], has_optimizer: bool) -> None:
        folder.objects = set(objects)
        self._folder, self._has_optimizer = folder, has_optimizer
        self._objects = list(objects.values())
        self._made_at = next(_clock)
        self._restored_at = self._wrote_at = 0
        self._start: int | None = None  # Also 0, after a run that died before it wrote.
        self._has_steps = False  # Whether it has written, restored or inherited any.
        self._saves = False  # Whether `save` has been called, be it due or not.
        _living.add(self)

    def restored(self, step: int | None) -> None:
        self._restored_at = next(_clock)
        self._start = 0 if step is None and self._folder.exists() else step
        if step is not None:
            self._remember(step)

    def begin_saving(self) -> None:
        """Call this before the folder is held."""
        folder, leaders = self._folder, self._leaders()
        folder.may_replay = any(leader._start is not None for leader in leaders)
        for uses in self._uses():
            use = uses.get(folder.path.resolve())
            if use and use.time < self._made_at and not self._has_steps:
                folder.latest, folder.own_from, self._has_steps = use.step, use.own_from, True
        for leader in [] if self._saves else leaders:
            with suppress(OSError, CheckpointError):  # It shows a restart that a run had begun.
                leader._folder.make()
        self._saves = True

    def replay(self, step: int) -> Replay:
        """A job that resumes takes some steps again, which a follower has seen before.

        Only if the job saves where it resumed from is it surely the same run, and not one that
        starts from another's weights.
        """
        replay, own_from = Replay.REFUSE, 0
        for leader in self._leaders():
            start, recorded = leader._start, self._recorded_by(leader)
            if start is None:
                continue
            if start and leader._saves and recorded is not None and recorded <= step:
                replay, own_from = Replay.DELETE, recorded
                break
            if step >= start or recorded is not None or leader._has_optimizer > self._has_optimizer:
                replay, own_from = Replay.SET_ASIDE, step
        if not self._has_steps:
            self._folder.own_from = own_from
        return replay

    def wrote(self, step: int) -> None:
        for leader in self._leaders():
            if leader._saves or not leader._start:  # Otherwise that folder may be another run's.
                with suppress(OSError):  # Without it, steps are only set aside.
                    self._record_in(leader).write_bytes(b"%d" % self._folder.own_from)
        self._wrote_at = next(_clock)
        self._remember(step)

    def _leaders(self) -> list["Ownership"]:
        """Those that have restored some of its objects from another folder, since it last wrote."""
        own = set(map(id, self._objects))
        return [
            other
            for other in _living
            if other._restored_at > self._wrote_at
            and other._folder.path != self._folder.path
            and other._has_optimizer >= self._has_optimizer
            and not own.isdisjoint(map(id, other._objects))
        ]

    def _record_in(self, leader: "Ownership") -> Location:
        """Named by the way from one folder to the other, so that the two can move together."""
        theirs, own = str(leader._folder.path), str(self._folder.path)
        with suppress(ValueError):  # They are on two of Windows' drives.
            own = own if "://" in theirs + own else os.path.relpath(own, theirs)
        return leader._folder.path / f".follower-{xxhash.xxh3_64_hexdigest(os.fsencode(own))}"

    def _recorded_by(self, leader: "Ownership") -> int | None:
        if self._has_steps:
            return self._folder.own_from
        try:
            return int(self._record_in(leader).read_bytes(100))
        except (OSError, ValueError):
            return None

    def _remember(self, step: int) -> None:
        self._has_steps = True
        use = _Use(step, self._folder.own_from, next(_clock))
        for uses in self._uses():
            uses[self._folder.path.resolve()] = use

    def _uses(self) -> list[dict[Location, Any]]:
        """Its models', if it has any: two runs may well share a loader."""
        objects, found = self._objects, []
        for thing in [each for each in objects if isinstance(each, nn.Module)] or objects:
            with suppress(TypeError):  # It takes no weak reference.
                found.append(_uses.setdefault(thing, {}))
        return found
