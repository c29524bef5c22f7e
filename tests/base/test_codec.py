import json
import math
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal.base import codec

keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
leaves = (
    keys
    | st.floats()
    | st.complex_numbers()
    | st.sampled_from([torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), np.int8(3)])
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.builds(deque, st.lists(inner), st.none() | st.integers(0, 3))
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(OrderedDict)
    ),
    max_leaves=12,
)


def encoded(value):
    """Strict JSON, and the tensors that it refers to."""
    tensors = []
    outline = codec.encode(value, "x", lambda t, _: tensors.append(t) or len(tensors) - 1, "won't.")
    return json.dumps(outline, allow_nan=False), tensors


def round_trip(value):
    text, tensors = encoded(value)
    return codec.decode(json.loads(text), tensors.__getitem__)


@given(values)
def test_values_come_back_with_their_types_and_order(value):
    assert repr(round_trip(value)) == repr(value)


@given(st.sets(keys) | st.frozensets(keys) | st.lists(keys).map(Counter))
def test_unordered_containers_come_back_equal(value):
    copy = round_trip(value)
    assert (type(copy), copy) == (type(value), value)


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor([[math.nan, 1.5]], dtype=torch.bfloat16),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        torch.eye(3).to_sparse(),
        torch.empty(0, 2),
        np.arange(6).reshape(2, 3),
    ],
)
def test_tensors_and_arrays_come_back_exactly(value):
    copy = round_trip(value)
    assert type(copy) is type(value)
    torch.testing.assert_close(copy, value, rtol=0, atol=0, equal_nan=True)


def test_the_tags_are_those_of_stored_checkpoints():
    outline = codec.encode({1: (math.inf, b"a"), "w": [torch.ones(1)]}, "x", lambda _, p: p, "")
    pair = {"tuple": [{"float": "inf"}, {"bytes": {"tensor": "x/1/1"}}]}
    assert outline == {"dict": [[1, pair], ["w", {"list": [{"tensor": "x/w/0"}]}]]}


def test_unknown_values_and_tags_are_named():
    with pytest.raises(TypeError, match="`x/a/1` is a range, which won't"):
        encoded({"a": [0, range(2)]})
    with pytest.raises(ValueError, match="unknown kind 'pickle'"):
        codec.decode({"pickle": "..."}, [].__getitem__)


def test_a_custom_outline_is_built_only_by_a_reader_that_expects_it():
    def custom(value, encode):
        return {"custom": encode((value.start, value.stop))} if type(value) is range else None

    outline = codec.encode({"a": [range(1, 3)]}, "x", None, "", custom)
    assert codec.decode(outline, None, range) == {"a": [range(1, 3)]}
    with pytest.raises(ValueError, match="unknown kind 'custom'"):
        codec.decode(outline, None)
