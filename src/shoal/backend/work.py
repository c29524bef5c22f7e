"""The handle that a shared-memory collective returns."""

import threading
from datetime import timedelta
from typing import Any, final

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal.base.errors import StallError


@final
class Finished(dist.Work):
    """A collective that ended before its call returned."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._outputs)
        return future


@final
class Pending(dist.Work):
    """A collective that another thread ends, by the group's timeout at the latest."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._trigger: Future[None] = Future()
        # C++, and so DDP, takes `set_exception` for a result. A callback that raises does fail.
        self._future = self._trigger.then(lambda _: self._outcome())

    def end(self, error: Exception | None) -> None:
        """Wake those who wait, and run the future's callbacks on this thread."""
        self._error = error
        self._ended.set()
        self._trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # To torch, zero means no limit.
        if not self._ended.wait(seconds):
            raise StallError(
                f"The collective did not end within the {seconds:g} s given to `wait`. It is "
                "still running: wait again, or give a longer timeout."
            )
        self._outcome()
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        return self._future

    def _outcome(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self._outputs
