"""Keeping a forked child away from its parent's part in a job.

The child has copies of the sockets and shared memory, but none of the threads. If it used them it
would hang, or speak in its parent's name.
"""

import os

from shoal.base.errors import ShoalError

_pid = os.getpid()  # Asking the system at each collective would slow the code that follows.
_count = 0


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()


def _count_fork() -> None:
    global _count
    _count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork, after_in_parent=_count_fork)


def count() -> int:
    """A number that rises each time this process forks."""
    return _count


class Creator:
    """The process that made an object, and alone may use it."""

    def __init__(self) -> None:
        self._pid = _pid

    @property
    def is_running(self) -> bool:
        """False in a forked child."""
        return _pid == self._pid

    def require(self, what: str) -> None:
        if _pid != self._pid:
            raise ShoalError(
                f"A forked process, such as a loader worker, is no replica, so it cannot use "
                f"{what}: this is process {_pid}, and the replica is process {self._pid}. "
                "Make the call in the training loop, and pass the result on."
            )
