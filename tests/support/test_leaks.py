"""The leak check blames the tests that leak, and no others."""

import pytest

from tests.support.harness import outcomes, unless_failed

SAMPLES = """
import os, threading

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import shoal
from tests.support import leaks

leaks.SETTLING_SECONDS = 0.5
kept = []

def test_thread():
    threading.Thread(target=threading.Event().wait, name="idler", daemon=True).start()

def test_optimizer_hook():
    register_optimizer_step_pre_hook(lambda *_: None)

def test_module_hook():
    register_module_forward_hook(lambda *_: None)

def test_descriptor():
    os.open(os.devnull, os.O_RDONLY)

def test_garbage():
    cycle = [open(os.devnull)]
    cycle.append(cycle)

def test_open_strategy():
    strategy, model = shoal.MirroredStrategy(["cpu:0", "cpu:1"]), torch.nn.Linear(1, 1)
    kept.extend([strategy, *strategy.prepare(model, torch.optim.SGD(model.parameters()))])
    strategy.run(lambda: strategy.store.save("weight", torch.ones(1)))
"""


class Complaints:
    """A plugin that keeps, for each test, what its teardown complained of."""

    def __init__(self):
        self.by_test = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "teardown" or report.failed:
            self.by_test.setdefault(report.head_line, report.longreprtext)


@pytest.mark.slow
def test_each_kind_of_leak_fails_its_own_test(tmp_path):
    (path := tmp_path / "test_samples.py").write_text(SAMPLES)

    def session():
        complaints = Complaints()
        pytest.main([str(path), "-p", "tests.support.leaks"], [complaints])
        return complaints.by_test

    (complaints,) = unless_failed(outcomes(1, session))
    expected = {
        "test_thread": "thread idler",
        "test_optimizer_hook": "_global_optimizer_pre_hooks",
        "test_module_hook": "_global_forward_hooks",
        "test_descriptor": "/dev/null",
    }
    assert complaints.pop("test_garbage") == complaints.pop("test_open_strategy") == ""
    assert complaints.keys() == expected.keys()
    assert all(expected[test] in complaint for test, complaint in complaints.items())
