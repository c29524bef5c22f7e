"""What `distribute(loader)` returns, and whether it divides the loading."""

from collections.abc import Iterable, Iterator
from typing import Any, final

import torch
from torch.utils.data import DataLoader, IterableDataset

from shoal.base.errors import MismatchError, first_difference
from shoal.base.refusals import refuse
from shoal.cluster.loader_workers import outlast_signals
from shoal.data import watchers
from shoal.data.copies import Changes
from shoal.data.items import Findings, examine
from shoal.data.source import length_of
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.state.streams import Streams
from shoal.tensors.digests import digest
from shoal.whole.context import Context
from shoal.whole.loading.batches import FETCHING, Batches, Division, Workers
from shoal.whole.loading.order import Order
from shoal.whole.loading.position import Pass, ResumableLoader
from shoal.whole.loading.reader import loads_rows_together

_STREAM = (
    "it has no indices by which to divide them. To divide the loading, use a `DataLoader` with a "
    "`batch_size`, over a dataset with `__getitem__`"
)
_TOGETHER = (
    "its dataset's `__getitems__` is given a whole batch, and may treat the rows together. If it "
    "does not, set `dataset.__getitems__ = None`"
)
_DIFFERENT_ROWS = (
    "replicas' datasets seem to hold different rows: {}. Seed before any random split, and sort "
    "what comes from `glob`, `listdir` or a set"
)
_KEEPS_STATE = (
    "its dataset's `__getitem__` keeps state, in {}. To divide the loading, make an item depend "
    "only on its index and on what the loop sets"
)
_UNREAD = "no item could be read from a copy of its dataset, so it may keep state"
_STATE_DIVIDED = (
    "This loader's dataset keeps state, in {}, but each replica loads only its own rows, so that "
    "state would not be one process's. They cannot all load every row, as the items differ "
    "between them even with the same seeds. Seed every generator that the dataset uses."
)


@final
class DistributedLoader(ResumableLoader):
    """A loader's batches, whole on every replica. Its other attributes are that loader's own.

    Every replica takes the same batches from it, except inside `strategy.alone()`.
    """

    def __init__(self, plain: Iterable[Any], context: Context) -> None:
        self._plain = plain
        super().__init__()
        self._context = context
        self._division = Division(context)
        self._is_indexed = (
            isinstance(plain, DataLoader)
            and type(plain).__iter__ is DataLoader.__iter__
            and not isinstance(plain.dataset, IterableDataset)
        )
        self._workers: Workers | None = None
        self._changes: Changes | None = None  # To the dataset, since it was examined.
        self._decide_on_division()
        watchers.on_creation(self)

    @property
    def epoch(self) -> int:
        """The number of passes that reached their end."""
        return self._epoch

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, for the loop around the batch loop. It goes on from a restored epoch."""
        watchers.on_pass(self)  # A checkpointer that has not met it yet may have its position.
        return self._epochs.run(count)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._plain, name, value)

    def __len__(self) -> int:
        return len(self._plain)

    def __bool__(self) -> bool:
        return length_of(self._plain) != 0

    def __iter__(self) -> Iterator[Any]:
        if self._context.scope == "alone":
            return _read_alone(self._plain, self._streams().without_global())
        return Pass(self)

    def _decide_on_division(self) -> None:
        plain, group = self._plain, self._context.communicator.group
        has_rows = self._is_indexed and plain.batch_sampler is not None
        self._sizes = self.sizes_behind_position()
        everyone = all_gather_json(group, named("distribute(loader)"), self._sizes)
        if difference := first_difference(everyone):
            raise MismatchError(
                f"Replicas built different loaders: the {difference}. Give every replica the "
                "whole dataset and the whole batch's size, as in one process."
            )
        if not has_rows:
            self._division.give_up(_STREAM)
        elif loads_rows_together(plain.dataset):
            self._division.give_up(_TOGETHER)
        elif self._division.is_on:
            self._act_on(examine(plain, group))

    def _act_on(self, found: Findings) -> None:
        division, state = self._division, found.habits.state
        division.habits = found.habits
        if found.difference:
            # If they really do, the model will be given different batches, and say so.
            division.give_up(_DIFFERENT_ROWS.format(found.difference))
        elif not found.is_read:
            division.give_up(_UNREAD)
        elif state and found.is_repeatable:
            division.give_up(_KEEPS_STATE.format(state))
        elif state:
            refuse("different_items", _STATE_DIVIDED.format(state))
        self._changes = Changes(self._plain.dataset) if division.is_on and not state else None

    def _is_decision_stale(self) -> bool:
        """Whether the dataset has grown or shrunk, or has changed and so may now keep state."""
        if not self._is_indexed or self._division.is_in_another_thread:
            return False
        is_stale = self._sizes != self.sizes_behind_position()
        if not self._division.is_on or self._changes is None or self._context.scope == "alone":
            return is_stale
        is_stale |= self._changes.take()
        return any(all_gather_json(self._context.communicator.group, FETCHING, is_stale))

    def _current_workers(self) -> Workers:
        if self._workers is None or not self._plain.persistent_workers:
            self._workers = Workers(self._plain, self._division, self._context)
        return self._workers

    def _begin_pass(self) -> tuple[Order, Iterator[Any]]:
        if self._is_decision_stale():
            self._decide_on_division()
        return super()._begin_pass()

    def _items(self) -> Iterator[Any]:
        if self._is_indexed:
            return _begin_indices(self._plain, self._passes)
        outlast_signals(self._plain)
        batches: Iterator[Any] = iter(self._plain)
        return batches

    def _batches(self, order: Order) -> Iterator[Any]:
        if not self._is_indexed:
            return super()._batches(order)
        seed = digest([order.start.get(".generator", order.start["torch"]), self._passes]) >> 1
        return Batches(order, seed, self._current_workers(), self._division, self._context)


def _begin_indices(plain: DataLoader[Any], earlier_passes: int) -> Iterator[Any]:
    """Start the sampler, and draw at random all that `iter(plain)` would, in the same order."""
    sampler = plain.sampler if plain.batch_sampler is None else plain.batch_sampler
    indices = iter(sampler)
    if not (plain.persistent_workers and earlier_passes):
        device = getattr(plain.generator, "device", None)
        workers_seed = torch.empty((), dtype=torch.int64, device=device)
        workers_seed.random_(generator=plain.generator)
        if plain.num_workers:
            indices = iter(sampler)
    # A batch sampler may fill the same list again, or give something that can be read only once.
    return indices if plain.batch_sampler is None else map(_settled, indices)


def _settled(indices: Any) -> Any:
    return list(indices) if isinstance(indices, (list, Iterator)) else indices


def _read_alone(plain: Iterable[Any], generators: Streams) -> Iterator[Any]:
    """The plain loader, with its generators left as the other replicas have them."""
    outlast_signals(plain)
    with generators.set_aside():
        batches, state = iter(plain), generators.get_state()
    while True:
        with generators.set_aside():
            generators.set_state(state)
            try:
                batch = next(batches)
            except StopIteration:
                return
            state = generators.get_state()
        yield batch
