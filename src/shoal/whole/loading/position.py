"""How far the loop has got in a loader that gives the plain loader's batches."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.base.timeline import timed
from shoal.data import watchers
from shoal.data.carried import OTHER_ORDER, Carried
from shoal.data.epoch_loop import EpochLoop
from shoal.data.items import ItemState
from shoal.data.source import length_of
from shoal.data.streams import streams_of
from shoal.state.optimizers import steps
from shoal.state.streams import Streams
from shoal.whole.loading.order import Order

_TAKEN_AHEAD = (
    "This loader cannot resume in mid-epoch: another thread took its batches, so it is not known "
    "which of them were trained on. Give the loader `num_workers` in place of the thread."
)
_FIRST_KEYS = {"epoch", "passes", "generators", "order"}  # Every release has saved these.
_LATER_KEYS = {"carried", "epochs", "is_ahead"}
_PARTS = ("generator", "sampler", "batch_sampler", "collate_fn", "dataset")
_TORCHS_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
)


class ResumableLoader(ABC):
    """It keeps the position, and leaves the fetching to a subclass."""

    _plain: Any

    def __init__(self) -> None:
        plain = self._plain
        self._has_sampler = isinstance(plain, DataLoader) and not isinstance(
            plain.dataset, IterableDataset
        )
        self._item_state = ItemState(plain) if self._has_sampler else None
        self._epoch = 0
        self._passes = 0  # That began before the current one, whether or not they ended.
        self._fetched = 0  # Batches, in this process.
        self._epochs = EpochLoop()
        self._carried = Carried(None, only_sampler=self._has_sampler)
        self._order: Order | None = None  # Of the latest pass, unless that reached its end.
        self._generators: Streams | None = None  # As last found, which takes a while.
        self._restored: Mapping[str, Any] | None = None  # Until a pass takes it up.
        self._resumed: Mapping[str, Any] | None = None  # From then on, for as long as that pass.
        self._steps_at_start = 0  # Of that pass, by any optimizer.
        self._thread = threading.get_ident()
        self._is_ahead = False  # Whether another thread has taken batches for the loop.

    def state_dict(self) -> dict[str, Any]:
        """How far iteration has got. The global random state is not in it."""
        return self._state(ends_left_pass=False)

    def _state(self, ends_left_pass: bool) -> dict[str, Any]:
        """A pass that the loop trained on and then left goes on, unless `ends_left_pass`."""
        if self._restored is not None:
            return {**self._restored, "generators": self._own_streams().get_state()}
        order = self._order
        is_in_pass = order is not None and order.closed_at is None
        if order and self._resumed and not is_in_pass and self._was_only_a_look(order):
            return dict(self._resumed)
        ends_left_pass |= self._epochs.has_left_its_pass(is_in_pass)
        ends_left_pass |= order is not None and 0 < self._steps_at_start == order.closed_at
        is_left = order is not None and not is_in_pass and ends_left_pass
        return {
            "epoch": self._epoch,
            "passes": self._passes + is_left,
            "generators": self._own_streams().get_state(),
            "order": None if order is None or is_left else order.state_dict(),
            "carried": self._carried.state_dict(order is not None and not is_left),
            "epochs": self._epochs.place(is_in_pass),
            "is_ahead": self._is_ahead,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what remained of the saved one, which may be nothing."""
        if not _FIRST_KEYS <= set(state) <= _FIRST_KEYS | _LATER_KEYS:
            raise ValueError(
                f"This is not a distributed loader's state: it has the keys {sorted(state)}, "
                f"not {sorted(_FIRST_KEYS)}."
            )
        steps.start()
        self._epoch, self._passes = state["epoch"], state["passes"]
        self._order = self._resumed = self._generators = None
        self._restored = state
        self._epochs.go_to(state.get("epochs"), self._epoch)
        self._carried.root = self._carrier()
        if self._passes or state["order"]:
            self._carried.load_state_dict(state.get("carried", {}), state["order"] is not None)
        self._own_streams().set_state(state["generators"])

    def sizes_behind_position(self) -> dict[str, int | None]:
        """What must be the same, if a place in an epoch is to mean the same."""
        return {
            "number of rows": length_of(getattr(self._plain, "dataset", None)),
            "batch size": getattr(self._plain, "batch_size", None),
        }

    @abstractmethod
    def _items(self) -> Iterator[Any]:
        """Begin a pass, and draw at random all that `iter(plain)` would."""

    def _new_order(self, begin: Callable[[], Iterator[Any]], saved: Any) -> Order:
        return Order(begin, self._streams(), saved)

    def _batches(self, order: Order) -> Iterator[Any]:
        """The batches that the items stand for."""
        return _Taken(order)

    def _streams(self) -> Streams:
        plain = self._plain
        is_loader = isinstance(plain, DataLoader)
        return streams_of({n: getattr(plain, n) for n in _PARTS} if is_loader else plain)

    def _own_streams(self) -> Streams:
        if self._generators is None:
            self._generators = self._streams().without_global()
        return self._generators

    @property
    def _has_torchs_sampler(self) -> bool:
        plain = self._plain
        is_batched_so = self._has_sampler and type(plain.batch_sampler) is data.BatchSampler
        return is_batched_so and type(plain.batch_sampler.sampler) in _TORCHS_SAMPLERS

    def _carrier(self) -> Any:
        return None if self._has_torchs_sampler else self._plain

    def _begin_pass(self) -> tuple[Order, Iterator[Any]]:
        watchers.on_pass(self)
        if self._order is not None:  # The last pass was left before its end.
            if self._resumed and self._was_only_a_look(self._order):
                self.load_state_dict(self._resumed)
            else:
                self._end_pass(is_complete=False)
        restored, self._restored = self._restored, None
        saved = restored and self._take_up(restored)
        self._resumed, self._steps_at_start = saved and restored, steps.count
        self._epochs.note_pass()
        self._carried.root, self._generators = self._carrier(), None
        begin = partial(self._carried.follow, self._items, saved is not None, is_checked=True)
        self._order = order = self._new_order(begin, saved)
        if not order.is_as_saved:
            refuse("lost_state", OTHER_ORDER, CheckpointError)
        return order, self._batches(order)

    def _was_only_a_look(self, order: Order) -> bool:
        """As `next(iter(loader))` is, after which a resumed pass is still to come."""
        if self._resumed is None or self._steps_at_start != steps.count:
            return False
        taken = order.taken - self._resumed["order"]["taken"]
        return taken == 1 or (taken == 0 and order.taken != length_of(self._plain))

    def _take_up(self, restored: Mapping[str, Any]) -> Any:
        """The record of the pass to go on with, if there is one."""
        saved = restored["order"]
        if saved is not None and restored.get("is_ahead"):
            refuse("lost_state", _TAKEN_AHEAD, CheckpointError)
        if self._item_state and (saved or self._passes):
            self._item_state.require_restored(self._plain, is_mid_pass=saved is not None)
        if saved is None and self._passes:
            self._require_repeatable()
        if saved is not None and watchers.on_resuming(
            self, saved["taken"] == length_of(self._plain)
        ):
            begin = partial(self._carried.follow, self._items, True, is_checked=True)
            next(self._new_order(begin, saved), None)  # A sampler may draw as it runs out.
            self._end_pass(is_complete=True)
            return None
        return saved

    def _require_repeatable(self) -> None:
        plain, streams = self._plain, self._streams()

        def begin() -> Iterator[Any]:
            streams.set_state(start)
            return (
                iter(plain.batch_sampler or plain.sampler) if self._has_sampler else self._items()
            )

        with streams.set_aside() as start:
            self._carried.require_repeatable(begin)

    def _end_pass(self, is_complete: bool) -> None:
        self._epoch += is_complete
        self._passes += 1
        self._order = self._resumed = None


