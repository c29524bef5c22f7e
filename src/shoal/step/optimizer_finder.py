"""Noticing the first step of an optimizer that `prepare` was not given, by a hook on all."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol, final

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal import compat
from shoal.base.refusals import refuse
from shoal.step.optimizers import TrackedOptimizer


class Claimant(Protocol):
    """A replica's `Tracker`."""

    is_on_shares: Callable[[], bool]

    def claim(self, optimizer: Optimizer) -> bool: ...


@final
class OptimizerFinder:
    def __init__(self) -> None:
        self._trackers = weakref.WeakSet[Claimant]()
        self._unrelated = weakref.WeakSet[Optimizer]()  # To the models that are tracked so far.
        self._quiet = weakref.WeakSet[Optimizer]()
        self._hook: compat.hooks.Handle | None = None
        self._lock = threading.RLock()  # Replicas may be threads.

    def add(self, tracker: Claimant) -> None:
        with self._lock:
            self._trackers.add(tracker)
            self._unrelated.clear()
            self._hook = self._hook or register_optimizer_step_pre_hook(self._before_any_step)

    def discard(self, tracker: Claimant) -> None:
        with self._lock:
            self._trackers.discard(tracker)
            if self._hook is not None and not self._trackers:
                self._hook.remove()
                self._hook = None

    def expect(self, optimizer: Optimizer) -> None:
        """This optimizer is meant to step parameters whose gradients are not averaged."""
        self._quiet.add(optimizer)

    @compat.eager
    def _before_any_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if compat.hooks.attached(optimizer, TrackedOptimizer) or optimizer in self._unrelated:
            return
        with self._lock:
            trackers = list(self._trackers)
        if any(tracker.claim(optimizer) for tracker in trackers):
            return  # Its own hooks run after the global ones.
        if optimizer not in self._quiet and any(tracker.is_on_shares() for tracker in trackers):
            refuse(
                "unprepared_parameters",
                f"This {type(optimizer).__name__} steps on distributed batches, but none of its "
                "parameters is in a prepared model, so each replica trains its own. Put them in a "
                "module and give it to `strategy.prepare`.",
            )
        self._unrelated.add(optimizer)


optimizer_finder = OptimizerFinder()
