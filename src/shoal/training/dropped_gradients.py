"""Noticing a loss that is built on the result of a collective, which has no gradient.

To combine a model's outputs is no fault in itself: it is how they are logged. So a result that was
made from tensors with a gradient is only *marked*, as is whatever is computed from it, until the
next backward. If that backward comes through an operation on a marked tensor, the user is told.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal.base import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import tensors_in

T = TypeVar("T")

_DROPPED = (
    "The loss uses the result of `strategy.{}`, through which no gradient flows to other replicas' "
    "rows, so it is not one process's. For a loss that couples rows, such as a contrastive one, "
    "use `shoal.distribute(model)` in place of `prepare`. If that value is meant as a constant, "
    "pass `value.detach()`."
)
_ORIGIN = "_shoal_origin"


class DroppedGradients:
    """One replica's."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.awaits_backward = False  # A prepared model has been called with gradients on.
        self._warn = warn
        self._marked = weakref.WeakValueDictionary[int, Tensor]()
        self._has_told = False

    def watch_result(self, method: str, given: Any, result: T) -> T:
        """Return `result`, which the strategy's `method` has made from `given`."""
        if self.awaits_backward and torch.is_grad_enabled() and not self._has_told:
            pairs = zip(tensors_in(given), tensors_in(result), strict=False)
            self.mark([combined for own, combined in pairs if own.requires_grad], method)
        return result

    def watch_in_place(self, tensor: Tensor, op: str) -> None:
        """After an all-reduce, a tensor's graph is still that of this replica's part."""
        is_mean_loss = op == "mean" and tensor.ndim == 0  # Averaging gradients makes that right.
        if self.awaits_backward and torch.is_grad_enabled() and not is_mean_loss:
            self.tell_on_backward([tensor], "all_reduce")

    def on_backward(self) -> None:
        self.awaits_backward = False
        for tensor in list(self._marked.values()) if self._marked else ():
            _unmark(tensor)
        self._marked.clear()

    def mark(self, tensors: Sequence[Tensor], method: str) -> None:
        for tensor in tensors:
            if type(tensor) is Tensor and tensor.is_floating_point() and not tensor.requires_grad:
                self._marked[id(tensor)] = tensor
                vars(tensor)[_ORIGIN], tensor.__class__ = (self, method), _Marked

    def tell_on_backward(self, tensors: Sequence[Tensor], method: str) -> None:
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._tell, method))

    @compat.uncompiled
    def _tell(self, method: str, gradients: object) -> None:
        if not self._has_told:
            self._has_told = True
            self._warn(_DROPPED.format(method))


class _Marked(Tensor):
    """It is a plain tensor during each operation, so it prints, pickles and converts as one."""

    @classmethod
    @compat.eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operands = tensors_in((args, kwargs))
        origins = [(tensor, _unmark(tensor)) for tensor in operands if type(tensor) is cls]
        try:
            if func is Tensor.backward and origins and origins[0][0] is args[0]:
                raise ShoalError(_DROPPED.format(origins[0][1][1]))
            with compat.without_subclasses():
                result = func(*args, **kwargs or {})
        finally:
            for tensor, (owner, method) in origins:
                owner.mark([tensor], method)
        if origins and torch.is_grad_enabled() and func is not Tensor.detach:
            owner, method = origins[0][1]
            # An assignment, as in `everyone[rows] = mine`, returns nothing.
            outputs = tensors_in(args[0] if func is Tensor.__setitem__ else result)
            owner.tell_on_backward(outputs, method)
            owner.mark(outputs, method)
        return result


def _unmark(tensor: Tensor) -> Any:
    tensor.__class__ = Tensor
    return vars(tensor).pop(_ORIGIN, None)
