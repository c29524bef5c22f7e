"""Choosing the checkpoint to restore: the newest whole one that any process can see."""

import logging
import re
from collections import deque
from collections.abc import Callable, Container, Iterator, Set
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from shoal.base.errors import CheckpointError, NotResumedError
from shoal.checkpoint.folder import Folder, is_own_name
from shoal.checkpoint.format import files
from shoal.checkpoint.format.files import Damaged, OpenCheckpoint
from shoal.checkpoint.format.records import Checkpoint
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.storage.location import Location, ObjectStoreError

log = logging.getLogger("shoal")

_CALL = "Checkpointer.restore()"
_LOOKS = 20  # At a folder whose checkpoints go as fast as they are found.
_LIKE_A_STEP = re.compile(r"step[-_]?[0-9]+")
_DEEPEST, _MOST_ENTRIES = 3, 1000  # The folder may hold a whole dataset too.


class Newest(NamedTuple):
    path: Location
    viewers: list[int]  # The processes that have it open.
    checkpoint: Checkpoint | None  # On those.


def open_newest(folder: Folder, group: CheckpointGroup, is_sharded: bool) -> Newest | None:
    """If the job `is_sharded`, every process that sees the files maps them, and checks a part.

    From an object store one process downloads them all.
    """
    for _ in range(_LOOKS):
        damage: dict[str, None] = {}
        for name, identity, viewers in _candidates(folder, group, is_sharded):
            try:
                newest = _open(folder, name, identity, viewers, group)
            except Damaged as problem:
                damage[str(problem)] = None
                continue
            if newest is None:
                break
            for each in damage if group.rank == 0 else ():
                log.warning("shoal: %s. Restoring %s instead.", each, name)
            return newest
        else:
            if not damage:
                return None
            raise CheckpointError(
                "\n  ".join(["No checkpoint is whole:", *damage])
                + f"\nPut back a copy, or move {folder.path} away to start afresh."
            )
    raise CheckpointError(
        f"Each of {_LOOKS} checkpoints in {folder.path} was removed before it could be read. Give "
        "the job that saves there a larger `keep` or `every`."
    )


def _candidates(
    folder: Folder, group: CheckpointGroup, is_sharded: bool
) -> Iterator[tuple[str, str, list[int]]]:
    """Each copy of each checkpoint, newest first: its name, its identity and its viewers.

    An older one is looked for only when it is needed, so the number that are kept costs little.
    """
    tried: set[str] = set()

    @folder.reading()
    def look() -> list[object]:
        newest = folder.newest(but=tried)
        return [newest and (*newest, folder.identity(newest[1])), is_sharded, folder.path.is_remote]

    while True:
        gathered = group.results_of_all(look, _CALL)
        if len({theirs for _, theirs, _ in gathered.values()}) > 1:
            raise CheckpointError(
                "Only some replicas gave the Checkpointer sharded tensors. Give it the same on all."
            )
        seen = {rank: newest for rank, (newest, *_) in gathered.items() if newest}
        if not seen:
            return
        tried.add(name := max(seen.values())[1])
        viewers: dict[str, list[int]] = {}
        for rank, (_, theirs, identity) in seen.items():
            if theirs == name:
                viewers.setdefault(identity, []).append(rank)
        all_open = is_sharded and not any(is_remote for *_, is_remote in gathered.values())
        for identity, ranks in viewers.items():
            yield name, identity, ranks if all_open else ranks[:1]


def _open(
    folder: Folder, name: str, identity: str, viewers: list[int], group: CheckpointGroup
) -> Newest | None:
    """None if a writer has removed or replaced it. Raises `Damaged` on all processes, if on any."""
    path = folder.path / name
    opened: OpenCheckpoint | None = None
    checkpoint: Checkpoint | None = None

    def verify() -> None:
        nonlocal opened
        if folder.resumes_training and (mark := folder.unended_mark(name)).exists():
            raise Damaged(
                "the job stopped in the code after that `save`, which a resume would skip. To "
                f"resume from it all the same, delete {mark}"
            )
        opened = OpenCheckpoint(path, stack)
        opened.verify(viewers.index(group.rank), len(viewers))

    def parse() -> None:
        nonlocal checkpoint
        checkpoint = opened.parse() if opened else None

    @folder.reading()
    def attempt(stage: Callable[[], None]) -> tuple[str, bool, int | None]:
        """Returns what is wrong, whether the checkpoint has gone, and its fingerprint."""
        try:
            if group.rank in viewers:
                stage()
        except Damaged as damage:
            is_gone = folder.identity(name) != identity or not folder.has(name)
            return f"{path} is damaged: {damage}", is_gone, opened.fingerprint if opened else None
        return "", False, opened.fingerprint if opened else None

    with ExitStack() as stack:
        for stage in verify, parse:  # Nobody parses a file before all have been verified.
            results = group.results_of_all(partial(attempt, stage), _CALL).values()
            problems, gone, fingerprints = zip(*results, strict=True)
            if any(gone) or len(set(fingerprints) - {None}) > 1:
                return None
            if problem := next(filter(None, problems), None):
                if group.rank in viewers:
                    folder.damaged.add(name)
                raise Damaged(problem)
    return Newest(path, viewers, checkpoint)


# ---- Strays: checkpoints that were renamed, or copied too deep ----


def refuse_strays(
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
    own = list(map(str, _strays(folder, names, step, others)))
    if found := next(filter(None, group.all_gather(own, _CALL).values()), None):
        outcome = "start afresh" if step is None else f"resume from step {step}"
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise NotResumedError(
            f"The job would {outcome}, though it found {found[0]}{more}. `restore` reads only "
            f"folders named like `step-000000120`, directly in {folder.path}. Move or rename a "
            "checkpoint to resume from it, or move it out of there. If it is another "
            "Checkpointer's, make that one before this `restore`."
        )


def _strays(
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
            found += [each for each in steps if (each / files.OUTLINES).exists()]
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
