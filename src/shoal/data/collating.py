"""Collating one replica's share, and counting the rows that come out.

A `collate_fn` may drop samples or add rows, and may put the rows on any axis. Shapes alone cannot
tell a batch that lost a row from one that is time-first or packed. So where they leave a doubt,
the function is tried on one sample and on the same sample twice: the axes that double hold rows.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, final

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from shoal.base.nests import children, map_leaves, rebuild
from shoal.data.copies import Copy
from shoal.data.splitting import ARRAYS, column_lengths, fields_of, share_of, without_rows
from shoal.state.streams import seed_all
from shoal.state.tripwire import Tripped

_MOST_LESSONS = 4  # Shares whose samples are tried, in a pass, before what is known has to do.
_SAMPLES_TRIED = 4  # Of each such share.

_Axis = tuple[tuple[Any, ...], int]  # A field of the batch, and one of its dimensions.
_Load = Callable[[slice], Any]  # Gives the samples for some rows of the whole batch.


class Count(NamedTuple):
    """What a share holds once it is collated."""

    rows: int | None  # None if the batch does not show them.
    samples: int  # That went into it, and were not None.


class _Trial(NamedTuple):
    """What was made of a sample that the function keeps."""

    sample: Any
    once: Any
    twice: Any


@final
class Collator:
    def __init__(self, collate: Callable[[Any], Any], replicas: int) -> None:
        self._collate = collate
        self._replicas = replicas  # An only replica's weight is 1, whatever its rows.
        self.may_change_rows = replicas > 1 and collate is not default_collate
        self._lessons = 0
        self._growing: set[_Axis] = set()
        # Axes with one entry a sample, and how many they have besides: offsets have one more.
        self._by_sample: dict[_Axis, int] | None = None

    def collate_share(self, load: _Load, replica: int, rows: int) -> tuple[Any, Count]:
        """Collate a share of a batch of `rows`. With no rows, it still has a batch's form.

        If the function keeps no row of the whole batch, its own result or error stands.
        """
        share = share_of(rows, self._replicas, replica)
        size = share.stop - share.start
        if size == 0:
            kept = self._find_kept(load, range(rows))
            empty = without_rows(kept.once, kept.twice) if kept else self._collate(load(slice(1)))
            return empty, Count(0, 0)

        loaded = load(share)
        is_list = isinstance(loaded, list)  # `__getitems__` may give a batch that is ready.
        given = len(loaded) if is_list and self._replicas > 1 else size
        if not self.may_change_rows:
            return self._collate(loaded), Count(given, size)
        samples = [*map(_spare, loaded)] if is_list and len(loaded) == size else []
        others = itertools.chain(range(share.stop, rows), range(share.start))
        try:
            batch = self._collate(loaded)
        except Exception:
            kept = self._find_kept(load, others) if samples else None
            if kept is None or not self._drops_all(samples, kept):
                raise
            return without_rows(kept.once, kept.twice), Count(0, 0)
        if not self._lessons and samples and _has_a_row_each(batch, samples):
            return batch, Count(size, size)
        if _is_nothing(batch) and not _lists_objects(batch, size):
            kept = self._find_kept(load, others)
            return without_rows(kept.once, kept.twice) if kept else batch, Count(0, 0)
        if given != size and set(column_lengths(loaded)) == {size}:
            given = size  # It listed fields, not samples.
        present = given - sum(sample is None for sample in samples)
        return batch, Count(self._count(batch, samples), present)

    # ---- Counting ----

    def _count(self, batch: Any, samples: list[Any]) -> int | None:
        if not samples:
            return _common_length(batch)
        sizes = _sizes(batch)
        if len(self._samples_in(sizes)) != 1 and self._lessons < _MOST_LESSONS:
            self._learn(samples)
        if counts := self._samples_in(sizes):
            return min(counts)
        # No field has one entry a sample. If all have one length, a mean can only be over that.
        counts = {sizes[axis] for axis in self._growing if axis in sizes}
        return _only(counts) if counts else _common_length(batch)

    def _samples_in(self, sizes: dict[_Axis, int]) -> set[int]:
        axes = self._by_sample or {}
        return {sizes[axis] - extra for axis, extra in axes.items() if axis in sizes}

    def _learn(self, samples: list[Any]) -> None:
        self._lessons += 1
        # The smallest and the largest are the likeliest to show that a field is not one a sample.
        ordered = sorted(samples, key=lambda sample: sum(_sizes(sample).values()))
        from_both_ends = itertools.chain(*zip(ordered, reversed(ordered), strict=True))
        trials = filter(None, map(self._try, itertools.islice(from_both_ends, len(ordered))))
        for trial in itertools.islice(trials, _SAMPLES_TRIED):
            once, twice = _sizes(trial.once), _sizes(trial.twice)
            doubled = _doubled(once, twice)
            found = {axis: 0 for axis in doubled if once[axis] == 1}
            if doubled:
                found |= {axis: 1 for axis in once if (once[axis], twice.get(axis)) == (2, 3)}
            known = found if self._by_sample is None else self._by_sample
            self._by_sample = dict(known.items() & found.items())
            self._growing |= doubled

    # ---- Trying the function on other samples than a share's ----

    def _call(self, samples: list[Any]) -> Any:
        """What a copy of it makes of copies of `samples`, with fixed draws; None if it fails."""
        with suppress(Exception, Tripped), Copy(self._collate, strict=False) as copy:
            seed_all("trying a collate function")
            return copy.value([_spare(map_leaves(_copied, sample)) for sample in samples])
        return None

    def _try(self, sample: Any) -> _Trial | None:
        once = self._call([sample])
        twice = None if _is_nothing(once) else self._call([sample, sample])
        return None if twice is None else _Trial(sample, once, twice)

    def _find_kept(self, load: _Load, rows: Iterator[int] | range) -> _Trial | None:
        for row in rows:
            for sample in list(load(slice(row, row + 1)))[:1]:
                if trial := self._try(sample):
                    return trial
        return None

    def _drops_all(self, samples: list[Any], kept: _Trial) -> bool:
        """Whether the function failed on `samples` only because it had nothing left of them."""
        together = self._call([kept.sample, *samples])
        once, sizes = _sizes(kept.once), _sizes(together)
        axes = _doubled(once, _sizes(kept.twice))
        return not _is_nothing(together) and (
            not axes or any(sizes.get(axis) == once[axis] for axis in axes)
        )


def _has_a_row_each(batch: Any, samples: list[Any]) -> bool:
    """Whether the shapes leave no doubt, as in most batches. Then nothing has to be tried."""
    if set(column_lengths(batch)) - {None} != {len(samples)} or any(s is None for s in samples):
        return False
    fields = [field for _, field in fields_of(batch)]
    for field in fields:  # A list of like things may be of samples, and not of columns.
        is_other_list = isinstance(field, (list, tuple)) and len(field) != len(samples)
        if is_other_list and len({(type(item), _shape(item)) for item in field}) == 1:
            return False
    # If every array has a second axis, that may hold fewer rows, and the first be time.
    shapes = [_shape(field) for field in fields if isinstance(field, ARRAYS) and field.ndim]
    return not shapes or any(len(shape) == 1 or shape[1] >= len(samples) for shape in shapes)


def _common_length(batch: Any) -> int | None:
    """The length that all columns share, if one is a vector and so cannot be time-first."""
    has_vector = any(len(_shape(array)) == 1 for array in _arrays(batch))
    return _only({n for n in column_lengths(batch) if n is not None}) if has_vector else None


def _only(counts: set[int]) -> int | None:
    return min(counts) if len(counts) == 1 else None


def _lists_objects(batch: Any, count: int) -> bool:
    """Whether it has a list of `count` texts or the like. Then empty arrays are no sign of loss."""
    lists = [field for _, field in fields_of(batch) if isinstance(field, (list, tuple))]
    return any(
        len(items) == count and not any(i is None or isinstance(i, ARRAYS) for i in items)
        for items in lists
    )


def _is_nothing(batch: Any) -> bool:
    if arrays := _arrays(batch):
        return all(0 in _shape(array) for array in arrays)
    return all(field is None or children(field) is not None for _, field in fields_of(batch))


def _arrays(batch: Any) -> list[Any]:
    return [field for _, field in fields_of(batch) if isinstance(field, ARRAYS) and field.ndim]


def _shape(field: Any) -> tuple[int, ...]:
    if isinstance(field, Tensor) and field.is_nested:
        return (field.size(0),)
    if isinstance(field, ARRAYS):
        return tuple(field.shape)
    return (len(field),) if isinstance(field, (list, tuple)) else ()


def _sizes(batch: Any) -> dict[_Axis, int]:
    return {
        (path, dimension): size
        for path, field in fields_of(batch)
        for dimension, size in enumerate(_shape(field))
    }


def _doubled(once: dict[_Axis, int], twice: dict[_Axis, int]) -> set[_Axis]:
    return {axis for axis, size in once.items() if size and twice.get(axis) == 2 * size}


def _spare(sample: Any) -> Any:
    """The sample in a container of its own, since a collate function may pop from it."""
    items = None if isinstance(sample, tuple) else children(sample)
    return sample if items is None else rebuild(sample, items)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
