"""Which batch a loss counts by, with no model, group or dataset."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal import ShoalError
from shoal.data.progress import DataProgress, Pass
from shoal.data.shares import BatchId, Shares
from shoal.per_replica.loss_weights import LossWeights


@pytest.fixture
def weights():
    return LossWeights(0, 2, DataProgress(), all_gather=lambda own: [own, 10])


def loop_over(weights, dataset=0):
    """A function that fetches the next batch of a new pass, split as it is told."""
    origin, numbers = Pass(dataset, 0), itertools.count()

    def fetch(*parts):
        weights.on_fetch(origin, shares := Shares(parts, BatchId(dataset, 0, next(numbers))))
        return shares

    fetch.end = lambda: weights.on_pass_end(origin)
    return fetch


def backward(weights):
    shares = weights.for_backward()
    weights.on_backward(shares)
    return shares.parts


@given(st.lists(st.tuples(st.integers(0, 99), st.floats(-9, 9)), min_size=1, max_size=9))
def test_the_plain_mean_of_scaled_values_is_their_weighted_mean(pairs):
    parts, values = zip(*pairs, strict=True)
    scaled = [factor * x for factor, x in zip(Shares(parts).factors, values, strict=True)]
    expected = sum(part * x for part, x in pairs) / (sum(parts) or 1)
    assert sum(scaled) / len(pairs) == pytest.approx(expected, abs=1e-9)


def test_with_no_data_all_count_equally(weights):
    assert backward(weights) == (1, 1)


def test_each_step_goes_by_the_latest_batch(weights):
    fetch = loop_over(weights)
    for parts in [(2, 2), (2, 1), (1, 0)]:
        fetch(*parts)
        assert backward(weights) == weights.for_mean().parts == parts
        weights.on_step()


def test_weigh_overrides_rows_for_one_backward(weights):
    fetch = loop_over(weights)
    fetch(2, 2)
    weights.on_weigh(Shares((7, 1)))
    assert backward(weights) == (7, 1)
    with pytest.raises(ShoalError, match="before each backward"):
        backward(weights)
    fetch(2, 1)
    assert backward(weights) == (2, 1)


def test_batches_fetched_ahead_are_told_apart_by_the_model(weights):
    fetch = loop_over(weights)
    first, second = fetch(2, 2), fetch(2, 1)
    with pytest.raises(ShoalError, match="2:2 or 2:1"):
        weights.for_backward()
    weights.on_forward([first])
    assert weights.for_backward() is first
    weights.on_forward([second])
    weights.on_output_gradient([second])
    assert backward(weights) == (2, 1)


def test_a_backward_that_turns_out_to_be_another_batchs_is_refused(weights):
    fetch = loop_over(weights)
    first, second = fetch(2, 2), fetch(2, 1)
    weights.on_forward([first])
    used = weights.for_backward()
    weights.on_output_gradient([second])
    with pytest.raises(ShoalError, match="Cannot tell which batch"):
        weights.on_backward(used)


def test_a_validation_pass_before_the_backward_changes_nothing(weights):
    train, validate = loop_over(weights, 0), loop_over(weights, 1)
    train(3, 2)
    with torch.no_grad():
        weights.on_forward([validate(1, 0)])
        weights.on_weigh(Shares((5, 0)))
        assert weights.for_mean().parts == (5, 0)
        validate.end()
    assert backward(weights) == (3, 2)


def test_weight_zero_makes_a_replica_idle_until_its_backward(weights):
    weights.on_weigh(Shares((0, 4)))
    assert weights.is_idle
    backward(weights)
    assert not weights.is_idle


def test_guessed_shares_are_completed_by_asking_the_others(weights):
    weights.on_weigh(Shares((3, 3), is_local=True))
    assert backward(weights) == (3, 10)
