"""The failures of many processes: a short account of the cause, and whether the job goes on."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.base.errors import (
    MismatchError,
    ReplicaLostError,
    ShoalError,
    StallError,
    name_replicas,
)
from shoal.cluster import preemption
from shoal.launcher.terminal.output import say

STOPPED = preemption.EXIT_CODE  # That of a worker that has saved after SIGTERM.

_OWN_ERRORS = {kind.__name__: kind for kind in (MismatchError, StallError)}


@dataclass(frozen=True)
class Failure:
    rank: int
    exit_code: int  # Negative for a signal.
    is_ps: bool = False  # If so, `rank` is the task's index.
    time: float = 0.0
    kind: str = ""  # The class of the exception, if there was one.
    text: str = ""

    @property
    def is_consequence(self) -> bool:
        return self.kind == ReplicaLostError.__name__

    @property
    def is_fatal(self) -> bool:
        """Whether it ends the job even under `--max-lost`."""
        return self.is_ps or self.rank == 0 or self.is_consequence


class FailureReport:
    """The first failure that was not caused by another, and who else failed in the same way."""

    def __init__(self, failures: Sequence[Failure], remark: str = "") -> None:
        cause = min(failures, key=lambda failure: (failure.is_consequence, failure.time))
        self._cause = cause
        self._ranks = [f.rank for f in failures if _signature(f) == _signature(cause)]
        self._remark = remark
        self.exit_code = cause.exit_code if cause.exit_code > 0 else 128 - cause.exit_code

    def as_error(self) -> ShoalError:
        return _OWN_ERRORS.get(self._cause.kind, ReplicaLostError)(str(self))

    def __str__(self) -> str:
        return f"{self._account()}\n{self._remark}" if self._remark else self._account()

    def _account(self) -> str:
        cause, who = self._cause, name_replicas(self._ranks)
        was = "was" if len(self._ranks) == 1 else "were"
        if cause.is_ps:
            who = ", ".join(f"ps {index}" for index in sorted(self._ranks))
        if cause.text:
            return f"{who} failed:\n{cause.text.rstrip()}"
        if cause.exit_code == STOPPED:
            return f"{who} {was} stopped by SIGTERM."
        if cause.exit_code > 0:
            return f"{who} exited with code {cause.exit_code}."
        names = {number.value: number.name for number in signal.Signals}
        name = names.get(-cause.exit_code, f"signal {-cause.exit_code}")
        hint = " If nobody sent it, the machine ran out of memory." if name == "SIGKILL" else ""
        return f"{who} {was} killed by {name}.{hint}"


class ToleratedFailures:
    """The replicas lost so far. Every launcher hears of all failures, so all decide alike."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.ranks: set[int] = set()

    def tolerate(self, failures: Sequence[Failure]) -> bool:
        """Whether the job goes on without all of these. If so, each is reported."""
        if len(self.ranks) + len(failures) > self._limit or any(f.is_fatal for f in failures):
            return False
        for failure in failures:
            self.ranks.add(failure.rank)
            say(
                f"{FailureReport([failure])}\nThe others go on without replica {failure.rank} "
                f"({len(self.ranks)} of --max-lost {self._limit}). Its part of the data is no "
                "longer trained on."
            )
        return True

    def explain(self, failures: Sequence[Failure]) -> str:
        """Why `--max-lost` does not cover these failures; nothing if it was not given."""
        causes = [failure for failure in failures if not failure.is_consequence]
        if not self._limit:
            return ""
        if any(cause.is_fatal for cause in causes):
            return "--max-lost covers neither replica 0 nor a ps task."
        if len(lost := self.ranks | {failure.rank for failure in causes}) > self._limit:
            return f"The job has lost {name_replicas(lost)}: more than --max-lost {self._limit}."
        return (
            "--max-lost helps only while nothing waits for a lost replica. Use an asynchronous "
            "algorithm, such as PairAveraging, and no collective but `synchronize`."
        )


def _signature(failure: Failure) -> tuple[object, ...]:
    return failure.is_ps, failure.exit_code, failure.kind, failure.text.splitlines()[-1:]
