"""Bringing every replica's state to the processes that write it."""

from collections.abc import Sequence

from shoal.base.compat_sharding import require_whole_tensors
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.files import Checkpoint, Record
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup

_CALL = "Checkpointer.save(), writing"


def claim(folder: Folder, group: CheckpointGroup) -> bool:
    """Whether this process writes, as the first of those that share its folder. If so it locks it.

    Each folder gets a whole checkpoint, so that the job can go on without any one disk.
    """

    def mark() -> None:
        try:
            folder.make()
            folder.marker(group.rank).touch()
        except OSError as error:
            raise folder.unwritable(error) from None

    group.run_on_all(mark, _CALL)
    is_first = not any(folder.marker(rank).exists() for rank in range(group.rank))
    group.all_gather(None, _CALL)
    folder.marker(group.rank).unlink(missing_ok=True)
    group.run_on_all(lambda: folder.hold() if is_first else None, _CALL)
    return is_first


def collect(
    step: int, entries: Sequence[Entry], group: CheckpointGroup, writes: bool
) -> Checkpoint | None:
    """The job's state, if this process `writes`. Its tensors may be the live ones.

    Only digests travel, and then whatever differs from replica 0's: often just the random state.
    """
    columns = {entry.name: entry.states() for entry in entries}
    replicas = group.members[group.rank]
    whole = [
        Record.of({name: states[index] for name, states in columns.items()})
        for index in range(len(replicas))
    ]
    require_whole_tensors(whole[0].tensors.items(), "What the Checkpointer was given")
    records = whole if len(group.members) == len(whole) == 1 else _gather(whole, group, writes)
    if not writes:
        return None
    about = {entry.name: {"kind": entry.kind} | entry.about() for entry in entries}
    return Checkpoint(step, about, records)


def _gather(whole: list[Record], group: CheckpointGroup, writes: bool) -> list[Record]:
    """From this process's records: replica 0's, and what differs from it on each other."""
    digests = [record.digests() for record in whole]
    chiefs = group.broadcast(digests[0], 0)
    own = [
        record.only(_differing(mine, chiefs)) for record, mine in zip(whole, digests, strict=True)
    ]
    # A writer on another host needs only the parts of replica 0's state that differ from its own.
    lacking = list(_differing(chiefs, digests[0])) if writes else []
    gathered = group.all_gather(
        [lacking, any(record.outlines or record.tensors for record in own)], _CALL
    )

    records = [whole[0]] + [Record({}, {})] * (sum(map(len, group.members)) - 1)
    if wanted := {key for keys, _ in gathered.values() for key in keys}:
        records[0] = Record(*group.broadcast(whole[0].only(wanted), 0)).over(whole[0])
    records[0] = records[0].only(chiefs)
    for rank in [rank for rank, (_, differs) in gathered.items() if differs]:
        for replica, theirs in zip(
            group.members[rank], group.broadcast(own, rank) or (), strict=False
        ):
            if writes and replica != 0:
                records[replica] = Record(*theirs)
    return records


def _differing(digests: dict[str, int], others: dict[str, int]) -> set[str]:
    return {key for key, value in digests.items() if value != others.get(key)}
