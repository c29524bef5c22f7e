"""Shares of data that has no indices. Every process reads all of it, and keeps its own rows."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, final

import torch

from shoal.data.carried import Carried, require_same_order
from shoal.data.collating import Collator
from shoal.data.epochs import announce_epoch, watch_epochs
from shoal.data.plain import iterate
from shoal.data.position import Position
from shoal.data.source import LocalBatch, Readers, Source
from shoal.data.splitting import count_rows, share_of, share_sizes, take_rows
from shoal.data.workers import loader_like
from shoal.state.streams import mix, seed_all
from shoal.tensors.digests import digest


@final
class StreamedSource(Source):
    """Ready-made batches are cut along their first dimension. But a loader that `collates` an
    `IterableDataset` has its samples split first."""

    may_differ = True

    def __init__(self, loader: Any, readers: Readers, collates: bool) -> None:
        self.loader = loader
        self.carried = Carried(lambda: loader.dataset if collates else loader)
        self._readers = readers
        self._collates = collates
        watch_epochs(loader)

    def read(self, start: Position) -> Iterator[LocalBatch]:
        """A resume reads the stream again up to the position."""
        announce_epoch(self.loader, start.passes)
        begin, mark = partial(self._collated if self._collates else self._cut, start), 0
        batches = self.carried.follow(begin, start.is_mid_pass, is_checked=start.mark != 0)
        for batch in itertools.islice(batches, start.batches):
            mark = batch.mark
        require_same_order(start.mark in (0, mark))
        yield from batches

    def _cut(self, start: Position) -> Iterator[LocalBatch]:
        replicas, size = self._readers
        for batch in _in_unison(self.loader, start):
            rows, content = count_rows(batch), digest(batch)
            shares = [take_rows(batch, share_of(rows, size, replica)) for replica in replicas]
            yield LocalBatch(share_sizes(rows, size), shares, (), content, content)

    def _collated(self, start: Position) -> Iterator[LocalBatch]:
        plain, collator = self.loader, Collator(self.loader.collate_fn, self._readers.size)
        self.may_change_rows = collator.may_change_rows
        # Workers never persist: their streams must follow from the seed and the epoch alone.
        batching = {"batch_size": plain.batch_size, "drop_last": plain.drop_last}
        split = partial(_split, collator, self._readers)
        loader = loader_like(plain, plain.dataset, collate_fn=split, **batching)
        loader.generator.manual_seed(mix(start.seed, start.epoch))
        return _in_unison(loader, start)


def _in_unison(batches: Iterable[Any], start: Position) -> Iterator[Any]:
    """Iterate so that a stream that draws from the global state is the same in every process."""
    seed_all(start.seed, start.epoch)
    for number, batch in enumerate(iterate(batches)):
        yield batch
        seed_all(start.seed, start.epoch, number)


def _split(collator: Collator, readers: Readers, samples: list[Any]) -> LocalBatch:
    rows, content, collated = len(samples), digest(samples), []
    seed = int(torch.randint(2**62, (), device="cpu"))
    for replica in readers.replicas:
        seed_all(seed, replica)
        collated.append(collator.collate_share(samples.__getitem__, replica, rows))
    seed_all(seed)  # Collating may draw more on one replica; the stream must not notice.
    shares, counts = zip(*collated, strict=True)
    return LocalBatch(share_sizes(rows, readers.size), shares, counts, content, content)
