"""Reading data that has no indices: every process reads all of it, and keeps its own rows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, final

import torch
from torch.utils.data import DataLoader

from shoal.base.digests import digest
from shoal.data.randomness import mix, seed_all
from shoal.data.source import (
    Position,
    Readers,
    Source,
    Step,
    announce_epoch,
    loader_like,
)
from shoal.data.splitting import collate_share, count_rows, share_of, share_sizes, take_rows


@final
class StreamSource(Source):
    """An `IterableDataset` in a loader. Samples are split before they are collated."""

    may_differ = True

    def __init__(self, loader: DataLoader[Any], readers: Readers) -> None:
        self.loader = loader
        self._split = _Split(loader.collate_fn, readers)

    def read(self, start: Position) -> Iterator[Step]:
        original = self.loader
        announce_epoch(original.dataset, start.epoch)
        # Workers never persist: their streams must follow from the seed and the epoch alone.
        loader = loader_like(
            original,
            original.dataset,
            batch_size=original.batch_size,
            drop_last=original.drop_last,
            collate_fn=self._split,
        )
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
