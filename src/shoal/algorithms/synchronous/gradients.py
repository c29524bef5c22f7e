"""The state of one replica's gradients: which are the whole batch's, and which only its own.

One invariant makes everything simple: *the true gradient is the plain mean of the replicas'
`.grad`*. An exchanged gradient satisfies it, since all hold the same. A new contribution keeps
it, since it is first scaled by `replicas * share`. So exchanging is always a plain mean, and it
does no harm to postpone it or to do it twice.
"""

import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from shoal.base import compat
from shoal.base.errors import ShoalError
from shoal.groups.group import Call, Group, Route


class State(IntEnum):
    ABSENT = 0
    SETTLED = 1  # Exchanged, and untouched since.
    PENDING = 2  # Holds weighted contributions that are not exchanged yet.
    EDITED = 3  # Set or changed by the user: it may be global, or local and unweighted.


# On the wire a gradient is one byte: its state, and above that its number of sparse dimensions.
STATE_BITS = 2
STATE_MASK = (1 << STATE_BITS) - 1


class Marks:
    """What a parameter's hook writes to. It must not refer back, or the model would never die."""

    __slots__ = ("pending", "route", "summed")

    def __init__(self, summed: bool, route: Route) -> None:
        self.summed = summed
        self.route = route
        self.pending = False


class Gradient:
    """Follows one parameter's `.grad`."""

    __slots__ = ("_node", "_seen", "_version", "_vouched", "marks", "name", "order", "parameter")

    def __init__(
        self, name: str, parameter: Tensor, marks: Marks, hook: Callable[..., Any]
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.marks = marks
        self.order = None if parameter.is_contiguous() else memory_order(parameter)
        self._seen: Callable[[], Tensor | None] = _nothing
        self._version = -1
        self._vouched: State | None = None  # What we know it to be, unless it has changed since.
        # Hooks on the accumulating node do not fire for `autograd.grad`, nor reach copies of the
        # model. A frozen parameter gets one too, for the day that it is thawed.
        self._node = accumulator(parameter)
        self._node.register_prehook(hook)

    def after_accumulating(self, hook: Callable[..., None]) -> None:
        self._node.register_hook(hook)

    def is_hooked(self) -> bool:
        return accumulator(self.parameter) is self._node

    def code(self) -> int:
        grad = self.parameter.grad
        if grad is None:
            return State.ABSENT
        if self.marks.pending:
            state = State.PENDING
        else:
            state = (
                State.SETTLED
                if self._vouched is State.SETTLED and self._is_as_seen(grad)
                else State.EDITED
            )
        return state | grad.sparse_dim() << STATE_BITS if grad.is_sparse else state

    def remember(self, state: State | None) -> None:
        """Note the gradient as it is now, so as to notice an edit. None vouches for nothing."""
        self._vouched = state
        if (grad := self.parameter.grad) is not None:
            self._seen, self._version = weakref.ref(grad), compat.version(grad)

    def recall(self, state: State | None, seen: Callable[[], Tensor | None], version: int) -> None:
        """`remember`, as of an earlier moment."""
        self._vouched, self._seen, self._version = state, seen, version

    def mark_settled(self) -> None:
        self.marks.pending = False
        self.remember(State.SETTLED)

    def forget(self) -> None:
        self._vouched = None

    def is_new(self) -> bool:
        """Whether the user has set or changed it since we last looked."""
        return (grad := self.parameter.grad) is not None and not self._is_as_seen(grad)

    def refuse_if_edited_while_pending(self) -> None:
        grad = self.parameter.grad
        if self._vouched is not State.PENDING or grad is None or self._is_as_seen(grad):
            return
        if (grad.coalesce().values() if grad.is_sparse else grad).any():  # Zeroing is harmless.
            raise ShoalError(
                f"The gradient of `{self.name}` was clipped or changed while it was only this "
                "replica's. Run the last backward before a step outside `strategy.no_sync()`."
            )

    def weigh(self, factor: float) -> None:
        """Turn a gradient that no hook has seen into a weighted contribution."""
        grad = self.parameter.grad
        self.parameter.grad = None if grad is None or factor == 0 else grad.detach() * factor
        self.marks.pending = True
        self.forget()

    def offer(self, sparse_dims: int) -> Tensor:
        """The gradient to average in place, in the layout that the replicas agreed on."""
        parameter = self.parameter
        grad = parameter.grad
        if grad is None:
            grad = torch.zeros_like(parameter)
            grad = parameter.grad = grad.to_sparse(sparse_dims) if sparse_dims else grad
        elif grad.is_sparse and not sparse_dims:
            grad = parameter.grad = grad.to_dense()
        return grad if self.order is None or sparse_dims else grad.permute(self.order)

    def snapshot(self) -> Tensor:
        """What `offer` would give as a dense gradient, without changing `.grad`."""
        grad = self.parameter.grad
        grad = torch.zeros_like(self.parameter) if grad is None else grad.detach().to_dense()
        return grad if self.order is None else grad.permute(self.order)

    def _is_as_seen(self, grad: Tensor) -> bool:
        return self._seen() is grad and self._version == compat.version(grad)


def _nothing() -> None:
    pass


def accumulator(parameter: Tensor) -> Node:
    trainable = parameter.requires_grad
    with torch.enable_grad():
        node = get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation under which a channels-last or transposed tensor is contiguous."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def common_layout(codes: Sequence[int]) -> int:
    """The sparse dimensions of a sum of gradients: none, unless all that exist are alike."""
    layouts = {code >> STATE_BITS for code in codes if code}
    return layouts.pop() if len(layouts) == 1 else 0


def average(group: Group, call: Call, due: Sequence[tuple[Gradient, int]]) -> None:
    """Replace each gradient, paired with its agreed layout, by its mean over the group."""
    if group.size > 1:
        tensors = [gradient.offer(layout) for gradient, layout in due]
        if _overlap(tensors):
            for gradient, _ in due:
                gradient.weigh(1.0)  # This gives it memory of its own.
            tensors = [gradient.offer(layout) for gradient, layout in due]
        routes = [gradient.marks.route for gradient, _ in due]
        for route in dict.fromkeys(routes):
            group.all_reduce_many(
                call, list(compress(tensors, map(route.__eq__, routes))), "mean", route
            )
    for gradient, _ in due:
        gradient.mark_settled()


def _overlap(tensors: Sequence[Tensor]) -> bool:
    """Autograd can hand two parameters views of one tensor, as for `a.view(-1) + b.view(-1)`."""
    dense = [tensor for tensor in tensors if not tensor.is_sparse]
    if len(set(map(compat.storage_id, dense))) == len(dense):
        return False
    spans = sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in dense])
    return any(start + length > following for (start, length), (following, _) in pairwise(spans))


class TrackedModel:
    """The gradients of one prepared model. The model keeps this alive, and not the reverse."""

    def __init__(self, model: nn.Module, summed: bool, route: Route) -> None:
        self.model = weakref.ref(model)
        self.summed = summed
        self.route = route
        self.gradients: list[Gradient] = []
        self.by_parameter: dict[int, Gradient] = {}
