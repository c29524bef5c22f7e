"""Whether a loader's work is divided. Every replica comes to the same answer."""

import threading
from typing import Any, final

from shoal.base.errors import warn_on_chief
from shoal.base.refusals import refuse
from shoal.data.copies import Changes
from shoal.data.items import examine
from shoal.data.plain import is_map_style, is_stock, sizes_of
from shoal.data.probe import Habits
from shoal.data.source import compare_loaders
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole.context import Context
from shoal.whole.loading.reader import loads_rows_together

FETCHING = named(
    "fetching a batch from a distributed loader (to do so on one replica, use "
    "`with strategy.alone():`)"
)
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
class DividedLoading:
    def __init__(self, plain: Any, context: Context) -> None:
        self.context = context
        self.is_indexed = is_stock(plain) and is_map_style(plain)
        self.is_on = context.communicator.size > 1
        self.habits = Habits()  # The dataset's.
        self._plain = plain
        self._group = context.communicator.group
        self._has_warned = not self.is_on
        self._thread = threading.current_thread()
        self._changes: Changes | None = None  # To the dataset, since it was examined.
        self._decide()

    @property
    def is_in_another_thread(self) -> bool:
        """Whether the loop may be using the group and the global random streams right now."""
        return threading.current_thread() is not self._thread

    def give_up(self, reason: str) -> None:
        self.is_on = False
        self.warn(reason)

    def warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"Every replica loads all of this loader's rows, as {reason}."
            warn_on_chief(message, self.context.communicator.rank)

    def review(self) -> None:
        """Decide again if the dataset has another size, or has changed and may now keep state."""
        if self.is_in_another_thread:
            return
        is_stale = self._sizes != sizes_of(self._plain)
        if self.is_on and self._changes is not None and self.context.scope != "alone":
            is_stale = any(all_gather_json(self._group, FETCHING, self._changes.take() or is_stale))
        if is_stale:
            self._decide()

    def _decide(self) -> None:
        self._sizes = sizes_of(self._plain)
        compare_loaders(self._group, named("distribute(loader)"), self._sizes, seed=None)
        if not self.is_indexed or self._plain.batch_sampler is None:
            self.give_up(_STREAM)
        elif loads_rows_together(self._plain.dataset):
            self.give_up(_TOGETHER)
        elif self.is_on:
            self._examine()

    def _examine(self) -> None:
        found = examine(self._plain, self._group)
        self.habits, state = found.habits, found.habits.state
        if found.difference:
            # If they really do, the model will be given different batches, and say so.
            self.give_up(_DIFFERENT_ROWS.format(found.difference))
        elif not found.is_read:
            self.give_up(_UNREAD)
        elif state and found.is_repeatable:
            self.give_up(_KEEPS_STATE.format(state))
        elif state:
            refuse("different_items", _STATE_DIVIDED.format(state))
        self._changes = Changes(self._plain.dataset) if self.is_on and not state else None
