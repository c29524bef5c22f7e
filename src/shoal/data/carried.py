"""The state that a sampler or stream carries from one pass to the next, so that it can resume.

Whatever reading changes counts. Generators and plain attributes, such as a counter, are saved and
put back. Of a table, such as a list that is shuffled in place, only a digest is saved. If that
differs on a resume, the table may still be a mere cache, so a trial shows whether it matters.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.data.plain import TORCHS_SAMPLERS, chain, outer_sampler, sampler_class
from shoal.state import contents
from shoal.state.streams import State, Streams
from shoal.tensors.digests import digest

_PLAIN = (bool, int, float, str)
_TABLES = (list, tuple, deque, set, dict, np.ndarray, Tensor)
_SAMPLE = 64  # The entries that stand for a table.
_MOST_TRIED = 10_000  # Batches of a pass, in a trial. A stream may never end.
_DIGEST = " (digest)"

_REPAIR = (
    "Make each pass depend only on the global random state, on counters and generators in its "
    "attributes, and on what `set_epoch` is given: shuffle a copy of a list, for one."
)
_DEPENDS_ON_PASSES = (
    "This loader cannot resume: what its sampler or dataset gives depends on the passes before, "
    f"through state that was not restored. {_REPAIR}"
)
_OTHER_ORDER = (
    "This loader cannot resume: it did not repeat the order of the epoch that was saved, so rows "
    f"would be repeated or missed. Build its sampler and dataset as they were. {_REPAIR}"
)


def require_same_order(is_same: bool) -> None:
    if not is_same:
        refuse("lost_state", _OTHER_ORDER, CheckpointError)


@final
class Carried:
    """That of `root()`: a loader, or what stands for one. `only_sampler` leaves its dataset out."""

    def __init__(self, root: Callable[[], Any], only_sampler: bool = False) -> None:
        self.only_sampler = only_sampler
        self._root = root
        self._names: set[str] = set()  # Of what reading has changed.
        self._at_start: State = {}  # Of the latest pass.
        self._at_end: State = {}
        self._saved: State | None = None  # Until a pass takes it up.

    def state_dict(self, is_mid_pass: bool) -> State:
        """What the pass began with, since a resume reads it again; or else what the next will."""
        state = self._at_start if is_mid_pass else self._at_end
        return self._saved or {name: state[name] for name in state if name in self._names}

    def load_state_dict(self, state: State, is_mid_pass: bool) -> None:
        self._saved, self._names = state, set(state)
        self._at_start = self._at_end = state
        if not is_mid_pass:  # Now, since the script may go on to set something for the next pass.
            self._put_back(state)

    def follow(
        self, begin: Callable[[], Iterator[Any]], is_mid_pass: bool, is_checked: bool
    ) -> Iterator[Any]:
        """The items of the pass that `begin` seeds and starts.

        It `is_checked` if the caller can tell from the items whether a resumed pass is as it was.
        """
        saved = self._saved
        if saved is not None and is_mid_pass:
            self._put_back(saved)
        if not is_checked:
            self.require_repeatable(begin)
        self._saved, self._at_start = None, self._look()
        return self._watch(begin(), self._at_start) if self._holders() else begin()

    def require_repeatable(self, begin: Callable[[], Iterator[Any]]) -> None:
        """After a restore, raise if passes seem to depend on state that was not saved."""
        if self._saved is not None and self._is_in_doubt(self._saved):
            self._try(begin)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        start = self._look()
        try:
            yield
        finally:
            self._put_back(start)

    def _watch(self, items: Iterator[Any], start: State) -> Iterator[Any]:
        by_the_loop = set[str]()
        first = list(itertools.islice(items, 1))
        self._at_end = after_first = self._look()
        self._names |= _changed(start, after_first)
        try:
            yield from first
            # The loop may change something too, such as a temperature. That is the script's own.
            by_the_loop = _changed(after_first, self._look())
            yield from items
        finally:
            self._at_start, self._at_end = start, self._look()
            self._names = (self._names | _changed(after_first, self._at_end)) - by_the_loop

    def _is_in_doubt(self, saved: State) -> bool:
        """A sampler is cheap to try, so it is also searched for state that no attribute shows."""
        now = self._look()
        if any(now.get(name) != saved[name] for name in saved if name.endswith(_DIGEST)):
            return True
        holders = self._holders()
        is_unsaved = not any(hasattr(each, "load_state_dict") for each in holders)
        return self.only_sampler and bool(holders) and is_unsaved

    def _try(self, begin: Callable[[], Iterator[Any]]) -> None:
        """Raise unless two passes begin alike, given the same seeds and all that can be saved."""
        with self.set_aside():
            digests = [*map(digest, itertools.islice(begin(), _MOST_TRIED))]
        with self.set_aside():
            again = [*map(digest, itertools.islice(begin(), min(len(digests), _SAMPLE)))]
        if again != digests[:_SAMPLE]:
            refuse("lost_state", _DEPENDS_ON_PASSES, CheckpointError)

    def _holders(self) -> list[Any]:
        root = self._root()
        if not self.only_sampler:
            is_list = isinstance(root, Sequence)
            return [] if is_list else chain(root, "batch_sampler", "sampler", "dataset")
        carries_nothing = sampler_class(root) in TORCHS_SAMPLERS
        return [] if carries_nothing else chain(outer_sampler(root), "sampler")

    def _places(self) -> tuple[Streams, dict[str, Any]]:
        """The generators; and by their numbers, the holders whose attributes count."""
        holders = self._holders()
        streams = Streams.of(holders[0]).without_global() if holders else Streams({})
        own = {
            str(n): h for n, h in enumerate(holders) if not isinstance(h, (DataLoader, *_TABLES))
        }
        return streams, own

    def _look(self) -> State:
        streams, holders = self._places()
        state = streams.get_state()
        for number, holder in holders.items():
            defaults = {n: v for n, v in vars(type(holder)).items() if not n.startswith("__")}
            for name, value in (defaults | contents.attributes(holder)).items():
                if isinstance(value, _TABLES):
                    state[f"{number}.{name}{_DIGEST}"] = outline(value)
                elif value is None or type(value) in _PLAIN:
                    state[f"{number}.{name}"] = value
        return state

    def _put_back(self, state: State) -> None:
        (streams, holders), now = self._places(), self._look()
        streams.set_state(state)
        for key, value in state.items():
            number, _, name = key.partition(".")
            if number in holders and not name.endswith(_DIGEST) and now.get(key) != value:
                setattr(holders[number], name, value)


def _changed(before: State, after: State) -> set[str]:
    return {name for name in after if name not in before or before[name] != after[name]}


def outline(table: Any, depth: int = 2) -> Any:
    """A digest of its length and its first entries, which costs the same for any size."""
    if isinstance(table, (Tensor, np.ndarray)):
        if isinstance(table, Tensor) and (table.layout != torch.strided or table.is_nested):
            return None
        return digest(table[(slice(_SAMPLE), *[slice(2)] * table.ndim)[: table.ndim]])
    if not isinstance(table, _TABLES):
        return table if type(table) in _PLAIN else None
    entries = table.values() if isinstance(table, dict) else () if type(table) is set else table
    first = itertools.islice(entries, _SAMPLE if depth else 0)
    return digest([len(table), *(outline(entry, depth - 1) for entry in first)])
