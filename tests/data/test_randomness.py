"""The quick ways in which a snapshot reads the random streams."""

import numpy as np
import pytest

from shoal.data import randomness
from shoal.state.streams import Streams


@pytest.mark.parametrize("draw", [lambda: None, np.random.rand, np.random.randn])
def test_an_earlier_state_never_changes_what_is_read(draw):
    streams = Streams.of_process()
    state = streams.get_state()
    for _ in range(4):  # Every other normal number is one that NumPy had kept.
        draw()
        state = randomness.refreshed(state, streams)
        assert state == streams.get_state()
