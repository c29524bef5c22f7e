"""Saving, seeding and putting back generators of every kind."""

import numpy as np
import pytest

from shoal.state.streams import GENERATORS, Streams, refreshed


@pytest.mark.parametrize("kind", [np.random.RandomState, np.random.Generator])
@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_numpy_generators_are_seeded_and_put_back(kind, bits):
    generator, twin = kind(bits(0)), kind(bits(0))
    assert generator.normal() == twin.normal()  # A `RandomState` now keeps a second number.
    streams, seeded = Streams({"own": GENERATORS[kind](generator)}), []
    with streams.set_aside():
        for key in (1, 1, 2):
            streams.seed(key)
            seeded.append(generator.normal())
    assert seeded[0] == seeded[1] != seeded[2]
    assert list(generator.normal(size=3)) == list(twin.normal(size=3))


@pytest.mark.parametrize("draw", [lambda: None, np.random.rand, np.random.randn])
def test_an_earlier_state_never_changes_what_is_read(draw):
    streams = Streams.of_process()
    state = streams.get_state()
    for _ in range(4):  # Every other normal number is one that NumPy had kept.
        draw()
        state = refreshed(state, streams)
        assert state == streams.get_state()
