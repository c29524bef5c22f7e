"""BatchNorm over the whole batch, on any device and with uneven or empty shares.

A layer's own `forward` still runs, with its bookkeeping and whatever a subclass adds. Only the call
of `batch_norm` inside it comes to us. That is one autograd function, with one exchange each way.
Its arithmetic is in `plain`, and in the faster `batch_norm_cpu` and `batch_norm_cuda`.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.groups.calls import Call, named
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.batch_norm import cpu, cuda, plain
from shoal.step.prepared import PreparedModel
from shoal.step.replica import Replica


def use_global_statistics(
    model: nn.Module, replica: Replica, summed: bool
) -> list[compat.hooks.Handle]:
    """For the per-replica loop. Layers that have them already, as shared ones may, are skipped."""
    handles = []
    for name, module in model.named_modules():
        if isinstance(module, compat.BatchNorm) and compat.hooks.attached(module, _Layer) is None:
            layer = _Layer(module, f"BatchNorm `{name}`", replica, summed, PreparedModel.of(model))
            handles += [
                compat.hooks.attach(module, layer),
                compat.hooks.replace_forward(module, layer.forward),
            ]
    return handles


class _Layer:
    def __init__(
        self,
        module: compat.BatchNorm,
        name: str,
        replica: Replica,
        summed: bool,
        record: object,
    ) -> None:
        self._module = module
        self._own_forward = compat.hooks.own_forward(module)
        self._progress = replica.progress
        statistics = GlobalStatistics(name, replica, replica.loss_weights, summed)
        self._forward_together = diverted(module, statistics.normalise)
        self._record = record  # A layer may outlive its model, and `close` must still find it.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Outside a batch loop, evaluation may be one replica's own business.
        module = self._module
        if module.training or (module.running_mean is None and self._progress.in_pass):
            return self._forward_together(*args, **kwargs)
        return self._own_forward(*args, **kwargs)


def diverted(module: compat.BatchNorm, batch_norm: Callable[..., Tensor]) -> Callable[..., Any]:
    """The module's present `forward`, with `batch_norm` in place of torch's, and never compiled."""
    own_forward, is_replaced = compat.hooks.own_forward(module), "forward" in vars(module)

    @compat.eager
    def forward(*args: Any, **kwargs: Any) -> Any:
        # Most layers are torch's own, and need not pay for a mode that sees their every call.
        if module.training and not is_replaced and compat.batch_norm.has_stock_forward(module):
            return compat.batch_norm.train_with(batch_norm, module, *args, **kwargs)
        with _DivertBatchNorm(batch_norm):
            return own_forward(*args, **kwargs)

    return forward


class _DivertBatchNorm(TorchFunctionMode):
    """In this block, `batch_norm` takes the place of `torch.nn.functional.batch_norm`."""

    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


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
        self.totals = cuda.Totals(name)
        self.forward_call = named(name)
        self.backward_call = named(f"the backward of {name}")
        self.tangent_call = named(f"the tangents of {name}")
        self._all_on_gpus = replica.all_on_gpus  # Their version exchanges other things.

    def own_count(self, x: Tensor) -> int:
        """How many values a channel this replica adds to the statistics."""
        is_sitting_out = self.weights is not None and self.weights.is_sitting_out
        return 0 if is_sitting_out else x.numel() // x.shape[1]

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
        if compat.tracing.is_under_torch_func():
            raise ShoalError(
                f"{self.name} takes its statistics from all replicas, which `torch.func` cannot "
                "follow. Use `torch.autograd.grad` or `forward_ad`; or put the layer in eval mode, "
                "with running statistics; or use `shoal.distribute(model)` in place of `prepare`."
            )
        dtype = plain.statistics_dtype(input)
        if weight is not None and weight.dtype is not dtype:
            weight = weight.to(dtype)
        if bias is not None and bias.dtype is not dtype:
            bias = bias.to(dtype)
        version: Any = plain
        if cpu.takes(input, weight, bias, running_mean, running_var):
            version = cpu
        else:
            self._require_fitting(input, weight, bias, running_mean, running_var)
            if input.is_cuda and self._all_on_gpus:
                self.totals.check()
                version = cuda
        has_running = running_mean is not None and running_var is not None
        running = (running_mean, running_var) if has_running else None
        outputs = _BatchNorm.apply(input, weight, bias, (self, version, running, momentum, eps))
        return cast(Tensor, outputs[0])

    def _require_fitting(self, x: Tensor, *vectors: Tensor | None) -> None:
        """Refuse, with torch's types of error, what the arithmetic would cast or broadcast."""
        if not x.is_floating_point():
            raise NotImplementedError(
                f"{self.name} takes floating-point input, and was given {x.dtype}. Convert it "
                "first, as with `x.float()`."
            )
        for vector in vectors:
            if vector is not None and vector.numel() != x.shape[1]:
                raise RuntimeError(
                    f"The input has {x.shape[1]} channels, but {self.name} has {vector.numel()} "
                    "features. Put the channels on axis 1, or change `num_features`."
                )


class _BatchNorm(torch.autograd.Function):
    """The statistics are outputs too, so that a second derivative can come back through them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        layer, version, running, momentum, eps = settings
        own_count = layer.own_count(x)
        output, mean, invstd, count = version.forward(
            layer, x, own_count, weight, bias, running, momentum, eps
        )
        if version is not cuda and count == 1:  # There, `Totals` tells of it later.
            raise ValueError(f"Expected more than 1 value per channel when training {layer.name}.")
        ctx.layer, ctx.version, ctx.count, ctx.is_counted = layer, version, count, own_count > 0
        ctx.save_for_backward(x, weight, mean, invstd)
        if compat.batch_norm.is_in_forward_mode():
            ctx.save_for_forward(x, weight, mean, invstd)
        ctx.set_materialize_grads(False)
        return output, mean, invstd

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return plain.tangents(ctx, ctx.saved_tensors, *tangents[:3])

    @staticmethod
    @compat.uncompiled
    def backward(
        ctx: Any, grad: Tensor | None, grad_mean: Tensor | None, grad_invstd: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        saved, version = ctx.saved_tensors, ctx.version
        grad = torch.zeros_like(saved[0]) if grad is None else grad
        if (
            torch.is_grad_enabled()
            or compat.batch_norm.is_in_forward_mode()
            or not compat.dispatch.has_memory(grad)
            or not (grad_mean is None and grad_invstd is None)
            or (version is cpu and not cpu.takes_backward(saved, grad))
        ):
            grads = plain.backward(ctx, saved, grad, grad_mean, grad_invstd)
        else:
            grads = version.backward(ctx, saved, grad)
        _, has_weight, has_bias, _ = ctx.needs_input_grad
        return grads[0], grads[1] if has_weight else None, grads[2] if has_bias else None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layer: GlobalStatistics, call: Call) -> Tensor:
        ctx.layer, ctx.call = layer, call
        return layer.add_up(tensor.clone(memory_format=torch.contiguous_format), call)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return ctx.layer.sum(tangent, ctx.call)

    @staticmethod
    @compat.uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layer.sum_gradients(grad, ctx.call), None, None
