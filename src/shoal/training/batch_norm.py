"""BatchNorm over the whole batch, on any device and with uneven or empty shares.

A layer's own `forward` still runs, with its bookkeeping and whatever a subclass adds. Only the call
of `batch_norm` inside it comes to us. `batch_norm_cuda` has a faster version for GPUs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.base import compat, compat_tracing
from shoal.base.errors import ShoalError
from shoal.groups.calls import named
from shoal.training import batch_norm_cuda
from shoal.training.loss_weights import LossWeights
from shoal.training.prepared import PreparedModel
from shoal.training.replica import Replica


def use_global_statistics(model: nn.Module, replica: Replica, summed: bool) -> list[compat.Handle]:
    """For the per-replica loop. Layers that have them already, as shared ones may, are skipped."""
    handles = []
    for name, module in model.named_modules():
        if isinstance(module, compat.BatchNorm) and compat.attached(module, _Layer) is None:
            layer = _Layer(module, f"BatchNorm `{name}`", replica, summed, PreparedModel.of(model))
            handles += [compat.attach(module, layer), compat.replace_forward(module, layer.forward)]
    return handles


class _Layer:
    def __init__(
        self, module: compat.BatchNorm, name: str, replica: Replica, summed: bool, record: object
    ) -> None:
        self._module = module
        self._own_forward = compat.own_forward(module)
        self._progress = replica.progress
        self._statistics = GlobalStatistics(name, replica, replica.loss_weights, summed)
        self._record = record  # A layer may outlive its model, and `close` must still find it.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Outside a batch loop, evaluation may be one replica's own business.
        module = self._module
        if module.training or (module.running_mean is None and self._progress.in_pass):
            return self._forward_together(*args, **kwargs)
        return self._own_forward(*args, **kwargs)

    @compat.eager
    def _forward_together(self, *args: Any, **kwargs: Any) -> Any:
        with DivertBatchNorm(self._statistics.normalise):
            return self._own_forward(*args, **kwargs)


class GlobalStatistics:
    """One layer's. Without `weights`, the gradients that arrive are weighted already."""

    def __init__(
        self,
        name: str,
        replica: Replica,
        weights: LossWeights | None = None,
        loss_is_summed: bool = False,
    ) -> None:
        self.name = name
        self.group = replica.group
        self.weights = weights
        self.loss_is_summed = loss_is_summed
        self.totals = batch_norm_cuda.Totals(name)
        self._all_on_gpus = replica.all_on_gpus  # The two versions exchange different things.

    def own_count(self, x: Tensor) -> int:
        """How many values a channel this replica adds to the statistics."""
        is_sitting_out = self.weights is not None and self.weights.is_sitting_out
        return 0 if is_sitting_out else x.numel() // x.shape[1]

    def sum_gradients(self, grad: Tensor, name: str) -> Tensor:
        """The gradient of a value that every replica's loss depends on, from each one's `grad`."""
        # Each loss counts by its replica's factor. The exchange of gradients will apply this
        # replica's to everything upstream, so it is divided out again.
        factor = self.factor()
        if factor != 1:
            grad = grad * factor if factor else torch.zeros_like(grad)
        total: Tensor = _Sum.apply(grad, self, name)
        return total if factor in (0, 1) else total / factor

    def factor(self) -> float:
        """What this replica's loss counts for in the running backward."""
        # A gradient penalty differentiates a sum of outputs, in which every row counts once.
        if self.weights is None or (torch.is_grad_enabled() and compat.in_autograd_grad()):
            return 1.0
        factor = self.weights.for_backward().factors[self.group.rank]
        return float(factor > 0) if self.loss_is_summed else factor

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
        if compat_tracing.is_under_torch_func():
            raise ShoalError(
                f"{self.name} takes its statistics from all replicas, which `torch.func` cannot "
                "follow. Use `torch.autograd.grad` or `forward_ad`; or put the layer in eval mode, "
                "with running statistics; or use `shoal.distribute(model)` in place of `prepare`."
            )
        if input.is_cuda and self._all_on_gpus and not compat_tracing.is_being_transformed():
            self.totals.check()
            has_running = running_mean is not None and running_var is not None
            running: Any = (running_mean, running_var) if has_running else None
            return batch_norm_cuda.normalise(self, input, running, weight, bias, momentum, eps)

        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, var = self._moments(x)
        if count == 1:
            raise ValueError(f"Expected more than 1 value per channel when training {self.name}.")
        if count and running_mean is not None and running_var is not None:
            unbiased = var.detach() * (count / (count - 1))
            with compat.unnoticed(running_mean, running_var):  # As with torch's own kernel.
                running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
                running_var.lerp_(unbiased.to(running_var.dtype), momentum)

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
        group, axes = self.group, (0, *range(2, x.ndim))
        if count := self.own_count(x):
            var, mean = torch.var_mean(x, axes, correction=0)
        else:
            var = mean = x[:0].sum(axes)  # Zeros, through which this replica joins the backward.
        # A row each, not sums of squares: those cancel badly when the mean dwarfs the spread.
        row = torch.cat(
            [mean.new_tensor([count], dtype=torch.float64), mean.double(), var.double()]
        )
        padded = F.pad(row[None], (0, 0, group.rank, group.size - group.rank - 1))
        table = _Sum.apply(padded, self, self.name)
        counts, means, variances = table.split([1, len(mean), len(var)], 1)
        total = int(counts.detach().sum())
        parts = counts.detach() / max(total, 1)
        mean = (parts * means).sum(0)
        return total, mean, (parts * (variances + (means - mean).square())).sum(0)


class _Sum(torch.autograd.Function):
    """A sum over replicas that can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layer: GlobalStatistics, name: str) -> Tensor:
        ctx.layer, ctx.call_name = layer, name
        total = tensor.clone(memory_format=torch.contiguous_format)
        layer.group.all_reduce_many(named(name), [total], "sum")
        return total

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _Sum.apply(tangent, ctx.layer, ctx.call_name)

    @staticmethod
    @compat.uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layer.sum_gradients(grad, ctx.call_name), None, None


class DivertBatchNorm(TorchFunctionMode):
    """In this block, `batch_norm` takes the place of `torch.nn.functional.batch_norm`."""

    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})
