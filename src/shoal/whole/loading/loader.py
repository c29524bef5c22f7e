"""What `distribute(loader)` returns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, final

import torch

from shoal.cluster.loader_workers import outlast_signals
from shoal.data.plain import each_within, outer_sampler
from shoal.data.position import Cursor, Position
from shoal.data.replay import ReplayingLoader
from shoal.data.workers import Workers
from shoal.state.streams import State
from shoal.whole.context import Context
from shoal.whole.loading.batches import Batches
from shoal.whole.loading.division import DividedLoading
from shoal.whole.loading.reader import Reader


@final
class DistributedLoader(ReplayingLoader):
    """A loader's batches, whole on every replica. Its other attributes are that loader's own.

    Every replica takes the same batches from it, except inside `strategy.alone()`.
    """

    def __init__(self, plain: Iterable[Any], context: Context) -> None:
        super().__init__(lambda: plain)
        self._context = context
        self._division = DividedLoading(plain, context)
        self._workers: Workers | None = None
        self._announce(is_new=True)

    def __iter__(self) -> Iterator[Any]:
        return self._read_alone() if self._context.scope == "alone" else super().__iter__()

    def _read(self, cursor: Cursor) -> Iterator[Any]:
        plain, division, communicator = self._plain, self._division, self._context.communicator
        if not division.is_indexed:
            return super()._read(cursor)
        division.review()
        if self._workers is None or not plain.persistent_workers:
            reader = Reader(plain, communicator.rank, communicator.size, division.habits.is_inert)
            self._workers = Workers(plain, reader)
        return Batches(self._order(cursor), cursor, self._workers, division)

    def _items(self, start: Position) -> Iterator[Any]:
        """Start the sampler, and draw at random all that `iter(plain)` would, in the same order."""
        if not self._division.is_indexed:
            return super()._items(start)
        plain = self._plain
        indices: Iterator[Any] = iter(outer_sampler(plain))
        if not (plain.persistent_workers and start.passes):
            device = getattr(plain.generator, "device", None)
            workers_seed = torch.empty((), dtype=torch.int64, device=device)
            workers_seed.random_(generator=plain.generator)
            if plain.num_workers:
                indices = iter(outer_sampler(plain))
        if plain.batch_sampler is None:
            return indices
        # A batch sampler may fill the same list again, or give what can be read only once.
        return (list(each) if isinstance(each, (list, Iterator)) else each for each in indices)

    def _read_alone(self) -> Iterator[Any]:
        """The plain loader, with its generators left as the other replicas have them."""
        generators, own = self._streams().without_global(), State()

        @contextmanager
        def own_draws() -> Iterator[None]:
            with generators.set_aside():
                generators.set_state(own)
                yield
                own.update(generators.get_state())

        outlast_signals(self._plain)
        yield from each_within(own_draws, self._plain)
