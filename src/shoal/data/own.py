"""Reading data that each worker builds for itself, of any length."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, final

import torch

from shoal.base.refusals import refuse
from shoal.data.carried import Carried
from shoal.data.epochs import announce_epoch, watch_epochs
from shoal.data.plain import iterate, length_of
from shoal.data.position import Position
from shoal.data.source import LocalBatch, Readers, Source
from shoal.data.splitting import column_lengths, take_rows
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json, broadcast_value
from shoal.state.streams import seed_all


@final
@dataclass(frozen=True)
class InputContext:
    """Tells an input function which part of the data to build. Each worker has one pipeline.

    Attributes:
        num_input_pipelines: How many workers there are.
        input_pipeline_id: This worker's number.
        num_replicas_in_sync: How many replicas they hold in all.
    """

    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """One replica's part of `global_batch_size`. Raises `ValueError` if it does not divide."""
        size, left_over = divmod(global_batch_size, self.num_replicas_in_sync)
        if left_over or size < 1:
            raise ValueError(
                f"A global batch of {global_batch_size} does not divide among "
                f"{self.num_replicas_in_sync} replicas. Use a multiple of that, or "
                "`distribute_dataset`, which takes any size."
            )
        return size


@final
class OwnSource(Source):
    """Deals a worker's batches to its replicas, and empty ones until all have run out."""

    is_own = True

    def __init__(
        self, build: Callable[[InputContext], Iterable[Any]], readers: Readers, workers: Group
    ) -> None:
        context = InputContext(workers.size, workers.rank, readers.size)
        self._build = lambda: build(context)
        self._readers = readers
        self._workers = workers
        self._data: Iterable[Any] | None = self._build()
        if not isinstance(self._data, Iterable) and not hasattr(self._data, "__getitem__"):
            raise TypeError(
                f"The input function returned a {type(self._data).__name__}. It must return this "
                "worker's batches: a DataLoader, a list or a generator."
            )
        self.carried = Carried(
            lambda: build if isinstance(self._data, Iterator | None) else self._data
        )
        watch_epochs(self._data)
        own = length_of(self._data)
        steps = None if own is None else math.ceil(own / len(readers.replicas))
        everyone = all_gather_json(workers, named("distribute_datasets_from_function()"), steps)
        self._own_length = steps
        self._length = None if None in everyone else max(everyone)

    def length(self) -> int | None:
        return self._own_length if self.is_independent else self._length

    def sizes_behind_position(self) -> dict[str, int | None]:
        """The position counts steps, and another division of the data has other rows in them."""
        return {
            "number of replicas": self._readers.size,
            "number of workers": self._workers.size,
            "number of batches": self._length,
        }

    def read(self, start: Position) -> Iterator[LocalBatch]:
        def seed(*key: int) -> None:
            seed_all(start[:3], self._workers.rank, *key)

        seed()
        data = self._build() if self._data is None else self._data
        if isinstance(data, Iterator):
            self._data = None  # It can be read only once, so the next pass builds another.
        announce_epoch(data, start.passes)
        local, empty = len(self._readers.replicas), None

        def deal() -> Iterator[list[Any]]:
            if self._data is not None:  # Otherwise building it has just drawn from this seed.
                seed()
            batches = iterate(data)
            for number in itertools.count():
                seed(number)
                if not (shares := list(itertools.islice(batches, local))):
                    return
                yield shares

        dealt = self.carried.follow(deal, start.is_mid_pass, is_checked=False)
        for number in itertools.count():
            shares: list[Any] = next(dealt, [])
            rows = [_rows(share) for share in shares]
            if shares and rows[0] is not None:
                empty = take_rows(shares[0], slice(0, 0))
            if number < start.batches:
                continue

            mine = [1 if count is None else count for count in rows] + [None] * (local - len(rows))
            reports: list[Any]
            if self.is_independent:  # As if every other worker's batches were like ours.
                members = self._workers.members
                reports = [
                    [(mine * len(theirs))[: len(theirs)], None in rows] for theirs in members
                ]
            else:
                reports = all_gather_json(
                    self._workers, named("fetching a batch"), [mine, None in rows]
                )
            sizes = [size for worker_sizes, _ in reports for size in worker_sizes]
            if sizes.count(None) == len(sizes):
                return
            if None in sizes:
                if any(scalars for _, scalars in reports):
                    refuse("dropped_rows", _DROPPED)
                    return
                if number == start.batches and not self.is_independent:
                    empty = self._lend_form(empty, [worker_sizes[0] for worker_sizes, _ in reports])
                shares += [take_rows(empty, slice(0, 0)) for _ in range(local - len(shares))]
            yield LocalBatch([size or 0 for size in sizes], shares, is_local=self.is_independent)

    def _lend_form(self, empty: Any, first_sizes: list[int | None]) -> Any:
        """A worker with no data at all learns from another what a batch looks like."""
        call = named("describing an empty batch")
        if all(all_gather_json(self._workers, call, empty is not None)):
            return empty
        lender = next(worker for worker, size in enumerate(first_sizes) if size is not None)
        lent = broadcast_value(self._workers, call, empty, lender, torch.device("cpu"))
        return lent if empty is None else empty


_DROPPED = (
    "The last elements would be dropped: some replicas have run out, and an unbatched element has "
    "no empty form to give them. Batch the data to keep everything."
)


def _rows(batch: Any) -> int | None:
    return next((length for length in column_lengths(batch) if length is not None), None)
