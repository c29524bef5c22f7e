"""How long a replica waits for the others, and what it says when they do not come."""

import logging
import math
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakSet

import torch

from shoal.base import environment
from shoal.base.errors import (
    LoadingError,
    ReplicaLostError,
    ShoalError,
    StallError,
    holders,
    name_replicas,
)
from shoal.cluster.mailbox import Mailbox

_LONGEST_QUIET_WAIT = 60.0
_SAME_CALLS = (
    "If that was no crash: every replica must make the same calls; to stop early, agree on it with "
    "`strategy.any(flag)`."
)
_FAULTS = ReplicaLostError, StallError, LoadingError  # They say nothing against the steps so far.
_LIBRARIES = tuple(
    f"{Path(file).parent}{os.sep}" for file in (Path(__file__).parent, torch.__file__)
)

log = logging.getLogger("shoal")

_site = ContextVar[str | None]("site", default=None)


class Loss(NamedTuple):
    """Why the job cannot go on: a wait has failed, or this replica has."""

    replicas: Collection[int]  # Those that are gone, or too late.
    stops_all: bool  # One that is gone never made this call, so no survivor can get past it.
    obstacle: str = ""  # Why the last step is not to be saved.


class Rescuer(Protocol):
    def rescue(self, loss: Loss) -> None: ...


# They may save the job's work, before the loss of a replica unwinds the loop that holds it.
rescuers = WeakSet[Rescuer]()


def rescue_after(error: BaseException | None) -> None:
    """Save the last step, if this process is leaving its job because of `error`."""
    has_failed = isinstance(error, SystemExit) and error.code not in (None, 0)
    if has_failed or isinstance(error, Exception):
        is_verdict = isinstance(error, ShoalError) and not isinstance(error, _FAULTS)
        obstacle = f"Shoal had stopped the job with a {type(error).__name__}" if is_verdict else ""
        for rescuer in list(rescuers):
            rescuer.rescue(Loss((), stops_all=False, obstacle=obstacle))


def call_site() -> str:
    """The innermost line of the user's own code that is running, as " at train.py:42"."""
    if (site := _site.get()) is not None:
        return site
    frame = sys._getframe().f_back
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith((*_LIBRARIES, "<frozen")):
            return f" at {Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@contextmanager
def speaking_for(site: str) -> Iterator[None]:
    """For a thread that does the work of a call which another thread made at `site`."""
    token = _site.set(site)
    try:
        yield
    finally:
        _site.reset(token)


def since_debugging(waited: float) -> float:
    """The part of a wait that counts towards a timeout: what came after the debugger's prompt."""
    if path := environment.pause_file():
        with suppress(OSError):  # The chief has never been in the debugger.
            return min(waited, time.time() - os.stat(path).st_mtime)
    return waited


@dataclass
class Deadline:
    """Warns and then raises as the process `rank` waits for others.

    `members[r]` lists the replicas that process r holds, which is how messages name it.
    """

    rank: int
    members: Sequence[Sequence[int]]
    timeout: float
    _warned_at: float = math.inf

    def check(
        self, doing: str, waited: float, missing: Collection[int], fates: Mapping[int, str]
    ) -> None:
        """Warn or raise, as fits a wait of `waited` seconds in `doing` for the `missing`.

        `fates` says what became of those known to be gone, such as "died".
        """
        waited = since_debugging(waited)
        if waited < self._warned_at:
            self._warned_at = math.inf  # The clock went back, so this is a new wait.
        lost = {r: fates[rank] for rank in missing if rank in fates for r in self.members[rank]}
        lost = lost or self._given_up()
        overdue = waited >= min(self.timeout / 4, _LONGEST_QUIET_WAIT)
        if not lost and not (missing and overdue):
            return

        arrived = [rank for rank in range(len(self.members)) if rank not in missing]
        present = [r for rank in arrived for r in self.members[rank] if r not in lost]
        absent = [replica for rank in missing for replica in self.members[rank]]
        where = f"in {doing}{call_site()}"
        if lost or waited >= self.timeout:
            for rescuer in list(rescuers):
                rescuer.rescue(Loss(lost or absent, stops_all=not lost.keys().isdisjoint(absent)))
        if lost:
            what = " and ".join(f"{who} {fate}" for fate, who in holders(lost).items())
            raise ReplicaLostError(
                f"{what.capitalize()} while {name_replicas(present)} waited {where}. {_SAME_CALLS}"
            )
        stall = (
            f"{name_replicas(absent).capitalize()} {'has' if len(absent) == 1 else 'have'} been "
            f"missing for {waited:.0f} s, with {name_replicas(present)} waiting {where}."
        )
        if waited >= self.timeout:
            raise StallError(f"{stall} If so long a wait is normal, raise SHOAL_TIMEOUT.")
        if self._warned_at == math.inf and self.rank == min(arrived):
            self._warned_at = waited
            log.warning("shoal: %s The job fails at %g s.", stall, self.timeout)

    def _given_up(self) -> dict[int, str]:
        """The launcher knows sooner than any connection that a host has gone silent."""
        lost = set(mailbox.read("lost") or ()) if (mailbox := Mailbox.of_launcher()) else set()
        others = (each for rank, each in enumerate(self.members) if rank != self.rank)
        return {replica: "failed" for each in others for replica in lost.intersection(each)}
