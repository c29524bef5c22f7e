"""Global BatchNorm on GPUs, through the kernels that `SyncBatchNorm` uses.

The number of values a channel stays on the device, so the host never waits. Each direction has one
collective: a table of every replica's statistics forward, and two sums a channel backward.
"""

import time
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import warn
from shoal.groups.calls import named
from shoal.step.batch_norm import plain
from shoal.step.batch_norm.plain import Gradients, Normalising, Running, Saved, memory_format
from shoal.tensors.host_copy import HostCopy

# The count of a replica with no values. The kernel that merges statistics divides by the count so
# far, so a leading 0 gives NaN, and dropping such rows would make the host wait. This is 0 as an
# integer, and is lost in rounding beside any other count.
_NO_VALUES = 1e-30
_LAST_WAIT_SECONDS = 5.0


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Normalising
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `plain.forward`, but the count is a tensor of each replica's."""
    layer, own_count, running, momentum, eps = settings
    x, group = x.contiguous(memory_format=memory_format(x)), layer.group
    row = _own_statistics(x, own_count, eps, plain.statistics_dtype(x))
    table = row.new_empty(group.size, len(row))
    group.all_gather_into(named(f"the statistics of {layer.name}"), table, row)
    counts = table[:, -1].int()
    # Two values here are two in all. With fewer, only the device knows if there are enough.
    total = None if own_count > 1 else counts.sum()
    mean, invstd = _merge(table, total, running, momentum, eps)
    if not x.numel():  # No kernel takes an empty tensor.
        return torch.empty_like(x), mean, invstd, counts
    return torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps), mean, invstd, counts


def _own_statistics(x: Tensor, count: int, eps: float, dtype: torch.dtype) -> Tensor:
    """This replica's row of the table: the means, each 1 / sqrt(variance + eps), and the count."""
    if count:
        mean, invstd = torch.batch_norm_stats(x, eps)
    else:
        mean = x.new_zeros(x.shape[1], dtype=dtype)
        invstd = torch.full_like(mean, (1 + eps) ** -0.5)
    return torch.cat([mean, invstd, mean.new_full((1,), count or _NO_VALUES)])


def _merge(
    table: Tensor, total: Tensor | None, running: Running | None, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    """The whole batch's mean and invstd. `running` is updated, unless `total` is less than 2."""
    means, invstds = table[:, :-1].chunk(2, 1)
    # The kernel reads counts in the dtype of the running statistics, and 16 bits cannot hold them.
    updated = [each.to(table.dtype, copy=total is not None) for each in running or ()]
    running_mean, running_var = updated or (None, None)
    # Of its input it uses only the dtype, and the size, by which it adds counts in 32 or 64 bits.
    like_input = table[0, :1].expand(2**31)
    merged = torch.batch_norm_gather_stats_with_counts(
        like_input, means, invstds, running_mean, running_var, momentum, eps, table[:, -1]
    )
    for own, new in zip(running or (), updated, strict=True):
        if new is not own:
            with compat.unnoticed(own):  # As with torch's own kernel.
                own.copy_(new if total is None else new.where(total > 1, own))
    return merged


def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    x, weight, mean, invstd = saved
    layout, grad_x = memory_format(x), None
    x, grad = x.contiguous(memory_format=layout), grad.contiguous(memory_format=layout)
    if x.numel():
        # Its own gradient for the bias needs a weight, which a layer may not have.
        sum_grad, sum_centred, _, _ = torch.batch_norm_backward_reduce(
            grad, x, mean, invstd, weight, True, False, False
        )
    else:
        sum_grad, sum_centred = torch.zeros_like(mean), torch.zeros_like(mean)
    if ctx.needs_input_grad[0]:
        # These are not the plain version's sums, so replicas that differ in `create_graph` must
        # not match.
        call = named(f"the backward of {ctx.layer.name}, with no `create_graph`")
        sums = ctx.layer.sum_gradients(torch.cat([sum_grad, sum_centred]), call, in_place=True)
        if ctx.is_counted:
            all_grad, all_centred = sums.chunk(2)
            grad_x = torch.batch_norm_backward_elemt(
                grad, x, mean, invstd, weight, all_grad, all_centred, ctx.count
            )
        else:
            grad_x = grad * plain.by_channel(plain.scale_of(invstd, weight), x)
    return grad_x, None if weight is None else sum_centred * invstd, sum_grad


class Totals:
    """Tells of a batch that had one value a channel, without waiting for the device.

    Torch raises at once. Here the count is copied to the host in the background, and a later call
    of the layer raises. If none does, there is a warning when the layer is freed or Python exits.
    """

    def __init__(self, name: str) -> None:
        self._message = (
            f"Expected more than 1 value per channel when training {name}, but an earlier batch "
            "had 1 on all replicas together. It did not change the running statistics. Pass "
            "`drop_last=True` to the loader, or skip such a batch."
        )
        self._unread = deque[HostCopy]()
        self._at_end: object = None

    def add(self, total: Tensor) -> None:
        self._unread.append(HostCopy(total))
        if self._at_end is None:
            self._at_end = weakref.finalize(self, self._read_rest, self._unread, self._message)

    def check(self) -> None:
        """Raise `ValueError` if a count that has arrived is 1."""
        while self._unread and self._unread[0].is_ready():
            if self._unread.popleft().tensor == 1:
                raise ValueError(self._message)

    @staticmethod
    def _read_rest(unread: deque[HostCopy], message: str) -> None:
        # Not `synchronize`: after a failure, the device may never get there.
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        while unread and not unread[-1].is_ready() and time.monotonic() < deadline:
            time.sleep(0.001)
        if any(total.is_ready() and total.tensor == 1 for total in unread):
            warn(message)
