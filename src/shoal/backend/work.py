"""What Shoal's own collectives return to torch.distributed."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal import compat
from shoal.base.errors import StallError
from shoal.groups.background import Completion

_ENDED = Completion.of()


@final
class Work(dist.Work):
    """A collective that has ended; or, if it `is_pending`, that another thread will `run`.

    C++ may keep one only in a `native_owner`. Torch wraps those that a group returns to C++. Python
    hands one over itself in two ways: by `boxed`, and to DDP's reducer, which `keep_alive_in_ddp`
    sees to.
    """

    def __init__(self, outputs: list[Tensor], is_pending: bool = False) -> None:
        super().__init__()
        self._outputs, self._completion = outputs, _ENDED
        self._registered: Sequence[Tensor] = ()
        self._trigger: Future[list[Tensor]] = Future()
        self._future = self._trigger
        if is_pending:
            self._completion = Completion()
            self._registered = compat.c10d.register_in_flight(self, outputs)
            # C++, and so DDP, takes `set_exception` for a result. A callback that raises does fail.
            self._future = self._trigger.then(lambda _: self._completion.wait() or outputs)
        else:
            self._trigger.set_result(outputs)

    def run(self, collective: Callable[[], None]) -> None:
        """Run it, wake those who wait, and run the future's callbacks, all on this thread."""
        with torch.inference_mode():  # The one mode that may write to any tensor.
            self._completion.run(collective)
        self._trigger.set_result([])

    @compat.eager
    def wait(self, timeout: timedelta | None = None) -> bool:
        """Without a `timeout`, the collective still ends by its group's."""
        if self._completion is _ENDED:
            return True
        seconds = timeout.total_seconds() if timeout else None  # To torch, zero means no limit.
        with compat.c10d.profiler_span("shoal:wait", self._outputs):
            has_ended = self._completion.ended.wait(seconds)
        if not has_ended:
            raise StallError(
                f"The collective did not end within the {seconds:g} s that it was given. It is "
                "still running: wait again, or give a longer timeout."
            )
        registered, self._registered = self._registered, ()
        for tensor in registered:
            compat.c10d.wait_tensor(tensor)  # Or torch would keep this work, and its tensors.
        self._completion.wait()
        return True

    @compat.eager
    def is_completed(self) -> bool:
        return self._completion.ended.is_set()

    @compat.eager
    def is_success(self) -> bool:
        return self._completion.error is None

    @compat.eager
    def exception(self) -> Any:
        return self._completion.error

    @compat.eager
    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @compat.eager
    def get_future(self) -> Future[list[Tensor]]:
        return self._future

    @compat.eager
    def boxed(self) -> Any:
        return compat.c10d.native_owner(self).boxed()
