"""A steady step makes a known number of collectives. Lower a count when you save one."""

import json
from pathlib import Path

import pytest

from tests.release.collectives import TRANSPORTS, count

EXPECTED = json.loads(Path(__file__).with_name("collectives.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_steady_step_makes_as_many_collectives_as_it_did(transport, tmp_path):
    assert count(transport, tmp_path) == EXPECTED[transport]
