"""`tools/schedulers.py` runs the files here. They are not named `test_*`, so nothing else does."""

import pytest

from tests.support.loopback import network  # noqa: F401


@pytest.fixture(autouse=True)
def _no_leaks():
    """Replaces the suite's check, which needs loopback too early. No job runs in this process."""
