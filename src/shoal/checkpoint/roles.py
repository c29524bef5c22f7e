"""How the checkpointers of one process bear on each other, and whose the steps in a folder are.

Of those that share an object, one is the *main* one: the job resumes from it, so it is the one that
saves after a signal or a death. Another may be for the best model, which most steps are not.

No job deletes another run's steps. A checkpointer owns a folder's steps if it wrote or restored the
newest, which `Folder` checks. There are two other ways to come by them:

- It is made after another has finished there, and saves the same model, as in a second phase.
- It *follows* a *leader*: a checkpointer with another folder, through which the job restored its
  objects. So the one for the best model follows the one for resuming. The leader's folder has a
  record of the step from which the follower's are this run's.
"""

import itertools
import os
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, final
from weakref import WeakSet

import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.folder import Folder, Replay
from shoal.checkpoint.storage.location import Location
from shoal.strategies.local import LocalReplicas

_clock = itertools.count(1)
_living = WeakSet["Role"]()
_uses: Any = WeakIdKeyDictionary()  # By model and then by folder. They outlast a checkpointer.


class _Use(NamedTuple):
    """The latest write or restore."""

    step: int
    own_from: int
    time: int


def folders_in_use() -> set[Location]:
    return {each._folder.path for each in _living}


@final
class Role:
    """One checkpointer's. Every process tells its own of each restore and write."""

    def __init__(
        self,
        folder: Folder,
        objects: Mapping[str, Any],
        entries: Sequence[Entry],
        local: LocalReplicas,
    ) -> None:
        folder.objects = set(objects)
        self.names = {entry.name for entry in entries if not entry.is_optional}
        self.saves = False  # Whether `save` has been called, be it due or not.
        self.calls = 0  # Of `save`.
        self.last_steps: list[int] = []  # Those that it has written so that the job can leave.
        self._steps = (-1, -1)  # The last two that `save` was given.
        self._companions: Container[str] = ()  # As the restored checkpoint lists them.
        self._folder, self._local, self._objects = folder, local, list(objects.values())
        self._things = [e.thing for e in entries if e.name in self.names and e.thing is not None]
        models = [each for each in self._objects if isinstance(each, nn.Module)]
        parts = [part for model in models for part in model.modules() if [*part.parameters(False)]]
        self._ids = {*map(id, self._objects + parts)}
        self._has_optimizer = any(entry.kind == "optimizer" for entry in entries)
        self._made_at = next(_clock)
        self._restored_at = self._wrote_at = 0
        self._start: int | None = None  # Also 0, after a run that died before it wrote.
        self._has_steps = False  # Whether it has written, restored or inherited any.
        _living.add(self)

    # ---- Which one the job resumes from ----

    @property
    def has_restored(self) -> bool:
        return self._restored_at > 0

    @property
    def is_resumed_from(self) -> bool:
        return self.has_restored and self._is_main()

    @property
    def may_be_resumed_from(self) -> bool:
        return (self.has_restored or self._has_optimizer) and self._is_main()

    def shares_objects_with(self, other: "Role") -> bool:
        """A model and a part of it count as one."""
        return not self._ids.isdisjoint(other._ids)

    def restored_objects(self) -> list[Any]:
        """All that this or another checkpointer of the strategy restores."""
        others = [each for each in self.others() if each.has_restored]
        return [*self._objects, *(thing for each in (self, *others) for thing in each._things)]

    def _is_main(self) -> bool:
        rivals = self.others() if len(_living) > 1 else ()
        return all(r._rank() <= self._rank() or not self.shares_objects_with(r) for r in rivals)

    def _rank(self) -> tuple[int, ...]:
        """Among equals, one that only loads a start, or served an earlier phase, comes second."""
        return len(self.names), self.has_restored and self.saves, self._restored_at, -self._made_at

    def others(self) -> list["Role"]:
        return [each for each in _living if each._local is self._local and each is not self]

    # ---- Companions: those that save other objects at the same steps ----

    def on_save(self, step: int) -> None:
        self._steps, self.calls = (self._steps[1], step), self.calls + 1

    def companions(self) -> list[str]:
        """Their folders."""
        return [
            str(other._folder.path)
            for other in self.others()
            if other.saves and other.is_resumed_from and other._steps[1] in self._steps
            if not self.shares_objects_with(other)
        ]

    def require_companions_in_step(self, saved: Container[str]) -> None:
        """They write one after the other, and a job may die in between. Call after a restore."""
        self._companions = saved
        starts = [(each._start or 0, each) for each in (self, *self.others()) if each.has_restored]
        starts.sort(key=lambda pair: -pair[0])
        for (step, one), (other_step, other) in itertools.permutations(starts, 2):
            if str(other._folder.path) in one._companions and step != other_step and not one.saves:
                message = (
                    f"{one._folder.path} has resumed from step {step}, and {other._folder.path} "
                    f"from step {other_step}. Move the later steps out of their folder. To keep "
                    "this from happening, give one Checkpointer all."
                )
                refuse("lost_state", message, CheckpointError)

    # ---- Whose the steps are ----

    def restored(self, step: int | None) -> None:
        self._restored_at = next(_clock)
        with self._folder.reading():
            self._start = 0 if step is None and self._folder.path.exists() else step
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
        for leader in [] if self.saves else leaders:
            with suppress(OSError, CheckpointError):  # It shows a restart that a run had begun.
                leader._folder.path.make_folder()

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
            if start and leader.saves and recorded is not None and recorded <= step:
                replay, own_from = Replay.DELETE, recorded
                break
            if step >= start or recorded is not None or leader._has_optimizer > self._has_optimizer:
                replay, own_from = Replay.SET_ASIDE, step
        if not self._has_steps:
            self._folder.own_from = own_from
        return replay

    def wrote(self, step: int) -> None:
        for leader in self._leaders():
            if leader.saves or not leader._start:  # Otherwise that folder may be another run's.
                with suppress(OSError):  # Without it, steps are only set aside.
                    self._record_in(leader).write_bytes(b"%d" % self._folder.own_from)
        self._wrote_at = next(_clock)
        self._remember(step)

    def _leaders(self) -> list["Role"]:
        """Those that have restored some of its objects from another folder, since it last wrote."""
        return [
            other
            for other in _living
            if other._restored_at > self._wrote_at
            and other._folder.path != self._folder.path
            and other._has_optimizer >= self._has_optimizer
            and self.shares_objects_with(other)
        ]

    def _record_in(self, leader: "Role") -> Location:
        """Named by the way from one folder to the other, so that the two can move together."""
        theirs, own = str(leader._folder.path), str(self._folder.path)
        with suppress(ValueError):  # They are on two of Windows' drives.
            own = own if "://" in theirs + own else os.path.relpath(own, theirs)
        return leader._folder.path / f".follower-{xxhash.xxh3_64_hexdigest(os.fsencode(own))}"

    def _recorded_by(self, leader: "Role") -> int | None:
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
