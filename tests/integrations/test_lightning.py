"""Lightning's `Trainer` on replicas gives what Lightning gives by itself in one process."""

import importlib
import multiprocessing
import sys

import pytest

from tests.support import harness


@pytest.mark.slow
def test_the_trainer_does_what_it_does_in_one_process(tmp_path):
    """Lightning takes seconds to import, so one process does that, and forks every job."""

    def check():
        harness._context = multiprocessing.get_context("fork")
        importlib.import_module("tests.integrations.lightning_jobs").check_all(tmp_path)

    harness.unless_failed(harness.outcomes(1, check))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'shoal\[lightning\]'"):
        importlib.import_module("shoal.integrations.lightning")
