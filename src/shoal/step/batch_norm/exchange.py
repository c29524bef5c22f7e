"""The sums over replicas that a BatchNorm layer needs, whichever version does its arithmetic."""

from typing import Any

import torch
from torch import Tensor

from shoal import compat
from shoal.groups.calls import Call, named
from shoal.groups.group import Group


class LayerExchange:
    """As it stands, every replica's rows count, and the gradients that arrive are weighted."""

    def __init__(self, name: str, group: Group) -> None:
        self.name = name
        self.group = group
        self.forward_call = named(name)
        self.backward_call = named(f"the backward of {name}")
        self.tangent_call = named(f"the tangents of {name}")

    def own_count(self, x: Tensor) -> int:
        """How many values a channel this replica adds to the statistics."""
        return x.numel() // x.shape[1]

    def factor(self) -> float:
        """What this replica's loss counts for in the running backward."""
        return 1.0

    def add_up(self, tensor: Tensor, call: Call) -> Tensor:
        """Sum over replicas, in place and unknown to autograd."""
        if not self.group.try_all_reduce_many(call, [tensor], "sum"):
            self.group.all_reduce_many(call, [tensor], "sum")
        return tensor

    @compat.dispatch.outside_vmap
    def sum(self, tensor: Tensor, call: Call) -> Tensor:
        """A sum over replicas that can be differentiated any number of times."""
        total: Tensor = _Sum.apply(tensor, self, call)
        return total

    def sum_gradients(self, grad: Tensor, call: Call, in_place: bool = False) -> Tensor:
        """The gradient of a value that every replica's loss depends on, from each one's `grad`."""
        # Each loss counts by its replica's factor. The exchange of gradients will apply this
        # replica's to everything upstream, so it is divided out again.
        factor = self.factor()
        if factor != 1:
            grad = grad * factor if factor else torch.zeros_like(grad)
        total = self.add_up(grad, call) if in_place else self.sum(grad, call)
        return total if factor in (0, 1) else total / factor


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layer: LayerExchange, call: Call) -> Tensor:
        ctx.layer, ctx.call = layer, call
        return layer.add_up(tensor.clone(memory_format=torch.contiguous_format), call)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return ctx.layer.sum(tangent, ctx.call)

    @staticmethod
    @compat.uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layer.sum_gradients(grad, ctx.call), None, None
