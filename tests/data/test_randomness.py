"""The quick ways in which a snapshot reads the random streams."""

import random

import numpy as np
import pytest
import torch

from shoal.data import randomness
from shoal.state.streams import Streams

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


@pytest.mark.parametrize("draw", [lambda: None, np.random.rand, np.random.randn])
def test_an_earlier_state_never_changes_what_is_read(draw):
    streams = Streams.of_process()
    state = streams.get_state()
    for _ in range(4):  # Every other normal number is one that NumPy had kept.
        draw()
        state = randomness.refreshed(state, streams)
        assert state == streams.get_state()
