"""A split tensor as rules see it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from shoal.base import compat, compat_dispatch
from shoal.whole.communicator import Communicator, Sizes
from shoal.whole.rules.storage import (
    Storage,
    Window,
    dense_strides,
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

    # In slots, so that `vars(tensor)` has only the user's attributes.
    __slots__ = ("axis", "communicator", "memory", "own_window", "selected_from", "sizes")

    axis: int
    sizes: Sizes
    communicator: Communicator
    memory: Storage
    own_window: Window | None  # Its rows within `memory.part`. None for all of that.
    selected_from: Source | None  # It is handed on to what is computed from this tensor.

    @classmethod
    def of_storage(cls, memory: Storage, source: Source | None = None) -> Self:
        """The tensor that fills `memory`."""
        part, shape = memory.part, memory.shape
        strides = memory.order and dense_strides(shape, memory.order)
        self: Self = compat_dispatch.make_wrapper(
            cls, shape, strides, None, part.dtype, part.device
        )
        self.axis, self.sizes, self.communicator = memory.axis, memory.sizes, memory.communicator
        self.memory, self.own_window, self.selected_from = memory, None, source
        return self

    def make_view(
        self, dtype: torch.dtype, window: Window, own: Window | None, axis: int, sizes: Sizes
    ) -> Self:
        """Another tensor in the same memory."""
        if self.is_inference() != torch.is_inference_mode_enabled():  # A view is like its base.
            with torch.inference_mode(self.is_inference()):
                return self.make_view(dtype, window, own, axis, sizes)
        view: Self = compat_dispatch.make_wrapper(type(self), *window, dtype, self.device)
        view.axis, view.sizes, view.communicator = axis, sizes, self.communicator
        view.memory, view.own_window, view.selected_from = self.memory, own, self.selected_from
        return view

    def become(self, other: "Split") -> None:
        """Turn into an alias of `other`. Autograd does not see this."""
        compat_dispatch.replace_wrapper(self, other)
        self.axis, self.sizes, self.communicator = other.axis, other.sizes, other.communicator
        self.memory, self.own_window = other.memory, other.own_window
        self.selected_from = other.selected_from

    def as_source(self) -> Source:
        return Source(tuple(self.shape), self.axis, self.sizes, self.selected_from)

    @property
    def whole_window(self) -> Window:
        return Window(tuple(self.shape), self.stride(), int(self.storage_offset()))

    @compat.uncompiled
    def own_rows(self) -> Tensor:
        """This replica's part, as it is now. Autograd does not see this."""
        memory = self.memory
        if self.own_window is None:
            return memory.part
        if memory.whole is None:
            return look_through(memory.part, self.dtype, self.own_window)
        whole = look_through(memory.whole, self.dtype, self.whole_window)
        return self.communicator.own(whole, self.axis, self.sizes)

    @compat.uncompiled
    def gather_whole(self, reason: str) -> Tensor:
        """A plain copy. Every replica calls this. Autograd does not see it."""
        if self.memory.whole is not None:
            return self.as_whole(reason).clone()
        where = self.axis, self.sizes, order_of(self)
        return gather_in_order(self.own_rows(), *where, self.communicator, reason)

    @compat.uncompiled
    def as_whole(self, reason: str) -> Tensor:
        """A plain alias. Every replica calls this. Autograd does not see it."""
        whole = self.memory.make_whole(reason)
        with torch.inference_mode(self.is_inference()):
            alias = whole.new_empty(0).set_(whole)  # type: ignore[call-overload]
            return look_through(alias, self.dtype, self.whole_window).data

    def for_reading(self, reason: str) -> Tensor:
        """The plain tensor, as a copy or an alias, whichever is cheaper."""
        return self.gather_whole(reason) if self.memory.whole is None else self.as_whole(reason)
