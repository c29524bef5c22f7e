"""Keeping a forked child away from its parent's part in a job.

The child has copies of the sockets and shared memory, but none of the threads. If it used them it
would hang, or speak in its parent's name.
"""

import os

from shoal.base.errors import ShoalError


class Creator:
    """The process that made an object, and alone may use it."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_running(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._pid

    def require(self, what: str) -> None:
        if os.getpid() != self._pid:
            raise ShoalError(
                f"A forked process, such as a loader worker, is no replica, so it cannot use "
                f"{what}: this is process {os.getpid()}, and the replica is process {self._pid}. "
                "Make the call in the training loop, and pass the result on."
            )
