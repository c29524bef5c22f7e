"""Grouping tensors so that a few large messages replace many small ones."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TypeVar

T = TypeVar("T")


def bucketed(
    items: Iterable[T],
    bucket_bytes: int,
    *,
    nbytes: Callable[[T], int],
    key: Callable[[T], object] | None = None,
    overfill: bool = True,
) -> Iterator[list[T]]:
    """Cut `items` into lists of consecutive items whose keys are equal.

    A bucket ends with the item that brings it to `bucket_bytes`, as in DDP. With `overfill=False`
    an item that does not fit starts the next bucket, so only a single item can exceed the size.
    """
    for _, alike in groupby(items, key or (lambda _: None)):
        bucket: list[T] = []
        filled = 0
        for item in alike:
            size = nbytes(item)
            if bucket and (filled >= bucket_bytes if overfill else filled + size > bucket_bytes):
                yield bucket
                bucket, filled = [], 0
            bucket.append(item)
            filled += size
        yield bucket
