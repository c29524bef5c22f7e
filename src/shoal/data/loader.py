"""The engine of every loader: passes that begin, end or are left, and a position that resumes."""

import gc
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from traceback import walk_stack
from types import GeneratorType
from typing import Any, ClassVar, Protocol, Self, final
from weakref import WeakSet, ref

from shoal.base.timeline import timed
from shoal.data.carried import Carried
from shoal.data.items import ItemState
from shoal.data.plain import length_of, sizes_of
from shoal.data.position import Cursor, EpochLoop, Position


class LoaderWatcher(Protocol):
    """A checkpointer, which hears of loaders so that one which nobody named is saved too."""

    def is_listening(self) -> bool:
        """Whether the running code is its script, and not a thread or a forked child."""

    def meet(self, loader: "Loader", is_new: bool) -> None:
        """The loader is new, or a pass is about to begin. A state that is loaded now applies."""

    def on_resuming(self, loader: "Loader", is_spent: bool) -> bool:
        """A restored pass is taken up. If it has no batch left, this may say to begin the next."""

    def is_looping(self, cursor: Cursor, is_in_use: bool) -> bool:
        """Whether the script is in that pass's `for` loop; or, if it `is_in_use`, in training's."""


watchers = WeakSet[LoaderWatcher]()
_restored_in_mid_pass = WeakSet["Loader"]()


def listening() -> list[LoaderWatcher]:
    return [each for each in watchers if each.is_listening()]


@dataclass
class Restored:
    """A state that was loaded, while the loop may only have looked at what it leads to."""

    state: dict[str, Any]
    updates: int  # How much the loop had trained by then, or by the latest look.
    looks: int = 0
    ended: "EndedLoop | None" = None  # If one ended before this was taken up.


@final
class EndedLoop:
    """A batch loop that was restored at its last step, and so has ended without a turn.

    It never started a generator such as the one in `zip(loader, forever(other))`. The saved pass
    over `other` goes on in the next epoch only if that generator does.
    """

    def __init__(self) -> None:
        found = (each for each in gc.get_objects() if type(each) is GeneratorType)
        self._waiting = [(ref(g), g.gi_code) for g in found if not g.gi_running and g.gi_frame]

    def is_caller_made_anew(self) -> bool:
        lasting = {generator.gi_frame for each, _ in self._waiting if (generator := each())}
        dropped = {code for each, code in self._waiting if each() is None}
        frames = [frame for frame, _ in walk_stack(sys._getframe())]
        outermost_first = (f for f in reversed(frames) if f in lasting or f.f_code in dropped)
        return next((frame not in lasting for frame in outermost_first), False)


