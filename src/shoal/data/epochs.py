"""Calling `set_epoch` for a user who does not, and never for one who does.

An object's state cannot show who set it: the user may give the very number that it had, and
`set_epoch` may keep it anywhere. So the method is wrapped, to note its calls. That is done on the
class, which leaves each instance as it was for copying, pickling and saving.
"""

import functools
import inspect
import weakref
from contextlib import suppress
from typing import Any

from shoal.data.plain import chain

# The latest epoch that Shoal gave each object, or None once the user has given one. It goes by
# `id`, since a dataset need not be hashable.
_announced: dict[int, int | None] = {}


def watch_epochs(data: Any) -> None:
    """From now on, note calls of `set_epoch` in a loader, its datasets and its samplers."""
    for part in (part for family in _families(data) for part in family):
        if id(part) not in _announced:
            with suppress(TypeError):  # It has slots, or its class is written in C.
                weakref.finalize(part, _announced.pop, id(part), None)
                _announced[id(part)] = 0
                _wrap_set_epoch(type(part))


def announce_epoch(data: Any, epoch: int) -> None:
    """Call `set_epoch` wherever there is one in `data`, unless the user has taken that over."""
    watch_epochs(data)
    # One wrapper may pass the call on to the next, so they are the user's or ours together.
    ours = [f for f in _families(data) if not any(_is_users(part, epoch) for part in f)]
    parts = {id(part): part for family in ours for part in family}
    for part in parts.values():
        part.set_epoch(epoch)
    _announced.update(dict.fromkeys(parts.keys() & _announced.keys(), epoch))


def _families(data: Any) -> list[list[Any]]:
    """What has a `set_epoch`, among the nested samplers and among the nested datasets."""
    samplers = chain(data, "batch_sampler", "sampler")
    datasets = [part for holder in samplers for part in chain(holder, "dataset")[1:]]
    return [
        [part for part in family if callable(getattr(part, "set_epoch", None))]
        for family in (samplers, datasets)
    ]


def _is_users(part: Any, epoch: int) -> bool:
    announced = _announced.get(id(part), 0)
    # No call was noted if it came before the loader was distributed, or if `epoch` was assigned.
    private = getattr(part, "_epoch", 0)
    found = getattr(part, "epoch", max(private, 0) if isinstance(private, int) else 0)
    return announced is None or found not in (0, epoch - 1, epoch, announced)


def _wrap_set_epoch(kind: Any) -> None:
    original = inspect.getattr_static(kind, "set_epoch", None)
    if inspect.isfunction(original) and not hasattr(original, "notes_calls"):

        @functools.wraps(original)
        def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
            if id(self) in _announced:
                _announced[id(self)] = None
            return original(self, *args, **kwargs)

        vars(set_epoch)["notes_calls"] = True
        kind.set_epoch = set_epoch
