"""A folder of checkpoints, in which each is either whole or absent, whenever the writer dies."""

import logging
import re
import secrets
from collections.abc import Callable, Container, Iterable, Set
from contextlib import ContextDecorator, ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto

from shoal.base.errors import CheckpointError, FolderTakenError
from shoal.checkpoint.format import atomic, files
from shoal.checkpoint.format.records import Checkpoint
from shoal.checkpoint.format.tensor_files import Listing
from shoal.checkpoint.storage.lease import Lease
from shoal.checkpoint.storage.location import Location, ObjectStoreError

log = logging.getLogger("shoal")

# A step that is saved again is called ".new" until the earlier one has gone: no rename can
# replace a folder in one go.
_WHOLE = re.compile(r"step-([0-9]{9,})(\.new)?")
_PARTIAL, _UNENDED = ".partial-", "unended-"
_LOOKS = 20  # At a folder that another process keeps changing.
_CHECK_THE_STORE = "Check that the store is up, and that the credentials allow this."


class Replay(Enum):
    """What a write does with the same or later steps, which a job that has gone back left there."""

    REFUSE = auto()  # The job has not gone back, so they are another run's.
    SET_ASIDE = auto()  # They may be another run's.
    DELETE = auto()


@dataclass
class _Explaining(ContextDecorator):
    """A `with` block or a decorator, which makes a `CheckpointError` of an `OSError`."""

    what: str
    repair_on_a_disk: str
    remark: str = ""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            is_store = isinstance(error, ObjectStoreError)
            repair = _CHECK_THE_STORE if is_store else self.repair_on_a_disk
            raise CheckpointError(f"{self.what}: {error}. {repair}{self.remark}") from None


def is_own_name(name: str) -> bool:
    """Whether a `Folder` gives this name to a checkpoint, be it current or set aside."""
    return bool(_WHOLE.fullmatch(name)) or name.startswith(("damaged-", "superseded-"))


