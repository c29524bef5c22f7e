"""Checkpoints that a restore would pass over, because they were renamed or copied too deep."""

import re
from collections import deque
from collections.abc import Container, Iterator, Set
from contextlib import suppress
from itertools import islice

from shoal.base.errors import CheckpointError, NotResumedError
from shoal.checkpoint import files
from shoal.checkpoint.folder import Folder, is_own_name
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.location import Location, ObjectStoreError

_LIKE_A_STEP = re.compile(r"step[-_]?[0-9]+")
_DEEPEST = 3
_MOST_ENTRIES = 1000  # The folder may hold a whole dataset too.
_CALL = "Checkpointer.restore()"


def refuse(
    folder: Folder, names: Set[str], others: Container[Location], group: CheckpointGroup
) -> None:
    """Raise on every process if one sees a stray that is later than all that a restore can see.

    Args:
        names: The objects that a checkpoint must hold, to count.
        others: The folders of the job's checkpointers.
    """
    newest = None
    with suppress(OSError, CheckpointError):  # The restore itself reports that.
        newest = folder.newest()
    step = max((each[0] for each in group.all_gather(newest, _CALL).values() if each), default=None)
    own = list(map(str, _find(folder, names, step, others)))
    if found := next(filter(None, group.all_gather(own, _CALL).values()), None):
        outcome = "start afresh" if step is None else f"resume from step {step}"
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise NotResumedError(
            f"The job would {outcome}, though it found {found[0]}{more}. `restore` reads only "
            f"folders named like `step-000000120`, directly in {folder.path}. Move or rename a "
            "checkpoint to resume from it, or move it out of there. If it is another "
            "Checkpointer's, make that one before this `restore`."
        )


def _find(
    folder: Folder, names: Set[str], after: int | None, others: Container[Location]
) -> list[Location]:
    """Those that hold all of `names` and are later than step `after`, outside the folders `others`.

    With nothing restored, whatever is named like a step counts too, such as an archive.
    """
    found = []
    with suppress(OSError, CheckpointError):  # A store that fails once is asked no more.
        for path, is_file in islice(_walk(folder.path, others), _MOST_ENTRIES):
            if not is_file and (summary := files.summary(path)):
                step, objects = summary
                if names <= objects and (after is None or step > after):
                    found.append(path)
            elif after is None and path.parent == folder.path and _LIKE_A_STEP.match(path.name):
                found.append(path)
        if after is None and is_own_name(folder.path.name):  # It names a step that has been pruned.
            above = folder.path.parent
            steps = [above / name for name, _ in above.entries() if name.startswith("step-")]
            found += filter(files.is_checkpoint, steps)
    return sorted(found, key=str, reverse=True)


def _walk(root: Location, others: Container[Location]) -> Iterator[tuple[Location, bool]]:
    """Shallow entries first, without those that the folder accounts for; and which are files."""
    folders = deque([(root, 1)])
    while folders:
        parent, depth = folders.popleft()
        try:
            for name, is_file in parent.entries():
                if name.startswith(".") or (depth == 1 and is_own_name(name)):
                    continue
                if (path := parent / name) not in others:
                    yield path, is_file
                    if depth < _DEEPEST and not is_file:
                        folders.append((path, depth + 1))
        except ObjectStoreError:
            raise
        except (OSError, CheckpointError):  # It is closed to this user, or a link to no folder.
            continue
