"""The collectives behind split tensors. None of them is seen by autograd."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.groups.calls import describe, named
from shoal.groups.group import Group
from shoal.groups.zero_rows import all_reduce_gradient
from shoal.step.samples import DIFFERENT_LOSSES, Held, Samples, samples_for

Sizes = tuple[int, ...]  # The length of each replica's part, in order.

_SUM_TO_GATHER_BYTES = 64 << 10


@dataclass
class SharedState:
    """What a replica's communicators have in common."""

    refusal: str | None = None  # Why no collective is possible now, if that is so.
    called: "Communicator | None" = None  # That of the model whose forward is running.


class Communicator:
    """One replica's end. Every replica makes the same calls, or all raise `MismatchError`.

    Each model has its own, which counts what is gathered in its calls, and from its results later.
    """

    def __init__(
        self, group: Group, samples: Samples | None = None, shared: SharedState | None = None
    ) -> None:
        self.group = group
        self.rank = group.rank
        self.size = group.size
        self.gathered: Counter[str] = Counter()  # Bytes, by the operation that needed them whole.
        self.output_bytes = 0  # Of small outputs, which are gathered as a matter of course.
        self.is_decoding = False  # Whether its model has filled a cache that it was given.
        # What last reordered that cache on a GPU, when, and its values. See `rules/decoding.py`.
        self.beams: tuple[Tensor | None, object, tuple[int, ...]] = None, None, ()
        self.spread_bytes = 0  # Of results that stayed split because a narrow factor was gathered.
        self.shared = shared or SharedState()
        self.samples = samples or samples_for(group)

    def note_operands(self, values: Sequence[Any], operator: str) -> None:
        """What meets a split tensor, such as a loss's labels, must be the same on every replica.

        They are held until the result is used: one replica alone may compute what nobody reads.
        A number counts only on the way to a gradient. A metric may well be divided by a time.
        """
        if self.shared.refusal is None:
            is_learned = compat.backward_id() != compat.NO_BACKWARD
            is_learned |= any(map(getattr, values, repeat("requires_grad"), repeat(False)))
            kinds = (Tensor, float) if is_learned else Tensor
            operands = compress(values, map(isinstance, values, repeat(kinds)))
            subject = DIFFERENT_LOSSES, f"an operand of {operator}"
            if taken := self.samples.take_among(subject, operands):
                self.samples.held[id(taken)] = taken

    def use(self, operands: Held) -> None:
        """Every replica is about to use a result of these, so they are now to be compared."""
        if operands and self.shared.refusal is None:
            self.samples.release(operands)

    def own(self, whole: Tensor, axis: int, sizes: Sizes) -> Tensor:
        """A view of this replica's part of a plain tensor."""
        return whole.narrow(axis, sum(sizes[: self.rank]), sizes[self.rank])

    def gather(self, local: Tensor, axis: int, sizes: Sizes, reason: str) -> Tensor:
        """The contiguous whole of which `local` is a part, counted against `reason`."""
        self.begin_reading(reason)
        whole = self.join(local, axis, sizes, _reading(reason))
        (self.shared.called or self).gathered[reason] += whole.nbytes
        return whole

    def join(self, local: Tensor, axis: int, sizes: Sizes, doing: str) -> Tensor:
        """`gather`, for what was meant to be whole and so is not counted."""
        shape = [*local.shape]
        shape[axis] = sum(sizes)
        whole = local.new_empty(shape)
        if whole.numel():
            parts = whole.tensor_split([*accumulate(sizes[:-1])], axis)
            parts[self.rank].copy_(local.detach())
            call = named(f"{doing}: {describe(whole.dtype, shape)} along axis {axis}")
            self.group.broadcast_many(call, parts, range(self.size))
        return whole

    def join_output(self, local: Tensor, axis: int, sizes: Sizes) -> Tensor:
        """`join`, by a faster way for small outputs, when replicas are known to be in one call."""
        rows, total, before = sizes[self.rank], sum(sizes), sum(sizes[: self.rank])
        nbytes = 0 if 0 in sizes else local.nbytes // rows * total
        if not (local.is_floating_point() and 0 < nbytes <= _SUM_TO_GATHER_BYTES):
            whole = self.join(local, axis, sizes, "gathering a module's output")
            self.output_bytes += whole.nbytes
            return whole
        self.output_bytes += nbytes
        # One all-reduce does it: adding -0.0 changes no number, not even a zero's sign.
        widths = [0, 0] * (local.ndim - 1 - axis) + [before, total - before - rows]
        whole = torch.constant_pad_nd(local, widths, -0.0).contiguous()
        self.group.all_reduce(whole)
        return whole

    def total(self, part: Tensor, reason: str) -> Tensor:
        """Sum a tensor over replicas in place, and return it."""
        self.begin_reading(reason)
        call = named(f"{_reading(reason)}: sum of {describe(part.dtype, part.shape)}")
        all_reduce_gradient(self.group, call, part, "sum")
        return part

    def stack(self, partial: Tensor, sizes: Sizes, reason: str) -> Tensor:
        """The small partial results of the replicas that have rows, along a new first axis."""
        self.begin_reading(reason)
        counts = tuple(min(size, 1) for size in sizes)
        return self.join(partial[None][: counts[self.rank]], 0, counts, _reading(reason))

    def share_counts(self, count: int, reason: str) -> Sizes:
        """Every replica's `count`."""
        self.begin_reading(reason)
        return tuple(map(int, self.group.all_gather_bytes(named(_reading(reason)), b"%d" % count)))

    def begin_reading(self, reason: str) -> None:
        """Before any exchange of rows. In an evaluation it compares what has been noted."""
        if self.shared.refusal is not None:
            raise ShoalError(self.shared.refusal)
        self.use(self.samples.held)
        is_evaluating = not torch.is_grad_enabled() and compat.backward_id() == compat.NO_BACKWARD
        if is_evaluating and self.samples.added:  # No backward will follow, and perhaps no call.
            self.samples.compare(named(_reading(reason)))


def sizes_within(sizes: Sizes, start: int, stop: int) -> Sizes:
    """How many of the rows in `range(start, stop)` each replica holds."""
    bounds = pairwise(accumulate(sizes, initial=0))
    return tuple(max(min(stop, end) - max(start, begin), 0) for begin, end in bounds)


def _reading(reason: str) -> str:
    """Every mismatch quotes its call, so this puts the likely repair in the error."""
    return (
        f"{reason} of a split tensor (every replica must do this, as each holds only some of the "
        "rows. To use a result on one replica, compute it before `if strategy.is_chief:`, or call "
        "the model there inside `with strategy.alone():`)"
    )
