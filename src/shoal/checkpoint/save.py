"""Bringing every replica's state to the processes that write it, and having them do so."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, final

from shoal.base.errors import MismatchError
from shoal.checkpoint import sharded_save
from shoal.checkpoint.background import BackgroundWriter, await_writes
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.folder import Folder, Replay
from shoal.checkpoint.format import layout
from shoal.checkpoint.format.records import Checkpoint, Record
from shoal.checkpoint.format.tensor_files import Form, Listing
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.sharded_save import Part, Shards
from shoal.checkpoint.storage import lease
from shoal.checkpoint.storage.location import Location
from shoal.compat.sharding import is_shard
from shoal.tensors.digests import digest

_CALL = "Checkpointer.save(), writing"


@final
class Writer:
    """One process's role in filling its folder. Every process calls the same methods.

    Each folder gets a whole checkpoint, so that the job can go on without any one disk. The first
    of the processes that share a folder locks it and commits each step. The others write only
    their part of a sharded job's files.
    """

    def __init__(
        self,
        folder: Folder,
        background: BackgroundWriter | None,
        group: CheckpointGroup,
        timeout: float,
    ) -> None:
        self._folder, self._background, self._timeout = folder, background, timeout
        self._sharers = _claim(folder, group)
        self.commits = min(self._sharers) == group.rank

    def write(
        self, step: int, entries: Sequence[Entry], replay: Replay, group: CheckpointGroup
    ) -> None:
        folder, background = self._folder, self._background
        checkpoint, shards = _collect(step, entries, group, self.commits)
        path: Location | None = None
        await_parts: Callable[[], Listing] = dict
        stages: list[Callable[[], object]] = []

        def admit() -> None:
            if self.commits:
                await_writes(folder, self._timeout)
                folder.admit(step, replay)

        def commit() -> None:
            if checkpoint is not None:
                folder.add(checkpoint, replay, path, await_parts)

        group.run_on_all(admit, _CALL)
        with ExitStack() as on_failure:
            if shards is not None:
                path, part = self._stream(step, shards, group, on_failure)
                await_parts = partial(
                    sharded_save.await_receipts, path, self._sharers, self._timeout
                )
                stages.append(part.finish)
            if background and checkpoint:
                checkpoint = background.copy(checkpoint)
            while stages and not background:  # A collective notices a death, as receipts may not.
                group.run_on_all(stages.pop(), _CALL)
            on_failure.pop_all()
        stages += [commit] * self.commits
        group.run_on_all(partial(background.start, stages) if background else commit, _CALL)

    def _stream(
        self, step: int, shards: Shards, group: CheckpointGroup, on_failure: ExitStack
    ) -> tuple[Location, Part]:
        """Returns where the step is being written, and this process's part, yet to be finished."""
        folder, sharers = self._folder, sorted(self._sharers)
        own = [file for file in shards.files if sharers[file.lane % len(sharers)] == group.rank]
        # With several folders, a copy of its files would be far more than a replica's share of
        # the state. They then go to the operating system at once, and only the flush is put off.
        holder = self._background if len(sharers) == len(group.members) else None
        memory = holder.reserve("shards", sum(file.nbytes for file in own)) if holder else None

        def begin() -> str | None:
            if not self.commits:
                return None
            on_failure.callback(folder.abandon, path := folder.begin(step))
            return path.name

        def open_part() -> Part:
            with folder.saving(step):
                on_failure.callback((part := Part(path, group.rank, own, memory)).close)
            return part

        path = folder.path / group.results_of_all(begin, _CALL)[sharers[0]]
        sharded_save.stream(shards, part := group.run_on_all(open_part, _CALL), group)
        return path, part


def _claim(folder: Folder, group: CheckpointGroup) -> dict[int, lease.Holder]:
    """The processes that share this one's folder, by rank. The first of them locks it."""

    @folder.writing()
    def mark() -> None:
        folder.path.make_folder()
        folder.marker(group.rank).write_bytes(b"")

    @folder.writing()
    def find_first() -> tuple[int, lease.Holder]:
        earlier = (rank for rank in range(group.rank) if folder.marker(rank).exists())
        return next(earlier, group.rank), lease.this_process()

    group.run_on_all(mark, _CALL)
    everyone = group.results_of_all(find_first, _CALL)
    first = everyone[group.rank][0]
    group.run_on_all(folder.writing()(folder.marker(group.rank).unlink), _CALL)
    group.run_on_all(lambda: folder.hold() if first == group.rank else None, _CALL)
    return {first: {}} | {rank: own for rank, (theirs, own) in everyone.items() if theirs == first}


def _collect(
    step: int, entries: Sequence[Entry], group: CheckpointGroup, writes: bool
) -> tuple[Checkpoint | None, Shards | None]:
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
    for key, tensor in whole[0].tensors.items():
        # A view of a shard, such as its transpose, has no rows of its own. This is a collective.
        if is_shard(tensor) and not tensor.fills_memory:  # type: ignore[attr-defined]
            whole[0].tensors[key] = tensor.detach().full_tensor()  # type: ignore[attr-defined]
    own = {key: tensor for key, tensor in whole[0].tensors.items() if is_shard(tensor)}
    records, shards = [record.without(own) for record in whole], None
    if not len(group.members) == len(whole) == 1:
        records = _gather(records, own, group, writes)
    if own:  # A sharded model's files hold its plain tensors too, and those are replica 0's.
        models = {e.name for e in entries if e.kind == "model"} & {k.partition("/")[0] for k in own}
        weights = {f"{name}/{key}" for name in models for key in columns[name][0]}
        tensors = whole[0].only(weights).tensors | own if group.rank == 0 else own
        sent = group.broadcast({key: Form.of(tensor) for key, tensor in tensors.items()}, 0)
        forms = {key: Form(*form) for key, form in sent.items()}
        shards = Shards(forms, tensors, layout.plan(forms, weights, lanes=len(group.members)))
        records[0] = records[0].without(forms)
    return Checkpoint(step, _about(entries), records, frozenset(own)) if writes else None, shards


def assemble(step: int, entries: Sequence[Entry], columns: dict[str, list[Any]]) -> Checkpoint:
    """A checkpoint with no communication, from each entry's state on each of the job's replicas."""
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
