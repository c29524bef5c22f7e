"""A tensor that has the whole batch's shape, and holds this replica's rows."""

from typing import Any

import torch
from torch import Tensor

from shoal.base.nests import map_leaves
from shoal.whole.communicator import Communicator, Sizes


class SplitTensor(Tensor):
    """Acts as the plain tensor that joining all replicas' `local` along `axis` would give."""

    local: Tensor
    axis: int
    sizes: Sizes
    communicator: Communicator

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, local: Tensor, axis: int, sizes: Sizes, communicator: Communicator) -> Any:
        shape = [*local.shape[:axis], sum(sizes), *local.shape[axis + 1 :]]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.axis, self.sizes, self.communicator = local, axis, sizes, communicator
        return self

    def own_rows(self) -> Tensor:
        """This replica's part, as it is now. Autograd does not see this."""
        return self.local

    def gather_whole(self, reason: str) -> Tensor:
        """The plain tensor. Every replica calls this. Autograd does not see it."""
        return self.communicator.gather(self.local, self.axis, self.sizes, reason)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def whole(leaf: Any) -> Any:
            return leaf.gather_whole(str(op)) if isinstance(leaf, SplitTensor) else leaf

        if op is torch.ops.aten.detach.default:
            return SplitTensor(args[0].local, args[0].axis, args[0].sizes, args[0].communicator)
        plain_args, plain_kwargs = map_leaves(whole, (args, kwargs or {}))
        return op(*plain_args, **plain_kwargs)
