"""The private parts of torch.distributed that a process group written in Python needs."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.compat.borrowing import borrow

_c10d: Any = borrow("torch._C._distributed_c10d")

AllgatherOptions = borrow("torch._C._distributed_c10d.AllgatherOptions")

# A span in `torch.profiler`, from a name and the tensors whose shapes it shows. While nothing is
# profiled it costs a fraction of a microsecond, where `record_function` costs several.
profiler_span: Callable[[str, list[Tensor]], AbstractContextManager[None]] = borrow(
    "torch._C._profiler._RecordFunctionFast"
)


class _Courier(dist.ProcessGroup):
    """Carries a work through C++, which puts whatever a Python group returns in an owner."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._work = work

    def barrier(self, opts: object) -> dist.Work:  # type: ignore[override]
        return self._work


def native_owner(work: dist.Work) -> dist.Work:
    """A C++ work that keeps `work` alive, and forwards `wait` and `get_future` to it.

    A Python subclass of `Work` has two halves. C++ code that is handed one holds only its own
    half, and once the Python half is freed, `wait` on the other never returns.
    """
    return dist.ProcessGroup.barrier(_Courier(work), _c10d.BarrierOptions())


@functools.cache
def keep_alive_in_ddp(kind: type[dist.Work]) -> None:
    """Have DDP's reducer take works of this `kind`, and of no other, in a `native_owner`.

    Under `join`, forward hands the reducer a work and drops it, and backward waits for it.
    """
    hand_over = _c10d.Reducer._set_forward_pass_work_handle

    def hand_over_owner(reducer: Any, work: dist.Work, *rest: Any) -> None:
        hand_over(reducer, native_owner(work) if isinstance(work, kind) else work, *rest)

    _c10d.Reducer._set_forward_pass_work_handle = hand_over_owner


def register_in_flight(work: dist.Work, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Let `wait_tensor` wait for `work`, and return the tensors for which it now will.

    As on torch's own groups, that is only within `allow_inflight_collective_as_graph_input_ctx`.
    """
    registered = outputs if _c10d._allow_inflight_collective_as_graph_input() else ()
    for tensor in registered:
        _c10d._register_work(tensor, work)
    return registered


def wait_tensor(tensor: Tensor) -> None:
    """Wait for the works that are registered for `tensor`, and have torch forget them."""
    torch.ops._c10d_functional.wait_tensor(tensor)