class Pass:
    """The loop's iterator, which keeps its loader's position up to date."""

    def __init__(self, loader: ResumableLoader) -> None:
        self._loader = loader
        self._plain = loader._plain  # The loader may hold it only weakly.
        self._has_ended = False
        self._begin()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._plain)

    @timed("data", "a batch")
    def __next__(self) -> Any:
        loader = self._loader
        if self._has_ended:
            raise StopIteration
        if loader._restored is not None:  # A state was loaded meanwhile, so go on from that.
            self._begin()
        # Another pass, as for an evaluation, may have come and gone since the last batch.
        loader._order, loader._epoch, loader._passes = self._order, *self._place
        try:
            batch = next(self._batches)
        except StopIteration:
            self._has_ended = True
            loader._end_pass(is_complete=True)
            raise
        loader._fetched += 1
        loader._is_ahead = threading.get_ident() != loader._thread
        return batch

    def __del__(self) -> None:
        """`zip` and `islice` may take the last batch without asking for another."""
        loader, order = self._loader, getattr(self, "_order", None)
        if order is not None:
            order.close(steps.count)
            is_at_end = order.taken == length_of(self._plain) and not loader._was_only_a_look(order)
            if is_at_end and loader._order is order:
                loader._end_pass(is_complete=True)

    def _begin(self) -> None:
        self._order, self._batches = self._loader._begin_pass()
        self._place = self._loader._epoch, self._loader._passes


class _Taken(Iterator[Any]):
    """Items that are batches already."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def __next__(self) -> Any:
        batch = next(self._order)
        self._order.mark_taken()
        return batch
