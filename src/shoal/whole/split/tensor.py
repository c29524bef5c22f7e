"""A tensor that has the whole batch's shape, and holds this replica's rows.

Operators go to `dispatch.py`. This file covers what Python can do to a tensor without any operator.
"""

import copy
from typing import Any, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.whole.split.communicator import Communicator, Sizes
from shoal.whole.split.dispatch import handler_for
from shoal.whole.split.operand import Split
from shoal.whole.split.storage import Order, Storage, in_order, order_of


class SplitTensor(Split):
    """Acts as the dense tensor that joining all replicas' `local` along `axis` would give.

    Every replica must do the same things to it. Whatever hands out its memory, such as `numpy()`,
    first makes it and its views whole on every replica, so that writes go on being shared.
    """

    __torch_function__ = compat.dispatch.NO_TORCH_FUNCTION

    def __new__(
        cls, local: Tensor, axis: int, sizes: Sizes, communicator: Communicator, order: Order = None
    ) -> Self:
        compat.dispatch.before_taking_memory(cls, cls._plain_view)
        local = local.detach() if local.requires_grad else local
        return cls.of_storage(Storage(local, axis, sizes, communicator, order))

    @classmethod
    @compat.uncompiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with compat.without_subclasses():  # A kernel sees only the data of a user's subclass.
            return handler_for(op)(args, kwargs or {})

    # ---- Reading the values ----

    def tolist(self) -> Any:
        return self.gather_whole("tolist()").tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        text = repr(self.gather_whole("printing"))
        if self.grad_fn is not None:
            return f"{text[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)"
        return f"{text[:-1]}, requires_grad=True)" if self.requires_grad else text

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = self.gather_whole("pickling").requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        twin = self.data.requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-any-return]  # It raises.
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    # ---- Handing out the memory ----

    def numpy(self, *, force: bool = False) -> Any:
        return self._exported("numpy()").numpy(force=force)

    def data_ptr(self) -> int:
        return self.as_whole("data_ptr()").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.as_whole("untyped_storage()").untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._exported("DLPack").__dlpack__(**options)

    __dlpack_c_exchange_api__ = None  # It would bypass `__dlpack__`.

    def _plain_view(self) -> Tensor:
        """Unlike `as_whole`, a view to autograd too, which so follows a write to either."""
        self.split_memory.make_whole("a tensor subclass or `.data =`")
        self.split_memory.has_plain_aliases = True
        return self[...]

    def _exported(self, reason: str) -> Tensor:
        return self.as_whole(reason).requires_grad_(self.requires_grad)

    def share_memory_(self) -> NoReturn:
        raise ShoalError(
            "A tensor that is split among replicas cannot move to shared memory. "
            "Copy it first, with `torch.empty(x.shape, dtype=x.dtype).copy_(x)`."
        )

    @property
    def data(self) -> Tensor:
        return compat.dispatch.data_of(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Split):
            axis, sizes, order = self.split_axis, self.split_sizes, order_of(value)
            if value.shape[axis : axis + 1] != (sum(sizes),):
                raise ShoalError(
                    f"A tensor of shape {tuple(self.shape)} that is split among replicas cannot "
                    f"take `.data` of shape {tuple(value.shape)}. Use the new tensor in its place."
                )
            whole = in_order(value.detach(), order)  # If it is dense, writes go on being shared.
            where = axis, sizes, self.communicator, order
            own = self.communicator.own(whole, axis, sizes)
            value = self.of_storage(Storage(own, *where, whole, is_laid_out=True))
        self.become(value)
