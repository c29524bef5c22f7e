"""A barrier at which the threads of one process also exchange Python objects."""

import threading
import time
from contextlib import suppress
from typing import Any

from shoal.base.errors import MismatchError, holders
from shoal.cluster.deadline import Deadline
from shoal.groups.calls import Call, named

RETURN = named("the end of its function")

_POLL_SECONDS = 0.05


class Aborted(BaseException):
    """Unwinds a member's thread, because another member has failed."""


class ThreadBarrier:
    """Members proceed in rounds: each arrives with a value, and goes on when all have arrived.

    With `turns`, only one runs at a time, in rank order, and wakes the next when it arrives.
    A member with no deadline relies on another to `abort`.
    """

    def __init__(self, size: int, deadlines: list[Deadline | None], turns: bool = False) -> None:
        self.size = size
        self.failure: BaseException | None = None
        self.departed: dict[int, str] = {}
        self._deadlines = deadlines
        self._turns = turns
        self._arrivals: dict[int, tuple[Call, Any]] = {}
        self._mutex = threading.Lock()
        self._gates = [threading.Lock() for _ in range(size)]  # Released once for each wait.
        for gate in self._gates:
            gate.acquire()

    def all_gather_object(self, rank: int, call: Call, value: Any) -> list[Any] | None:
        """Every member's value, or None if they are not all in the same call."""
        arrivals = self.arrive(rank, call, value)
        start = time.monotonic()
        while not self.wait(rank, _POLL_SECONDS):
            if deadline := self._deadlines[rank]:
                departed = self.departed.copy()
                missing = [other for other in range(self.size) if other not in arrivals]
                deadline.check(call.text, time.monotonic() - start, missing, departed)
        calls = [arrivals[other][0] for other in range(self.size)]
        if all(other.key == call.key for other in calls):
            return [arrivals[other][1] for other in range(self.size)]
        if RETURN in calls:  # It has returned, so it cannot join `raise_mismatch`.
            reached = holders([other.text for other in calls])
            raise MismatchError(
                "In `run`, "
                + " but ".join(f"{who} reached {what}" for what, who in reached.items())
                + ". Every replica must make the same calls."
            )
        return None

    def arrive(self, rank: int, call: Call, value: Any) -> dict[int, tuple[Call, Any]]:
        """Arrive without waiting. Returns the round, which fills as the others arrive."""
        with self._mutex:
            arrivals = self._arrivals
            if self.failure is not None:
                raise Aborted
            if rank in arrivals:
                raise RuntimeError(
                    "Two replicas used the same copy of a model or optimizer. Inside `run`, use "
                    "what `prepare` returned, and give it every optimizer."
                )
            arrivals[rank] = call, value
            if complete := len(arrivals) == self.size:
                self._arrivals = {}
        if self._turns:
            self.wake((rank + 1) % self.size)
        elif complete:
            for other, (its_call, _) in arrivals.items():
                if other == 0 or its_call is not RETURN:  # The rest sleep until the next `run`.
                    self.wake(other)
        return arrivals

    def wait(self, rank: int, seconds: float) -> bool:
        woken = self._gates[rank].acquire(timeout=seconds)
        if self.failure is not None:
            raise Aborted
        return woken

    def wake(self, rank: int) -> None:
        with suppress(RuntimeError):  # After a failure it may be released already.
            self._gates[rank].release()

    def abort(self, failure: BaseException) -> None:
        """Make every member raise `Aborted`. The first failure is kept."""
        with self._mutex:
            self.failure = failure if self.failure is None else self.failure
        for rank in range(self.size):
            self.wake(rank)
