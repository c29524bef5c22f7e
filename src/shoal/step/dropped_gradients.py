"""Noticing a loss that is built on the result of a collective, which has no gradient.

To combine a model's outputs is no fault in itself: it is how they are logged. So a result that was
made from tensors with a gradient is only *marked*, as is whatever is computed from it, until the
next step. If a backward comes through an operation on a marked tensor, that is an error.
"""

import math
import weakref
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.base.nests import tensors_in
from shoal.base.refusals import is_allowed, refuse

T = TypeVar("T")

_DROPPED = (
    "The loss uses the result of `strategy.{}`, through which no gradient flows to other replicas' "
    "rows, so it is not one process's. For a loss that couples rows, such as a contrastive one, "
    "use `shoal.distribute(model)` and no collective: its outputs are the whole batch's already. "
    "If that value is meant as a constant, pass `value.detach()`."
)
_ORIGIN = "_shoal_origin"  # A marked tensor's: its owner, and the method, or "" once detached.
_NO_ORIGIN: tuple[Any, str] = None, ""


class DroppedGradients:
    """One replica's."""

    def __init__(self) -> None:
        self._first_node: float = math.inf  # Autograd's number for the first of this step's graph.
        self._marked = weakref.WeakValueDictionary[int, Tensor]()

    def watch_result(self, method: str, given: Any, result: T) -> T:
        """Return `result`, which the strategy's `method` has made from `given`."""
        if torch.is_grad_enabled() and not is_allowed("dropped_gradients"):
            pairs = zip(tensors_in(given), tensors_in(result), strict=False)
            self.mark([combined for own, combined in pairs if self._is_recent(own)], method)
        return result

    def watch_in_place(self, tensor: Tensor, op: str) -> None:
        """After an all-reduce, a tensor's graph is still that of this replica's part."""
        is_mean_loss = op == "mean" and tensor.ndim == 0  # Averaging gradients makes that right.
        if torch.is_grad_enabled() and self._is_recent(tensor) and not is_mean_loss:
            self.refuse_backward([tensor], "all_reduce")

    def begin_step(self) -> None:
        """What was computed before now is a constant to later losses."""
        self._first_node = compat.tracing.next_node_number()
        for tensor in list(self._marked.values()) if self._marked else ():
            _unmark(tensor)
            del self._marked[id(tensor)]

    def _is_recent(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return node is not None and compat.tracing.node_number(node) >= self._first_node

    def mark(self, tensors: Sequence[Tensor], method: str) -> None:
        for tensor in tensors:
            has_gradient = tensor.requires_grad and method  # Then a hook has taken over.
            if type(tensor) is Tensor and tensor.is_floating_point() and not has_gradient:
                self._marked[id(tensor)] = tensor
                vars(tensor)[_ORIGIN], tensor.__class__ = (self, method), _Marked

    def refuse_backward(self, tensors: Sequence[Tensor], method: str) -> None:
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._refuse, method))

    @compat.uncompiled
    def _refuse(self, method: str, gradients: object) -> None:
        refuse("dropped_gradients", _DROPPED.format(method))


class _Marked(Tensor):
    """It is a plain tensor during each operation, so it prints, pickles and converts as one."""

    @classmethod
    @compat.eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operands = tensors_in((args, kwargs))
        origins = [(tensor, _unmark(tensor)) for tensor in operands if type(tensor) is cls]
        owner, method = max((each for _, each in origins), key=itemgetter(1), default=_NO_ORIGIN)
        try:
            if func is Tensor.backward and method and not args[0].requires_grad:
                raise ShoalError(_DROPPED.format(method))
            with compat.without_subclasses():
                result = func(*args, **kwargs or {})
        finally:
            for tensor, (its_owner, its_method) in origins:
                its_owner.mark([tensor], its_method)
        if origins and func is Tensor.detach:
            owner.mark([result], "")  # `nn.Parameter` requires that this keep a tensor's class.
        elif method and torch.is_grad_enabled():
            # An assignment, as in `everyone[rows] = mine`, returns nothing.
            outputs = tensors_in(args[0] if func is Tensor.__setitem__ else result)
            owner.refuse_backward(outputs, method)
            owner.mark(outputs, method)
        return result


def _unmark(tensor: Tensor) -> Any:
    tensor.__class__ = Tensor
    return vars(tensor).pop(_ORIGIN, None)
