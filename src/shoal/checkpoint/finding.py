"""Finding the newest whole checkpoint that any process can see."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from shoal.base.errors import CheckpointError
from shoal.checkpoint.files import Checkpoint
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.location import Location
from shoal.checkpoint.reading import Damaged, OpenCheckpoint

log = logging.getLogger("shoal")

_CALL = "Checkpointer.restore()"
_LOOKS = 20  # At a folder whose checkpoints go as fast as they are found.


class _Pruned(Exception):
    """A writer has removed or replaced a checkpoint since it was listed."""


class Found(NamedTuple):
    path: Location
    viewers: list[int]  # The processes that have it open.
    opened: OpenCheckpoint | None  # On those.
    checkpoint: Checkpoint | None  # On the first of them.


def find(
    folder: Folder, group: CheckpointGroup, is_sharded: bool, stack: ExitStack
) -> Found | None:
    """Its files stay open until `stack` closes.

    If the job `is_sharded`, every process that sees the files opens them, and checks a part. From
    an object store one process downloads them all, since it has to map them.
    """
    for _ in range(_LOOKS):
        with suppress(_Pruned):
            return _newest_whole(folder, group, is_sharded, stack)
    raise CheckpointError(
        f"Each of {_LOOKS} checkpoints in {folder.path} was removed before it could be read. Give "
        "the job that saves there a larger `keep` or `every`."
    )


def _newest_whole(
    folder: Folder, group: CheckpointGroup, is_sharded: bool, stack: ExitStack
) -> Found | None:
    damage: dict[str, None] = {}
    for name, identity, viewers in _candidates(folder, group, is_sharded):
        stack.close()
        try:
            found = _open(folder, name, identity, viewers, group, stack)
        except Damaged as problem:
            damage[str(problem)] = None
            continue
        if group.rank == 0:
            for each in damage:
                log.warning("shoal: %s. Restoring %s instead.", each, name)
        return found
    if damage:
        raise CheckpointError(
            "\n  ".join(["No checkpoint is whole:", *damage])
            + f"\nPut back a copy, or move {folder.path} away to start afresh."
        )
    return None


def _candidates(
    folder: Folder, group: CheckpointGroup, is_sharded: bool
) -> Iterator[tuple[str, str, list[int]]]:
    """Each copy of each checkpoint, newest first: its name, its identity and its viewers.

    An older one is looked for only when it is needed, so the number that are kept costs little.
    """
    tried: set[str] = set()

    def look() -> tuple[int, str, str] | None:
        try:
            newest = folder.newest(but=tried)
            return newest and (*newest, folder.identity(newest[1]))
        except OSError as error:
            raise folder.unreadable(error) from None

    while True:
        gathered = group.all_gather(
            [group.run_on_all(look, _CALL), is_sharded, folder.path.is_remote], _CALL
        )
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
    folder: Folder,
    name: str,
    identity: str,
    viewers: list[int],
    group: CheckpointGroup,
    stack: ExitStack,
) -> Found:
    """Raises `Damaged` or `_Pruned` on every process, if on any."""
    path = folder.path / name
    opened: OpenCheckpoint | None = None
    checkpoint: Checkpoint | None = None

    def verify() -> None:
        nonlocal opened
        if group.rank in viewers:
            if folder.resumes_training and (mark := folder.unended_mark(name)).exists():
                raise Damaged(
                    "the job stopped in the code after that `save`, which a resume would skip. To "
                    f"resume from it all the same, delete {mark}"
                )
            opened = OpenCheckpoint(path, stack)
            opened.verify(viewers.index(group.rank), len(viewers))

    def parse() -> None:
        nonlocal checkpoint
        if opened is not None and group.rank == viewers[0]:
            checkpoint = opened.parse()

    def attempt(stage: Callable[[], None]) -> tuple[str | None, bool]:
        try:
            stage()
        except Damaged as damage:
            return f"{path} is damaged: {damage}", _is_gone(folder, name, identity)
        return None, False

    for stage in (verify, parse):
        problem, is_gone = group.run_on_all(partial(attempt, stage), _CALL)
        gathered = group.all_gather([problem, is_gone, opened and opened.fingerprint], _CALL)
        problems, gone, fingerprints = zip(*(gathered[rank] for rank in viewers), strict=True)
        if any(gone) or len(set(fingerprints) - {None}) > 1:
            raise _Pruned
        if problem := next(filter(None, problems), None):
            if group.rank in viewers:
                folder.damaged.add(name)
            raise Damaged(problem)
    return Found(path, viewers, opened, checkpoint)


def _is_gone(folder: Folder, name: str, identity: str) -> bool:
    try:
        return folder.identity(name) != identity or not folder.has(name)
    except OSError as error:
        raise folder.unreadable(error) from None
