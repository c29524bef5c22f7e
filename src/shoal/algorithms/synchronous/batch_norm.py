"""BatchNorm over the whole batch, on any device and with uneven or empty shares.

A layer's own `forward` still runs, with its bookkeeping and whatever a subclass adds. Its input is
marked, so that the one call of `batch_norm` inside comes to us.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal.algorithms.algorithm import Replica
from shoal.base import compat
from shoal.base.nests import map_tensors
from shoal.groups.group import named

_hooked: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Two models may share a layer.


def use_global_statistics(
    model: nn.Module, replica: Replica, summed: bool
) -> list[RemovableHandle]:
    handles = []
    for name, module in model.named_modules():
        if isinstance(module, compat.BatchNorm) and module not in _hooked:
            _hooked.add(module)
            layer = _Layer(f"BatchNorm `{name}`", replica, summed)
            handles += compat.hook_forward(module, layer.mark, layer.unmark)
    return handles


@dataclass
class _Layer:
    name: str
    replica: Replica
    summed: bool

    def mark(self, module: compat.BatchNorm, args: Any, kwargs: Any) -> Any:
        # Outside a batch loop, evaluation may be one replica's own business.
        if module.training or (module.running_mean is None and self.replica.ledger.in_pass):
            return self._marked(args, kwargs)
        return None

    def unmark(self, module: compat.BatchNorm, args: Any, output: Any) -> Any:
        return _unmarked(output) if isinstance(output, _Marked) else None

    @compat.eager
    def _marked(self, args: Any, kwargs: Any) -> Any:
        return map_tensors(lambda tensor: _Marked.of(tensor, self), (args, kwargs))

    def normalise(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`torch.nn.functional.batch_norm`, over all replicas' rows."""
        if not training:
            return F.batch_norm(
                input, running_mean, running_var, weight, bias, False, momentum, eps
            )
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, var = self._moments(x)
        if count == 1:
            raise ValueError(f"Expected more than 1 value per channel when training {self.name}.")
        if count and running_mean is not None and running_var is not None:
            # Through `.data`: as with torch's own kernel, graphs that hold the buffers stay valid.
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            unbiased = var.detach() * (count / (count - 1))
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)

        shape = (-1, *[1] * (x.ndim - 2))
        scale = torch.rsqrt(var + eps).to(x.dtype)
        scale = (scale if weight is None else scale * weight).view(shape)
        centred = x - mean.to(x.dtype).view(shape)
        output = (
            centred * scale if bias is None else torch.addcmul(bias.view(shape), centred, scale)
        )
        return output.to(input.dtype)

    def _moments(self, x: Tensor) -> tuple[int, Tensor, Tensor]:
        """The number of values a channel, and their mean and variance, over all replicas."""
        group, axes = self.replica.group, (0, *range(2, x.ndim))
        count = 0 if self.replica.ledger.is_sitting_out else x.numel() // x.shape[1]
        if count:
            var, mean = torch.var_mean(x, axes, correction=0)
        else:
            var = mean = x[:0].sum(axes)  # Zeros, through which this replica joins the backward.
        # A row each, not sums of squares: those cancel badly when the mean dwarfs the spread.
        row = torch.cat(
            [mean.new_tensor([count], dtype=torch.float64), mean.double(), var.double()]
        )
        table = _Sum.apply(F.pad(row[None], (0, 0, group.rank, group.size - group.rank - 1)), self)
        counts, means, variances = table.split([1, len(mean), len(var)], 1)
        total = int(counts.detach().sum())
        parts = counts.detach() / max(total, 1)
        mean = (parts * means).sum(0)
        return total, mean, (parts * (variances + (means - mean).square())).sum(0)


class _Sum(torch.autograd.Function):
    """A sum over replicas that can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layer: _Layer) -> Tensor:
        ctx.layer = layer
        total = tensor.clone(memory_format=torch.contiguous_format)
        layer.replica.group.reduce(named(layer.name), [total], "sum")
        return total

    @staticmethod
    @compat.uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layer: _Layer = ctx.layer
        factor = 1.0
        # A gradient penalty differentiates a sum of outputs, in which every row counts once.
        if not (torch.is_grad_enabled() and compat.in_autograd_grad()):
            factor = layer.replica.ledger.for_backward().factors[layer.replica.group.rank]
            factor = float(factor > 0) if layer.summed else factor
        # Each loss counts by its replica's factor. The exchange of gradients will apply this
        # replica's to everything upstream, so it is divided out again.
        weighted = grad * factor if factor else torch.zeros_like(grad)
        return _Sum.apply(weighted, layer) / (factor or 1.0), None


class _Marked(Tensor):
    """A BatchNorm layer's input, or something computed from it before it is normalised."""

    layer: _Layer

    @classmethod
    def of(cls, tensor: Tensor, layer: _Layer) -> "_Marked":
        marked = tensor.as_subclass(cls)
        marked.layer = layer
        return marked

    @classmethod
    @compat.eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with compat.without_tensor_subclasses():
            if func is F.batch_norm:
                return args[0].layer.normalise(
                    args[0].as_subclass(Tensor), *args[1:], **kwargs or {}
                )
            result = func(*args, **kwargs or {})
            if isinstance(result, Tensor) and isinstance(args[0], cls):
                return cls.of(result, args[0].layer)
            return result


@compat.eager
def _unmarked(tensor: Tensor) -> Tensor:
    with compat.without_tensor_subclasses():
        return tensor.as_subclass(Tensor)
