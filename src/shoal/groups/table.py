"""Where the threads of one process wait for one another, and swap Python objects."""

import threading
import time
from contextlib import suppress
from typing import Any

from shoal.base.errors import MismatchError, holders
from shoal.cluster.deadline import Deadline
from shoal.groups.group import Call, named

RETURN = named("the end of its function")

_NAP = 0.05


class Aborted(BaseException):
    """Unwinds a member's thread, because another member has failed."""


class Table:
    """Members proceed in rounds: each makes an offer, and goes on when all have.

    With `turns`, only one runs at a time, in rank order, and hands on when it makes its offer.
    """

    def __init__(self, size: int, patiences: list[Deadline | None], turns: bool = False) -> None:
        self.size = size
        self.failure: BaseException | None = None
        self.fates: dict[int, str] = {}
        self._patiences = patiences
        self._turns = turns
        self._offers: dict[int, tuple[Call, Any]] = {}
        self._mutex = threading.Lock()
        self._gates = [threading.Lock() for _ in range(size)]  # Opened once for each wait.
        for gate in self._gates:
            gate.acquire()

    def swap(self, rank: int, call: Call, offer: Any) -> list[Any] | None:
        """Every member's offer, or None if they are not all in the same call."""
        offers = self.offer(rank, call, offer)
        start = time.monotonic()
        while not self.wait(rank, _NAP):
            if patience := self._patiences[rank]:
                fates = self.fates.copy()
                missing = [other for other in range(self.size) if other not in offers]
                patience.check(call.text, time.monotonic() - start, missing, fates)
        calls = [offers[other][0] for other in range(self.size)]
        if all(other.key == call.key for other in calls):
            return [offers[other][1] for other in range(self.size)]
        if RETURN in calls:  # One that has returned cannot take part in explaining.
            reached = holders([other.text for other in calls])
            raise MismatchError(
                "In `run`, "
                + " but ".join(f"{who} reached {what}" for what, who in reached.items())
                + ". Every replica must make the same calls."
            )
        return None

    def offer(self, rank: int, call: Call, offer: Any) -> dict[int, tuple[Call, Any]]:
        """Make an offer without waiting. Returns the round, which fills as others make theirs."""
        with self._mutex:
            offers = self._offers
            if self.failure is not None:
                raise Aborted
            if rank in offers:
                raise RuntimeError(
                    "Two replicas used the same copy of a model or optimizer. Inside `run`, use "
                    "what `prepare` returned, and give it every optimizer."
                )
            offers[rank] = call, offer
            if complete := len(offers) == self.size:
                self._offers = {}
        if self._turns:
            self.wake((rank + 1) % self.size)
        elif complete:
            for other, (its_call, _) in offers.items():
                if other == 0 or its_call is not RETURN:  # Those wait for their next function.
                    self.wake(other)
        return offers

    def wait(self, rank: int, seconds: float) -> bool:
        woken = self._gates[rank].acquire(timeout=seconds)
        if self.failure is not None:
            raise Aborted
        return woken

    def wake(self, rank: int) -> None:
        with suppress(RuntimeError):  # After a failure it may be open already.
            self._gates[rank].release()

    def abort(self, failure: BaseException) -> None:
        """Make every member raise `Aborted`. The first failure is kept."""
        with self._mutex:
            self.failure = failure if self.failure is None else self.failure
        for rank in range(self.size):
            self.wake(rank)
