"""Each replica's share of the batches, for the per-replica loop."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, final

import torch
from torch.utils.data import Dataset, DistributedSampler

from shoal.base.errors import CheckpointError, name_replicas
from shoal.base.nests import map_leaves, tensors_in
from shoal.base.refusals import refuse
from shoal.data import randomness
from shoal.data.collating import Count
from shoal.data.indexed import IndexedSource
from shoal.data.loader import Loader, Restored
from shoal.data.plain import chain, each_within, is_map_style, is_stock, length_of
from shoal.data.position import Cursor, Position
from shoal.data.progress import DataProgress, Pass
from shoal.data.shares import BatchId, Shares, tag
from shoal.data.source import LocalBatch, Readers, Source
from shoal.data.splitting import count_rows
from shoal.data.streamed import StreamedSource
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.state.streams import Streams, seed_all, seed_device
from shoal.tensors.devices import on_the_host

log = logging.getLogger("shoal")

_ROWS_LOST = "shoal: at least %d rows of epoch %d were left out, because they fell to dead %s."
_PEEKED = (
    "The restored position would be lost: twice since the restore, a pass was begun and left with "
    "no training. Look at batches before `restore()`, or take them from the plain loader."
)
_MISCOUNTED = (
    "The dataset's `__getitems__` gave {} samples for {} indices, but replicas are weighted by "
    "their indices. Return None for a bad sample, and drop it in a `collate_fn`."
)
_FETCHING = named("fetching a batch (to do so on one replica, use the plain loader)")


def source_for(loader: Iterable[Any], readers: Readers) -> Source:
    """The way to split `loader`. Raises `TypeError` or `ValueError` if there is none."""
    for sampler in chain(loader, "batch_sampler", "sampler"):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ValueError(
                "A `DistributedSampler` gives each replica batches of its own, but "
                "`distribute_dataset` splits each batch among all. Use `DataLoader(dataset, "
                "batch_size=global_batch_size, shuffle=True)`, or keep this loader with "
                "`strategy.distribute_datasets_from_function(lambda context: loader)`."
            )
    if is_stock(loader) and loader.batch_sampler is not None:
        if is_map_style(loader):
            return IndexedSource(loader, readers)
        return StreamedSource(loader, readers, collates=True)

    wrong = (Dataset, Loader, Iterator, Mapping, torch.Tensor, str, bytes)
    if isinstance(loader, wrong) or not isinstance(loader, Iterable):
        raise TypeError(
            f"A {type(loader).__name__} cannot be split among replicas. Pass "
            "`DataLoader(dataset, batch_size=global_batch_size)` or a list of batches, or build "
            "each worker's own data with `distribute_datasets_from_function`."
        )
    if (isinstance(loader, Sequence) or is_stock(loader)) and length_of(loader):
        with Streams.of_process().set_aside():  # Refuse unbatched data now, and not in the loop.
            count_rows(next(iter(loader)))
    return StreamedSource(loader, readers, collates=False)


class Consumer(Protocol):
    """A replica, as the dataset that feeds it sees it."""

    replica_id: int
    device: torch.device
    is_asynchronous: bool  # If so, reading must not wait for other processes.
    lost: set[int]  # The replicas that have died.
    progress: DataProgress
    on_pass_end: Callable[[Pass], None]

    @property
    def has_optimizer(self) -> bool: ...

    def on_fetch(self, origin: Pass, shares: Shares) -> None: ...


class Consumers(NamedTuple):
    """The replicas of this process, to which a dataset hands its shares."""

    workers: Group  # This process among the job's.
    replicas: Sequence[Consumer]
    bundle: Callable[[list[Any]], Any]  # Makes the loop's variable from one share a replica.


@final
class DistributedDataset(Loader):
    """This process's shares of a loader's batches, on the right device. Iterate it once an epoch.

    While an iterator is open each replica has its own random stream. Finishing, closing or
    dropping the iterator puts back the stream that all replicas share.
    """

    _FIRST_KEYS: ClassVar = {"seed", "epoch", "attempt", "batches", "samples"}
    _LATER_KEYS: ClassVar = {"cut_short", "mark", "was_peeked", "carried", "epochs"}

    _begun: ClassVar[int] = 0  # The passes, over any dataset, that have begun.

    def __init__(self, source: Source, consumers: Consumers, number: int) -> None:
        position = Position(seed=source.agree(consumers.workers))
        super().__init__(lambda: source.loader, position, source.carried)
        self._source = source
        self._consumers = consumers
        self._number = number
        self._begun_then = 0  # When the latest pass began.
        self._peeked_at: int | None = None  # The updates, if the loop may yet train on a peek.
        self._announce(is_new=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._source.take_new_seed()  # The saved seed replaces any that was given before.

    def sizes_behind_position(self) -> dict[str, int | None]:
        return self._source.sizes_behind_position()

    def _length(self) -> int | None:
        return self._source.length()

    def _updates(self) -> int:
        return self._consumers.replicas[0].progress.updates

    def _store(self, position: Position) -> dict[str, Any]:
        return {name: value for name, value in position._asdict().items() if name != "draws"}

    def _load(self, state: Mapping[str, Any]) -> Position:
        self._peeked_at = None
        return Position(**{name: state[name] for name in state if name in Position._fields})

    # ---- Passes that only look at a batch or a few ----

    def _is_unused(self, cursor: Cursor) -> bool:
        """With no optimizer, a pass of several batches is an evaluation, which uses them."""
        is_brief = cursor.position.batches - cursor.start.batches == 1
        trains = self._consumers.replicas[0].has_optimizer
        return self._updates() == cursor.updates and (is_brief or trains)

    def _is_look(self, cursor: Cursor, restored: Restored) -> bool:
        return self._is_unused(cursor) and restored.updates == cursor.updates

    def _is_look_used(self, restored: Restored) -> bool:
        """A loop that begins a pass for each step is never saved in the middle of one."""
        return not restored.state["batches"] and super()._is_look_used(restored)

    def _require_resumable(self, start: Position) -> None:
        if self._restored and self._restored.looks > 1:
            raise CheckpointError(_PEEKED)
        super()._require_resumable(start)

    def _after_leaving(self, cursor: Cursor) -> Position:
        """One process may peek by itself, so a first peek leaves the order to the next pass."""
        position, (workers, replicas, _) = cursor.position, self._consumers
        workers.remark = f"it left a batch loop early, after {position.batches} batches"
        if not position.batches or not self._is_unused(cursor):
            return position
        if position.batches > 1 or cursor.start.was_peeked:
            return position.next_attempt(after_peek=position.batches == 1)
        self._peeked_at = None if replicas[0].progress.in_pass else cursor.updates
        return Position(*position[:3], cut_short=position.cut_short, was_peeked=True)

    def _position(self) -> Position:
        """If training has followed a peek, with no other pass to feed it, that batch is used up."""
        is_used = self._peeked_at not in (None, self._updates()) and self._begun_then == self._begun
        return self._left_at.next_attempt(after_peek=True) if is_used else super()._position()

    # ---- Delivering ----

    def _read(self, cursor: Cursor) -> Iterator[Any]:
        DistributedDataset._begun += 1
        self._begun_then, self._peeked_at = self._begun, None
        return self._batches(cursor)

    def _batches(self, cursor: Cursor) -> Iterator[Any]:
        source, (workers, replicas, _) = self._source, self._consumers
        source.is_independent = replicas[0].is_asynchronous
        cursor.position = start = source.follow_changes(cursor.start, workers)
        passes = [Pass(self._number, start.batches) for _ in replicas]
        rows_lost, shares = 0, None

        def place() -> BatchId:
            attempt = start.attempt * source.is_shuffled
            return BatchId(self._number, start.epoch, cursor.position.batches, attempt)

        try:
            with randomness.set_aside([replica.device for replica in replicas], workers):
                # The user, or a strategy's scope, may have made a GPU the default.
                for batch in each_within(on_the_host, source.read(start)):
                    shares = self._agree_on_shares(batch, place(), shares)
                    cursor.position = cursor.position.next_batch(batch.mark, sum(batch.sizes))
                    rows_lost += sum(batch.sizes[replica] for replica in replicas[0].lost)
                    yield self._deliver(batch, shares, passes, cursor.position[:4])
                # A step compares the attempt behind its shuffle, but an evaluation has only this.
                if (source.may_differ or source.is_shuffled) and not source.is_independent:
                    self._exchange(place(), None)
        finally:
            workers.remark = ""  # Until the pass turns out to have been left early.
            for replica, each in zip(replicas, passes, strict=True):
                replica.on_pass_end(each)
            if rows_lost and workers.rank == 0:
                log.warning(_ROWS_LOST, rows_lost, start.epoch, name_replicas(replicas[0].lost))

    def _agree_on_shares(
        self, batch: LocalBatch, place: BatchId, previous: Shares | None
    ) -> Shares:
        """Check that all processes have this batch, and find the rows that each replica got."""
        source, first = self._source, self._consumers.replicas[0].replica_id
        counts, is_local = batch.counts, batch.is_local
        # One process may look at a first batch by itself, so counting that waits until it is used.
        is_first = previous is None and source.may_change_rows and not source.may_differ
        if source.is_independent or (is_first and self._consumers.workers.size > 1):
            counts = [Count(size, size) for size in batch.sizes]
            counts[first : first + len(batch.counts)] = batch.counts
            is_local |= source.may_change_rows
        elif source.may_change_rows:
            if previous is not None and previous.is_local:
                own = previous.parts[first : first + len(batch.shares)]
                everyone = all_gather_json(self._consumers.workers, _FETCHING, own)
                previous.complete(tuple(part for parts in everyone for part in parts))
            counts = self._exchange(place, batch)
        elif source.may_differ:
            self._consumers.workers.post(partial(self._exchange, place, batch._replace(shares=())))
        if not source.may_change_rows:
            for count in batch.counts:
                if count.rows != count.samples:
                    refuse("dropped_rows", _MISCOUNTED.format(*count))
            return Shares(tuple(batch.sizes), place, is_local)
        rows = tuple(count.rows for count in counts if count.rows is not None)
        parts = rows if len(rows) == len(counts) else tuple(count.samples for count in counts)
        return Shares(parts, place, is_local)

    def _exchange(self, place: BatchId, batch: LocalBatch | None) -> list[Count]:
        """Every replica's count. Raises unless all have the same batch, or all have none."""
        workers = self._consumers.workers
        mine = "no more data" if batch is None else f"data with digest {batch.content:016x}"
        found = f"{mine} as {place}"
        everyone = all_gather_json(workers, _FETCHING, [found, batch.counts if batch else ()])
        if len({theirs for theirs, _ in everyone}) > 1:
            workers.raise_mismatch(
                found,
                "The loader gave replicas different data",
                "`distribute_dataset` splits one sequence of batches, so all must read the "
                "same. Seed the stream or sampler alike everywhere, and begin each pass on all "
                "replicas. For data that each worker has of its own, "
                "use `distribute_datasets_from_function`.",
            )
        return [Count(*count) for _, counts in everyone for count in counts]

    def _deliver(
        self, batch: LocalBatch, shares: Shares, passes: list[Pass], key: tuple[Any, ...]
    ) -> Any:
        consumers, delivered = self._consumers, []
        for share, replica, origin in zip(batch.shares, consumers.replicas, passes, strict=True):
            tensors, device = tensors_in(share), replica.device
            if device.type != "cpu" or not all(tensor.is_cpu for tensor in tensors):
                share = map_leaves(partial(_moved, device), share)
                tensors = tensors_in(share)
            tag(tensors, shares)
            if any(shares.parts) or not batch.counts:  # The loop skips one that lost all its rows.
                replica.on_fetch(origin, shares)
            seed_device(device, key, replica.replica_id)
            delivered.append(share)
        seed_all(key, consumers.replicas[0].replica_id)
        return consumers.bundle(delivered)


def _moved(device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        # Only CUDA promises to have read the batch by the time such a call returns.
        return leaf.to(device, non_blocking=device.type == "cuda")
    return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf
