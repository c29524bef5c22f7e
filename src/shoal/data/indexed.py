"""Shares of a map-style dataset. All replicas draw the same indices, and each loads its own."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, final

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from shoal.base.errors import MismatchError
from shoal.base.refusals import is_allowed
from shoal.data.carried import Carried, require_same_order
from shoal.data.collating import Collator
from shoal.data.epochs import announce_epoch, watch_epochs
from shoal.data.items import examine
from shoal.data.plain import SHUFFLERS, chain, each_within, fetch, iterate, length_of, sampler_class
from shoal.data.position import Position
from shoal.data.source import LocalBatch, Readers, Source, compare_loaders
from shoal.data.splitting import share_sizes
from shoal.data.workers import Ticket, Workers
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.state.streams import Streams, mix, seed_all
from shoal.tensors.digests import digest

_MARKED = 8  # The latest indices, which stand for a position at any batch size.
_CHANGED = named("starting a pass over a loader that was changed (change it on every replica)")
_DIFFERENT_ITEMS = (
    "Replicas' datasets seem to hold different items, or the same in another order: {}. Each "
    "replica loads its share by index, so some items would be used twice and others never. Sort "
    "what comes from `glob`, `listdir` or a set, and create the strategy before any random split. "
    "For data that each worker has of its own, use `distribute_datasets_from_function`. If this is "
    'meant, call `shoal.allow("different_items")` first.'
)


@final
class IndexedSource(Source):
    """Each pass reads the loader as the user then has it."""

    def __init__(self, loader: DataLoader[Any], readers: Readers) -> None:
        self.loader = loader
        self.carried = Carried(lambda: loader, only_sampler=True)
        self._readers = readers
        self._workers: Workers | None = None
        self._facts = self._cheap_facts()
        self._used_seed: int | None = None  # Of the shuffling sampler's own generator.
        watch_epochs(loader)

    def sizes_behind_position(self) -> dict[str, int | None]:
        return {"number of rows": length_of(self.loader.dataset)}  # It skips samples, not batches.

    def agree(self, workers: Group) -> int:
        # Asynchronous replicas compare no indices, so this is all that checks a custom sampler.
        facts = self._facts | {"number of batches": self.length()}
        if sampler_class(self.loader) is SequentialSampler:
            seed = digest(torch.get_rng_state())
        else:
            own = getattr(self.loader.sampler, "generator", None) or self.loader.generator
            generator = own if isinstance(own, torch.Generator) else None
            device = "cpu" if generator is None else generator.device
            seed = int(torch.randint(2**62, (), generator=generator, device=device))
        self.take_new_seed()  # So far, none is new.
        seed = compare_loaders(workers, named("distribute_dataset()"), facts, seed)
        self._compare_items(workers)
        return seed

    def follow_changes(self, start: Position, workers: Group) -> Position:
        before, self._facts, seed = self._facts, self._cheap_facts(), self.take_new_seed()
        if (self._facts != before or seed is not None) and not self.is_independent:
            seed = compare_loaders(workers, _CHANGED, self._facts, seed)
            if self._facts != before:
                self._compare_items(workers)
        # An epoch that is resumed keeps its order.
        return start if seed is None or start.batches else start._replace(seed=~seed)

    def read(self, start: Position) -> Iterator[LocalBatch]:
        loader, readers = self.loader, self._readers
        announce_epoch(loader, start.passes)
        self.may_differ, self.is_shuffled = self._is_custom, sampler_class(loader) is RandomSampler
        if self._workers is None or not loader.persistent_workers:
            collator = Collator(loader.collate_fn, readers.size)
            self.may_change_rows = collator.may_change_rows
            self._workers = Workers(loader, _ShareReader(loader.dataset, collator, readers))
        tickets = self._tickets(start, self.may_differ)
        yield from self._workers.start(tickets, mix(start[:3], readers.replicas[0]))

    @property
    def _is_custom(self) -> bool:
        return sampler_class(self.loader) not in (SequentialSampler, RandomSampler)

    def _cheap_facts(self) -> dict[str, int | None]:
        """A custom sampler is left out: its `len` may run it, and its indices are compared."""
        dataset = self.loader.dataset
        facts = {"number of rows": length_of(dataset), "batch size": self.loader.batch_size}
        if not self._is_custom:
            facts["batch size"] = self.loader.batch_sampler.batch_size
            facts["number of batches"] = self.length()
        # This catches a `random_split` that ran before replicas shared their random state.
        subsets = itertools.takewhile(
            lambda each: isinstance(each, Subset), chain(dataset, "dataset")
        )
        indices = [torch.as_tensor(each.indices, device="cpu") for each in subsets]
        return facts | {"digest of the subset": digest(indices)}

    def _compare_items(self, workers: Group) -> None:
        if not is_allowed("different_items") and (
            found := examine(self.loader, workers).difference
        ):
            raise MismatchError(_DIFFERENT_ITEMS.format(found))

    def take_new_seed(self) -> int | None:
        generator = getattr(_shuffler(self.loader.batch_sampler), "generator", None)
        if not isinstance(generator, torch.Generator) or generator is torch.default_generator:
            self._used_seed = None
            return None
        used, self._used_seed = self._used_seed, generator.initial_seed()
        fresh = torch.Generator(generator.device).manual_seed(self._used_seed)
        if generator.get_state().equal(fresh.get_state()):
            torch.rand((), generator=generator, device=generator.device)  # So it can show again.
        elif used == self._used_seed:
            return None
        return mix(self._used_seed)

    def _tickets(self, start: Position, is_custom: bool) -> Iterator[Ticket]:
        draw = partial(_draw, self.loader.batch_sampler, start, is_custom)
        to_skip, numbers = start.samples, itertools.count(start.batches)
        # A mark covers only a few rows, so a sampler that had earlier passes is tried as well.
        is_checked = start.mark != 0 and not (start.epoch or start.attempt)
        latest: deque[Any] = deque(maxlen=_MARKED)
        for drawn in self.carried.follow(draw, start.is_mid_pass, is_checked):
            skipped, indices = drawn[:to_skip], drawn[to_skip:]
            to_skip -= len(skipped)
            latest += skipped
            if skipped and not to_skip:
                require_same_order(start.mark in (0, digest([*latest])))
            if indices:
                latest += indices[-_MARKED:]
                mark = digest([*latest]) if is_custom else 0
                yield Ticket(indices, (*start[:3], next(numbers)), mark)
        require_same_order(not (to_skip and start.mark))


def _draw(batch_sampler: Any, start: Position, is_custom: bool) -> Iterator[list[Any]]:
    """Each batch's indices. Torch's samplers are made to shuffle by the global stream."""

    @contextmanager
    def without_own_generator() -> Iterator[None]:  # Not for longer: the user may want it.
        own, shuffler.generator = shuffler.generator, None
        try:
            yield
        finally:
            shuffler.generator = own

    # The user's own seed gives one order in any epoch.
    key = (start.seed,) if start.seed < 0 else (start.seed, start.epoch)
    seed_all(*key)
    if (shuffler := _shuffler(batch_sampler)) is None or shuffler.generator is None:
        batches = iterate(batch_sampler)
    else:
        with without_own_generator():
            batches = each_within(without_own_generator, iterate(batch_sampler))
    for drawn, batch in enumerate(batches):
        yield batch.tolist() if hasattr(batch, "tolist") else list(batch)
        if is_custom:  # It may draw as it goes; torch's own draw a seed at the start.
            seed_all(*key, drawn)


def _shuffler(batch_sampler: Any) -> Any:
    """The outermost of the nested samplers that shuffles in torch's way, or None."""
    return next((each for each in chain(batch_sampler, "sampler") if type(each) in SHUFFLERS), None)


@dataclass
class _ShareReader:
    """It loads this process's shares for a ticket, in the loader's workers if there are any."""

    dataset: Any
    collator: Collator
    readers: Readers

    @cached_property
    def _generators(self) -> Streams:
        """The dataset's own. Left alone, they would draw alike on all replicas, and not resume."""
        return Streams.of(self.dataset).without_global()

    def __call__(self, ticket: Ticket) -> LocalBatch:
        def load(rows: slice) -> Any:
            return fetch(self.dataset, ticket.indices[rows])

        rows, collated = len(ticket.indices), []
        with self._generators.set_aside():  # The loop may draw from them too.
            for replica in self.readers.replicas:
                seed_all(ticket.key, replica, "loading")
                self._generators.seed(ticket.key, replica)
                collated.append(self.collator.collate_share(load, replica, rows))
        shares, counts = zip(*collated, strict=True)
        content = ticket.mark and digest(ticket.indices)
        return LocalBatch(
            share_sizes(rows, self.readers.size), shares, counts, content, ticket.mark
        )