class Loader(ABC):
    """It keeps the position in a plain loader, and has that loader's public attributes.

    A subclass says how batches are delivered, and in which form a position is stored.
    """

    _FIRST_KEYS: ClassVar[set[str]]  # Of a state. Every release has saved these.
    _LATER_KEYS: ClassVar[set[str]]

    def __init__(self, plain: Callable[[], Any], position: Position, carried: Carried) -> None:
        self._get_plain = plain  # It may be a weak reference.
        self._carried = carried
        self._item_state = ItemState(plain()) if carried.only_sampler else None
        self._epochs = EpochLoop()
        self._open: Cursor | None = None  # The latest pass, until it ends or is left.
        self._left_at = position  # If there is none.
        self._outer: Cursor | None = None  # One still held, in which others have come and gone.
        self._restored: Restored | None = None
        self._is_due = False  # Whether a state was loaded that no pass has taken up.
        self._fetched = 0  # Batches, in this process.
        self._thread = self._taker = threading.get_ident()  # The loop's, and the last to fetch.

    @property
    def epoch(self) -> int:
        """The number of passes that reached their end."""
        awaited = self._awaited()
        return int(awaited.state["epoch"]) if awaited else self._position().epoch

    def epochs(self, count: int) -> Iterator[int]:
        """`range(count)`, for the loop around the batch loop. It goes on from a restored epoch."""
        self._announce()  # A checkpointer that has not met it yet may have its position.
        return self._epochs.run(count)

    def state_dict(self) -> dict[str, Any]:
        """How far iteration has got, and what the sampler carries between passes."""
        return self._state(ends_left_pass=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what remained of the saved one, which may be nothing."""
        if not self._FIRST_KEYS <= set(state) <= self._FIRST_KEYS | self._LATER_KEYS:
            raise ValueError(
                f"This is not a distributed loader's state: it has the keys {sorted(state)}, "
                f"not {sorted(self._FIRST_KEYS)}."
            )
        self._epochs.go_to(state.get("epochs"), state["epoch"])
        self._go_to(state := {"carried": {}, **state})
        self._restored = Restored(state, self._updates())
        if self._left_at.is_mid_pass:
            _restored_in_mid_pass.add(self)

    def sizes_behind_position(self) -> dict[str, int | None]:
        """What must be the same, if a place in an epoch is to mean the same."""
        return sizes_of(self._plain)

    def __iter__(self) -> Iterator[Any]:
        return PassIterator(self)

    def __len__(self) -> int:
        if (length := self._length()) is None:
            raise TypeError("This loader has no length, because its data has none.")
        return length

    def __bool__(self) -> bool:
        return self._length() != 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_" or hasattr(type(self), name) or not hasattr(self._plain, "__dict__"):
            super().__setattr__(name, value)
        else:
            setattr(self._plain, name, value)

    # ---- For a subclass to supply ----

    @abstractmethod
    def _read(self, cursor: Cursor) -> Iterator[Any]:
        """The batches of a pass. Move the cursor on as each is handed out."""

    @abstractmethod
    def _store(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def _load(self, state: Mapping[str, Any]) -> Position:
        """The inverse of `_store`."""

    @abstractmethod
    def _updates(self) -> int:
        """A count that goes up as the loop trains."""

    @abstractmethod
    def _is_look(self, cursor: Cursor, restored: Restored) -> bool:
        """Whether a resumed pass that is left was only a look, as `next(iter(loader))` is."""

    @abstractmethod
    def _after_leaving(self, cursor: Cursor) -> Position:
        """Where a pass that is left early leaves the loader.

        After training that is where it stopped, since the job may be about to save and exit.
        """

    def _is_look_used(self, restored: Restored) -> bool:
        """Whether what seemed a look was the way in which the training after it got its batch."""
        return restored.updates != self._updates()

    def _length(self) -> int | None:
        return length_of(self._plain)

    def _require_resumable(self, start: Position) -> None:
        """Raise if something besides `Carried` keeps a restored pass from being as it would be."""
        if self._item_state:
            self._item_state.require_restored(self._plain, start.is_mid_pass)

    # ---- The position ----

    @property
    def _plain(self) -> Any:
        return self._get_plain()

    def _position(self) -> Position:
        return self._open.position if self._open else self._left_at

    def _state(self, ends_left_pass: bool) -> dict[str, Any]:
        """A pass that the loop trained on and then left goes on, unless `ends_left_pass`."""
        if awaited := self._awaited():
            return dict(awaited.state)
        position, is_in_pass = self._position(), self._open is not None or self._is_due
        if outer := self._interrupted():
            position, is_in_pass = outer.position, True
        ends_left_pass |= self._epochs.has_left_its_pass(is_in_pass)
        if position.is_mid_pass and ends_left_pass and not is_in_pass:
            position = position.next_attempt()
        carried = self._carried.state_dict(position.is_mid_pass)
        return self._store(position) | {
            "carried": carried,
            "epochs": self._epochs.place(is_in_pass),
        }

    def _interrupted(self) -> Cursor | None:
        """The pass that the loop is in, if later ones were only for an evaluation or a look."""
        outer = self._outer
        if outer is None or (self._open and self._open.updates != self._updates()):
            return None
        # An iterator that was only peeked at may be held for ever. A step is up to three updates.
        is_in_use = outer.position.batches > 1 or 0 < self._updates() - outer.updates <= 3
        return outer if any(each.is_looping(outer, is_in_use) for each in listening()) else None

    def _go_to(self, state: Mapping[str, Any]) -> None:
        self._outer = None
        self._left_at, self._open, self._is_due = self._load(state), None, True
        if self._left_at.has_begun:  # Before the first batch, there is nothing to carry.
            self._carried.load_state_dict(state["carried"], self._left_at.is_mid_pass)

    def _awaited(self) -> Restored | None:
        """The restored state, if the loop has only looked at it. The next pass goes back there."""
        restored = self._restored
        if restored is None or not restored.looks or self._open or self._is_due:
            return None
        return None if self._is_look_used(restored) else restored

    # ---- Passes ----

    def _announce(self, is_new: bool = False) -> None:
        for watcher in listening():
            watcher.meet(self, is_new)

    @timed("data", "starting a pass")
    def _begin(self) -> tuple[Cursor, Iterator[Any]]:
        self._announce()
        if held := self._open:  # Its iterator is still held somewhere.
            if any(each.is_looping(held, is_in_use=False) for each in listening()):
                self._restored = None  # It is no look, though it may not have been trained on yet.
            self._end(held, has_run_out=False)
            self._outer = self._outer or held
        if awaited := self._awaited():
            self._go_to(awaited.state)
        start = self._position()
        if self._is_due:
            start = self._resume(start)
        else:
            start, self._restored = start.next_attempt() if start.is_mid_pass else start, None
        self._epochs.note_pass()
        lines = {id(frame): line for frame, line in walk_stack(sys._getframe())}
        cursor = Cursor(start, start, self._updates(), lines)
        batches = self._read(cursor)
        self._open, self._is_due = cursor, False
        return cursor, batches

    def _resume(self, start: Position) -> Position:
        if start.has_begun:
            self._require_resumable(start)
        if start.is_mid_pass:
            is_spent = start.batches == self._length()
            answers = [watcher.on_resuming(self, is_spent) for watcher in listening()]
            if any(answers):
                # A sampler may draw as it ends.
                deque(self._read(Cursor(start, start, 0)), maxlen=0)
                start, self._restored = start.next_epoch(), None
            elif self._restored and (loop := self._restored.ended) and loop.is_caller_made_anew():
                start = start.next_epoch() if is_spent else start.next_attempt()
                self._restored = None
        return start

    def _end(self, cursor: Cursor, has_run_out: bool) -> None:
        restored, self._open = self._restored, None
        if restored and not has_run_out and self._is_look(cursor, restored):
            restored.looks, restored.updates = restored.looks + 1, cursor.updates
        else:
            self._restored = None
        if cursor.updates != self._updates():
            self._outer = None
        elif restored and has_run_out and 0 < cursor.start.batches == cursor.position.batches:
            self._end_restored_loop()
        # `zip` and `islice` may take the last batch without asking for another.
        is_complete = has_run_out or cursor.position.batches == self._length()
        self._left_at = cursor.position.next_epoch() if is_complete else self._after_leaving(cursor)

    @staticmethod
    def _end_restored_loop() -> None:
        """A pass that is left with the loop, as the longer one in a `zip` is, was not a look."""
        for other in _restored_in_mid_pass:
            if other._open:
                other._restored = None
            elif other._restored and other._is_due and not other._restored.ended:
                other._restored.ended = EndedLoop()


@final
class PassIterator:
    """The loop's iterator. Dropping it leaves the pass."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._plain = loader._plain  # The loader may hold it only weakly.
        self._cursor: Cursor | None = None
        self._batches: Iterator[Any] = iter(())
        self._cursor, self._batches = loader._begin()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # Even if it has no length.

    @timed("data", "a batch")
    def __next__(self) -> Any:
        loader = self._loader
        if self._cursor is None:
            raise StopIteration
        if loader._is_due:  # A state was loaded meanwhile, so go on from that.
            self._leave()
            self._cursor, self._batches = loader._begin()
        if loader._open is not self._cursor:  # Another pass, as for an evaluation, came between.
            loader._open, loader._outer = self._cursor, None
        try:
            batch = next(self._batches)
        except BaseException as error:
            # Like the plain loader's, a pass goes on after a batch that raised, if it can.
            if isinstance(error, StopIteration) or isinstance(self._batches, Generator):
                self._leave(has_run_out=isinstance(error, StopIteration))
            raise
        loader._fetched, loader._taker = loader._fetched + 1, threading.get_ident()
        return batch

    def close(self) -> None:
        """`yield from` calls this too, so a pass that mimics the plain loader's ignores it."""
        if isinstance(self._batches, Generator):
            self._leave()

    def _leave(self, has_run_out: bool = False) -> None:
        cursor, self._cursor = self._cursor, None
        if isinstance(self._batches, Generator):
            self._batches.close()
        self._batches = iter(())  # Let go of the sampler or stream, and its workers and files.
        if cursor is self._loader._outer:
            self._loader._outer = None
        if cursor is not None and cursor is self._loader._open:
            self._loader._end(cursor, has_run_out)

    __del__ = _leave
