"""BatchNorm over the whole batch, on any device and with uneven or empty shares.

A layer's own `forward` still runs, with its bookkeeping and whatever a subclass adds. Only the call
of `batch_norm` inside it comes to us. That is one autograd function, with one exchange each way.
Its arithmetic is in `plain`, and in the faster `cpu` and `cuda`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.groups.group import Group
from shoal.step.batch_norm import cpu, cuda, plain
from shoal.step.batch_norm.exchange import LayerExchange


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


class Member(Protocol):
    """A replica, as a layer sees it."""

    group: Group
    all_on_gpus: bool


class GlobalStatistics(LayerExchange):
    """One layer's."""

    def __init__(self, name: str, replica: Member) -> None:
        super().__init__(name, replica.group)
        self.totals = cuda.Totals(name)
        self._all_on_gpus = replica.all_on_gpus  # Their version exchanges other things.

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
        running: Any = (running_mean, running_var) if has_running else None
        settings = plain.Normalising(self, self.own_count(input), running, momentum, eps)
        return cast(Tensor, _BatchNorm.apply(input, weight, bias, (version, settings))[0])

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
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, how: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        version, settings = how
        layer, own_count = settings.layer, settings.own_count
        output, mean, invstd, count = version.forward(x, weight, bias, settings)
        if version is cuda and own_count < 2:
            layer.totals.add(count.sum())
        elif version is not cuda and count == 1:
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
