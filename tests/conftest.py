import os
import random
import secrets
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from shoal.base import refusals

pytest_plugins = ["tests.support.leaks", "tests.support.served"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Unseeded, each checkpointer in this process would digest all of pytest's data.
random.seed(0), np.random.seed(0), torch.manual_seed(0)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
os.environ["SHOAL_SECRET"] = secrets.token_hex(16)  # Or jobs would make a file in the user's home.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # A job's idle threads must not spin on busy cores.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL and the Hub report their use by default.
paths = [str(Path(__file__).parent / "support/site"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Of a parametrized test only the first case is quick. Whatever is `extra` is also `slow`."""
    seen = set()
    for item in items:
        for mark in list(item.iter_markers("extra_for")):
            if all(item.callspec.params[name] == value for name, value in mark.kwargs.items()):
                item.add_marker(pytest.mark.extra)
        test = item.nodeid.partition("[")[0]
        if test in seen or item.get_closest_marker("extra"):
            item.add_marker(pytest.mark.slow)
        seen.add(test)


@pytest.fixture(autouse=True)
def _forget_what_was_allowed(monkeypatch):
    monkeypatch.setattr(refusals, "_allowed", set())
