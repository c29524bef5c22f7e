"""The edges of a row-wise module, where the whole batch becomes this replica's rows, and back.

Inside, every gradient is `replicas` times the true one. So a parameter's `.grad` is this replica's
contribution times `replicas`, and the plain mean over replicas, which the step takes, is their sum.

Each function's backward is built of the others, so they can be differentiated any number of times.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal import compat
from shoal.compat.dispatch import outside_vmap
from shoal.groups.calls import describe, named
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.storage import Order, dense_strides, order_of
from shoal.whole.split.tensor import SplitTensor

# An output of up to this many elements is gathered as it leaves the model: that costs less than a
# few operations on a split tensor would.
SMALL = 1 << 15


class Layout(NamedTuple):
    """How a tensor's rows are divided among replicas."""

    axis: int
    sizes: Sizes
    communicator: Communicator
    order: Order = None  # In memory, as it leaves. A later dropout draws its mask in that order.


def enter(tensor: Tensor, layout: Layout) -> Tensor:
    """This replica's rows of a plain or split tensor."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _enter(tensor, layout)
    return _own_rows(tensor, layout)


def enter_whole(tensor: Tensor, communicator: Communicator) -> Tensor:
    """A plain tensor that every replica's rows depend on, such as a position bias."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _EnterWhole.apply(tensor, communicator)  # type: ignore[no-any-return]
    return tensor


def leave(local: Tensor, layout: Layout, gathers: bool, observer: Any = None) -> Tensor:
    """The whole batch's tensor: a plain one if it `gathers`, and otherwise a split one.

    `observer` is called with its gradient, before that goes into the module.
    """
    if local.requires_grad and torch.is_grad_enabled():
        return _leave(local, layout, gathers, observer)
    return _join(local, layout, gathers)


def leave_whole(tensor: Tensor) -> Tensor:
    """An output that has no rows. Its gradient may be split, and must not go inside so."""
    return _LeaveWhole.apply(tensor)  # type: ignore[no-any-return]


def as_plain(tensor: Tensor, reason: str | None = None) -> Tensor:
    """A tensor that may be split, as a plain one. Without a `reason` it counts as planned."""
    if not isinstance(tensor, SplitTensor):
        return tensor
    plain: Tensor = _Gather.apply(tensor, reason)
    vars(plain).update(vars(tensor))
    return plain


def mean_over_replicas(local: Tensor, communicator: Communicator) -> Tensor:
    """The true gradient of something that all rows depend on, from this replica's."""
    return _Mean.apply(as_plain(local, "a parameter's gradient"), communicator)  # type: ignore[no-any-return]


def _own_rows(tensor: Tensor, layout: Layout) -> Tensor:
    axis, sizes, communicator, _ = layout
    if isinstance(tensor, SplitTensor):
        if (tensor.split_axis, tensor.split_sizes) == (axis, sizes):
            communicator.use(tensor.plain_operands)
            return tensor.own_rows()
        tensor = tensor.gather_whole("a change of axis")
    return communicator.own(tensor, axis, sizes)


def _join(local: Tensor, layout: Layout, gathers: bool) -> Tensor:
    axis, sizes, communicator, order = layout
    if not gathers:
        return SplitTensor(local.detach(), axis, sizes, communicator, order)
    return _ordered(communicator.join_output(local, axis, sizes), order)


def _ordered(whole: Tensor, order: Order) -> Tensor:
    """Not as a view, to which autograd would forbid writing."""
    if order is None:
        return whole
    return whole.new_empty_strided(whole.shape, dense_strides(whole.shape, order)).copy_(whole)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.was_plain = layout, not isinstance(tensor, SplitTensor)
        return _own_rows(tensor, layout).detach()

    @staticmethod
    @outside_vmap
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return leave(
            grad.to_dense() / ctx.layout.communicator.size, ctx.layout, ctx.was_plain
        ), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout, gathers: bool, observer: Any) -> Tensor:
        ctx.layout, ctx.observer = layout, observer
        return _join(local, layout, gathers)

    @staticmethod
    @outside_vmap
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.layout.communicator.samples.wants_gradient = False
        if ctx.observer is not None:
            ctx.observer(grad)
        grad = grad.to_dense() if grad.is_sparse else grad
        own = enter(grad, ctx.layout)
        # This is `own * replicas`, without the cost of making a tensor of that number.
        return own.add(own, alpha=ctx.layout.communicator.size - 1), None, None, None


_enter, _leave = compat.applying(_Enter), compat.applying(_Leave)


class _EnterWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, communicator: Communicator) -> Tensor:
        ctx.communicator = communicator
        return tensor.detach()

    @staticmethod
    @outside_vmap
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return mean_over_replicas(grad, ctx.communicator), None


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, communicator: Communicator) -> Tensor:
        ctx.communicator, mean = communicator, local.detach().clone()
        call = named(f"averaging a gradient of {describe(mean.dtype, mean.shape, mean.is_sparse)}")
        communicator.group.all_reduce_many(call, [mean], "mean")
        return mean

    @staticmethod
    @outside_vmap
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.communicator.samples.wants_gradient = False  # This is a way into a module too.
        return enter_whole(as_plain(grad, "a second derivative"), ctx.communicator), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: SplitTensor, reason: str | None) -> Tensor:
        if reason is not None:
            return tensor.gather_whole(reason)
        tensor.communicator.use(tensor.plain_operands)
        where = tensor.split_axis, tensor.split_sizes
        whole = tensor.communicator.join_output(tensor.own_rows(), *where)
        return _ordered(whole, order_of(tensor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _LeaveWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    @outside_vmap
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return as_plain(grad, "the gradient of an output without rows")
