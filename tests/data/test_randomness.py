"""Whether a step drew after `save`, which decides if a replica's own stream must be kept."""

import random

import numpy as np
import pytest
import torch

from shoal.data import randomness

DRAWS = {"torch": lambda: torch.rand(()), "numpy": np.random.rand, "python": random.random}


def is_spent_after(tail):
    randomness.is_spent([])
    tail()
    randomness.before_fetch([])
    is_spent = randomness.is_spent([])
    randomness.before_fetch([])
    return is_spent


@pytest.mark.parametrize("stream", DRAWS)
def test_a_draw_from_any_stream_is_noticed(stream):
    DRAWS[stream]()  # The next draw then moves only the place among the generator's words.
    assert is_spent_after(lambda: None)
    assert not is_spent_after(DRAWS[stream])
