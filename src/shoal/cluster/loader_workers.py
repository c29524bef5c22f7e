"""Keeping a DataLoader's workers alive until the job has saved.

A scheduler signals every process, and a worker's death would end the step before the save. So a
worker puts off those signals, and ends with its *lifeline* instead: a pipe that closes when its
parent exits, is killed, or drops it.
"""

import multiprocessing
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, final
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from shoal.base import environment
from shoal.cluster import preemption

_lifelines = WeakKeyDictionary[BaseProcess, Connection]()  # The parent's ends.


def outlast_signals(loader: object) -> None:
    """If this is a DataLoader, the workers that it starts from now on survive preemption."""
    if not isinstance(loader, DataLoader) or not loader.num_workers or sys.platform == "win32":
        return
    if not isinstance(loader.multiprocessing_context, _Context):
        loader.multiprocessing_context = _Context(loader.multiprocessing_context)
    if getattr(loader.worker_init_fn, "func", None) is not _start_worker:
        loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)


@final
class _Context(BaseContext):
    """Another context, whose processes get a lifeline and start with the signals blocked."""

    def __init__(self, inner: BaseContext | None) -> None:
        self._inner = inner

    def get_context(self, method: str | None = None) -> Any:
        return (self._inner or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self.get_context().get_start_method(allow_none)

    def Process(self, *args: Any, **kwargs: Any) -> Any:
        process = self.get_context().Process(*args, **kwargs)
        process.name = _BlockingName(process.name)
        process.lifeline, ours = multiprocessing.Pipe(duplex=False)
        _lifelines[process] = ours
        # At exit, this runs before `multiprocessing` sends its children SIGTERM and waits for them.
        Finalize(process, ours.close, exitpriority=0)
        return process


class _BlockingName(str):
    """A process's name, which blocks the signals in whoever unpickles it.

    A spawned worker takes seconds to import the script and torch, and its name is the one thing of
    ours that it reads before that. So the recipe can call only the standard library.
    """

    def __reduce__(self) -> Any:
        return operator.getitem, ((_Block(), str(self)), 1)


class _Block:
    def __reduce__(self) -> Any:
        return signal.pthread_sigmask, (signal.SIG_BLOCK, preemption.SIGNALS)


def _after_fork() -> None:
    if any(process.pid is None for process in _lifelines):  # This child is that worker.
        signal.pthread_sigmask(signal.SIG_BLOCK, preemption.SIGNALS)
    for end in _lifelines.values():
        end.close()
    _lifelines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """torch has just installed a handler that dies of SIGTERM, which this replaces."""
    if (lifeline := getattr(multiprocessing.current_process(), "lifeline", None)) is not None:
        threading.Thread(target=_end_with, args=[lifeline], daemon=True).start()
        for number in preemption.signals_to_put_off():
            signal.signal(number, _put_off)
            signal.siginterrupt(number, False)  # The dataset's reads go on.
        # The programs that a dataset runs would inherit the mask.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, preemption.SIGNALS)
    if then is not None:
        then(worker)


def _end_with(lifeline: Connection) -> None:
    with suppress(OSError):
        lifeline.poll(None)  # Nothing is ever sent, so this waits for the other end to close.
    os._exit(0)


def _put_off(number: int, frame: object) -> None:
    def expire() -> None:
        time.sleep(environment.grace())
        os._exit(preemption.EXIT_CODE)

    if number == signal.SIGTERM:  # After SIGUSR1, a parent with its own handler may train on.
        threading.Thread(target=expire, daemon=True).start()
