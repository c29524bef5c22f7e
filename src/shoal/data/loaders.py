"""Splitting the user's loader among replicas.

From a map-style dataset all replicas draw the same indices, and each loads only its own. Data that
has no indices is read whole by every process, which keeps its own rows.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, final

import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from shoal.base.errors import CheckpointError, MismatchError
from shoal.base.refusals import is_allowed, refuse
from shoal.cluster.loader_workers import outlast_signals
from shoal.data.carried import OTHER_ORDER, Carried
from shoal.data.collating import Collator
from shoal.data.epochs import announce_epoch, watch_epochs
from shoal.data.items import ItemState, examine
from shoal.data.randomness import mix, seed_all
from shoal.data.samplers import Reseeding, batches_of, iterate
from shoal.data.source import Position, Readers, Source, Step, length_of
from shoal.data.splitting import count_rows, share_of, share_sizes, take_rows
from shoal.data.streams import streams_of
from shoal.data.workers import DatasetStandIn, loader_like, unchanged
from shoal.groups.group import Group
from shoal.state.streams import Streams
from shoal.tensors.digests import digest

_MARKED = 8  # The latest indices, which stand for a position at any batch size.
_DIFFERENT_ITEMS = (
    "Replicas' datasets seem to hold different items, or the same in another order: {}. Each "
    "replica loads its share by index, so some items would be used twice and others never. Sort "
    "what comes from `glob`, `listdir` or a set, and create the strategy before any random split. "
    "For data that each worker has of its own, use `distribute_datasets_from_function`. If this is "
    'meant, call `shoal.allow("different_items")` first.'
)


@final
class IndexedSource(Source):
    """A map-style dataset in a loader. Each pass reads the loader as the user then has it."""

    loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any], readers: Readers) -> None:
        self.loader = loader
        self._readers = readers
        self.carried = Carried(loader, only_sampler=True)
        self._tickets = _Tickets(loader.batch_sampler, self.carried)
        self._item_state = ItemState(loader)
        self._inner: DataLoader[Any] | None = None  # Kept only for workers that persist.
        self._reseeding = Reseeding(loader.batch_sampler)
        self._facts = self._cheap_facts()
        watch_epochs(loader)

    def length(self) -> int | None:
        return length_of(self.loader.batch_sampler)

    def lengths(self) -> dict[str, int | None]:
        return super().lengths() | self._facts

    def sizes_behind_position(self) -> dict[str, int | None]:
        return {"number of rows": length_of(self.loader.dataset)}  # It skips samples, not batches.

    def check_items(self, workers: Group) -> None:
        if is_allowed("different_items"):
            return
        if difference := examine(self.loader, workers).difference:
            raise MismatchError(_DIFFERENT_ITEMS.format(difference))

    def require_resumable(self, start: Position) -> None:
        self._item_state.require_restored(self.loader, is_mid_pass=start.batches > 0)

    def take_changes(self) -> dict[str, int | None]:
        before, self._facts = self._facts, self._cheap_facts()
        return {} if self._facts == before else self._facts

    def take_new_seed(self) -> int | None:
        return self._reseeding.take()

    def draw_seed(self) -> int:
        if self._tickets.order is SequentialSampler:
            return super().draw_seed()
        own = getattr(self.loader.sampler, "generator", None) or self.loader.generator
        generator = own if isinstance(own, torch.Generator) else None
        device = "cpu" if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        self._reseeding.take()  # It must see that the generator has been used.
        return seed

    def read(self, start: Position) -> Iterator[Step]:
        announce_epoch(self.loader, start.number)
        self.may_differ, self._tickets.start = self._tickets.is_custom, start
        self.carried.root = self.loader if self.may_differ else None  # Torch's own carry nothing.
        self.is_shuffled = self._tickets.order is data.RandomSampler
        inner = self._build_inner() if self._inner is None else self._inner
        assert inner.generator is not None
        inner.generator.manual_seed(mix(start[:3], self._readers.replicas[0]))
        return iter(inner)

    def _build_inner(self) -> DataLoader[Any]:
        loader = self.loader
        collator = Collator(loader.collate_fn, self._readers.size)
        self.may_change_rows = collator.may_change_rows
        inner = loader_like(
            loader,
            _Shares(loader.dataset, collator, self._readers),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=unchanged,
            persistent_workers=loader.persistent_workers,
        )
        self._inner = inner if loader.persistent_workers else None
        return inner

    def _cheap_facts(self) -> dict[str, int | None]:
        """A custom sampler is left out: its `len` may run it, and its indices are compared."""
        dataset = self.loader.dataset
        facts = {"number of rows": length_of(dataset)}
        if not self._tickets.is_custom:
            facts["batch size"] = getattr(self.loader.batch_sampler, "batch_size", None)
            facts["number of batches"] = self.length()
        return facts | {"digest of the subset": _digest_subset(dataset)}


def _digest_subset(dataset: Any) -> int:
    """This catches a `random_split` that ran before replicas shared their random state."""
    if not isinstance(dataset, data.Subset):
        return 0
    return digest((torch.as_tensor(dataset.indices, device="cpu"), _digest_subset(dataset.dataset)))


class _Ticket(NamedTuple):
    """What a loader worker needs to load a batch."""

    indices: Sequence[Any]
    seed: tuple[int, ...]
    content: int
    mark: int


class _Tickets:
    def __init__(self, batch_sampler: Any, carried: Carried) -> None:
        self.start = Position(0)
        self._sampler = batch_sampler
        self._carried = carried

    @property
    def order(self) -> type | None:
        """The class of the sampler, if torch's own batch sampler holds it."""
        return type(self._sampler.sampler) if type(self._sampler) is BatchSampler else None

    @property
    def is_custom(self) -> bool:
        return self.order not in (SequentialSampler, data.RandomSampler)

    def __iter__(self) -> Iterator[_Ticket]:
        return self._issue(self.start, self.is_custom)

    def _issue(self, start: Position, is_custom: bool) -> Iterator[_Ticket]:
        draw = partial(self._draw, start, is_custom)
        to_skip, numbers = start.samples, itertools.count(start.batches)
        # A mark covers only a few rows, so a sampler that had earlier passes is tried as well.
        is_checked = start.mark != 0 and not (start.epoch or start.attempt)
        latest: deque[Any] = deque(maxlen=_MARKED)
        for drawn in self._carried.follow(draw, start.batches > 0, is_checked):
            skipped, indices = drawn[:to_skip], drawn[to_skip:]
            to_skip -= len(skipped)
            latest += skipped
            if skipped and not to_skip:
                _require_same(start, digest([*latest]))
            if indices:
                latest += indices[-_MARKED:]
                content, mark = (digest(indices), digest([*latest])) if is_custom else (0, 0)
                yield _Ticket(indices, (*start[:3], next(numbers)), content, mark)
        if to_skip:
            _require_same(start, 0)

    def _draw(self, start: Position, is_custom: bool) -> Iterator[list[Any]]:
        seed_all(*start.order_key)
        for drawn, batch in enumerate(batches_of(self._sampler)):
            yield batch.tolist() if hasattr(batch, "tolist") else list(batch)
            if is_custom:  # It may draw as it goes; torch's own draw a seed at the start.
                seed_all(*start.order_key, drawn)


