from itertools import pairwise
from operator import itemgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.tensors.buckets import bucketed


@pytest.mark.parametrize(
    ("limit", "overfill", "expected"),
    [
        (5, True, [[2, 2, 2], [9], [1, 4], [1]]),
        (5, False, [[2, 2], [2], [9], [1, 4], [1]]),
        (0, True, [[2], [2], [2], [9], [1], [4], [1]]),
    ],
)
def test_where_buckets_end(limit, overfill, expected):
    assert list(bucketed([2, 2, 2, 9, 1, 4, 1], limit, nbytes=int, overfill=overfill)) == expected


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans())), st.integers(1, 20), st.booleans())
def test_buckets_keep_the_order_and_are_as_full_as_their_keys_allow(items, limit, overfill):
    buckets = list(
        bucketed(items, limit, nbytes=itemgetter(0), key=itemgetter(1), overfill=overfill)
    )
    assert [item for bucket in buckets for item in bucket] == items
    for bucket in buckets:
        sizes, keys = zip(*bucket, strict=True)
        assert len(set(keys)) == 1
        assert sum(sizes[:-1]) < limit if overfill else (sum(sizes) <= limit or len(sizes) == 1)
    for bucket, ((next_size, next_key), *_) in pairwise(buckets):
        filled = sum(size for size, _ in bucket)
        is_full = filled >= limit if overfill else filled + next_size > limit
        assert is_full or bucket[0][1] != next_key
