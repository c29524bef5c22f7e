"""Finding the newest whole checkpoint that any process can see, and loading it into all."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from shoal.base.errors import CheckpointError
from shoal.checkpoint import files
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.entries.entry import unshared
from shoal.checkpoint.files import Checkpoint, Record
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup

log = logging.getLogger("shoal")

_CALL = "Checkpointer.restore()"
_MISFITS_SHOWN = 5
_LOOKS = 20  # At a folder whose checkpoints go as fast as they are found.


class _Pruned(Exception):
    """A writer has removed or replaced a checkpoint since it was listed."""


def restore(folder: Folder, entries: Sequence[Entry], group: CheckpointGroup) -> int | None:
    """Returns the step, or None if there is no checkpoint."""
    found = _find(folder, group)
    if found is None:
        return None
    reader, path, checkpoint = found
    group.run_on_all(lambda: _require_fit(checkpoint, entries, path) if checkpoint else None, _CALL)
    step = group.broadcast(checkpoint and checkpoint.step, reader)
    states = _scatter(_by_replica(checkpoint, entries, group) if checkpoint else {}, group, reader)
    _load(entries, states, group, path)
    folder.latest = step
    log.info("Restored %s.", path)
    return int(step)


def _find(folder: Folder, group: CheckpointGroup) -> tuple[int, Path, Checkpoint | None] | None:
    """The process that has read it, its path, and on that process its contents."""
    for _ in range(_LOOKS):
        with suppress(_Pruned):
            return _newest_whole(folder, group)
    raise CheckpointError(
        f"Each of {_LOOKS} checkpoints in {folder.path} was removed before it could be read. Give "
        "the job that saves there a larger `keep` or `every`."
    )


def _newest_whole(
    folder: Folder, group: CheckpointGroup
) -> tuple[int, Path, Checkpoint | None] | None:
    damage: dict[str, None] = {}
    for name, identity, reader in _candidates(folder, group):
        path = folder.path / name
        checkpoint, problem = group.run_on_all(partial(_read, path, reader == group.rank), _CALL)
        is_gone = bool(problem) and (folder.identity(name) != identity or not os.path.lexists(path))
        if problem and not is_gone:
            folder.damaged.add(name)
        problem, is_gone = group.all_gather([problem, is_gone], _CALL)[reader]
        if is_gone:
            raise _Pruned
        if problem:
            damage[problem] = None
            continue
        if group.rank == 0:
            for problem in damage:
                log.warning("shoal: %s. Restoring %s instead.", problem, name)
        return reader, path, checkpoint
    if damage:
        raise CheckpointError(
            "\n  ".join(["No checkpoint is whole:", *damage])
            + f"\nPut back a copy, or move {folder.path} away to start afresh."
        )
    return None


def _candidates(folder: Folder, group: CheckpointGroup) -> list[tuple[str, str, int]]:
    """Each copy of each checkpoint, newest first: its name, its identity and its reader."""

    def look() -> list[tuple[int, str, str]]:
        try:
            return [(step, name, folder.identity(name)) for step, name in folder.listing()]
        except OSError as error:
            raise CheckpointError(
                f"{folder.path} cannot be listed: {error}. Give a folder that this user may read."
            ) from None

    readers: dict[tuple[int, str, str], int] = {}
    for rank, listing in group.all_gather(group.run_on_all(look, _CALL), _CALL).items():
        for step, name, identity in listing:
            readers.setdefault((step, name, identity), rank)
    newest_first = sorted(readers, key=lambda copy: copy[:2], reverse=True)
    return [(copy[1], copy[2], readers[copy]) for copy in newest_first]


def _read(path: Path, is_reader: bool) -> tuple[Checkpoint | None, str | None]:
    """The contents, or what is wrong with them."""
    try:
        return files.read(path) if is_reader else None, None
    except files.Damaged as damage:
        return None, f"{path} is damaged: {damage}"


def _require_fit(checkpoint: Checkpoint, entries: Sequence[Entry], path: Path) -> None:
    for entry in entries:
        about = checkpoint.about.get(entry.name)
        if about is None:
            raise _refusal(path, entry, [f"the checkpoint has only {_names(checkpoint.about)}"])
        if about["kind"] != entry.kind:
            kinds = f"its kind is {about['kind']} in the checkpoint, and {entry.kind} here"
            raise _refusal(path, entry, [kinds])
        if misfits := list(entry.misfits(about, checkpoint.records[0].state(entry.name))):
            raise _refusal(path, entry, misfits)
    if unused := _names(checkpoint.about.keys() - {entry.name for entry in entries}):
        log.warning("shoal: %s also holds %s, which this job does not restore.", path, unused)


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names) if name.isidentifier())


def _refusal(path: Path, entry: Entry, misfits: list[str]) -> CheckpointError:
    more = len(misfits) - _MISFITS_SHOWN
    reasons = "; ".join(misfits[:_MISFITS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
    return CheckpointError(
        f"{path} does not fit `{entry.name}`: {reasons}. Nothing was changed. Build it as it was "
        "when saved, or use another folder."
    )


def _by_replica(
    checkpoint: Checkpoint, entries: Sequence[Entry], group: CheckpointGroup
) -> dict[str, list[Any]]:
    """For each entry, a state for each of this job's replicas."""
    size = sum(map(len, group.members))
    # Under another algorithm, weights that drifted apart are merged as in a resize.
    is_same_rule = all(
        checkpoint.about[entry.name]["classes"] == entry.about()["classes"]
        for entry in entries
        if entry.kind == "algorithm"
    )
    columns = {entry.name: checkpoint.states(entry.name) for entry in entries}
    for entry in entries:
        is_own = is_same_rule or entry.kind not in ("model", "optimizer", "algorithm")
        if len(checkpoint.records) != size or not is_own:
            columns[entry.name] = entry.resize(columns[entry.name], size)
    return columns


def _scatter(
    columns: dict[str, list[Any]], group: CheckpointGroup, reader: int
) -> dict[str, list[Any]]:
    """From the reader's `columns`, the states of this process's replicas."""

    def receive(states: dict[str, Any]) -> dict[str, Any]:
        record = Record(*group.broadcast(Record.of(states), reader))
        return {name: record.state(name) for name in record.outlines}

    given = columns.items()
    common = receive({name: states[0] for name, states in given})
    mine: dict[str, list[Any]] = {name: [] for name in common}
    for rank, replicas in enumerate(group.members):
        for replica in replicas:
            own = receive({name: s[replica] for name, s in given if s[replica] is not s[0]})
            if rank == group.rank:
                for name, state in (common | own).items():
                    mine[name].append(state)
    return mine


def _load(
    entries: Sequence[Entry], states: dict[str, list[Any]], group: CheckpointGroup, path: Path
) -> None:
    fallible = [entry for entry in entries if entry.kind == "object"]
    before = [unshared(entry.states()) for entry in fallible]

    def attempt() -> None:
        for entry in fallible:
            try:
                entry.load(states[entry.name])
            except Exception as error:
                raise _refusal(path, entry, [f"`load_state_dict` raised {error!r}"]) from error

    try:
        group.run_on_all(attempt, _CALL)
    except CheckpointError:
        for entry, own in zip(fallible, before, strict=True):
            if any(own):  # A disabled `GradScaler` has no state, and refuses to load none.
                entry.load(own)
        raise
    for entry in entries:
        if entry not in fallible:
            entry.load(states[entry.name])
    group.all_gather(None, _CALL)  # Nobody trains against a peer or server that has yet to load.
