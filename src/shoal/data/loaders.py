"""Splitting the user's loader among replicas.

From a map-style dataset all replicas draw the same indices, and each loads only its own. Data that
has no indices is read whole by every process, which keeps its own rows.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, final

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from shoal.base.digests import digest
from shoal.base.errors import warn
from shoal.cluster.loader_workers import outlast_signals
from shoal.data.randomness import mix, seed_all
from shoal.data.source import Position, Readers, Source, Step, announce_epoch, length_of
from shoal.data.splitting import collate_share, count_rows, share_of, share_sizes, take_rows

_REPLAYED = (
    "This pass has the order of the last two, since an epoch advances only when a pass reaches "
    "its end. To train for a number of steps at a time, keep one iterator and `islice` it."
)
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@final
class IndexedSource(Source):
    def __init__(self, loader: DataLoader[Any], readers: Readers) -> None:
        self.loader = loader
        self._sampler = _whole(loader.batch_sampler)
        plain = type(self._sampler) is BatchSampler
        self._order = type(self._sampler.sampler) if plain else None
        self.may_differ = self._order not in (SequentialSampler, data.RandomSampler)
        self._tickets = _Tickets(self._sampler, self.may_differ)
        self._loader = loader_like(
            loader,
            _Shares(loader.dataset, loader.collate_fn, readers),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            persistent_workers=loader.persistent_workers,
        )
        self._first_replica = readers.replicas[0]

    def length(self) -> int | None:
        return length_of(self._sampler)

    def lengths(self) -> dict[str, int | None]:
        return super().lengths() | {"digest of the subset": _digest_subset(self.loader.dataset)}

    def sizes_behind_position(self) -> dict[str, int | None]:
        return {"number of rows": length_of(self.loader.dataset)}  # It skips samples, not batches.

    def draw_seed(self) -> int:
        if self._order is SequentialSampler:
            return super().draw_seed()
        own = getattr(self.loader.sampler, "generator", None) or self.loader.generator
        generator = own if isinstance(own, torch.Generator) else None
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))

    def read(self, start: Position) -> Iterator[Step]:
        announce_epoch(self._sampler, start.epoch)
        announce_epoch(self.loader.dataset, start.epoch)
        if start.attempt == 2 and self._order is not SequentialSampler:
            warn(_REPLAYED)
        self._tickets.start = start
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(mix(start[:3], self._first_replica))
        return iter(self._loader)


def _digest_subset(dataset: Any) -> int:
    """This catches a `random_split` that ran before replicas shared their random state."""
    if not isinstance(dataset, data.Subset):
        return 0
    return digest((torch.as_tensor(dataset.indices), _digest_subset(dataset.dataset)))


def _whole(sampler: Any) -> Any:
    """The sampler as one process would have it, drawing from the global stream that we seed."""
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    elif type(sampler) in _SHUFFLERS:
        sampler = copy.copy(sampler)
        sampler.generator = None
    elif hasattr(sampler, "sampler") and (whole := _whole(sampler.sampler)) is not sampler.sampler:
        sampler = copy.copy(sampler)
        sampler.sampler = whole
    return sampler


class _Ticket(NamedTuple):
    """What a loader worker needs to load a batch."""

    indices: Sequence[Any]
    seed: tuple[int, ...]
    content: int


@dataclass
class _Tickets:
    sampler: Any
    is_custom: bool
    start: Position = Position(0)  # noqa: RUF009

    def __iter__(self) -> Iterator[_Ticket]:
        return self._issue(self.start)

    def _issue(self, start: Position) -> Iterator[_Ticket]:
        seed_all(start.seed, start.epoch)
        batches, to_skip = iter(self.sampler), start.samples
        numbers = itertools.count(start.batches)
        for drawn, batch in enumerate(batches):
            indices = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            indices, to_skip = indices[to_skip:], max(0, to_skip - len(indices))
            if indices:
                content = digest(indices) if self.is_custom else 0
                yield _Ticket(indices, (*start[:3], next(numbers)), content)
            if self.is_custom:  # It may draw as it goes; torch's own draw a seed at the start.
                seed_all(start.seed, start.epoch, drawn)


class DatasetStandIn:
    """What a `loader_like` reads in place of the user's dataset, which it holds."""

    dataset: Any


