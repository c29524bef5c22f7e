"""What a set of replicas can do together, whether they are threads or processes."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import methodcaller
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shoal.base.environment import DEFAULT_TIMEOUT
from shoal.base.errors import MismatchError, ReplicaLostError, holders
from shoal.base.forks import Creator
from shoal.cluster.deadline import Deadline, call_site
from shoal.cluster.job import Job
from shoal.cluster.machine import Process
from shoal.cluster.signed_store import SignedStore
from shoal.groups.background import Completion, TaskQueue
from shoal.groups.calls import Call, Op, all_reduce_call, describe, named
from shoal.groups.packing import run_in_place
from shoal.tensors.host_copy import HostCopy

# Dtypes that are summed in a wider one: so as to round only once, or because Gloo lacks them.
WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int16: torch.int32,
    torch.bool: torch.int32,
}
_EXTREMES = {"min": torch.minimum, "max": torch.maximum}


class Origin(NamedTuple):
    """The job that a group of workers belongs to, and the store through which it formed."""

    job: Job
    store: SignedStore
    processes: Sequence[Process]


@dataclass(eq=False, repr=False)
class GroupSpec:
    """Everything about a group that is settled when it forms."""

    rank: int
    members: Sequence[Sequence[int]]  # The replicas that each member speaks for.
    transport: str
    reason: str = ""  # Why that transport.
    spans_hosts: bool = False
    on_gpus: bool = False
    processes: Sequence[Process] = ()
    timeout: float = DEFAULT_TIMEOUT
    origin: Origin | None = None
    lanes: Sequence["Group"] = ()  # Further groups of the same members, for asynchronous calls.
    is_lenient: bool = False  # Another group watches the same waits, and names a culprit better.


class Route(NamedTuple):
    """How an all-reduce is to travel between hosts."""

    fuse: bool = True
    hierarchical: bool = True
    compress: bool = False  # To bfloat16.
    widen: bool = True  # Whether 16-bit floats travel as float32, and so are rounded only once.


def join_payloads(payloads: Sequence[bytes]) -> bytes:
    return b"%b\n%b" % (json.dumps([*map(len, payloads)]).encode(), b"".join(payloads))


def split_payloads(joined: bytes) -> list[bytes]:
    lengths, _, data = joined.partition(b"\n")
    return [data[start:stop] for start, stop in pairwise([0, *accumulate(json.loads(lengths))])]


def raise_closed() -> NoReturn:
    raise ReplicaLostError(
        "This replica has left its group, by `close()` or after an earlier error. "
        "To go on, create a new strategy in every process."
    )


class Group(GroupSpec, ABC):
    """One replica's end of a group.

    Every member calls the same collectives in the same order. If they do not, all raise
    `MismatchError` and nothing changes; if one is gone or late, the others raise
    `ReplicaLostError` or `StallError`. Results are bit-identical on all members.
    """

    def __init__(self, spec: GroupSpec) -> None:
        super().__init__(**vars(spec))
        self.size = len(spec.members)
        self.overlaps = bool(spec.lanes)  # Whether `all_reduce_async` runs beside its caller.
        self.on_nccl = False  # If so, that holds for CUDA tensors only, and `post` does not wait.
        self.remark = ""  # Something this member did that could explain a later mismatch.
        self.advise: Callable[[], str] = str  # More for the end of such an error.
        # Runs before each call on NCCL, other than `all_reduce_async`, which it may call.
        self.before_gpu_call: Callable[[], object] = tuple
        # A fast path for `all_reduce`. It is an attribute so that it can be a C method.
        self.try_all_reduce: Callable[[Any, Any], bool] = lambda tensor, op: False
        self._reaches: Callable[[Tensor], bool] = lambda tensor: True  # Or it needs the host.
        self._deadline = Deadline(spec.rank, spec.members, spec.timeout)
        self._is_closed = False
        self._creator = Creator()
        self._lanes = deque((lane, TaskQueue("shoal-lane")) for lane in spec.lanes)

    @property
    def host(self) -> "Group | None":
        """The members, this one among them, that are processes able to share memory."""
        return None

    def rounds(self, is_exact: bool = False) -> int:
        """A count that grows as a process enters a collective, and is the same for all after it.

        Any thread may ask. It lags by the checks that are posted, unless the caller waits for
        those, with `is_exact`. Groups of threads keep no count.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Leave the group, and free its threads, descriptors and memory. It may be repeated.

        This is not a collective. Members that wait for this one raise `ReplicaLostError`, as do
        this member's later calls, and asynchronous ones that do not end within a moment.
        """
        if self._is_closed:
            return
        self._is_closed, self.origin = True, None
        while self._lanes:
            lane, queue = self._lanes.pop()
            queue.close()
            lane.close()
            queue.close()  # Closing the lane has ended any call that was stuck in it.
        self._disconnect()

    @abstractmethod
    def _disconnect(self) -> None: ...

    # A transport supplies three primitives. Their tensors are plain, as `packing` makes them.

    @abstractmethod
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None:
        """None if members are in different calls. The other primitives raise in that case."""

    @abstractmethod
    def _reduce(self, call: Call, tensors: list[Tensor], op: Op, route: Route | None) -> None:
        """Combine tensors of one dtype and device in place. With a `route`, no check is needed."""

    @abstractmethod
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> None: ...

    def all_gather_bytes(self, call: Call, payload: bytes = b"") -> list[bytes]:
        """Wait for all members, and return each one's payload."""
        self._require_usable()
        if self.size == 1:
            return [payload]
        return self._all_gather_bytes(call, payload) or self._mismatch(call)

    def post(self, check: Callable[[], Any], needs: Sequence[HostCopy] = ()) -> Completion:
        """Run `check`, which may use collectives on the CPU, once the copies it `needs` are ready.

        On NCCL this returns at once, and a failure ends the group: a later call raises it. Checks
        keep their order among the group's calls, so other members may run theirs in a plain call.
        """
        return Completion.of(check())

    def settle(self) -> None:
        """Wait for the checks that were posted, and for the collectives that GPUs have queued."""

    def barrier(self) -> None:
        self.all_gather_bytes(named("barrier()"))

    def try_all_reduce_many(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        """A fast path for `all_reduce_many`.

        False means that nothing was sent: the transport has no such path, or the tensors are
        unusual or overlap. Members need not agree on taking it.
        """
        return False

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        """Replace a dense or sparse COO tensor by its combination over all members."""
        if not self.try_all_reduce(tensor, op):
            call = all_reduce_call(op, tensor.dtype, tensor.shape, tensor.is_sparse)
            self.all_reduce_many(call, [tensor], op)

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        """Replace a dense or sparse COO tensor by `root`'s."""
        what = describe(tensor.dtype, tensor.shape, tensor.is_sparse)
        call = named(f"broadcast({what}, root={root})")
        if tensor.is_sparse:
            with torch.no_grad():
                tensor.copy_(self.gather(call, tensor)[root])
        else:
            self.broadcast_many(call, [tensor], [root])

    def all_reduce_many(
        self, call: Call, tensors: Sequence[Tensor], op: Op, route: Route | None = None
    ) -> None:
        """All-reduce many tensors in place, in one exchange for each dtype.

        Give a `route` only when members have just established that they all make this call.
        """
        self._require_usable()
        if self.size == 1:
            return
        kinds: dict[object, list[Tensor]] = {}
        for index, tensor in enumerate(tensors):
            kind = index if route and not route.fuse else (tensor.dtype, tensor.is_cpu)
            kinds.setdefault("sparse" if tensor.is_sparse else kind, []).append(tensor)
        sparse = kinds.pop("sparse", [])
        for alike in kinds.values():
            run_in_place(lambda plain: self._reduce(call, plain, op, route), alike, self._reaches)
        for tensor in sparse:
            self._reduce_sparse(call, tensor, op)

    def all_reduce_async(
        self, call: Call, tensors: Sequence[Tensor], op: Op, route: Route | None = None
    ) -> Completion:
        """Start `all_reduce_many`. Leave the tensors alone until its `wait` returns.

        With lanes, members' asynchronous calls are matched in their own order, whatever blocking
        calls come between. Elsewhere, and on NCCL too, all calls have one order.
        """
        # Lanes take turns: one's tensors cross the network while a host sums the other's.
        self._lanes.rotate()
        return self.on_lane(methodcaller("all_reduce_many", call, list(tensors), op, route))

    def on_lane(self, collective: Callable[[Any], object]) -> Completion:
        """Start `collective(lane)` on the current lane's thread; without lanes, run it here."""
        completion = Completion()
        if self._lanes and self._creator.is_running:
            lane, queue = self._lanes[0]
            queue.submit(partial(completion.run, partial(collective, lane)))
        else:
            completion.run(partial(collective, self))
        return completion

    def broadcast_many(self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int]) -> None:
        """Broadcast many dense tensors in place and at once, each from its own root."""
        self._require_usable()
        if self.size > 1:
            received = [root != self.rank for root in roots]
            broadcast = partial(self._broadcast_many, call, roots=roots)
            run_in_place(broadcast, tensors, self._reaches, received)

    def all_gather_into(self, call: Call, output: Tensor, tensor: Tensor) -> None:
        """Fill the rows of a contiguous `output` with the members' tensors, of one shape."""
        output[self.rank].copy_(tensor)
        self.broadcast_many(call, output.unbind(), range(self.size))

    def reduce_scatter_into(self, call: Call, output: Tensor, tensor: Tensor, op: Op) -> None:
        """Fill `output` with this member's part of the combined `tensor`, which has one for each.

        Both are contiguous and detached. Where a transport has no better way, it combines them all.
        """
        total = tensor.clone()
        self.all_reduce_many(call, [total], op)
        output.copy_(total.view(self.size, *output.shape)[self.rank])

    def persistent_broadcast(
        self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int]
    ) -> Callable[[], None]:
        """`broadcast_many`, set up once for contiguous tensors whose memory never moves."""
        return partial(self.broadcast_many, call, tensors, roots)

    def gather(self, call: Call, tensor: Tensor) -> list[Tensor]:
        """Every member's tensor. Shapes may differ; dtypes may not."""
        # A sparse tensor's parts are gathered in turn, and its shape travels first like any other.
        typed = named(f"{call.text}{' (sparse)' * tensor.is_sparse} of {tensor.dtype}")
        mine = json.dumps([tensor.shape, tensor.is_cuda]).encode()
        shapes, on_gpus = zip(*map(json.loads, self.all_gather_bytes(typed, mine)), strict=True)
        if tensor.is_sparse:
            tensor = tensor.detach().coalesce()
            parts = self.gather(call, tensor.indices()), self.gather(call, tensor.values()), shapes
            return [*map(partial(_sparse, is_coalesced=True), *parts)]
        # An idle member's `torch.empty(0)` is a CPU tensor, but it must receive where others send.
        moves = self.on_nccl and any(on_gpus) and not tensor.is_cuda
        gathered = [tensor.new_empty(s, device="cuda" if moves else tensor.device) for s in shapes]
        gathered[self.rank].copy_(tensor.detach())
        self.broadcast_many(call, gathered, range(self.size))
        return gathered

    def raise_mismatch(self, doing: str, problem: str, repair: str) -> NoReturn:
        """Raise `MismatchError` with what each member is `doing`. Every member calls this."""
        account = doing + call_site() + (f" ({self.remark})" if self.remark else "")
        # A worker with several replicas sends a text for each, since its peers may have found the
        # mismatch in the `NestedGroup` of all replicas, whose leaders send that.
        is_workers, own = self.origin is not None, account.encode()
        own = join_payloads([own] * len(self.members[self.rank])) if is_workers else own
        payloads = self._all_gather_bytes(named("explaining a mismatch"), own) or []
        by_replica: dict[int, str] = {}
        for replicas, theirs in zip(self.members, payloads, strict=False):
            texts = split_payloads(theirs) if is_workers else [theirs]
            by_replica.update(zip(replicas, map(bytes.decode, texts), strict=False))
        lines = [f"  {who}: {what}" for what, who in holders(by_replica).items()]
        raise MismatchError("\n".join([f"{problem}:", *lines, repair]))

    def _require_usable(self) -> None:
        if self._is_closed:
            raise_closed()
        if self.size > 1:
            self._creator.require("collectives")

    def _check_deadline(
        self, call: Call, waited: float, missing: Sequence[int], departed: dict[int, str]
    ) -> None:
        """Warn or raise about a wait. A lenient group lets the other group time out first."""
        is_excused = self.is_lenient and waited < 2 * self.timeout
        self._deadline.check(call.text, 0.0 if is_excused else waited, missing, departed)

    def _mismatch(self, call: Call) -> NoReturn:
        self.raise_mismatch(
            call.text,
            "Replicas made different calls",
            "Every replica must make the same calls in the same order, with the same shapes and "
            "dtypes. To stop together use `strategy.any`; to sit a batch out, `strategy.weigh(0)`; "
            f"to run a model with BatchNorm on one replica, `model.eval()`.{self.advise()}",
        )

    @torch.no_grad()
    def _reduce_sparse(self, call: Call, tensor: Tensor, op: Op) -> None:
        parts = self.gather(named(f"{call.text} in {tensor.sparse_dim()} sparse axes"), tensor)
        indices = torch.cat([part.indices() for part in parts], 1)
        total = _sparse(indices, torch.cat([part.values() for part in parts]), tensor.shape)
        tensor.copy_(total.coalesce() / self.size if op == "mean" else total.coalesce())


def _sparse(indices: Tensor, values: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, [*shape], device=values.device, check_invariants=False, **options
    )


def reduce_in_rank_order(parts: Sequence[Tensor], op: Op, reuse_first: bool = False) -> Tensor:
    """Combine from rank 0 up, rounding 16-bit floats once: what every transport must compute."""
    dtype = parts[0].dtype
    wide = WIDER.get(dtype, dtype) if dtype.is_floating_point else dtype
    total = parts[0].to(wide, copy=not reuse_first)
    for part in parts[1:]:
        if op in _EXTREMES:
            _EXTREMES[op](total, part.to(total.device), out=total)
        else:
            total.add_(part.to(total.device))
    return (total.div_(len(parts)) if op == "mean" else total).to(dtype)
