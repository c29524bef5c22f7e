"""Loading the newest whole checkpoint into every process."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.checkpoint import newest, sharded_restore
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.entries.entry import unshared
from shoal.checkpoint.entries.random import RandomEntry
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.format.records import Checkpoint, Record
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.storage.location import Location
from shoal.cluster.mailbox import Mailbox
from shoal.strategies import seed

log = logging.getLogger("shoal")

_CALL = "Checkpointer.restore()"
_MISFITS_SHOWN = 5


def restore(
    folder: Folder, entries: Sequence[Entry], group: CheckpointGroup
) -> tuple[int | None, Sequence[Entry]]:
    """Returns the step, or None if there is no checkpoint; and the entries that were loaded.

    One process reads the states and sends them round, all but the tensors that are to be sharded.
    """
    is_sharded = any(entry.shards() for entry in entries)
    if (found := newest.open_newest(folder, group, is_sharded)) is None:
        return None, ()
    path, viewers, mapped = found
    reader = viewers[0]
    checkpoint = mapped if group.rank == reader else None
    step, saved = group.broadcast(checkpoint and (checkpoint.step, [*checkpoint.about]), reader)
    entries = _in_common(entries, set(saved), group)
    group.run_on_all(lambda: _require_fit(checkpoint, entries, path) if checkpoint else None, _CALL)
    _require_same_draws(checkpoint, entries, group, reader)
    shards = sharded_restore.read_shards(mapped, entries, viewers, group) if is_sharded else {}
    checkpoint = checkpoint and sharded_restore.without(checkpoint, shards)
    columns = group.run_on_all(
        lambda: _by_replica(checkpoint, entries, group) if checkpoint else {}, _CALL
    )
    _load(entries, _scatter(columns, shards, group, reader), group, path)
    folder.latest = step
    log.info("Restored %s.", path)
    return int(step), entries


def _in_common(entries: Sequence[Entry], saved: set[str], group: CheckpointGroup) -> list[Entry]:
    """Without the optional ones that the checkpoint or some process lacks."""
    everyone = group.all_gather([entry.name for entry in entries], _CALL).values()
    common = saved.intersection(*everyone)
    return [entry for entry in entries if entry.name in common or not entry.is_optional]


def _require_fit(checkpoint: Checkpoint, entries: Sequence[Entry], path: Location) -> None:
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


def _require_same_draws(
    checkpoint: Checkpoint | None, entries: Sequence[Entry], group: CheckpointGroup, reader: int
) -> None:
    """With no launcher to start the script again, it goes on if its draws made no other data."""
    (entry,) = (each for each in entries if isinstance(each, RandomEntry))
    wanted = entry.seed_wanted_by(checkpoint.about[entry.name]) if checkpoint else None
    if checkpoint and Mailbox.of_launcher() is None:
        is_same = any(each.has_same_data(checkpoint.about[each.name]) for each in entries)
        wanted = None if is_same else wanted
    if (wanted := group.broadcast(wanted, reader)) is not None:
        seed.start_again_with(wanted, entry.local.workers)


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names) if name.isidentifier())


def _refusal(path: Location, entry: Entry, misfits: list[str]) -> CheckpointError:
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
    columns: dict[str, list[Any]], shards: dict[str, Tensor], group: CheckpointGroup, reader: int
) -> dict[str, list[Any]]:
    """From the reader's `columns` and its own `shards`, the states of this process's replicas."""

    def receive(states: dict[str, Any]) -> dict[str, Any]:
        record = Record({}, shards).over(Record(*group.broadcast(Record.of(states), reader)))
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
    entries: Sequence[Entry], states: dict[str, list[Any]], group: CheckpointGroup, path: Location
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
