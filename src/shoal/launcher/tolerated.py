"""The deaths that a job goes on past, under `--max-lost`."""

from collections.abc import Sequence

from shoal.base.errors import name_replicas
from shoal.launcher.failures import Failure, FailureReport
from shoal.launcher.output import say


class ToleratedFailures:
    """The replicas lost so far. Every launcher hears of all failures, so all decide alike."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.ranks: set[int] = set()

    def tolerate(self, failures: Sequence[Failure]) -> bool:
        """Whether the job goes on without all of these. If so, each is reported."""
        if len(self.ranks) + len(failures) > self._limit or any(map(_is_fatal, failures)):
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
        if any(map(_is_fatal, causes)):
            return "--max-lost covers neither replica 0 nor a ps task."
        if len(lost := self.ranks | {failure.rank for failure in causes}) > self._limit:
            return f"The job has lost {name_replicas(lost)}: more than --max-lost {self._limit}."
        return (
            "--max-lost helps only while nothing waits for a lost replica. Use an asynchronous "
            "algorithm, such as PairAveraging, and no collective but `synchronize`."
        )


def _is_fatal(failure: Failure) -> bool:
    return failure.is_ps or failure.rank == 0 or failure.is_consequence
