"""Telling which integers among a module's arguments are *counts*, as a position in a text is."""

from collections.abc import Hashable, Sequence
from typing import Any, final


@final
class Counts:
    """An integer is a setting, whose value a plan rests on, until it has been seen to change.

    From then on a trial follows what the code does with it, and the plan holds for every value that
    leads to the same decisions. See `trial/lengths.py`.
    """

    def __init__(self) -> None:
        self._settings: dict[tuple[int, int], int | None] = {}  # By place. None for a count.
        self._are_followed = True

    def outline(self, leaves: Sequence[Any]) -> Hashable:
        """Note the integers of this call. Returns what a plan rests on in them."""
        found: list[Hashable] = []
        for index, leaf in enumerate(leaves):
            if type(leaf) is int:
                place = len(leaves), index
                if self._settings.setdefault(place, leaf) == leaf or not self._are_followed:
                    found.append(leaf)
                else:  # Torch skips some operations for 0 and 1, so a trial would not see them.
                    self._settings[place] = None
                    found.append(("count", min(leaf, 2)))
        return (*found,)

    def among(self, leaves: Sequence[Any]) -> list[int]:
        """The positions of the counts."""
        places = [(len(leaves), index) for index, leaf in enumerate(leaves) if type(leaf) is int]
        return [
            place[1] for place in places if self._are_followed and self._settings[place] is None
        ]

    def give_up(self, leaves: Sequence[Any]) -> bool:
        """Take all for settings from now on, if this call has counts. Returns whether it has."""
        has_counts = bool(self.among(leaves))
        self._are_followed &= not has_counts
        return has_counts
