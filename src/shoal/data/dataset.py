"""The batches that a training loop iterates over."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, final

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shoal.base.errors import CheckpointError, MismatchError, first_difference, name_replicas
from shoal.base.nests import map_leaves, tensors_in
from shoal.base.refusals import refuse
from shoal.base.timeline import timed
from shoal.data import randomness, watchers
from shoal.data.epoch_loop import EpochLoop
from shoal.data.loaders import BatchSource, IndexedSource, StreamSource
from shoal.data.progress import DataProgress, Pass
from shoal.data.samplers import require_unsharded
from shoal.data.shares import Place, Shares, tag
from shoal.data.source import Count, Position, Readers, Source, Step, length_of
from shoal.data.splitting import count_rows
from shoal.groups.calls import Call, named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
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
_FIRST_KEYS = {"seed", "epoch", "attempt", "batches", "samples"}  # Every release has saved these.
_CHANGED = named("starting a pass over a loader that was changed (change it on every replica)")
_FETCHING = named("fetching a batch (to do so on one replica, use the plain loader)")
# Of the loader's attributes, those that loops ask for, and those that they may also set.
_SETTINGS = ("collate_fn", "num_workers", "pin_memory", "prefetch_factor", "worker_init_fn")
_ATTRIBUTES = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", *_SETTINGS)


def source_for(loader: Iterable[Any], readers: Readers) -> Source:
    """The way to split `loader`. Raises `TypeError` or `ValueError` if there is none."""
    require_unsharded(loader)
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if is_plain and isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        streams = isinstance(loader.dataset, IterableDataset)
        return StreamSource(loader, readers) if streams else IndexedSource(loader, readers)

    wrong = (Dataset, DistributedDataset, Iterator, Mapping, torch.Tensor, str, bytes)
    if isinstance(loader, wrong) or not isinstance(loader, Iterable):
        raise TypeError(
            f"A {type(loader).__name__} cannot be split among replicas. Pass "
            "`DataLoader(dataset, batch_size=global_batch_size)` or a list of batches, or build "
            "each worker's own data with `distribute_datasets_from_function`."
        )
    if isinstance(loader, Sequence) or (is_plain and length_of(loader)):
        with randomness.set_aside([]):  # Refuse unbatched data now rather than in the loop.
            for batch in loader:
                count_rows(batch)
                break
    return BatchSource(loader, readers)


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


@dataclass(frozen=True)
class Consumers:
    """The replicas of this process, to which a dataset hands its shares."""

    workers: Group  # This process among the job's.
    replicas: Sequence[Consumer]
    bundle: Callable[[list[Any]], Any]  # Makes the loop's variable from one share a replica.


@dataclass
class _Restore:
    """A state that was loaded, while the loop may only have looked at what it leads to."""

    position: Position
    carried: dict[str, Any]
    updates: int  # The replica's, at the time.
    looks: int = 0


class _Start(NamedTuple):
    """How things stood when a pass began."""

    position: Position
    updates: int
    ends: int
    number: int


@final
class DistributedDataset:
    """This process's shares of a loader's batches, on the right device. Iterate it once an epoch.

    While an iterator is open each replica has its own random stream. Finishing, closing or
    dropping the iterator puts back the stream that all replicas share.
    """

    _ends: ClassVar[int] = 0  # The passes, over any dataset, that have run out.
    _numbers: ClassVar[int] = 0  # And those that have begun.

    def __init__(self, source: Source, consumers: Consumers, number: int) -> None:
        self._source = source
        self._consumers = consumers
        self._number = number
        lengths = source.lengths()
        seed = self._agree(named("distribute_dataset()"), lengths, source.draw_seed())
        self._position = Position(seed)
        self._restored = False  # Whether a state was loaded that no pass has taken up.
        self._restore: _Restore | None = None
        self._epochs = EpochLoop()
        self._fetched = 0  # Batches, in this process.
        self._open: _Start | None = None  # The latest pass, until it is left.
        self._peek: _Start | None = None  # The latest, if the loop may yet train on its one batch.
        watchers.on_creation(self)

    @property
    def epoch(self) -> int:
        """The number of passes that reached their end."""
        restore = self._awaited()
        return (restore.position if restore else self._position).epoch

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, for the loop around the batch loop. It goes on from a restored epoch."""
        watchers.on_pass(self)  # A checkpointer that has not met it yet may have its position.
        return self._epochs.run(count)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._source.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and isinstance(self._source.loader, DataLoader):
            setattr(self._source.loader, name, value)
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        if (length := self._source.length()) is None:
            raise TypeError("This dataset has no length, because its loader has none.")
        return length

    def __bool__(self) -> bool:
        return self._source.length() != 0

    def state_dict(self) -> dict[str, Any]:
        """The seed, how far iteration has got, and what the sampler carries between passes."""
        return self._state(ends_left_pass=False)

    def _state(self, ends_left_pass: bool) -> dict[str, Any]:
        """A pass that the loop trained on and then left goes on, unless `ends_left_pass`."""
        is_in_pass = self._open is not None or self._restored
        if restore := self._awaited():
            position, carried = restore.position, restore.carried
        else:
            position = self._after_peek()
            ends_left_pass |= self._epochs.has_left_its_pass(is_in_pass)
            if position.batches and ends_left_pass and not is_in_pass:
                position = position.next_attempt()
            carried = self._source.carried.state_dict(position.batches > 0)
        return position._asdict() | {"carried": carried, "epochs": self._epochs.place(is_in_pass)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what remained of the saved one, which may be nothing."""
        if not _FIRST_KEYS <= set(state) <= {*Position._fields, "carried", "epochs"}:
            raise ValueError(
                f"This is not a distributed dataset's state: it has the keys {sorted(state)}, "
                f"not {sorted(_FIRST_KEYS)}."
            )
        position = Position(**{key: state[key] for key in state if key in Position._fields})
        self._epochs.go_to(state.get("epochs"), position.epoch)
        self._restore = _Restore(position, state.get("carried", {}), self._updates)
        self._go_to(self._restore)
        self._source.take_new_seed()  # The saved seed replaces any that was given before.

    def _go_to(self, restore: _Restore) -> None:
        self._position, self._restored, self._open, self._peek = restore.position, True, None, None
        if any(restore.position[1:]):  # Before the first batch, there is nothing to carry.
            self._source.carried.load_state_dict(restore.carried, restore.position.batches > 0)

    @property
    def _updates(self) -> int:
        return self._consumers.replicas[0].progress.updates

    def _awaited(self) -> _Restore | None:
        """The restored state, if the loop has only looked at it, so that the next pass goes back.

        Between epochs, a look that training followed was that training's way to fetch its batches.
        """
        restore = self._restore
        if restore is None or not restore.looks or self._open or self._restored:
            return None
        return restore if restore.position.batches or restore.updates == self._updates else None

    def _after_peek(self) -> Position:
        """One process may peek by itself, so a first peek leaves the order to the next pass.

        But if training has followed, with no other pass to feed it, then that batch is used up.
        """
        peek, position = self._peek, self._position
        is_used = peek and peek.number == self._numbers and peek.updates != self._updates
        return position.next_attempt(after_peek=True) if is_used else position

    def __iter__(self) -> Generator[Any, None, None]:
        batches = self._iterate()
        next(batches)  # The pass has begun, even if `zip` drops it without asking for a batch.
        return batches

    def _iterate(self) -> Generator[Any, None, None]:
        watchers.on_pass(self)
        if self._open:  # Its iterator is still held somewhere.
            self._leave(self._open, self._position)
        if restore := self._awaited():
            if restore.looks > 1:
                raise CheckpointError(_PEEKED)
            self._go_to(restore)
        elif not self._restored:
            self._position, self._restore, self._peek = self._after_peek(), None, None
            if self._position.batches:
                self._position = self._position.next_attempt()
        if self._restored and (batches := self._position.batches):
            is_spent = batches == self._source.length()
            if watchers.on_resuming(self, is_spent):
                deque(self._pass(pauses=False), maxlen=0)  # Its sampler is to end as it did.
        yield from self._pass(pauses=True)
        while self._restored:  # A state was loaded meanwhile, so the loop goes on from that.
            yield from self._pass(pauses=False)

    def _pass(self, pauses: bool) -> Generator[Any, None, None]:
        start, is_resumed, self._restored = self._position, self._restored, False
        workers, replicas = self._consumers.workers, self._consumers.replicas
        passes = [Pass(self._number, start.batches) for _ in replicas]
        position, ended, rows_lost, shares = start, False, 0, None
        DistributedDataset._numbers += 1
        self._epochs.note_pass()
        self._open = began = _Start(start, self._updates, self._ends, self._numbers)
        try:
            if pauses:
                yield None
            if self._restored:
                return
            self._source.is_independent = replicas[0].is_asynchronous
            start = position = self._follow_changes(start)
            with randomness.set_aside([replica.device for replica in replicas]):
                if is_resumed and any(start[1:]):
                    self._source.require_resumable(start)
                for step in _on_the_host(self._source.read, start):
                    attempt = start.attempt * self._source.is_shuffled
                    place = Place(self._number, start.epoch, position.batches, attempt)
                    shares = self._agree_on_shares(step, place, shares)
                    samples = position.samples + sum(step.sizes)
                    self._position = position = Position(
                        *start[:3], place.batch + 1, samples, start.cut_short, step.mark
                    )
                    rows_lost += sum(step.sizes[replica] for replica in replicas[0].lost)
                    self._fetched += 1
                    yield self._deliver(step, shares, passes)
                    if self._restored:
                        return
                # A step compares the attempt behind its shuffle, but an evaluation has only this.
                is_compared = self._source.may_differ or self._source.is_shuffled
                if is_compared and not self._source.is_independent:
                    attempt = start.attempt * self._source.is_shuffled
                    end = Place(self._number, start.epoch, position.batches, attempt)
                    self._exchange(end, None)
                ended = True
                DistributedDataset._ends += 1
        finally:
            for replica, each in zip(replicas, passes, strict=True):
                replica.on_pass_end(each)
            if rows_lost and workers.rank == 0:
                log.warning(_ROWS_LOST, rows_lost, start.epoch, name_replicas(replicas[0].lost))
            if self._open is began and not ended:
                self._leave(began, position)
            elif not self._restored and (ended or position.batches == self._source.length()):
                self._open = self._restore = None
                self._end(position, is_complete=True)

    def _leave(self, began: _Start, position: Position) -> None:
        """The latest pass is left before it has run out.

        If it was trained on, the position stays until another begins: the job may be about to save
        and stop. If it was not, it was only a look, as `next(iter(batches))` is.
        """
        self._open, restore = None, self._restore
        taken = position.batches - began.position.batches
        replica = self._consumers.replicas[0]
        is_look = self._updates == began.updates and (taken == 1 or replica.has_optimizer)
        # When one iterator in a `zip` runs out, the others are left for good.
        if restore and is_look and restore.updates == began.updates and began.ends == self._ends:
            restore.looks += 1
        else:
            self._restore = None
        # `zip` takes the last batch of its second iterator without asking for another.
        is_complete = position.batches == self._source.length()
        self._end(position, is_complete)
        if not is_look or not position.batches or is_complete:
            return
        if position.batches > 1 or began.position.was_peeked:
            self._position = position.next_attempt(after_peek=position.batches == 1)
        else:
            self._position = Position(*position[:3], cut_short=position.cut_short, was_peeked=True)
            self._peek = None if replica.progress.in_pass else began

    def _end(self, position: Position, is_complete: bool) -> None:
        workers = self._consumers.workers
        if is_complete:
            self._position, workers.remark = position.next_epoch(), ""
        else:
            workers.remark = f"it left a batch loop early, after {position.batches} batches"

    def _agree(self, call: Call, facts: dict[str, int | None], seed: Any) -> Any:
        """Compare the processes' loaders, and return the chief's `seed`."""
        workers = self._consumers.workers
        everyone = all_gather_json(workers, call, [seed, facts])
        if difference := first_difference([theirs for _, theirs in everyone]):
            raise MismatchError(
                f"Replicas built different loaders: the {difference}. Give all the same dataset, "
                "and create the strategy before any random split. For data that each has of its "
                "own, use `distribute_datasets_from_function`."
            )
        if facts:
            self._source.check_items(workers)
        return everyone[0][0]

    def _follow_changes(self, start: Position) -> Position:
        """Where the pass begins, given what the user has done to the loader since the last."""
        facts, seed = self._source.take_changes(), self._source.take_new_seed()
        if (facts or seed is not None) and not self._source.is_independent:
            seed = self._agree(_CHANGED, facts, seed)
        if seed is not None and not start.batches:  # An epoch that is resumed keeps its order.
            self._position = start = start._replace(seed=~seed)
        return start

    def _agree_on_shares(self, step: Step, place: Place, previous: Shares | None) -> Shares:
        """Check that all processes have this batch, and find the rows that each replica got."""
        source, first = self._source, self._consumers.replicas[0].replica_id
        counts, is_local = step.counts, step.is_local
        # One process may look at a first batch by itself, so counting that waits until it is used.
        is_first = previous is None and source.may_change_rows and not source.may_differ
        if source.is_independent or (is_first and self._consumers.workers.size > 1):
            counts = [Count(size, size) for size in step.sizes]
            counts[first : first + len(step.counts)] = step.counts
            is_local |= source.may_change_rows
        elif source.may_change_rows:
            if previous is not None and previous.is_local:
                own = previous.parts[first : first + len(step.shares)]
                everyone = all_gather_json(self._consumers.workers, _FETCHING, own)
                previous.complete(tuple(part for parts in everyone for part in parts))
            counts = self._exchange(place, step)
        elif source.may_differ:
            self._consumers.workers.post(partial(self._exchange, place, step._replace(shares=())))
        if not source.may_change_rows:
            for count in step.counts:
                if count.rows != count.samples:
                    refuse("dropped_rows", _MISCOUNTED.format(*count))
            return Shares(tuple(step.sizes), place, is_local)
        rows = tuple(count.rows for count in counts if count.rows is not None)
        parts = rows if len(rows) == len(counts) else tuple(count.samples for count in counts)
        return Shares(parts, place, is_local)

    def _exchange(self, place: Place, step: Step | None) -> list[Count]:
        """Every replica's count. Raises unless all have the same batch, or all have none."""
        workers = self._consumers.workers
        mine = "no more data" if step is None else f"data with digest {step.content:016x}"
        found = f"{mine} as {place}"
        everyone = all_gather_json(workers, _FETCHING, [found, step.counts if step else ()])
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

    def _deliver(self, step: Step, shares: Shares, passes: list[Pass]) -> Any:
        consumers, batches = self._consumers, []
        key = self._position[:4]
        for batch, replica, origin in zip(step.shares, consumers.replicas, passes, strict=True):
            tensors, device = tensors_in(batch), replica.device
            if device.type != "cpu" or not all(tensor.is_cpu for tensor in tensors):
                batch = _moved(batch, device)
                tensors = tensors_in(batch)
            tag(tensors, shares)
            if any(shares.parts) or not step.counts:  # The loop skips one that lost all its rows.
                replica.on_fetch(origin, shares)
            randomness.seed_device(device, key, replica.replica_id)
            batches.append(batch)
        randomness.seed_all(key, consumers.replicas[0].replica_id)
        return consumers.bundle(batches)


def _on_the_host(read: Callable[[Position], Iterator[Step]], start: Position) -> Iterator[Step]:
    """Read on the CPU, even where the user or a strategy's scope has made a GPU the default."""
    with on_the_host():
        steps = _begin(read, start)
    while True:
        with on_the_host():
            step = _fetch(steps, None)
        if step is None:
            return
        yield step


_begin = timed("data", "starting a pass")(operator.call)
_fetch = timed("data", "a batch")(next)


def _moved(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # Only CUDA promises to have read the batch by the time such a call returns.
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)
