"""The memory that a shard shares with its views, and the ways in which replicas exchange it."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import final

import torch
from torch import Tensor

from shoal.base.errors import ReplicaLostError, ShoalError
from shoal.base.refusals import is_allowed
from shoal.compat.sharding import is_batched
from shoal.groups.calls import describe, named
from shoal.step.comparing import column_sums, is_comparable
from shoal.step.prepared import PreparedModel
from shoal.tensors.digests import bytes_of
from shoal.whole.boundary import as_plain
from shoal.whole.context import Context

# Every mismatch quotes its call, so this puts the likely repair in the error.
_TOGETHER = (
    "every replica must do this, as each holds only some of its rows. For weights to use on one "
    "replica, first call `strategy.full_state_dict(model)` on all"
)
_ALONE = (
    "Inside `strategy.alone()` a sharded model cannot be called or read, since other replicas hold "
    "most of its weights. Do that on every replica, or load `strategy.full_state_dict(model)` into "
    "a plain model."
)
_DRIFT = (
    "Replicas wrote different values to a sharded tensor: {}. Each keeps only its own rows, so the "
    "result is not one process's. Write the same on every replica, and draw noise from a "
    "`torch.Generator` that all seed alike. If a layer changes its weights according to its input, "
    "as an embedding with `max_norm` does, use `shoal.distribute` in place of `prepare`. If this "
    'is meant, call `shoal.allow("drift")` first.'
)

clock = itertools.count()  # Orders the uses of memory, so that a GPU's side streams know to wait.


@final
class Home:
    """What the shards of one model, and all that are made from them, know of the job."""

    def __init__(self, context: Context, record: PreparedModel) -> None:
        self.context = context
        self.group = context.replica.group
        self.calls = 0  # How many of the model's are running.
        self._record = weakref.ref(record)
        self._loss = ""

    @property
    def is_in_call(self) -> bool:
        """Plain tensors may then differ between replicas, so a shard must meet them whole."""
        return self.calls > 0 or self.context.scope == "own rows"

    def sizes(self, length: int) -> tuple[int, ...]:
        """Each replica's number of rows. As with `torch.chunk`, the last may have none."""
        size = self.group.size
        each = -(-length // size)
        return tuple(min(each, max(length - rank * each, 0)) for rank in range(size))

    def own(self, whole: Tensor) -> Tensor:
        return self.context.communicator.own(whole, 0, self.sizes(whole.shape[0]))

    def cut(self, whole: Tensor, device: torch.device | None = None) -> "Memory":
        """A copy of this replica's rows. Those of a meta tensor have no values yet."""
        own = self.own(whole.detach())
        local = torch.empty(own.shape, dtype=own.dtype, device=device or own.device)
        return Memory(local if own.is_meta else local.copy_(own), whole.shape, self)

    def require_everyone(self) -> None:
        if self.context.scope in ("alone", "trial"):
            raise ShoalError(_ALONE)

    def expect_alike(self, name: str, whole: Tensor) -> None:
        """Have the next backward or step compare a tensor of which each replica keeps its rows.

        Later there would be nothing to compare: shards always add up to one tensor.
        """
        if is_comparable(whole) and not is_allowed("drift"):
            dense = whole.detach().to_dense()
            can_be_summed = dense.is_floating_point() and dense.itemsize > 1
            sums = column_sums(dense if can_be_summed else bytes_of(dense))
            self.context.replica.step.samples.add((_DRIFT, name), sums)

    def parameters(self) -> list[Tensor]:
        record = self._record()
        model = None if record is None else record.model()
        return [] if model is None else [*model.parameters()]

    def join(self, local: Tensor, sizes: tuple[int, ...], doing: str) -> Tensor:
        self.require_everyone()
        doing = f"{doing} of a sharded tensor ({_TOGETHER})"
        try:
            return self.context.communicator.join(local, 0, sizes, doing)
        except ReplicaLostError as error:
            # Safetensors hides the first error and tries again. Only the first names the repair.
            self._loss = self._loss or str(error)
            error.args = (self._loss,)
            raise

    def stack(self, partial: Tensor, doing: str) -> Tensor:
        """All replicas' partial results, along a new first axis."""
        return self.join(partial[None], (1,) * self.group.size, doing)

    def weigh(self, grad: Tensor | None) -> Tensor | None:
        """This replica's contribution to a gradient, whose mean over replicas is the true one."""
        if torch.is_grad_enabled():
            raise ShoalError(
                "The gradient of a sharded parameter cannot be differentiated again. Use "
                "`create_graph=True` only in `torch.autograd.grad` with respect to inputs, or do "
                "not shard this model."
            )
        if grad is not None:
            if is_batched(grad):
                raise ShoalError(
                    "The gradients of a sharded parameter cannot be batched, as by "
                    "`is_grads_batched` or `vectorize`. Take them one at a time."
                )
            grad = as_plain(grad, "a parameter's gradient")
        record = self._record()
        if record is not None and (table := record.gradients) is not None:
            (grad,) = self.context.replica.step.on_gradient(table, None, grad) or (grad,)
        return grad.to_dense() if grad is not None and grad.is_sparse else grad

    def average(self, grad: Tensor) -> Tensor:
        """The true gradient, whole, from this replica's."""
        weighted = self.weigh(grad)
        mean = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        call = named(f"averaging a sharded {describe(grad.dtype, grad.shape)} ({_TOGETHER})")
        if weighted is not None:
            mean.copy_(weighted)
        self.group.all_reduce_many(call, [mean], "mean")
        return mean


@final
class Memory:
    """Stands for a contiguous tensor of `shape`, of whose first axis this replica holds a slice.

    For a while every replica may have the `whole`, which is then what is read and written: during
    a call of its block, or after something such as `numpy()` has asked for an address.
    """

    __slots__ = ("_local", "_wait", "home", "lender", "shape", "used_at", "whole", "writes")

    def __init__(
        self,
        local: Tensor,
        shape: Sequence[int],
        home: Home,
        wait: Callable[[], None] | None = None,
    ) -> None:
        self._local, self.shape, self.home = local.contiguous(), torch.Size(shape), home
        self._wait = wait  # For another stream, which is still computing `local`.
        self.whole: Tensor | None = None
        self.lender = 0  # The `id` of the parameter that a call has borrowed it from, if any.
        self.writes = 0  # Replicas compare this, to find a write that only some of them made.
        self.used_at = next(clock)

    @property
    def is_lent(self) -> bool:
        return bool(self.lender)

    @property
    def dtype(self) -> torch.dtype:
        return self._local.dtype

    @property
    def device(self) -> torch.device:
        return self._local.device

    def rows(self) -> Tensor:
        """This replica's, as they are now."""
        self.used_at = next(clock)
        if self._wait is not None:
            self._wait()
            self._wait = None
        return self._local if self.whole is None else self.home.own(self.whole.detach())

    def gather(self, doing: str) -> Tensor:
        """The `whole`, or else a copy. Every replica calls this."""
        if self.whole is not None:
            return self.whole.detach()
        return self.home.join(self.rows(), self.home.sizes(self.shape[0]), doing)

    def export(self, doing: str) -> Tensor:
        """The `whole`. It stays until the next write by an operator, or call of its block."""
        if self.whole is None:
            with torch.inference_mode(False):
                self.whole = self.gather(doing)
        return self.whole.detach()

    def lend(self, whole: Tensor, parameter: Tensor) -> None:
        """To a call, which ends by releasing it."""
        self.whole, self.lender = whole, id(parameter)

    def release(self) -> None:
        """Keep only this replica's rows, with whatever was written to the `whole`."""
        whole, self.whole, self.lender = self.whole, None, 0
        if whole is not None:
            self.keep(whole)

    def keep(self, whole: Tensor) -> None:
        self.rows().data.copy_(self.home.own(whole.detach()))

    def begin_write(self) -> None:
        if not self.is_lent:
            self.writes += 1
            self.release()
