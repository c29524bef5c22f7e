"""Lightning's `Trainer` on replicas gives what Lightning gives by itself in one process."""

import importlib
import sys

import pytest

from tests.support import harness
from tests.support.served import served


@pytest.mark.parametrize(
    "subject",
    ["training", "resuming", "averaging", "sigterm", "ranks", "hosts", "stock", "interface"],
)
@served
def test_the_trainer_does_what_it_does_in_one_process(subject):
    importlib.import_module("tests.integrations.lightning_jobs").check(subject)


def test_a_missing_extra_is_named():
    def work():
        sys.modules["lightning"] = None
        importlib.import_module("shoal.integrations.lightning")

    results = harness.outcomes(1, work)
    harness.assert_all_raised(results, ImportError, "`lightning` is not installed")
