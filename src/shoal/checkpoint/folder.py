"""A folder of checkpoints, in which each is either whole or absent, whenever the writer dies."""

import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from shoal.base.errors import CheckpointError
from shoal.checkpoint import files
from shoal.checkpoint.files import Checkpoint

# A step that is saved again is called ".new" until the earlier one has gone: no rename can
# replace a folder in one go.
_WHOLE = re.compile(r"step-([0-9]{9,})(\.new)?")
_PARTIAL = ".partial-"


class Folder:
    def __init__(self, path: Path, keep: int, job: str) -> None:
        self.path = path
        self.damaged: set[str] = set()  # Found so by a restore.
        self.latest: int | None = None  # The step that this job last restored or wrote.
        self._keep = keep
        self._ours = f"{_PARTIAL}{job}-"

    def listing(self) -> list[tuple[int, str]]:
        """Each checkpoint's step and name, newest first."""
        try:
            names = [entry.name for entry in self.path.iterdir()]
        except FileNotFoundError:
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
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for each in missing:
            files.flush(each.parent)

    def add(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and only then drop the oldest. Raises `CheckpointError`."""
        partial = self._scratch()
        try:
            self._tidy_before(checkpoint.step)
            partial.mkdir()
            files.write(checkpoint, partial)
            self._commit(partial, self.path / f"step-{checkpoint.step:09d}")
            self.latest = checkpoint.step
            for _, name in self.listing()[self._keep :]:
                self._remove(self.path / name)
        except OSError as error:
            raise CheckpointError(
                f"Step {checkpoint.step} could not be saved in {self.path}: {error}. Earlier "
                "checkpoints are untouched. The folder needs room for one more than it keeps."
            ) from None
        finally:
            _delete(partial)

    def _tidy_before(self, step: int) -> None:
        self.make()
        for saved, name in self.listing():
            if name in self.damaged:  # It no longer counts, but may be worth a look.
                with suppress(FileNotFoundError):
                    (self.path / name).rename(self.path / f"damaged-{name}-{secrets.token_hex(2)}")
            elif saved > step or saved == step != self.latest:
                raise CheckpointError(
                    f"Step {step} was not saved, because {self.path} already holds step {saved}. "
                    "Count on from what `restore()` returns, or use a folder of its own."
                )
            elif name.endswith(".new"):
                self._replace_earlier(self.path / name)
        self.damaged = set()
        for leftover in self.path.glob(f"{_PARTIAL}*"):
            if not leftover.name.startswith(self._ours):
                _delete(leftover)

    def _commit(self, partial: Path, final: Path) -> None:
        is_repeat = final.exists()
        partial.rename(final.with_suffix(".new") if is_repeat else final)
        files.flush(self.path)
        if is_repeat:
            self._replace_earlier(final.with_suffix(".new"))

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