def _require_same(start: Position, mark: int) -> None:
    if start.mark not in (0, mark):
        refuse("lost_state", OTHER_ORDER, CheckpointError)


@dataclass
class _Shares(DatasetStandIn):
    """A dataset whose items are steps."""

    dataset: Any
    collator: Collator
    readers: Readers

    @cached_property
    def _generators(self) -> Streams | None:
        """The dataset's own. Left alone, they would draw alike on all replicas, and not resume."""
        streams = streams_of(self.dataset).without_global()
        return streams if streams.get_state() else None

    def __getitem__(self, ticket: _Ticket) -> Step:
        def load(rows: slice) -> Any:
            if many := getattr(self.dataset, "__getitems__", None):
                return many(ticket.indices[rows])
            return [self.dataset[index] for index in ticket.indices[rows]]

        rows, size = len(ticket.indices), self.readers.size
        collated = []
        own = self._generators
        before = own.get_state() if own else {}
        for replica in self.readers.replicas:
            seed_all(ticket.seed, replica, "loading")
            if own:
                own.seed(ticket.seed, replica)
            collated.append(self.collator.collate_share(load, share_of(rows, size, replica), rows))
        if own:  # The loop may draw from them too.
            own.set_state(before)
        shares, counts = zip(*collated, strict=True)
        return Step(
            share_sizes(rows, size), shares, ticket.content, counts=counts, mark=ticket.mark
        )


