"""Trying the check's sandbox, which a process cannot leave."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from shoal.check.sandbox import enter_sandbox, scratch_folder
from tests.support.harness import DEADLINE

_work = []  # A child finds its function here, so that need not be pickled.


def in_child(function):
    """What `function` returns, or raises, in a forked process."""
    _work[:] = [function]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_do_work).result(DEADLINE)


def _do_work():
    return _work[0]()


@cache
def can_sandbox():
    with scratch_folder() as scratch, TemporaryDirectory() as kept:
        try:
            in_child(lambda: enter_sandbox(scratch, Path(kept)))
        except OSError:
            return False
    return True