class Folder:
    """`job` marks the scratch files that this job's processes make there."""

    def __init__(self, path: Location, keep: int, job: str) -> None:
        with suppress(OSError):  # `restore` and `save` report that, on every replica.
            if (path / files.OUTLINES).exists():
                raise ValueError(f"{path} is one checkpoint. Give the folder that holds it.")
        self.path = path
        self.damaged: set[str] = set()  # Found so by a restore.
        self.latest: int | None = None  # The step that this job last restored or began to write.
        self.own_from = 0  # Earlier steps may be another run's, so they are never deleted.
        self.may_replay = False  # Whether steps after `latest` may yet turn out to be this run's.
        self.begun: int | None = None  # The step that some process of it last set out to write.
        self.objects: Set[str] = set()  # The names of what its checkpointer saves.
        self._keep = keep
        self.resumes_training = False  # If not, a step is good even before its tail has ended.
        self._unended: set[int] = set()
        self._ours = f"{_PARTIAL}{job}-"
        self._lease: Lease | None = None
        # The finished steps, by name. While the folder is held, each is looked into only once.
        self._whole: dict[str, int] = {}

    def newest(self, but: Container[str] = ()) -> tuple[int, str] | None:
        """The step and name of the newest checkpoint, `but` for these. Raises `OSError`."""
        earlier = None
        # While they are looked at in turn, a writer may finish one and begin to remove another.
        for _ in range(_LOOKS):
            steps = [each for each in self._named() if each[1] not in but]
            found = next((s for s in steps if not atomic.is_unfinished(self.path / s[1])), None)
            if not steps or found == steps[0] or steps == earlier:
                break
            earlier = steps
        return found

    def has(self, name: str) -> bool:
        """Whether a finished checkpoint has this name. Raises `OSError`."""
        return not atomic.is_unfinished(self.path / name) and (self.path / name).exists()

    def identity(self, name: str) -> str:
        """What processes that see the very same checkpoint have in common."""
        path = self.path / name
        with suppress(FileNotFoundError):
            return (path / files.MANIFEST if path.is_remote else path).identity()
        return ""

    def marker(self, process: int) -> Location:
        """A file by which processes find out whether they share this folder."""
        return self.path / f"{self._ours}{process}"

    def mark_unended(self, step: int) -> None:
        """Have a restore pass over this step, until `mark_ended`."""
        if step not in self._unended:
            self._unended.add(step)
            with self.saving(step):
                self.unended_mark(self._final(step).name).write_bytes(b"")

    def mark_ended(self, step: int) -> None:
        if step in self._unended:
            self._unended.remove(step)
            with self.saving(step):
                self.unended_mark(self._final(step).name).unlink()

    def unended_mark(self, name: str) -> Location:
        return self.path / f"{_UNENDED}{name.removesuffix('.new')}"

    def hold(self) -> None:
        """Keep other jobs from writing here, until `release`.

        Raises `CheckpointError`, also if the steps here are another run's.
        """
        with self.writing():
            self._hold()
            if not self.may_replay:
                self._require_own(self._newest_sound(), "Nothing was saved")
            self._require_no_fewer_objects()
            self._drop_stale_marks()

    def release(self) -> None:
        self._lease = None

    def reading(self) -> _Explaining:
        return _Explaining(
            f"{self.path} cannot be listed", "Give a folder that this user may read."
        )

    def writing(self) -> _Explaining:
        remark = " To start from this one, restore with a Checkpointer of its own."
        repair = "Save to a folder that this user may write to."
        return _Explaining(f"{self.path} cannot be written to", repair, remark)

    def saving(self, step: int) -> _Explaining:
        what = f"Step {step} could not be saved in {self.path}"
        repair = "The folder needs room for one more than it keeps."
        return _Explaining(what, repair, " Earlier checkpoints are untouched.")

    def admit(self, step: int, replay: Replay) -> None:
        """Raise `FolderTakenError` if writing this step would mix two runs."""
        with self.saving(step):
            self._hold()
            saved = self._newest_sound()
        if replay is Replay.REFUSE:
            self._require_own(saved, f"Step {step} was not saved")
            if saved > step:
                raise FolderTakenError(
                    f"Step {step} was not saved, because {self.path} already holds step {saved}. "
                    "Count on from what `restore()` returns, or use a folder of its own."
                )

    def begin(self, step: int) -> Location:
        """An empty folder for an admitted step's files. Raises `CheckpointError`."""
        with self.saving(step):
            self._tidy()
            partial = self._stage(self._vacancy(step))
        self.latest = max(step, self.latest or 0)  # A write that fails may yet have been committed.
        return partial

    def abandon(self, partial: Location) -> None:
        """One that has a step's name is left to the next save: another may be writing there."""
        if _is_hidden(partial):
            partial.delete()

    def add(
        self,
        checkpoint: Checkpoint,
        replay: Replay,
        partial: Location | None = None,
        await_parts: Callable[[], Listing] = dict,
    ) -> None:
        """Write an admitted checkpoint, and only then drop others. Raises `CheckpointError`.

        If other processes write parts of it, `partial` is where, from `begin`.
        """
        step = checkpoint.step
        partial = partial or self.begin(step)
        with self.saving(step), ExitStack() as stack:
            stack.callback(self.abandon, partial)
            manifest = files.write(checkpoint, partial, await_parts)
            self._hold()  # Another job may have taken over meanwhile.
            final = self._final(step)
            new = self._vacancy(step) if _is_hidden(partial) else partial
            _commit(partial, manifest, new)
            self.latest = step
            if new != final:
                if not atomic.are_alike(new, final):
                    self._supersede(final, replay)
                self._replace_earlier(new)
            self._whole[final.name] = step
            if replay is not Replay.REFUSE:
                for name in [name for name, saved in self._whole.items() if saved > step]:
                    self._supersede(self.path / name, replay)
            self._prune()

    def add_first(
        self,
        checkpoint: Checkpoint,
        before_commit: Callable[[], object] = bool,
        prunes: bool = True,
    ) -> bool:
        """Write it, unless another process of this job does, or the folder has got as far.

        This is for the survivors of a death, who cannot ask one another, and who take no lock since
        its holder may hang. On a store with no conditional create several may write, so all must
        have the same bytes. `before_commit` may raise, to call it off. Returns whether this one
        wrote. Raises `CheckpointError`.
        """
        step, final = checkpoint.step, self._final(checkpoint.step)
        claim, has_written = self.path / self._claim_on(final.name), False

        def is_needed() -> bool:
            return self._newest_sound() < step

        try:
            with ExitStack() as stack:
                if not (is_needed() and claim.claim()):
                    return False
                stack.callback(_tidily, claim.delete)
                if not is_needed():  # The first has come and gone.
                    return False
                self._set_damaged_aside()
                # A peer may still be writing this very step in place, and with other bytes.
                place = self.path / f"{final.name}.new" if step == self.begun else final
                stack.callback(self.abandon, partial := self._stage(place))
                manifest = files.write(checkpoint, partial)
                before_commit()
                _commit(partial, manifest, final if _is_hidden(partial) else place)
                has_written = True
                if prunes:
                    self._whole = {name: saved for saved, name in self._named() if self.has(name)}
                    self._prune()
        except OSError:
            with suppress(OSError):
                if has_written or not is_needed():
                    return has_written
            with self.saving(step):
                raise
        return True

    def _hold(self) -> None:
        lease = Lease.of(self.path)
        self.path.make_folder()
        lease.hold()
        self._lease = lease

    def _require_own(self, saved: int, outcome: str) -> None:
        """Each step was written by one that owned those before, so the newest speaks for all."""
        if self.latest is None and saved >= 0:
            raise FolderTakenError(
                f"{outcome}, because {self.path} already holds step {saved}, which this "
                "checkpointer neither wrote nor restored, and would delete in time. Call its "
                "`restore()` first, or give each run and each checkpointer a folder of its own."
            )
        if self.latest is not None and saved > self.latest:
            raise FolderTakenError(
                f"{outcome}, because another job has written step {saved} to {self.path}, or "
                f"another checkpointer has, since this one was at step {self.latest}. Give each a "
                "folder of its own."
            )

    def _require_no_fewer_objects(self) -> None:
        """Steps that hold less could not stand in for those that they push out."""
        newest = self.newest(but=self.damaged)
        _, held = (newest and files.summary(self.path / newest[1])) or (0, set())
        # Shoal's own entries have a hyphen in their names.
        if lost := sorted(filter(str.isidentifier, held - self.objects)):
            raise FolderTakenError(
                f"Nothing was saved, because the steps in {self.path} also hold "
                f"`{'`, `'.join(lost)}`, which would be lost as they are pruned. Save that too, or "
                "give each checkpointer a folder of its own."
            )

    def _named(self) -> list[tuple[int, str]]:
        """The step and name of each that is named like a checkpoint, newest first."""
        return sorted(_steps_among(name for name, _ in self.path.entries()), reverse=True)

    def _newest_sound(self) -> int:
        """The newest step that no restore has found damaged, or -1."""
        newest = self.newest(but=self.damaged)
        return newest[0] if newest else -1

    def _tidy(self) -> None:
        self._set_damaged_aside()
        names = {name for name, _ in self.path.entries()}
        whole = {name: step for name, step in self._whole.items() if name in names}
        self._whole, others = whole, names - whole.keys()
        for name in others:
            if name.startswith(_PARTIAL) and not name.startswith(self._ours):
                (self.path / name).delete()
        steps = {name: step for step, name in _steps_among(others)}
        marked = {n for n in atomic.marked(others) if is_own_name(n) or n.startswith(_PARTIAL)}
        for name in steps.keys() | marked:
            if self._claim_on(name) in names:  # This is a background write, and a peer has died.
                steps.pop(name, None)
            elif atomic.is_unfinished(self.path / name):
                steps.pop(name, None)
                whole.pop(name, None)
                atomic.dismantle(self.path / name)
            elif name in marked:
                atomic.unmark(self.path / name)
        whole |= steps
        for name in steps:
            if name.endswith(".new"):
                self._replace_earlier(self.path / name)
                whole[name.removesuffix(".new")] = whole.pop(name)

    def _set_damaged_aside(self) -> None:
        """They no longer count, but may be worth a look."""
        for name in filter(self.has, self.damaged):
            with suppress(FileNotFoundError):
                self._set_aside(self.path / name, "damaged")
            self.unended_mark(name).unlink()
        self.damaged = set()

    def _drop_stale_marks(self) -> None:
        """A job may have died after it marked a step, and before it had written that."""
        self._unended.clear()
        for name in [name for name, _ in self.path.entries() if name.startswith(_UNENDED)]:
            if not (self.path / name.removeprefix(_UNENDED)).exists():
                (self.path / name).unlink()

    def _stage(self, target: Location) -> Location:
        """Where to write: under a hidden name if that can be changed later, or else in place."""
        if not self.path.is_remote:
            (trial := self._scratch()).make_room()
            if trial.rename(partial := self._scratch()):
                return partial
            trial.delete()
        atomic.begin(target)
        return target

    def _prune(self) -> None:
        kept = sorted(set(self._whole.values()))[-self._keep :]
        for name, step in [each for each in self._whole.items() if each[1] < kept[0]]:
            replay = Replay.SET_ASIDE if step < self.own_from else Replay.DELETE
            self._supersede(self.path / name, replay)

    def _supersede(self, path: Location, replay: Replay) -> None:
        if replay is Replay.SET_ASIDE:
            aside = self._set_aside(path, "superseded")
            log.warning("shoal: %s may be another run's, so it is now %s.", path, aside.name)
        else:
            self._remove(path)

    def _set_aside(self, path: Location, why: str) -> Location:
        self._whole.pop(path.name, None)
        atomic.move(path, aside := self.path / f"{why}-{path.name}-{secrets.token_hex(2)}")
        return aside

    def _replace_earlier(self, new: Location) -> None:
        self._remove(final := self.path / new.name.removesuffix(".new"))
        atomic.move(new, final)

    def _remove(self, path: Location) -> None:
        """Half of a checkpoint must not look like a damaged one."""
        self._whole.pop(path.name, None)
        with suppress(FileNotFoundError, NotADirectoryError):  # A plain file is not ours.
            if path.rename(scratch := self._scratch()):
                scratch.delete()
            else:
                atomic.dismantle(path)

    def _final(self, step: int) -> Location:
        return self.path / f"step-{step:09d}"

    def _vacancy(self, step: int) -> Location:
        final = self._final(step)
        return self.path / f"{final.name}.new" if self.has(final.name) else final

    def _claim_on(self, name: str) -> str:
        return f"{self._ours}rescue-{name.removesuffix('.new')}"

    def _scratch(self) -> Location:
        return self.path / f"{self._ours}{secrets.token_hex(8)}"


def _steps_among(names: Iterable[str]) -> list[tuple[int, str]]:
    return [(int(match[1]), match[0]) for match in map(_WHOLE.fullmatch, names) if match]


def _is_hidden(partial: Location) -> bool:
    return partial.name.startswith(_PARTIAL)


def _commit(partial: Location, manifest: bytes, target: Location) -> None:
    atomic.commit(partial, manifest)
    if partial != target:
        atomic.move(partial, target)


def _tidily(delete: Callable[[], None]) -> None:
    with suppress(OSError):  # The next job clears what stays.
        delete()
