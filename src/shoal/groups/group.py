"""What a set of replicas can do together, whether they are threads or processes."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shoal import compat
from shoal.base.environment import DEFAULT_TIMEOUT
from shoal.base.errors import MismatchError, ReplicaLostError, holders
from shoal.base.forks import Creator
from shoal.cluster.deadline import Deadline, call_site
from shoal.cluster.job import Job
from shoal.cluster.machine import Process
from shoal.cluster.signed_store import SignedStore
from shoal.groups.background import Handle, TaskQueue
from shoal.groups.calls import Call, Op, all_reduce_call, describe, named
from shoal.groups.plain import are_plain, as_plain, form_of, write_back
from shoal.tensors.digests import digest
from shoal.tensors.host_copy import HostCopy

# Dtypes that are summed in a wider one: so as to round only once, or because Gloo lacks them.
WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int16: torch.int32,
    torch.bool: torch.int32,
}


class Origin(NamedTuple):
    """The job that a group of workers belongs to, and the store through which it formed."""

    job: Job
    store: SignedStore
    processes: Sequence[Process]


class GroupSpec(NamedTuple):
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
    return b"%b\n%b" % (
        json.dumps([*map(len, payloads)]).encode(),
        b"".join(payloads),
    )


def split_payloads(joined: bytes) -> list[bytes]:
    lengths, _, data = joined.partition(b"\n")
    return [data[start:stop] for start, stop in pairwise([0, *accumulate(json.loads(lengths))])]


def raise_closed() -> NoReturn:
    raise ReplicaLostError(
        "This replica has left its group, by `close()` or after an earlier error. "
        "To go on, create a new strategy in every process."
    )


class Group(ABC):
    """One replica's end of a group.

    Every member calls the same collectives in the same order. If they do not, all raise
    `MismatchError` and nothing changes; if one is gone or late, the others raise
    `ReplicaLostError` or `StallError`. Results are bit-identical on all members.
    """

    def __init__(self, spec: GroupSpec) -> None:
        self.rank = spec.rank
        self.size = len(spec.members)
        self.members = spec.members
        self.transport = spec.transport
        self.reason = spec.reason
        self.spans_hosts = spec.spans_hosts
        self.on_gpus = spec.on_gpus
        self.origin = spec.origin
        self.overlaps = bool(spec.lanes)  # Whether `all_reduce_async` runs beside its caller.
        self.on_nccl = False  # If so, that holds for CUDA tensors only, and `post` does not wait.
        self.remark = ""  # Something this member did that could explain a later mismatch.
        self.advise: Callable[[], str] = str  # More for the end of such an error.
        # Runs before each call on NCCL, other than `all_reduce_async`, which it may call.
        self.before_gpu_call: Callable[[], object] = tuple
        # A fast path for `all_reduce`. It is an attribute so that it can be a C method.
        self.try_all_reduce: Callable[[Any, Any], bool] = lambda tensor, op: False
        self._deadline = Deadline(spec.rank, spec.members, spec.timeout)
        self._is_lenient = spec.is_lenient
        self._is_closed = False
        self._creator = Creator()
        self._lanes = deque((lane, TaskQueue("shoal-lane")) for lane in spec.lanes)

    @property
    def host(self) -> "Group | None":
        """The members, this one among them, that are processes able to share memory."""
        return None

    @property
    def timeout(self) -> float:
        return self._deadline.timeout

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
        self._is_closed, self.origin = True, None
        while self._lanes:
            lane, queue = self._lanes.pop()
            queue.close()
            lane.close()
            queue.close()  # Closing the lane has ended any call that was stuck in it.
        self._disconnect()

    @abstractmethod
    def _disconnect(self) -> None: ...

    # A transport supplies three primitives, which report a mismatch rather than raise it.
    # Their tensors are contiguous, real and detached. A mismatch is None or False.

    @abstractmethod
    def _all_gather_bytes(self, call: Call, payload: bytes) -> list[bytes] | None: ...

    @abstractmethod
    def _reduce(self, call: Call, tensors: list[Tensor], op: Op) -> bool:
        """Combine in place. The tensors have one dtype and device."""

    def _reduce_agreed(self, call: Call, tensors: list[Tensor], op: Op, route: Route) -> None:
        """As `_reduce`, when all are known to be in this call: a costly check may be skipped."""
        if not self._reduce(call, tensors, op):
            self._mismatch(call)

    @abstractmethod
    def _broadcast_many(self, call: Call, tensors: list[Tensor], roots: Sequence[int]) -> bool: ...

    def all_gather_bytes(self, call: Call, payload: bytes = b"") -> list[bytes]:
        """Wait for all members, and return each one's payload."""
        self._require_usable()
        if self.size == 1:
            return [payload]
        return self._all_gather_bytes(call, payload) or self._mismatch(call)

    def post(self, check: Callable[[], Any], needs: Sequence[HostCopy] = ()) -> Handle:
        """Run `check`, which may use collectives on the CPU, once the copies it `needs` are ready.

        On NCCL this returns at once, and a failure ends the group: a later call raises it. Checks
        keep their order among the group's calls, so other members may run theirs in a plain call.
        """
        return Handle.of(check())

    def settle(self) -> None:  # noqa: B027
        """Wait for the checks that were posted, and for the collectives that GPUs have queued."""

    def barrier(self) -> None:
        self.all_gather_bytes(named("barrier()"))

    def checksum(self, tensors: Sequence[Tensor]) -> int:
        """A digest of tensors' values, for members to compare. It involves no other member."""
        return digest(tensors)

    def persistent_checksum(self, tensors: Sequence[Tensor]) -> Callable[[], int]:
        """`checksum`, set up once for contiguous CPU tensors whose memory never moves."""
        return partial(self.checksum, tensors)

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
        if route is not None and not route.fuse and len(tensors) > 1:
            for tensor in tensors:
                self.all_reduce_many(call, [tensor], op, route)
            return
        combine = partial(Group._reduce_agreed, self) if route is None else self._reduce_agreed
        route = route or Route()
        if len(forms := set(map(form_of, tensors))) == 1 and are_plain(forms.pop(), tensors):
            combine(call, list(tensors), op, route)
            return compat.mark_changed(tensors)
        kinds: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            kinds.setdefault(tensor.is_sparse or (tensor.dtype, tensor.is_cpu), []).append(tensor)
        sparse = kinds.pop(True, [])
        for alike in kinds.values():
            plain = [as_plain(tensor) for tensor in alike]
            combine(call, plain, op, route)
            write_back(alike, plain)
        for tensor in sparse:
            self._reduce_sparse(call, tensor, op)

    def all_reduce_async(
        self, call: Call, tensors: Sequence[Tensor], op: Op, route: Route | None = None
    ) -> Handle:
        """Start `all_reduce_many`. Leave the tensors alone until the handle's `wait` returns.

        With lanes, members' asynchronous calls are matched in their own order, whatever blocking
        calls come between. Elsewhere, and on NCCL too, all calls have one order.
        """
        handle = Handle()
        if self._lanes and self._creator.is_running:
            # Lanes take turns: while one's tensors cross the network, the other's are summed
            # within the host.
            lane, queue = self._lanes[0]
            self._lanes.rotate()
            collective = partial(lane.all_reduce_many, call, list(tensors), op, route)
            queue.submit(partial(handle.run, collective))
        else:
            handle.run(partial(self.all_reduce_many, call, tensors, op, route))
        return handle

    def broadcast_many(self, call: Call, tensors: Sequence[Tensor], roots: Sequence[int]) -> None:
        """Broadcast many dense tensors in place and at once, each from its own root."""
        self._require_usable()
        if self.size == 1:
            return
        plain = [as_plain(tensor) for tensor in tensors]
        if not self._broadcast_many(call, plain, roots):
            self._mismatch(call)
        received = [i for i, root in enumerate(roots) if root != self.rank]
        write_back([tensors[i] for i in received], [plain[i] for i in received])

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
        if tensor.is_sparse:
            mine = tensor.detach().coalesce()
            shapes, _ = self._shapes(named(f"{call.text} (sparse)"), mine)
            indices, values = self.gather(call, mine.indices()), self.gather(call, mine.values())
            return [
                torch.sparse_coo_tensor(
                    *part, device=tensor.device, is_coalesced=True, check_invariants=False
                )
                for part in zip(indices, values, shapes, strict=True)
            ]
        shapes, device = self._shapes(call, tensor)
        gathered = [tensor.new_empty(shape, device=device) for shape in shapes]
        gathered[self.rank].copy_(tensor.detach())
        self.broadcast_many(call, gathered, range(self.size))
        return gathered

    def raise_mismatch(self, doing: str, problem: str, repair: str) -> NoReturn:
        """Raise `MismatchError` with what each member is `doing`. Every member calls this."""
        account = doing + call_site() + (f" ({self.remark})" if self.remark else "")
        # A worker with several replicas sends a text for each, since its peers may have found the
        # mismatch in the `NestedGroup` of all replicas, whose leaders send that.
        is_nested = self.origin is not None and max(map(len, self.members)) > 1
        payload = account.encode()
        payload = join_payloads([payload] * len(self.members[self.rank])) if is_nested else payload
        payloads = self._all_gather_bytes(named("explaining a mismatch"), payload) or []
        by_replica = {
            replica: text.decode()
            for replicas, theirs in zip(self.members, payloads, strict=False)
            for replica, text in zip(
                replicas, split_payloads(theirs) if is_nested else [theirs], strict=False
            )
        }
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
        is_excused = self._is_lenient and waited < 2 * self._deadline.timeout
        self._deadline.check(call.text, 0.0 if is_excused else waited, missing, departed)

    def _mismatch(self, call: Call) -> NoReturn:
        self.raise_mismatch(
            call.text,
            "Replicas made different calls",
            "Every replica must make the same calls in the same order, with the same shapes and "
            "dtypes. To stop together use `strategy.any`; to sit a batch out, `strategy.weigh(0)`; "
            f"to run a model with BatchNorm on one replica, `model.eval()`.{self.advise()}",
        )

    def _shapes(self, call: Call, tensor: Tensor) -> tuple[list[list[int]], torch.device]:
        """Each member's, and where all can hold them: `torch.empty(0)` is a CPU tensor."""
        typed = named(f"{call.text} of {tensor.dtype}")
        mine = json.dumps([tensor.shape, tensor.is_cuda]).encode()
        shapes, on_gpus = zip(*map(json.loads, self.all_gather_bytes(typed, mine)), strict=True)
        moves = self.on_nccl and any(on_gpus) and not tensor.is_cuda
        return [*shapes], torch.device("cuda") if moves else tensor.device

    @torch.no_grad()
    def _reduce_sparse(self, call: Call, tensor: Tensor, op: Op) -> None:
        parts = self.gather(
            named(f"{call.text} in {tensor.sparse_dim()} sparse dimensions"), tensor
        )
        indices = torch.cat([part.indices() for part in parts], 1)
        values = torch.cat([part.values() for part in parts])
        total = torch.sparse_coo_tensor(
            indices, values, tensor.shape, device=tensor.device, check_invariants=False
        )
        tensor.copy_(total.coalesce() / self.size if op == "mean" else total.coalesce())


def reduce_in_rank_order(parts: Sequence[Tensor], op: Op, reuse_first: bool = False) -> Tensor:
    """Combine from rank 0 up, rounding 16-bit floats once: what every transport must compute."""
    dtype = parts[0].dtype
    total = parts[0].to(
        torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype, copy=not reuse_first
    )
    for part in parts[1:]:
        if op in ("min", "max"):
            (torch.minimum if op == "min" else torch.maximum)(
                total, part.to(total.device), out=total
            )
        else:
            total.add_(part.to(total.device))
    return (total.div_(len(parts)) if op == "mean" else total).to(dtype)
