"""A split tensor as rules see it, and as autograd does."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from shoal import compat
from shoal.compat.dispatch import make_wrapper, replace_wrapper
from shoal.step.samples import Held
from shoal.whole.split import folds, storage
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.storage import Geometry, Order, Storage, look_through


class RowSource(NamedTuple):
    """The tensor that some rows were selected from. Its gradient is to be divided as it was."""

    shape: tuple[int, ...]
    axis: int
    sizes: Sizes
    source: "RowSource | None"


class Split(Tensor):
    """Its shape, strides and offset are the whole tensor's, and so the same on every replica."""

    # In slots, so that `vars(tensor)` has only the user's attributes, and named apart from those.
    __slots__ = (
        *("communicator", "geometry", "plain_operands", "selected_from"),
        *("split_axis", "split_memory", "split_sizes"),
    )

    split_axis: int
    split_sizes: Sizes
    communicator: Communicator
    split_memory: Storage
    geometry: Geometry
    plain_operands: Held  # Samples of what it was computed from. Its views share them.
    selected_from: RowSource | None  # It is handed on to what is computed from this tensor.

    @classmethod
    def of_storage(
        cls, memory: Storage, source: RowSource | None = None, geometry: Geometry | None = None
    ) -> Self:
        """A tensor in `memory`, which by default fills it."""
        part, communicator = memory.part, memory.communicator
        geometry = geometry or storage.filling(
            part.shape, part.dtype, memory.axis, memory.sizes, memory.order, communicator.rank
        )
        shape, strides, offset = geometry.window
        self: Self = make_wrapper(cls, shape, strides, offset, geometry.dtype, part.device)
        self.split_axis, self.split_sizes, self.geometry = geometry.axis, geometry.sizes, geometry
        self.split_memory, self.communicator = memory, communicator
        self.selected_from, self.plain_operands = source, {}
        return self

    @classmethod
    def of_part(
        cls,
        part: Tensor,
        axis: int,
        sizes: Sizes,
        communicator: Communicator,
        order: Order,
        source: RowSource | None,
        fold_count: int,
    ) -> Self:
        """A tensor in memory of its own, of which this replica holds `part`."""
        if fold_count == 1:
            return cls.of_storage(Storage(part, axis, sizes, communicator, order), source)
        memory, geometry = folds.store(part, axis, sizes, communicator, order, fold_count)
        return cls.of_storage(memory, source, geometry)

    def new_split(
        self,
        part: Tensor,
        axis: int,
        sizes: Sizes,
        order: Order = None,
        source: RowSource | None = None,
    ) -> Self:
        """Another split tensor, of which this replica holds `part`."""
        return self.of_storage(Storage(part, axis, sizes, self.communicator, order), source)

    def make_view(self, geometry: Geometry) -> Self:
        """Another tensor in the same memory."""
        if self.is_inference() != torch.is_inference_mode_enabled():  # A view is like its base.
            with torch.inference_mode(self.is_inference()):
                return self.make_view(geometry)
        view = self.of_storage(self.split_memory, self.selected_from, geometry)
        view.plain_operands = self.plain_operands
        return view

    def become(self, other: "Split") -> None:
        """Turn into an alias of `other`. Autograd does not see this."""
        replace_wrapper(self, other)
        for field in Split.__slots__:
            setattr(self, field, getattr(other, field))

    def as_source(self) -> RowSource:
        return RowSource((*self.shape,), self.split_axis, self.split_sizes, self.selected_from)

    @compat.uncompiled
    def own_rows(self) -> Tensor:
        """This replica's run of rows, as it is now. Autograd does not see this.

        If they lie in folds it is a copy, for which every replica must call this.
        """
        if self.geometry.folds == 1:
            return self.held_rows()
        whole = self.for_reading("the rows of a flattened time-first tensor")
        return self.communicator.own(whole, self.split_axis, self.split_sizes)

    @compat.uncompiled
    def held_rows(self) -> Tensor:
        """`own_rows`, for a use to which it makes no difference which rows they are."""
        memory, geometry = self.split_memory, self.geometry
        if geometry.own is None:
            return memory.part
        if memory.whole is None:
            return look_through(memory.part, geometry.dtype, geometry.own)
        whole = look_through(memory.whole, geometry.dtype, geometry.window)
        return folds.held(whole, geometry.axis, geometry.sizes, geometry.folds, self.communicator)

    @compat.uncompiled
    def gather_whole(self, reason: str) -> Tensor:
        """A plain copy. Every replica calls this. Autograd does not see it."""
        if self.split_memory.whole is not None:
            return self.as_whole(reason).clone()
        self.communicator.use(self.plain_operands)
        where = self.split_axis, self.split_sizes, storage.order_of(self), self.communicator
        if self.geometry.folds > 1:
            return folds.gather(self.held_rows(), *where, self.geometry.folds, reason)
        return storage.gather_in_order(self.held_rows(), *where, reason)

    @compat.uncompiled
    def as_whole(self, reason: str) -> Tensor:
        """A plain alias. Every replica calls this. Autograd does not see it."""
        if self.split_memory.whole is None:
            self.communicator.use(self.plain_operands)
            self.communicator.begin_reading(reason)  # `make_whole` would not see a `no_grad`.
        whole = self.split_memory.make_whole(reason)
        with torch.inference_mode(self.is_inference()):
            alias = whole.new_empty(0).set_(whole)  # type: ignore[call-overload]
            return look_through(alias, self.dtype, self.geometry.window).data

    def for_reading(self, reason: str) -> Tensor:
        """The plain tensor, as a copy or an alias, whichever is cheaper."""
        is_whole = self.split_memory.whole is not None
        return self.as_whole(reason) if is_whole else self.gather_whole(reason)

    def keep_gradient_split(self) -> None:
        """Call this before a sum over all its rows, whose gradient is a plain number, expanded.

        Autograd would go on from there with plain tensors: for `logits.gather(...).sum()`, with
        one as large as the whole batch's logits.
        """
        if not (torch.is_grad_enabled() and self.grad_fn is not None):
            return
        # The hook must not hold the tensor, and with it its memory, until the backward.
        cls, communicator, fold_count = type(self), self.communicator, self.geometry.folds
        _, axis, sizes, source = self.as_source()

        def own_rows(whole: Tensor) -> Tensor:
            communicator.note_operands([whole], "a reduction's backward")
            communicator.use(communicator.samples.held)
            part = folds.held(whole.detach(), axis, sizes, fold_count, communicator)
            # A write must not reach the plain tensor. An expanded part is copied when laid out.
            is_expanded = whole.stride(axis) == 0 and sizes[communicator.rank] > 1
            part = part if is_expanded else part.clone()
            return cls.of_part(part, axis, sizes, communicator, None, source, fold_count)

        self.register_hook(partial(_divide, own_rows))


@compat.uncompiled
def _divide(own_rows: Callable[[Tensor], Tensor], grad: Tensor | None) -> Tensor | None:
    if type(grad) is not Tensor or grad.is_sparse or not compat.dispatch.has_memory(grad):
        return None
    return linear(grad, own_rows, lambda same: same) if grad.requires_grad else own_rows(grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Any, transpose: Any) -> Any:
        ctx.transpose = transpose
        return function(tensor)

    @staticmethod
    @compat.dispatch.outside_vmap
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


# `linear(tensor, function, transpose)` is `function(tensor)`, whose backward is `transpose(grad)`.
linear = compat.applying(_Linear)
