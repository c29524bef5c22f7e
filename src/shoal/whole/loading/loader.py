"""What `distribute(loader)` returns, and how far the loop has got in it."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, final

import torch
from torch.utils.data import DataLoader, IterableDataset

from shoal.base.digests import digest
from shoal.base.errors import MismatchError, first_difference, warn_on_chief
from shoal.base.timeline import timed
from shoal.cluster.loader_workers import outlast_signals
from shoal.data.copies import Changes
from shoal.data.items import Findings, examine
from shoal.data.source import length_of
from shoal.data.streams import streams_of
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.state.streams import Streams
from shoal.whole.context import Context
from shoal.whole.loading.batches import FETCHING, Batches, Division, Workers
from shoal.whole.loading.order import Order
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
    "state is not one process's. They cannot all load every row, as the items differ between them "
    "even with the same seeds. Seed every generator that the dataset uses."
)
_OTHER_ORDER = (
    "The loader did not repeat the order of the epoch that was saved, so the rest of that epoch "
    "may repeat or miss rows. Call `set_epoch(loader.epoch)` where the sampler or dataset has it, "
    "and give the Checkpointer one that keeps other state."
)
_PEEKED = (
    "The restored position in the epoch is lost, as the loader was started again after one batch. "
    "To look at a batch first, do so before `restore()`."
)
_STATE_KEYS = {"epoch", "passes", "generators", "order"}
_PARTS = ("generator", "sampler", "batch_sampler", "collate_fn", "dataset")


@final
class DistributedLoader:
    """A loader's batches, whole on every replica. Its other attributes are that loader's own.

    Every replica takes the same batches from it, except inside `strategy.alone()`.
    """

    def __init__(self, plain: Iterable[Any], context: Context) -> None:
        self._plain: Any = plain
        self._context = context
        self._division = Division(context)
        self._is_indexed = (
            isinstance(plain, DataLoader)
            and type(plain).__iter__ is DataLoader.__iter__
            and not isinstance(plain.dataset, IterableDataset)
        )
        self._workers: Workers | None = None
        self._changes: Changes | None = None  # To the dataset, since it was examined.
        self._epoch = 0
        self._passes = 0  # That began before the current one, whether or not they ended.
        self._order: Order | None = None  # Of the latest pass, unless that reached its end.
        self._generators = streams_of(None)  # Of that pass. To find them anew takes a while.
        self._restored: Mapping[str, Any] | None = None  # Until a pass takes it up.
        self._resumed_at: int | None = None  # In batches, if the latest pass was a resumed one.
        self._decide_on_division()

    @property
    def epoch(self) -> int:
        """The number of passes that reached their end."""
        return self._epoch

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
        return _Pass(self)

    def state_dict(self) -> dict[str, Any]:
        """How far iteration has got. The global random state is not in it."""
        order = self._order and self._order.state_dict()
        generators = self._generators if self._order else self._streams().without_global()
        return {
            "epoch": self._epoch,
            "passes": self._passes,
            "generators": generators.get_state(),
            "order": order if self._restored is None else self._restored["order"],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what remained of the saved one, which may be nothing."""
        if set(state) != _STATE_KEYS:
            raise ValueError(
                f"This is not a distributed loader's state: it has the keys {sorted(state)}, "
                f"not {sorted(_STATE_KEYS)}."
            )
        self._epoch, self._passes = state["epoch"], state["passes"]
        self._order, self._restored = None, state
        self._streams().without_global().set_state(state["generators"])

    def sizes_behind_position(self) -> dict[str, int | None]:
        """What must be the same, if a place in an epoch is to mean the same."""
        return {
            "number of rows": length_of(getattr(self._plain, "dataset", None)),
            "batch size": getattr(self._plain, "batch_size", None),
        }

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
            warn_on_chief(_STATE_DIVIDED.format(state), self._context.communicator.rank)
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

    def _streams(self) -> Streams:
        plain = self._plain
        is_loader = isinstance(plain, DataLoader)
        return streams_of({n: getattr(plain, n) for n in _PARTS} if is_loader else plain)

    def _current_workers(self) -> Workers:
        if self._workers is None or not self._plain.persistent_workers:
            self._workers = Workers(self._plain, self._division, self._context)
        return self._workers

    def _begin_pass(self) -> tuple[Order, Iterator[Any]]:
        plain, rank = self._plain, self._context.communicator.rank
        if self._order is not None:  # The last pass was left before its end.
            if self._resumed_at == self._order.taken - 1:
                warn_on_chief(_PEEKED, rank)
            self._end_pass(is_complete=False)
        if self._is_decision_stale():
            self._decide_on_division()
        saved = None if self._restored is None else self._restored["order"]
        self._restored = None
        if not self._is_indexed:
            outlast_signals(plain)
        begin = partial(_begin_indices, plain, self._passes) if self._is_indexed else plain.__iter__
        self._order = order = Order(begin, self._streams(), saved)
        self._generators = self._streams().without_global()
        self._resumed_at = order.taken or None
        if not order.is_as_saved:
            warn_on_chief(_OTHER_ORDER, rank)
        if not self._is_indexed:
            return order, _Stream(order)
        seed = digest([order.start.get(".generator", order.start["torch"]), self._passes]) >> 1
        return order, Batches(order, seed, self._current_workers(), self._division, self._context)

    def _end_pass(self, is_complete: bool) -> None:
        self._epoch += is_complete
        self._passes += 1
        self._order = None


class _Pass:
    """The loop's iterator, which keeps its loader's position up to date."""

    def __init__(self, loader: DistributedLoader) -> None:
        self._loader = loader
        self._has_ended = False
        self._begin()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    @timed("data", "a batch")
    def __next__(self) -> Any:
        loader = self._loader
        if self._has_ended:
            raise StopIteration
        if loader._restored is not None:  # A state was loaded meanwhile, so go on from that.
            self._begin()
        # Another pass, as for an evaluation, may have come and gone since the last batch.
        loader._order, loader._epoch, loader._passes = self._order, *self._place
        loader._context.replica.progress.has_trained_on_a_pass |= torch.is_grad_enabled()
        try:
            return next(self._batches)
        except StopIteration:
            self._has_ended = True
            loader._end_pass(is_complete=True)
            raise

    def __del__(self) -> None:
        """`zip` and `islice` may take the last batch without asking for another."""
        loader, order = self._loader, getattr(self, "_order", None)
        if order is not None:
            order.close()
            if order.taken == length_of(loader) and loader._order is order:
                loader._end_pass(is_complete=True)

    def _begin(self) -> None:
        self._order, self._batches = self._loader._begin_pass()
        self._place = self._loader._epoch, self._loader._passes


class _Stream(Iterator[Any]):
    """Batches that every replica reads whole."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def __next__(self) -> Any:
        batch = next(self._order)
        self._order.mark_taken()
        return batch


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
