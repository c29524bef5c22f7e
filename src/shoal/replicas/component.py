"""A variable's tensor on one device, and what may be written to it."""

from typing import Any, Self, final

import torch
from torch import Tensor, nn

from shoal.replicas.distributed import Distributed
from shoal.replicas.tensor_like import resolved


@final
class Component(nn.Parameter):
    """Writing to it involves no other replica."""

    name: str = ""
    owner: Distributed | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def read_value(self) -> Tensor:
        return self.detach().clone()

    def assign(self, value: Any) -> Self:
        return self._write("copy_", value)

    def assign_add(self, value: Any) -> Self:
        return self._write("add_", value)

    def assign_sub(self, value: Any) -> Self:
        return self._write("sub_", value)

    def _write(self, method: str, value: Any) -> Self:
        getattr(self.detach(), method)(fitted(value, self, self.name))
        return self


def fitted(value: Any, target: Tensor, name: str) -> Tensor:
    """`value` as a tensor that can be written to `target`."""
    value = resolved(value)
    given = torch.as_tensor(value)
    if not torch.can_cast(given.dtype, target.dtype):
        raise TypeError(f"`{name}` holds {target.dtype}, so a value of {given.dtype} does not fit.")
    if given.ndim and given.shape != target.shape:
        raise ValueError(f"`{name}` has shape {tuple(target.shape)}, not {tuple(given.shape)}.")
    return torch.as_tensor(value, dtype=target.dtype, device=target.device).detach()