@final
class StreamSource(Source):
    """An `IterableDataset` in a loader. Samples are split before they are collated."""

    may_differ = True

    def __init__(self, loader: DataLoader[Any], readers: Readers) -> None:
        self.loader = loader
        self._readers = readers
        self.carried = Carried(loader.dataset)
        watch_epochs(loader)

    def read(self, start: Position) -> Iterator[Step]:
        announce_epoch(self.loader, start.number)
        split = _Split(Collator(self.loader.collate_fn, self._readers.size), self._readers)
        self.may_change_rows = split.collator.may_change_rows
        # Workers never persist: their streams must follow from the seed and the epoch alone.
        batching = {"batch_size": self.loader.batch_size, "drop_last": self.loader.drop_last}
        loader = loader_like(self.loader, self.loader.dataset, collate_fn=split, **batching)

        def begin() -> Iterator[Step]:
            assert loader.generator is not None
            loader.generator.manual_seed(mix(start.seed, start.epoch))
            return _in_unison(loader, start)

        return _from_position(begin, start, self.carried)


@final
class BatchSource(Source):
    """Batches that are already made, which are split along their first dimension."""

    may_differ = True

    def __init__(self, batches: Iterable[Any], readers: Readers) -> None:
        self.loader = batches
        self._readers = readers
        self.carried = Carried(batches)
        watch_epochs(batches)

    def read(self, start: Position) -> Iterator[Step]:
        announce_epoch(self.loader, start.number)
        outlast_signals(self.loader)
        return _from_position(partial(self._cut, start), start, self.carried)

    def _cut(self, start: Position) -> Iterator[Step]:
        size = self._readers.size
        for batch in _in_unison(self.loader, start):
            rows = count_rows(batch)
            shares = [take_rows(batch, share_of(rows, size, r)) for r in self._readers.replicas]
            content = digest(batch)
            yield Step(share_sizes(rows, size), shares, content, mark=content)


def _from_position(
    begin: Callable[[], Iterator[Step]], start: Position, carried: Carried
) -> Iterator[Step]:
    """Read a stream again up to the position, and go on from there."""
    steps, mark = carried.follow(begin, start.batches > 0, start.mark != 0), 0
    for step in itertools.islice(steps, start.batches):
        mark = step.mark
    _require_same(start, mark)
    yield from steps


def _in_unison(batches: Iterable[Any], start: Position) -> Iterator[Any]:
    """Iterate so that a stream that draws from the global state is the same in every process."""
    seed_all(start.seed, start.epoch)
    for number, batch in zip(itertools.count(), iterate(batches)):
        yield batch
        seed_all(start.seed, start.epoch, number)


@dataclass
class _Split:
    """A collate function that makes a step."""

    collator: Collator
    readers: Readers

    def __call__(self, samples: list[Any]) -> Step:
        rows, size, content = len(samples), self.readers.size, digest(samples)
        seed = int(torch.randint(2**62, (), device="cpu"))
        collated = []
        for replica in self.readers.replicas:
            seed_all(seed, replica)
            mine = share_of(rows, size, replica)
            collated.append(self.collator.collate_share(samples.__getitem__, mine, rows))
        seed_all(seed)  # Collating may draw more on one replica; the stream must not notice.
        shares, counts = zip(*collated, strict=True)
        return Step(share_sizes(rows, size), shares, content, counts=counts, mark=content)
