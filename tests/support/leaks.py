"""A pytest plugin that fails a test which leaves a thread, a global torch hook or a descriptor."""

import functools
import gc
import os
import re
import threading
import time
import weakref
from contextlib import suppress
from importlib import import_module

import pytest

import shoal
from tests.support.harness import start_shared_services

SETTLING_SECONDS = 5  # A thread that was told to stop may need a moment.

# What other libraries keep from their first use on: a thread of tqdm's, and matplotlib's fonts.
_NOT_OURS = re.compile(r"thread tqdm_monitor|\.ttf$")
_HOOK_TABLES = {
    name: table
    for module in ("torch.optim.optimizer", "torch.nn.modules.module")
    for name, table in vars(import_module(module)).items()
    if name.startswith("_global_") and name.endswith("_hooks")
}


def held():
    """A description of each thing that this process holds."""
    things = {f"thread {thread.name} ({thread.native_id})" for thread in threading.enumerate()}
    for name, table in _HOOK_TABLES.items():
        things |= {f"hook {key} in {name}: {hook}" for key, hook in table.items()}
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # The listing's own descriptor is closed by now.
            things.add(f"descriptor {number}: {os.readlink(f'/proc/self/fd/{number}')}")
    return {thing for thing in things if not _NOT_OURS.search(thing)}


def left_since(before):
    """What is held now and was not `before`, once garbage is collected and threads have ended."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while held() - before and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    return sorted(held() - before)


@pytest.fixture(scope="session")
def _new_strategies():
    """Weak references to the strategies that this process makes."""
    start_shared_services()
    gc.freeze()  # Collections then skip the modules, and take milliseconds.
    made, initialise = [], shoal.Strategy.__init__

    @functools.wraps(initialise)
    def record(strategy, *args, **kwargs):
        initialise(strategy, *args, **kwargs)
        made.append(weakref.ref(strategy))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shoal.Strategy, "__init__", record)
        yield made


@pytest.fixture(autouse=True)
def _no_leaks(request, _new_strategies):
    """Close the strategies that the test left open, and then look for leaks."""
    _new_strategies.clear()  # Those of a module's fixtures stay open.
    before, failures = held(), request.session.testsfailed
    yield
    while _new_strategies:
        if (strategy := _new_strategies.pop()()) is not None:
            strategy.close()
        del strategy
    # A failure's traceback keeps everything alive.
    if request.session.testsfailed == failures and (leaks := left_since(before)):
        pytest.fail("\n  ".join(["The test left behind:", *leaks]), pytrace=False)
