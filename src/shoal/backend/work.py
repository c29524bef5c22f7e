"""The handle that a shared-memory collective returns."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal.base.errors import StallError
from shoal.groups.background import Handle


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
        self._handle = Handle()
        self._trigger: Future[None] = Future()
        # C++, and so DDP, takes `set_exception` for a result. A callback that raises does fail.
        self._future = self._trigger.then(lambda _: self.result())

    def run(self, collective: Callable[[], object]) -> None:
        """Run it, wake those who wait, and run the future's callbacks, all on this thread."""
        with torch.inference_mode():  # The one mode that may write to any tensor.
            self._handle.run(collective)
        self._trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # To torch, zero means no limit.
        if not self._handle.ended.wait(seconds):
            raise StallError(
                f"The collective did not end within the {seconds:g} s given to `wait`. It is "
                "still running: wait again, or give a longer timeout."
            )
        self._handle.wait()
        return True

    def is_completed(self) -> bool:
        return self._handle.ended.is_set()

    def is_success(self) -> bool:
        return self._handle.error is None

    def exception(self) -> Any:
        return self._handle.error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        return self._future
