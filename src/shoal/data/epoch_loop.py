"""The count behind `for epoch in loader.epochs(n)`."""

from collections.abc import Iterator, Sequence
from typing import final

from shoal.base.arguments import require_whole_number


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
