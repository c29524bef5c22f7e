"""The plain loader's batches in the plain loader's order, which a resume finds by replaying it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import starmap
from typing import Any, ClassVar, final

from torch.utils.data import DataLoader

from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.cluster.loader_workers import outlast_signals
from shoal.data.carried import Carried, require_same_order
from shoal.data.loader import Loader, Restored
from shoal.data.plain import is_map_style, outer_sampler
from shoal.data.position import Cursor, OrderRecord, Position
from shoal.state.optimizers import steps
from shoal.state.streams import Streams
from shoal.tensors.digests import digest

# Most samplers draw only for their first batch. Of one that goes on drawing, the latest draws are
# kept as well: those for batches that were fetched ahead, and those that these may depend on.
_MOST_DRAWS = 128
_PARTS = ("generator", "sampler", "batch_sampler", "collate_fn", "dataset")
_END = object()
_TAKEN_AHEAD = (
    "This loader cannot resume in mid-epoch: another thread took its batches, so it is not known "
    "which of them were trained on. Give the loader `num_workers` in place of the thread."
)


@final
class Order(Iterator[tuple[Any, int]]):
    """A pass's items, each with its mark. It draws at random just when the plain loader would.

    The loop draws from the same streams in between, so their state at the start of the pass does
    not settle the order. Their state before each item that used them does, and the cursor is given
    that record. If it has one already, the pass is replayed, which leaves the streams alone.

    Args:
        begin: Starts the pass, and returns its items: lists of indices, or whole batches.
        mark: A digest of an item, by which a resumed pass is checked. It is None if the first item
            settles the order, so that later ones need no record.
    """

    def __init__(
        self,
        begin: Callable[[], Iterator[Any]],
        streams: Streams,
        cursor: Cursor,
        mark: Callable[[Any], int] | None,
    ) -> None:
        self._streams, self._mark, self._is_settled = streams, mark or (lambda _: 0), mark is None
        self._replayed: deque[Any] = deque()
        self.draws = cursor.start.draws or OrderRecord(streams.get_state(), {}, 0)
        cursor.position = cursor.start._replace(draws=self.draws)
        self._items = self._replay(begin, cursor.start) if cursor.start.draws else begin()

    def __next__(self) -> tuple[Any, int]:
        item = self._replayed.popleft() if self._replayed else self._draw()
        return item, self._mark(item)

    def _draw(self) -> Any:
        draws = self.draws
        before = {} if self._is_settled and draws.count else self._streams.get_state()
        item = next(self._items, _END)
        after = before and self._streams.get_state()
        if used := {name: state for name, state in before.items() if state != after[name]}:
            draws.before[draws.count] = used
            if len(draws.before) > _MOST_DRAWS:
                del draws.before[list(draws.before)[1]]
        draws.count += 1
        if item is _END:
            raise StopIteration
        return item

    def _replay(self, begin: Callable[[], Iterator[Any]], saved: Position) -> Iterator[Any]:
        with self._streams.set_aside():
            self._streams.set_state(self.draws.start)
            items = begin()
            for number in range(self.draws.count):
                self._streams.set_state(self.draws.before.get(number, {}))
                item = next(items, _END)
                if number == saved.batches - 1:
                    require_same_order(item is not _END and saved.mark in (0, self._mark(item)))
                elif number >= saved.batches and item is not _END:
                    self._replayed.append(item)
        return items


class ReplayingLoader(Loader):
    """By default its items are whole batches, so a resume loads the pass again up to there."""

    _FIRST_KEYS: ClassVar = {"epoch", "passes", "generators", "order"}
    _LATER_KEYS: ClassVar = {"carried", "epochs", "is_ahead"}

    def __init__(self, plain: Callable[[], Any]) -> None:
        super().__init__(plain, Position(), Carried(plain, only_sampler=is_map_style(plain())))
        self._generators: Streams | None = None  # As last found, which takes a while.

    def _items(self, start: Position) -> Iterator[Any]:
        """Begin a pass, and draw at random all that `iter(plain)` would."""
        outlast_signals(self._plain)
        batches: Iterator[Any] = iter(self._plain)
        return batches

    def _order(self, cursor: Cursor, mark: Callable[[Any], int] | None = digest) -> Order:
        self._generators = None
        items, is_mid_pass = partial(self._items, cursor.start), cursor.start.is_mid_pass
        begin = partial(self._carried.follow, items, is_mid_pass, is_checked=True)
        return Order(begin, self._streams(), cursor, mark)

    def _read(self, cursor: Cursor) -> Iterator[Any]:
        def take(batch: Any, mark: int) -> Any:
            cursor.position = cursor.position.next_batch(mark)
            return batch

        return starmap(take, self._order(cursor))

    def _streams(self) -> Streams:
        plain = self._plain
        is_loader = isinstance(plain, DataLoader)
        return Streams.of({name: getattr(plain, name) for name in _PARTS} if is_loader else plain)

    def _own_streams(self) -> Streams:
        self._generators = self._generators or self._streams().without_global()
        return self._generators

    def _store(self, position: Position) -> dict[str, Any]:
        order = None
        if draws := position.draws:
            order = {"start": draws.start, "draws": dict(draws.before), "drawn": draws.count}
            order |= {"taken": position.batches, "last_digest": position.mark}
        return {
            "epoch": position.epoch,
            "passes": position.passes,
            "generators": self._own_streams().get_state(),
            "order": order,
            "is_ahead": self._taker != self._thread,
        }

    def _load(self, state: Mapping[str, Any]) -> Position:
        steps.start()
        self._generators, self._taker = None, 0 if state.get("is_ahead") else self._thread
        self._own_streams().set_state(state["generators"])
        position = Position(epoch=state["epoch"], cut_short=state["passes"] - state["epoch"])
        if (order := state["order"]) is None:
            return position
        draws = OrderRecord(order["start"], dict(order["draws"]), order["drawn"])
        return position._replace(batches=order["taken"], mark=order["last_digest"], draws=draws)

    def _updates(self) -> int:
        return steps.count

    def _is_look(self, cursor: Cursor, restored: Restored) -> bool:
        start, taken = cursor.start, cursor.position.batches - cursor.start.batches
        is_brief = taken == 1 or (taken == 0 and start.batches != self._length())
        return start.is_mid_pass and is_brief and cursor.updates == steps.count

    def _after_leaving(self, cursor: Cursor) -> Position:
        is_untrained = 0 < cursor.updates == steps.count  # At 0, nobody may be counting steps.
        return cursor.position.next_attempt() if is_untrained else cursor.position

    def _require_resumable(self, start: Position) -> None:
        def begin() -> Iterator[Any]:
            streams.set_state(before)
            return iter(outer_sampler(plain)) if is_map_style(plain) else self._items(start)

        if start.is_mid_pass and self._taker != self._thread:
            refuse("lost_state", _TAKEN_AHEAD, CheckpointError)
        super()._require_resumable(start)
        if not start.is_mid_pass:  # Then no mark will show whether the order is right.
            plain, streams = self._plain, self._streams()
            with streams.set_aside() as before:
                self._carried.require_repeatable(begin)
