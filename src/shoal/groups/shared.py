"""A group of processes on one host, which talk through shared memory and the C kernel."""

import mmap
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import NoReturn, final, get_args

from torch import Tensor, nn

from shoal import compat
from shoal.base import timeline
from shoal.cluster.machine import usable_cores
from shoal.groups import _kernel
from shoal.groups.calls import REAL_DTYPES, Call, Op, all_reduce_call
from shoal.groups.group import Group, GroupSpec, Route, raise_closed

# Numbered as in kernel/.
_REDUCE, _REDUCE_SCATTER, _BROADCAST = range(3)
_OPS = {op: code for code, op in enumerate(get_args(Op))}
_DTYPES = {dtype: code for code, dtype in enumerate(REAL_DTYPES)}

# Waking from sleep costs tens of microseconds, so a replica with a core to itself polls through the
# ordinary jitter of a step. One that shares a core sleeps at once, to let the latecomer run.
_SPIN_NS = 5_000_000

_kernel.configure(compat.DLPACK_FUNCTIONS, Tensor, nn.Parameter, Tensor.is_neg, compat.mark_changed)


@final
class SharedMemoryGroup(Group):
    def __init__(self, spec: GroupSpec, region: mmap.mmap, may_spin: bool) -> None:
        super().__init__(spec)
        self._reaches = attrgetter("is_cpu")
        spin_ns = _SPIN_NS if may_spin and self.size <= usable_cores() else 0
        self._channel = _kernel.Channel(region, self.rank, self.size, spin_ns, weakref.proxy(self))
        if not timeline.IS_ON:  # A small all-reduce takes no longer than a call in Python would.
            self.try_all_reduce = self._channel.try_all_reduce
        self._finalizer = weakref.finalize(self, self._channel.leave)

    @property
    def host(self) -> Group:
        return self

    def rounds(self, is_exact: bool = False) -> int:
        return self._channel.round

    def _disconnect(self) -> None:
        self._finalizer.detach()
        self._channel.leave()

    @timeline.timed("exchange")  # Callers have just gathered, so nobody is waited for here.
    def try_all_reduce_many(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        return self._channel.try_reduce(call, tensors, _OPS[op])

    @timeline.timed("waiting")
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        limit = _kernel.PAYLOAD_BYTES
        payloads = chunks = self._channel.all_gather(call, payload[:limit])
        while payloads and chunks and limit in map(len, chunks):  # More follows a full chunk.
            payload = payload[limit:]
            chunks = self._channel.all_gather(call, payload[:limit])
            payloads = chunks and [*map(bytes.__add__, payloads, chunks)]
        return payloads

    def _reduce(self, call: Call, tensors: list[Tensor], op: Op, route: Route | None) -> None:
        self._run(call, _REDUCE, _segments(tensors), _DTYPES[tensors[0].dtype], _OPS[op])

    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None:
        self._run(call, _BROADCAST, _segments(tensors, roots))

    def reduce_scatter_into(self, call: Call, output: Tensor, tensor: Tensor, op: Op) -> None:
        if not (tensor.is_cpu and tensor.dtype in _DTYPES):
            return super().reduce_scatter_into(call, output, tensor, op)
        segments = _segments([output, tensor])
        self._run(call, _REDUCE_SCATTER, segments, _DTYPES[tensor.dtype], _OPS[op])

    def persistent_broadcast(
        self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int]
    ) -> Callable[[], None]:
        if not all(map(self._reaches, tensors)):
            return super().persistent_broadcast(call, tensors, roots)
        segments = _segments(tensors, roots)

        def broadcast() -> None:
            self._run(call, _BROADCAST, segments)
            compat.mark_changed(tensors)

        return broadcast

    @timeline.timed("exchange", waited_ns=attrgetter("_channel.waited_ns"))
    def _run(self, call: Call, kind: int, segments: bytes, *dtype_and_op: int) -> None:
        self._channel.run(call, kind, segments, *dtype_and_op)

    # ---- For the kernel ----

    def _plan(self, tensor: Tensor, op: Op) -> tuple[Call, int]:
        return all_reduce_call(op, tensor.dtype, tensor.shape), _OPS[op]

    def _on_closed(self, call: Call) -> NoReturn:
        self._require_usable()
        raise_closed()

    def _on_wait(self, call: Call, seconds: float) -> None:
        def missing() -> dict[int, str]:
            return {r: state for r, state in enumerate(self._channel.states()) if state != "+"}

        # Read deaths before arrivals: a member that arrives and then dies is not lost.
        departed = {r: "died" for r in missing() if self.processes[r].has_died()}
        states = missing()
        departed |= {r: "left the job" for r, state in states.items() if state == "x"}
        self._check_deadline(call, seconds, [*states], departed)


def _segments(tensors: Sequence[Tensor], roots: Iterable[int] = repeat(0)) -> bytes:
    """Each tensor's address, length and root, as the kernel's array of `struct segment`."""
    addresses, lengths = map(Tensor.data_ptr, tensors), map(attrgetter("nbytes"), tensors)
    return array("Q", chain.from_iterable(zip(addresses, lengths, roots, strict=False))).tobytes()
