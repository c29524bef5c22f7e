"""Finding the newest whole checkpoint that any process can see, and loading it into all."""

import copy
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shoal.base.errors import CheckpointError
from shoal.checkpoint import files
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.files import Snapshot
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.party import Party
from shoal.checkpoint.record import Record

log = logging.getLogger("shoal")

_DOING = "Checkpointer.restore()"
_MISFITS_SHOWN = 5


def restore(folder: Folder, entries: Sequence[Entry], party: Party) -> int:
    """Returns the step, or 0 if there is no checkpoint."""
    found = _find(folder, party)
    if found is None:
        return 0
    reader, path, snapshot = found
    party.together(lambda: _require_fit(snapshot, entries, path) if snapshot else None, _DOING)
    step = party.share(snapshot and snapshot.step, reader)
    states = _deal(_by_replica(snapshot, entries, party) if snapshot else {}, party, reader)
    _load(entries, states, party, path)
    return int(step)


def _find(folder: Folder, party: Party) -> tuple[int, Path, Snapshot | None] | None:
    """The process that has read it, its path, and on that process its contents."""

    def look() -> list[tuple[int, str, str]]:
        try:
            return [(step, name, folder.identity(name)) for step, name in folder.listing()]
        except OSError as error:
            raise CheckpointError(f"{folder.path} cannot be listed: {error}.") from None

    def read(reader: int, path: Path) -> Snapshot | str | None:
        try:
            return files.read(path) if reader == party.rank else None
        except files.Damaged as damage:
            folder.damaged.add(path.name)
            return f"{path} is damaged: {damage}"

    listings = party.swap(party.together(look, _DOING), _DOING)
    # The same name may be damaged on one host's disk and whole on another's.
    readers = {tuple(one): rank for rank in sorted(listings)[::-1] for one in listings[rank]}
    damage: dict[str, None] = {}
    for (_, name, _), reader in sorted(readers.items(), key=_preference, reverse=True):
        path = folder.path / name
        outcome = party.together(partial(read, reader, path), _DOING)
        if problem := party.swap(outcome if isinstance(outcome, str) else None, _DOING)[reader]:
            damage[problem] = None
            continue
        for problem in damage if party.rank == 0 else ():
            log.warning("shoal: %s. Restoring %s instead.", problem, name)
        assert not isinstance(outcome, str)
        return reader, path, outcome
    if damage:
        raise CheckpointError(
            "\n  ".join(["No checkpoint is whole:", *damage])
            + f"\nPut back a copy, or move {folder.path} away to start afresh."
        )
    return None


def _preference(candidate: tuple[tuple[Any, ...], int]) -> tuple[int, str, int]:
    (step, name, _), reader = candidate
    return step, name, -reader


def _require_fit(snapshot: Snapshot, entries: Sequence[Entry], path: Path) -> None:
    for entry in entries:
        about = snapshot.about.get(entry.name)
        if about is None:
            raise _refusal(path, entry, [f"the checkpoint has only {_names(snapshot.about)}"])
        if about["kind"] != entry.kind:
            kinds = f"its kind is {about['kind']} in the checkpoint, and {entry.kind} here"
            raise _refusal(path, entry, [kinds])
        if misfits := list(entry.misfits(about, snapshot.records[0].state(entry.name))):
            raise _refusal(path, entry, misfits)
    if unused := _names(snapshot.about.keys() - {entry.name for entry in entries}):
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


def _by_replica(snapshot: Snapshot, entries: Sequence[Entry], party: Party) -> dict[str, list[Any]]:
    """For each entry, a state for each of this job's replicas."""
    size = sum(map(len, party.members))
    # Weights that one algorithm let drift may be more than another can take.
    is_same_rule = all(
        snapshot.about[entry.name]["classes"] == entry.about()["classes"]
        for entry in entries
        if entry.kind == "algorithm"
    )
    columns = {entry.name: snapshot.states(entry.name) for entry in entries}
    for entry in entries:
        is_own = is_same_rule or entry.kind in ("object", "variable", "random")
        if len(snapshot.records) != size or not is_own:
            columns[entry.name] = entry.resize(columns[entry.name], size)
    return columns


def _deal(columns: dict[str, list[Any]], party: Party, reader: int) -> dict[str, list[Any]]:
    """From the reader's `columns`, the states of this process's replicas."""

    def receive(states: dict[str, Any]) -> dict[str, Any]:
        record = Record(*party.share(Record.of(states), reader))
        return {name: record.state(name) for name in record.outlines}

    given = columns.items()
    common = receive({name: states[0] for name, states in given})
    mine: dict[str, list[Any]] = {name: [] for name in common}
    for rank, replicas in enumerate(party.members):
        for replica in replicas:
            own = receive({name: s[replica] for name, s in given if s[replica] is not s[0]})
            for name in common if rank == party.rank else ():
                mine[name].append(own.get(name, common[name]))
    return mine


def _load(entries: Sequence[Entry], states: dict[str, list[Any]], party: Party, path: Path) -> None:
    doubtful = [entry for entry in entries if entry.kind == "object"]
    before = [copy.deepcopy(entry.states()) for entry in doubtful]

    def attempt() -> None:
        for entry in doubtful:
            try:
                entry.load(states[entry.name])
            except Exception as error:
                raise _refusal(path, entry, [f"`load_state_dict` raised {error!r}"]) from error

    try:
        party.together(attempt, _DOING)
    except CheckpointError:
        for entry, own in zip(doubtful, before, strict=True):
            if any(own):  # A disabled `GradScaler` has no state, and refuses to load none.
                entry.load(own)
        raise
    for entry in entries[len(doubtful) :]:
        entry.load(states[entry.name])
    party.swap(None, _DOING)  # Nobody trains against a peer or server that has yet to load.
