"""Reading a map-style dataset: all replicas draw the same indices, and each loads only its own."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from shoal.base.digests import digest
from shoal.data.randomness import mix, seed_all
from shoal.data.source import (
    Position,
    Readers,
    Source,
    Step,
    announce_epoch,
    length_of,
    loader_like,
)
from shoal.data.splitting import collate_share, share_of, share_sizes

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
            worker_init_fn=_WorkerStart(loader.worker_init_fn),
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
            warnings.warn(_REPLAYED, stacklevel=3)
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


@dataclass
class _Shares:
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


@dataclass
class _WorkerStart:
    """Shows the user's code its own dataset in `get_worker_info()`, rather than our wrapper."""

    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info: Any = data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.then is not None:
            self.then(worker)


def _unchanged(step: Step) -> Step:
    return step
