"""What a sampler or stream gives in one pass, with enough of a record to resume in the middle."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from shoal.state.streams import State, Streams
from shoal.tensors.digests import digest

# Most samplers draw only for their first batch. Of one that goes on drawing, the latest draws are
# kept as well: those for batches that were fetched ahead, and those that these may depend on.
_MOST_DRAWS = 128


class Order:
    """An iterator that draws from the random streams just when the plain loader would.

    The loop draws from the same streams in between, so their state at the start of the pass does
    not settle the order. Their state before each item that used them does.

    Args:
        begin: Starts the pass, and returns its items: lists of indices, or whole batches.
        saved: The `state_dict` of a pass to go on from. Replaying it leaves the streams alone.
        mark: A digest of an item, by which a resumed pass is checked; or 0.
        is_settled: Whether the first item settles the order, so that later ones need no record.
    """

    def __init__(
        self,
        begin: Callable[[], Iterator[Any]],
        streams: Streams,
        saved: dict[str, Any] | None,
        mark: Callable[[Any], int] = digest,
        is_settled: bool = False,
    ) -> None:
        self._streams, self._mark, self._is_settled = streams, mark, is_settled
        self._replayed: deque[Any] = deque()
        self._waiting: deque[int] = deque()  # Digests of items that the loop has yet to take.
        self.is_as_saved = True
        self.closed_at: int | None = None
        if saved is None:
            self.start = streams.get_state()
            self.taken, self.last_digest, self._drawn = 0, 0, 0
            self._draws: dict[int, State] = {}
            self._items = begin()
        else:
            self.start = saved["start"]
            self.taken, self.last_digest = saved["taken"], saved["last_digest"]
            self._drawn, self._draws = saved["drawn"], dict(saved["draws"])
            with streams.set_aside():
                self._replay(begin)

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "draws": dict(self._draws),
            "drawn": self._drawn,
            "taken": self.taken,
            "last_digest": self.last_digest,
        }

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = self._replayed.popleft() if self._replayed else self._draw()
        self._waiting.append(self._mark(item))
        return item

    def mark_taken(self) -> None:
        """The loop has had the oldest item. With workers, later ones have been drawn already."""
        self.taken, self.last_digest = self.taken + 1, self._waiting.popleft()

    def close(self, step: int) -> None:
        """Let go of the sampler or stream, which may have workers or files. The record stays."""
        self._items, self.closed_at = iter(()), step

    def _draw(self) -> Any:
        is_recorded = not (self._is_settled and self._drawn)
        before = self._streams.get_state() if is_recorded else {}
        item = next(self._items, _END)
        after = self._streams.get_state() if is_recorded else {}
        if used := {name: state for name, state in before.items() if state != after[name]}:
            self._draws[self._drawn] = used
            if len(self._draws) > _MOST_DRAWS:
                del self._draws[list(self._draws)[1]]
        self._drawn += 1
        if item is _END:
            raise StopIteration
        return item

    def _replay(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._streams.set_state(self.start)
        self._items = begin()
        for number in range(self._drawn):
            self._streams.set_state(self._draws.get(number, {}))
            item = next(self._items, _END)
            if number == self.taken - 1:
                self.is_as_saved = item is not _END and self.last_digest in (0, self._mark(item))
            elif number >= self.taken and item is not _END:
                self._replayed.append(item)


_END = object()
