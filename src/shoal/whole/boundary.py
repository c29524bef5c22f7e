"""The edges of a row-wise module, where the whole batch becomes this replica's rows, and back.

Inside, every gradient is `replicas` times the true one. So a parameter's `.grad` is this replica's
contribution times `replicas`, and the plain mean over replicas, which the step takes, is their sum.

Each function's backward is built of the others, so they can be differentiated any number of times.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.groups.calls import describe, named
from shoal.groups.zero_rows import all_reduce_gradient
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.operand import linear
from shoal.whole.split.storage import Order, copy_in_order, order_of
from shoal.whole.split.tensor import SplitTensor

# An output of up to this many elements is gathered as it leaves the model: that costs less than a
# few operations on a split tensor would.
SMALL = 1 << 15

Observer = Callable[[Tensor], None]  # It is given a gradient, before that goes into the module.


class RowLayout(NamedTuple):
    """How a tensor's rows are divided among replicas."""

    axis: int
    sizes: Sizes
    communicator: Communicator
    order: Order = None  # In memory, as it leaves. A later dropout draws its mask in that order.


def enter(tensor: Tensor, layout: RowLayout) -> Tensor:
    """This replica's rows of a plain or split tensor."""
    axis, sizes, communicator, _ = layout
    is_plain = not isinstance(tensor, SplitTensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        source = getattr(tensor, "selected_from", None)
        return linear(
            tensor,
            lambda whole: enter(whole, layout).detach(),  # Gradients are off in there.
            partial(_gradient_outside, layout, is_plain, source),
        )
    if isinstance(tensor, SplitTensor):
        if (tensor.split_axis, tensor.split_sizes) == (axis, sizes):
            communicator.use(tensor.plain_operands)
            return tensor.own_rows()
        tensor = tensor.gather_whole("a change of axis")
    return communicator.own(tensor, axis, sizes)


def _gradient_outside(layout: RowLayout, is_plain: bool, source: Any, grad: Tensor) -> Tensor:
    """The backward of `enter`. That of `x[mask]` stays split only if it knows how `x` was."""
    whole = leave(grad.to_dense() / layout.communicator.size, layout, is_plain)
    if isinstance(whole, SplitTensor):
        whole.selected_from = source
    return whole


def enter_whole(tensor: Tensor, communicator: Communicator) -> Tensor:
    """A plain tensor that every replica's rows depend on, such as a position bias."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return linear(tensor, Tensor.detach, partial(mean_over_replicas, communicator=communicator))


def leave(local: Tensor, layout: RowLayout, gathers: bool, see: Observer | None = None) -> Tensor:
    """The whole batch's tensor: a plain one if it `gathers`, and otherwise a split one."""
    if not (local.requires_grad and torch.is_grad_enabled()):
        return _join(layout, gathers, local)
    return linear(local, partial(_join, layout, gathers), partial(_gradient_inside, layout, see))


def _gradient_inside(layout: RowLayout, see: Observer | None, grad: Tensor) -> Tensor:
    """The backward of `leave`."""
    layout.communicator.samples.wants_gradient = False
    if see is not None:
        see(grad)
    own = enter(grad.to_dense() if grad.is_sparse else grad, layout)
    # This is `own * replicas`, without the cost of making a tensor of that number.
    return own.add(own, alpha=layout.communicator.size - 1)


def leave_whole(tensor: Tensor) -> Tensor:
    """An output that has no rows. Its gradient may be split, and must not go inside so."""
    backward = partial(as_plain, reason="the gradient of an output without rows")
    return linear(tensor, Tensor.clone, backward)


def as_plain(tensor: Tensor, reason: str | None = None) -> Tensor:
    """A tensor that may be split, as a plain one. Without a `reason` it counts as planned."""
    if not isinstance(tensor, SplitTensor):
        return tensor

    def gather(split: SplitTensor) -> Tensor:
        if reason is not None:
            return split.gather_whole(reason)
        layout = RowLayout(split.split_axis, split.split_sizes, split.communicator, order_of(split))
        return _join(layout, True, enter(split, layout))

    plain = linear(tensor, gather, lambda grad: grad)
    vars(plain).update(vars(tensor))
    return plain


def mean_over_replicas(local: Tensor, communicator: Communicator) -> Tensor:
    """The true gradient of something that all rows depend on, from this replica's."""

    def forward(local: Tensor) -> Tensor:
        mean = local.detach().clone()
        call = named(f"averaging a gradient of {describe(mean.dtype, mean.shape, mean.is_sparse)}")
        all_reduce_gradient(communicator.group, call, mean, "mean")
        return mean

    def backward(grad: Tensor) -> Tensor:
        communicator.samples.wants_gradient = False  # This is a way into a module too.
        return enter_whole(as_plain(grad, "a second derivative"), communicator)

    return linear(as_plain(local, "a parameter's gradient"), forward, backward)


def _join(layout: RowLayout, gathers: bool, local: Tensor) -> Tensor:
    axis, sizes, communicator, order = layout
    if not gathers:
        return SplitTensor(local.detach(), axis, sizes, communicator, order)
    whole = communicator.join_output(local, axis, sizes)
    return whole if order is None else copy_in_order(whole, order)  # Autograd would protect a view.
