"""A split tensor as rules see it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from shoal import compat
from shoal.compat.dispatch import make_wrapper, replace_wrapper
from shoal.step.samples import Held
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.storage import (
    Placement,
    Storage,
    filling,
    gather_in_order,
    look_through,
    order_of,
)


class Source(NamedTuple):
    """The tensor that some rows were selected from. Its gradient is to be divided as it was."""

    shape: tuple[int, ...]
    axis: int
    sizes: Sizes
    source: "Source | None"


class Split(Tensor):
    """Its shape, strides and offset are the whole tensor's, and so the same on every replica."""

    # In slots, so that `vars(tensor)` has only the user's attributes, and named apart from those.
    __slots__ = (
        "communicator",
        "placement",
        "plain_operands",
        "selected_from",
        "split_axis",
        "split_memory",
        "split_sizes",
    )

    split_axis: int
    split_sizes: Sizes
    communicator: Communicator
    split_memory: Storage
    placement: Placement
    plain_operands: Held  # Samples of what it was computed from. Its views share them.
    selected_from: Source | None  # It is handed on to what is computed from this tensor.

    @classmethod
    def of_storage(
        cls, memory: Storage, source: Source | None = None, placement: Placement | None = None
    ) -> Self:
        """A tensor in `memory`, which by default fills it."""
        part, communicator = memory.part, memory.communicator
        placement = placement or filling(
            part.shape, part.dtype, memory.axis, memory.sizes, memory.order, communicator.rank
        )
        shape, strides, offset = placement.window
        self: Self = make_wrapper(cls, shape, strides, offset, placement.dtype, part.device)
        self.split_axis, self.split_sizes, self.communicator = (
            placement.axis,
            placement.sizes,
            communicator,
        )
        self.split_memory, self.placement, self.selected_from = memory, placement, source
        self.plain_operands = {}
        return self

    def make_view(self, placement: Placement) -> Self:
        """Another tensor in the same memory."""
        if self.is_inference() != torch.is_inference_mode_enabled():  # A view is like its base.
            with torch.inference_mode(self.is_inference()):
                return self.make_view(placement)
        view = self.of_storage(self.split_memory, self.selected_from, placement)
        view.plain_operands = self.plain_operands
        return view

    def become(self, other: "Split") -> None:
        """Turn into an alias of `other`. Autograd does not see this."""
        replace_wrapper(self, other)
        for field in Split.__slots__:
            setattr(self, field, getattr(other, field))

    def as_source(self) -> Source:
        return Source(
            self.placement.window.shape, self.split_axis, self.split_sizes, self.selected_from
        )

    @compat.uncompiled
    def own_rows(self) -> Tensor:
        """This replica's part, as it is now. Autograd does not see this."""
        memory, placement = self.split_memory, self.placement
        if placement.own is None:
            return memory.part
        if memory.whole is None:
            return look_through(memory.part, placement.dtype, placement.own)
        whole = look_through(memory.whole, placement.dtype, placement.window)
        return self.communicator.own(whole, self.split_axis, self.split_sizes)

    @compat.uncompiled
    def gather_whole(self, reason: str) -> Tensor:
        """A plain copy. Every replica calls this. Autograd does not see it."""
        if self.split_memory.whole is not None:
            return self.as_whole(reason).clone()
        self.communicator.use(self.plain_operands)
        where = self.split_axis, self.split_sizes, order_of(self)
        return gather_in_order(self.own_rows(), *where, self.communicator, reason)

    @compat.uncompiled
    def as_whole(self, reason: str) -> Tensor:
        """A plain alias. Every replica calls this. Autograd does not see it."""
        if self.split_memory.whole is None:
            self.communicator.use(self.plain_operands)
            self.communicator.begin_reading(reason)  # `make_whole` would not see a `no_grad`.
        whole = self.split_memory.make_whole(reason)
        with torch.inference_mode(self.is_inference()):
            alias = whole.new_empty(0).set_(whole)  # type: ignore[call-overload]
            return look_through(alias, self.dtype, self.placement.window).data

    def for_reading(self, reason: str) -> Tensor:
        """The plain tensor, as a copy or an alias, whichever is cheaper."""
        return (
            self.gather_whole(reason) if self.split_memory.whole is None else self.as_whole(reason)
        )
