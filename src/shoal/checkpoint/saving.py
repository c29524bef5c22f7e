"""Bringing every replica's state to the processes that write it."""

from collections.abc import Sequence

from shoal.base.errors import CheckpointError
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.files import Snapshot
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.record import Record

_DOING = "Checkpointer.save(), writing"


def is_first_to_see(folder: Folder, party: CheckpointGroup) -> bool:
    """Whether no process before this one shares its folder.

    Each folder gets a whole checkpoint, so that the job can go on without any one disk.
    """

    def mark() -> None:
        try:
            folder.make()
            folder.marker(party.rank).touch()
        except OSError as error:
            raise CheckpointError(f"{folder.path} cannot be written to: {error}.") from None

    party.together(mark, _DOING)
    is_first = not any(folder.marker(rank).exists() for rank in range(party.rank))
    party.swap(None, _DOING)
    folder.marker(party.rank).unlink(missing_ok=True)
    return is_first


def collect(
    step: int, entries: Sequence[Entry], party: CheckpointGroup, writes: bool
) -> Snapshot | None:
    """The job's state, if this process `writes`. Its tensors may be the live ones.

    Only digests travel, and then whatever differs from replica 0's: often just the random state.
    """
    columns = {entry.name: entry.states() for entry in entries}
    replicas = party.members[party.rank]
    whole = [
        Record.of({name: states[index] for name, states in columns.items()})
        for index in range(len(replicas))
    ]
    records = whole if len(party.members) == len(whole) == 1 else _gather(whole, party, writes)
    if not writes:
        return None
    about = {entry.name: {"kind": entry.kind} | entry.about() for entry in entries}
    return Snapshot(step, about, records)


def _gather(whole: list[Record], party: CheckpointGroup, writes: bool) -> list[Record]:
    """From this process's records: replica 0's, and what differs from it on each other."""
    digests = [record.digests() for record in whole]
    chiefs = party.share(digests[0], 0)
    own = [record.only(_unlike(mine, chiefs)) for record, mine in zip(whole, digests, strict=True)]
    # A writer on another host has replica 0's state already, but for where its own differs.
    lacking = list(_unlike(chiefs, digests[0])) if writes else []
    notes = party.swap([lacking, any(record.outlines or record.tensors for record in own)], _DOING)

    records = [whole[0]] + [Record({}, {})] * (sum(map(len, party.members)) - 1)
    if wanted := {key for keys, _ in notes.values() for key in keys}:
        records[0] = Record(*party.share(whole[0].only(wanted), 0)).over(whole[0])
    records[0] = records[0].only(chiefs)
    for rank in [rank for rank, (_, differs) in notes.items() if differs]:
        for replica, theirs in zip(party.members[rank], party.share(own, rank) or (), strict=False):
            if writes and replica != 0:
                records[replica] = Record(*theirs)
    return records


def _unlike(digests: dict[str, int], others: dict[str, int]) -> set[str]:
    return {key for key, value in digests.items() if value != others.get(key)}
