"""Bringing every replica's state to the processes that write it."""

from collections.abc import Sequence
from typing import Any

from shoal.base.errors import MismatchError
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.files import Checkpoint, Record
from shoal.checkpoint.gathering import Divided
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.rows import Form, by_rows_or_whole
from shoal.compat.sharding import is_shard
from shoal.tensors.digests import digest

_CALL = "Checkpointer.save(), writing"


def collect(
    step: int, entries: Sequence[Entry], group: CheckpointGroup, writes: bool
) -> tuple[Checkpoint | None, Divided | None]:
    """The job's state, if this process `writes`; and apart from it any shards, which stay put.

    The tensors may be the live ones. Only digests travel, and then whatever differs from replica
    0's: often just the random state.
    """
    columns = {entry.name: entry.states() for entry in entries}
    replicas = group.members[group.rank]
    whole = [
        Record.of({name: states[index] for name, states in columns.items()})
        for index in range(len(replicas))
    ]
    whole[0].tensors.update({key: by_rows_or_whole(t) for key, t in whole[0].tensors.items()})
    shards = {key: tensor for key, tensor in whole[0].tensors.items() if is_shard(tensor)}
    records = [record.without(shards) for record in whole]
    if not len(group.members) == len(whole) == 1:
        records = _gather(records, shards, group, writes)
    divided = None
    if shards:
        models = {entry.name: columns[entry.name][0] for entry in entries if entry.kind == "model"}
        divided = _divide(whole[0], shards, models, group)
        records[0] = records[0].without(divided.forms)
    if not writes:
        return None, divided
    return Checkpoint(step, _about(entries), records, frozenset(shards)), divided


def assemble(step: int, entries: Sequence[Entry], columns: dict[str, list[Any]]) -> Checkpoint:
    """The same with no communication, from each entry's state on each of the job's replicas."""
    rows = zip(*columns.values(), strict=True)
    first, *others = (dict(zip(columns, row, strict=True)) for row in rows)
    records = [Record.of(first)]
    for states in others:
        names = [name for name in states if states[name] is not first[name]]
        own, chiefs = (Record.of({name: each[name] for name in names}) for each in (states, first))
        records.append(own.only(_differing(own.digests(), chiefs.digests())))
    return Checkpoint(step, _about(entries), records)


def _about(entries: Sequence[Entry]) -> dict[str, Any]:
    return {entry.name: {"kind": entry.kind} | entry.about() for entry in entries}


def _divide(
    record: Record, shards: dict[str, Any], models: dict[str, Any], group: CheckpointGroup
) -> Divided:
    """A sharded model's files hold its plain tensors too, and those are replica 0's."""
    sharded = models.keys() & {key.partition("/")[0] for key in shards}
    keys = {f"{name}/{key}" for name in sharded for key in models[name]}
    tensors = record.only(keys).tensors | shards if group.rank == 0 else shards
    forms = group.broadcast({key: Form.of(tensor) for key, tensor in tensors.items()}, 0)
    return Divided({key: Form(*form) for key, form in forms.items()}, tensors, keys)


def _gather(
    whole: list[Record], shards: dict[str, Any], group: CheckpointGroup, writes: bool
) -> list[Record]:
    """From this process's records: replica 0's, and what differs from it on each other."""
    digests = [record.digests() for record in whole]
    chiefs = group.broadcast(digests[0], 0)
    own = [
        record.only(_differing(mine, chiefs)) for record, mine in zip(whole, digests, strict=True)
    ]
    # A writer on another host needs only the parts of replica 0's state that differ from its own.
    lacking = list(_differing(chiefs, digests[0])) if writes else []
    differs = any(record.outlines or record.tensors for record in own)
    forms = digest([repr((key, Form.of(shards[key]))) for key in sorted(shards)])
    gathered = group.all_gather([lacking, differs, forms], _CALL)
    if odd := [rank for rank, (*_, theirs) in gathered.items() if theirs != gathered[0][-1]]:
        raise MismatchError(
            f"Replica {odd[0]} has other sharded tensors than replica 0, so the step was not "
            "saved. Every replica must give the Checkpointer the same objects, and step the same "
            "optimizers."
        )

    records = [whole[0]] + [Record({}, {})] * (sum(map(len, group.members)) - 1)
    if wanted := {key for keys, *_ in gathered.values() for key in keys}:
        records[0] = Record(*group.broadcast(whole[0].only(wanted), 0)).over(whole[0])
    records[0] = records[0].only(chiefs)
    for rank in [rank for rank, (_, differs, _) in gathered.items() if differs]:
        for replica, theirs in zip(
            group.members[rank], group.broadcast(own, rank) or (), strict=False
        ):
            if writes and replica != 0:
                records[replica] = Record(*theirs)
    return records


def _differing(digests: dict[str, int], others: dict[str, int]) -> set[str]:
    return {key for key, value in digests.items() if value != others.get(key)}
