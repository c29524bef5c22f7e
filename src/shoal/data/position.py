"""How far a loop has got in a loader. Checkpoints store this, so its fields keep their meaning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, final

from shoal.base.arguments import require_whole_number
from shoal.state.streams import State, mix


@dataclass
class OrderRecord:
    """What settles the order of a pass that draws from the loop's random streams."""

    start: State  # Of the streams, when it began.
    before: dict[int, State]  # By an item's number, the earlier state of those that it used.
    count: int  # Of the items so far. Workers are given some ahead of the loop.


class Position(NamedTuple):
    """A place in the data, and all that the order there depends on: a `seed`, or else `draws`."""

    seed: int = 0  # It is kept negative, as `~seed`, in an epoch that the user has seeded.
    epoch: int = 0
    attempt: int = 0  # How many passes over this epoch were abandoned.
    batches: int = 0
    samples: int = 0
    cut_short: int = 0  # How many passes, in any epoch, were used and then abandoned.
    mark: int = 0  # A digest of what was read last, which a resume must find again; 0 if unknown.
    was_peeked: bool = False  # Whether the last pass only looked at its first batch.
    draws: OrderRecord | None = None

    @property
    def passes(self) -> int:
        """Those before this one. A loop that always ends in `break` goes through them too."""
        return self.epoch + self.cut_short

    @property
    def is_mid_pass(self) -> bool:
        return self.batches > 0 or self.draws is not None

    @property
    def has_begun(self) -> bool:
        return any(self[1:])

    def next_batch(self, mark: int, rows: int = 0) -> "Position":
        batches, samples = self.batches + 1, self.samples + rows
        return Position(*self[:3], batches, samples, self.cut_short, mark, False, self.draws)

    def next_epoch(self) -> "Position":
        return Position(max(self.seed, ~self.seed), self.epoch + 1, cut_short=self.cut_short)

    def next_attempt(self, after_peek: bool = False) -> "Position":
        """A new order comes from a new seed, so that any stored position keeps its meaning."""
        seed, cut_short = mix(*self[:3]), self.cut_short + (not after_peek)
        return Position(
            seed, self.epoch, self.attempt + 1, cut_short=cut_short, was_peeked=after_peek
        )


@dataclass(eq=False)
class Cursor:
    """One pass: where it began, and where it is."""

    start: Position
    position: Position
    updates: int  # How much the loop had trained when it began.
    lines: dict[int, int] = field(default_factory=dict)  # Of the calls that began it, by frame.


@final
class EpochLoop:
    """One loader's. It counts the loop's turns, since a turn may leave a pass early, or take two.

    A script may have several such loops, one after another, so they are numbered too.
    """

    def __init__(self) -> None:
        self._loops = 0  # That have begun in this process.
        self._loop = self._epoch = 0  # Where the script is, or is to go on from.
        self._is_running = self._is_restored = self._has_begun_a_pass = False

    def run(self, count: int) -> Iterator[int]:
        count = require_whole_number("The number of epochs", count, 0)
        self._loops += 1
        return self._turns(self._loops, count)

    def note_pass(self) -> None:
        if self._is_running:
            self._has_begun_a_pass, self._is_restored = True, False

    def has_left_its_pass(self, is_in_pass: bool) -> bool:
        """Whether a resume begins with the next turn, and so with a new pass."""
        return self._is_running and self._has_begun_a_pass and not is_in_pass

    def place(self, is_in_pass: bool) -> list[int] | None:
        epoch = self._epoch + self.has_left_its_pass(is_in_pass)
        return [self._loop, epoch] if self._loop else None

    def go_to(self, place: Sequence[int] | None, passes: int) -> None:
        """With no `place`, the saved run had no such loop, and had ended so many `passes`."""
        self._loop, self._epoch = place or (0, passes)
        self._is_restored, self._has_begun_a_pass = True, False

    def _turns(self, number: int, count: int) -> Iterator[int]:
        if self._is_restored and number < self._loop:
            return
        if not self._is_restored:
            self._epoch = 0
        self._loop, self._is_running = number, True
        try:
            while self._epoch < count:
                self._is_restored = self._has_begun_a_pass = False
                yield self._epoch
                self._epoch += not self._is_restored  # Otherwise the loop has gone back.
        finally:
            self._is_running = self._is_restored = False
