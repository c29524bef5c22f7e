"""The handle that Shoal's own collectives return."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal import compat
from shoal.base.errors import StallError
from shoal.groups.background import Handle


class Work(dist.Work):
    """A work that is written in Python. C++ may keep one only in a `native_owner`.

    Torch wraps those that a group returns to C++. Python hands one over itself in two ways: by
    `boxed`, and to DDP's reducer, which `keep_alive_in_ddp` sees to.
    """

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    @compat.eager
    def boxed(self) -> Any:
        return compat.c10d.native_owner(self).boxed()


@final
class Finished(Work):
    """A collective that ended before its call returned."""

    @compat.uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    @compat.uncompiled
    def is_completed(self) -> bool:
        return True

    @compat.uncompiled
    def result(self) -> list[Tensor]:
        return self._outputs

    @compat.uncompiled
    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._outputs)
        return future


@final
class Pending(Work):
    """A collective that another thread ends, by the group's timeout at the latest."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__(outputs)
        self._handle = Handle()
        self._trigger: Future[None] = Future()
        # C++, and so DDP, takes `set_exception` for a result. A callback that raises does fail.
        self._future = self._trigger.then(lambda _: self._outcome())
        self._registered = compat.c10d.register_in_flight(self, outputs)

    def run(self, collective: Callable[[], object]) -> None:
        """Run it, wake those who wait, and run the future's callbacks, all on this thread."""
        with torch.inference_mode():  # The one mode that may write to any tensor.
            self._handle.run(collective)
        self._trigger.set_result(None)

    @compat.eager
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # To torch, zero means no limit.
        with compat.c10d.profiler_span("shoal:wait", self._outputs):
            has_ended = self._handle.ended.wait(seconds)
        if not has_ended:
            raise StallError(
                f"The collective did not end within the {seconds:g} s that it was given. It is "
                "still running: wait again, or give a longer timeout."
            )
        registered, self._registered = self._registered, ()
        for tensor in registered:
            compat.c10d.wait_tensor(tensor)  # Or torch would keep this work, and its tensors.
        self._handle.wait()
        return True

    @compat.eager
    def is_completed(self) -> bool:
        return self._handle.ended.is_set()

    @compat.eager
    def is_success(self) -> bool:
        return self._handle.error is None

    @compat.eager
    def exception(self) -> Any:
        return self._handle.error

    @compat.eager
    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @compat.eager
    def get_future(self) -> Future[list[Tensor]]:
        return self._future

    def _outcome(self) -> list[Tensor]:
        self._handle.wait()
        return self._outputs
