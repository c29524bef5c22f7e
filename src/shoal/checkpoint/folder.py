"""A folder of checkpoints, in which each is either whole or absent, whenever the writer dies."""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from shoal.base.errors import CheckpointError, FolderTakenError
from shoal.checkpoint import files
from shoal.checkpoint.files import Checkpoint
from shoal.checkpoint.lock import FolderLock

log = logging.getLogger("shoal")

# A step that is saved again is called ".new" until the earlier one has gone: no rename can
# replace a folder in one go.
_WHOLE = re.compile(r"step-([0-9]{9,})(\.new)?")
_PARTIAL = ".partial-"


class Replay(Enum):
    """What a write does with the same or later steps, which a job that has gone back left there."""

    REFUSE = auto()  # The job has not gone back, so they are another run's.
    SET_ASIDE = auto()  # They may be another run's.
    DELETE = auto()


def is_own_name(name: str) -> bool:
    """Whether a `Folder` gives this name to a checkpoint, be it current or set aside."""
    return bool(_WHOLE.fullmatch(name)) or name.startswith(("damaged-", "superseded-"))


class Folder:
    def __init__(self, path: Path, keep: int, job: str) -> None:
        self.path = path
        self.damaged: set[str] = set()  # Found so by a restore.
        self.latest: int | None = None  # The step that this job last restored or wrote.
        self._keep = keep
        self._ours = f"{_PARTIAL}{job}-"
        self._lock: FolderLock | None = None

    def listing(self) -> list[tuple[int, str]]:
        """Each checkpoint's step and name, newest first."""
        try:
            names = [entry.name for entry in self.path.iterdir()]
        except FileNotFoundError:
            self._require_no_dangling_link()
            return []
        matches = filter(None, map(_WHOLE.fullmatch, names))
        return sorted(((int(match[1]), match[0]) for match in matches), reverse=True)

    def identity(self, name: str) -> str:
        """What processes that see the very same checkpoint have in common."""
        with suppress(FileNotFoundError):
            status = (self.path / name).stat()
            return f"{status.st_ino} {status.st_ctime_ns}"
        return ""

    def marker(self, process: int) -> Path:
        """A file by which processes find out whether they share this folder."""
        return self.path / f"{self._ours}{process}"

    def make(self) -> None:
        self._require_no_dangling_link()
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for each in missing:
            files.flush(each.parent)

    def hold(self) -> FolderLock:
        """Keep other jobs from writing here, until `release`. Raises `CheckpointError`."""
        lock = self._lock or FolderLock.of(self.path)
        try:
            self.make()
            lock.hold()
        except OSError as error:
            raise self.unwritable(error) from None
        self._lock = lock
        return lock

    def release(self) -> None:
        self._lock = None

    def unwritable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"{self.path} cannot be written to: {error}. Save to a folder that this user may "
            "write to. To start from this one, restore with a Checkpointer of its own."
        )

    def unsaved(self, step: int, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Step {step} could not be saved in {self.path}: {error}. Earlier checkpoints are "
            "untouched. The folder needs room for one more than it keeps."
        )

    def admit(self, step: int, replay: Replay) -> None:
        """Raise `FolderTakenError` if writing this step would mix two runs."""
        newest = self.hold().newest
        for saved in [saved for saved, name in self.listing() if name not in self.damaged]:
            if newest is not None and saved > max(newest, self.latest or 0):
                raise FolderTakenError(
                    f"Step {step} was not saved, because another job has written step {saved} to "
                    f"{self.path} since this one wrote step {newest}. Give each job a folder of "
                    "its own."
                )
            if replay is Replay.REFUSE and (saved > step or saved == step != self.latest):
                raise FolderTakenError(
                    f"Step {step} was not saved, because {self.path} already holds step {saved}. "
                    "Count on from what `restore()` returns, or use a folder of its own."
                )

    def begin(self, step: int) -> Path:
        """An empty folder for an admitted step's files. Raises `CheckpointError`."""
        try:
            self._tidy()
            (partial := self._scratch()).mkdir()
        except OSError as error:
            raise self.unsaved(step, error) from None
        return partial

    def abandon(self, partial: Path) -> None:
        _delete(partial)

    def add(
        self,
        checkpoint: Checkpoint,
        replay: Replay,
        partial: Path | None = None,
        await_parts: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """Write an admitted checkpoint, and only then drop others. Raises `CheckpointError`.

        If other processes write parts of it, `partial` is where, from `begin`.
        """
        partial = partial or self.begin(checkpoint.step)
        final = self.path / f"step-{checkpoint.step:09d}"
        try:
            files.write(checkpoint, partial, await_parts)
            self._commit(partial, final, replay)
            self.latest = self.hold().newest = checkpoint.step
            for saved, name in self.listing():
                if saved > checkpoint.step and replay is not Replay.REFUSE:
                    self._supersede(self.path / name, replay)
            for _, name in self.listing()[self._keep :]:
                self._remove(self.path / name)
        except OSError as error:
            raise self.unsaved(checkpoint.step, error) from None
        finally:
            _delete(partial)

    def add_first(self, checkpoint: Checkpoint) -> bool:
        """Write it, unless another process of this job does, or the folder has got as far.

        This is for the survivors of a death, who cannot ask one another, and who take no lock since
        its holder may hang. Returns whether this one wrote. Raises `CheckpointError`.
        """
        step = checkpoint.step
        partial = self.path / f"{self._ours}rescue-{step}"

        def is_needed() -> bool:
            return all(saved < step for saved, name in self.listing() if name not in self.damaged)

        try:
            if not is_needed():
                return False
            partial.mkdir()
        except FileExistsError:
            return False
        except OSError as error:
            raise self.unsaved(step, error) from None
        try:
            files.write(checkpoint, partial)
            self._tidy()
            partial.rename(self.path / f"step-{step:09d}")
            files.flush(self.path)
            for _, name in self.listing()[self._keep :]:
                self._remove(self.path / name)
        except OSError as error:
            if is_needed():
                raise self.unsaved(step, error) from None
        finally:
            _delete(partial)
        return True

    def _require_no_dangling_link(self) -> None:
        for each in (self.path, *self.path.parents):
            if os.path.islink(each) and not os.path.exists(each):
                raise CheckpointError(
                    f"{each} is a link to {each.readlink()}, which does not exist. Mount that "
                    "disk or mend the link; or, to start afresh, make the folder that it names."
                )

    def _tidy(self) -> None:
        for _, name in self.listing():
            if name in self.damaged:  # It no longer counts, but may be worth a look.
                with suppress(FileNotFoundError):
                    self._set_aside(self.path / name, "damaged")
            elif name.endswith(".new"):
                self._replace_earlier(self.path / name)
        self.damaged = set()
        for leftover in self.path.glob(f"{_PARTIAL}*"):
            if not leftover.name.startswith(self._ours):
                _delete(leftover)

    def _commit(self, partial: Path, final: Path, replay: Replay) -> None:
        is_repeat, new = final.exists(), final.with_suffix(".new")
        partial.rename(new if is_repeat else final)
        files.flush(self.path)
        if is_repeat:
            if not files.are_alike(new, final):
                self._supersede(final, replay)
            self._replace_earlier(new)

    def _supersede(self, path: Path, replay: Replay) -> None:
        if replay is Replay.SET_ASIDE:
            aside = self._set_aside(path, "superseded")
            log.warning("shoal: the job has gone back, so %s is now %s.", path, aside.name)
        else:
            self._remove(path)

    def _set_aside(self, path: Path, why: str) -> Path:
        return path.rename(self.path / f"{why}-{path.name}-{secrets.token_hex(2)}")

    def _replace_earlier(self, new: Path) -> None:
        self._remove(new.with_suffix(""))
        new.rename(new.with_suffix(""))
        files.flush(self.path)

    def _remove(self, path: Path) -> None:
        """By way of another name: half of a checkpoint would look like a damaged one."""
        with suppress(FileNotFoundError):
            _delete(path.rename(self._scratch()))

    def _scratch(self) -> Path:
        return self.path / f"{self._ours}{secrets.token_hex(8)}"


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()  # It was a file, or a link.