@dataclass
class _Shares(DatasetStandIn):
    """A dataset whose items are steps."""

    dataset: Any
    collate: Callable[[Any], Any]
    readers: Readers

    def __getitem__(self, ticket: _Ticket) -> Step:
        def load(rows: slice) -> Any:
            if many := getattr(self.dataset, "__getitems__", None):
                return many(ticket.indices[rows])
            return [self.dataset[index] for index in ticket.indices[rows]]

        rows, size = len(ticket.indices), self.readers.size
        shares = []
        for replica in self.readers.replicas:
            seed_all(ticket.seed, replica, "loading")
            shares.append(collate_share(self.collate, load, share_of(rows, size, replica)))
        return Step(share_sizes(rows, size), shares, ticket.content)


def _unchanged(step: Step) -> Step:
    return step


@final
class StreamSource(Source):
    """An `IterableDataset` in a loader. Samples are split before they are collated."""

    may_differ = True

    def __init__(self, loader: DataLoader[Any], readers: Readers) -> None:
        self.loader = loader
        self._split = _Split(loader.collate_fn, readers)

    def read(self, start: Position) -> Iterator[Step]:
        announce_epoch(self.loader.dataset, start.epoch)
        # Workers never persist: their streams must follow from the seed and the epoch alone.
        batching = {"batch_size": self.loader.batch_size, "drop_last": self.loader.drop_last}
        loader = loader_like(self.loader, self.loader.dataset, collate_fn=self._split, **batching)
        assert loader.generator is not None
        loader.generator.manual_seed(mix(start.seed, start.epoch))
        return _in_unison(loader, start)


@final
class BatchSource(Source):
    """Batches that are already made, which are split along their first dimension."""

    may_differ = True

    def __init__(self, batches: Iterable[Any], readers: Readers) -> None:
        self.loader = batches
        self._readers = readers

    def read(self, start: Position) -> Iterator[Step]:
        announce_epoch(self.loader, start.epoch)
        outlast_signals(self.loader)
        size = self._readers.size
        for batch in _in_unison(self.loader, start):
            rows = count_rows(batch)
            shares = [take_rows(batch, share_of(rows, size, r)) for r in self._readers.replicas]
            yield Step(share_sizes(rows, size), shares, digest(batch))


def _in_unison(batches: Iterable[Any], start: Position) -> Iterator[Any]:
    """Iterate so that a stream that draws from the global state is the same in every process."""
    seed_all(start.seed, start.epoch)
    for number, batch in zip(itertools.count(), batches):
        if number >= start.batches:
            yield batch
        seed_all(start.seed, start.epoch, number)


@dataclass
class _Split:
    """A collate function that makes a step."""

    collate: Callable[[Any], Any]
    readers: Readers

    def __call__(self, samples: list[Any]) -> Step:
        rows, size, content = len(samples), self.readers.size, digest(samples)
        seed = int(torch.randint(2**62, (), device="cpu"))
        shares = []
        for replica in self.readers.replicas:
            seed_all(seed, replica)
            mine = share_of(rows, size, replica)
            shares.append(collate_share(self.collate, samples.__getitem__, mine))
        seed_all(seed)  # Collating may draw more on one replica; the stream must not notice.
        return Step(share_sizes(rows, size), shares, content)


def loader_like(loader: DataLoader[Any], dataset: Any, **changes: Any) -> DataLoader[Any]:
    """A loader with the same workers as `loader`, which never touches the global random state."""
    names = "num_workers pin_memory timeout multiprocessing_context prefetch_factor"
    settings = {name: getattr(loader, name) for name in names.split()} | changes
    start = partial(_start_worker, loader.worker_init_fn)
    like = DataLoader(dataset, generator=torch.Generator(), worker_init_fn=start, **settings)
    outlast_signals(like)
    return like


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    info: Any = data.get_worker_info()
    if isinstance(info.dataset, DatasetStandIn):  # The user's code must find its own there.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if then is not None:
        then(worker)
