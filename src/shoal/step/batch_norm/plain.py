"""Global BatchNorm in torch's operators: for any device, and for derivatives of any order.

`cpu` and `cuda` have a faster `forward` and `backward` of the same form.
Parameters arrive in the dtype of the statistics, which is never a 16-bit one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal import compat
from shoal.step.batch_norm.exchange import LayerExchange

Running = tuple[Tensor, Tensor]  # The running mean and variance.
Saved = tuple[Tensor, Tensor | None, Tensor, Tensor]  # The input, weight, mean and invstd.
Gradients = tuple[Tensor | None, Tensor | None, Tensor]  # Of the input, weight and bias.


class Normalising(NamedTuple):
    """The settings of one forward."""

    layer: LayerExchange
    own_count: int
    running: Running | None
    momentum: float
    eps: float


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Normalising
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Normalise `x` by all replicas' statistics, and move the running ones towards them.

    Returns the output; each channel's mean and its *invstd*, which is 1 / sqrt(variance + eps);
    and the number of values a channel.
    """
    layer, own_count, running, momentum, eps = settings
    wide = x.to(statistics_dtype(x))
    count, mean, var = _moments(layer, wide, own_count)
    if running and count > 1:
        with compat.unnoticed(*running):  # As with torch's own kernel.
            for own, new in zip(running, (mean, var * (count / (count - 1))), strict=True):
                own.copy_(own.double() * (1 - momentum) + new * momentum)
    mean, invstd = mean.to(wide.dtype), torch.rsqrt(var + eps).to(wide.dtype)
    output = (wide - by_channel(mean, x)).mul_(by_channel(scale_of(invstd, weight), x))
    output = output if bias is None else output.add_(by_channel(bias, x))
    return output.to(x.dtype), mean, invstd, count


def _moments(layer: LayerExchange, x: Tensor, own_count: int) -> tuple[int, Tensor, Tensor]:
    """The number of values a channel, and their mean and variance, over all replicas."""
    # A row each, not sums of squares: those cancel badly when the mean dwarfs the spread.
    table = x.new_zeros(layer.group.size, 1 + 2 * x.shape[1], dtype=torch.float64)
    counts, means, variances = table.split([1, x.shape[1], x.shape[1]], 1)
    if own_count:
        var, mean = torch.var_mean(x, _axes(x), correction=0)
        table[layer.group.rank] = torch.cat([counts.new_full((1,), own_count), mean, var])
    layer.add_up(table, layer.forward_call)
    count = int(counts.sum())
    parts = counts / max(count, 1)
    mean = (parts * means).sum(0)
    return count, mean, (parts * (variances + (means - mean).square())).sum(0)


def backward(
    ctx: Any,
    saved: Saved,
    grad: Tensor,
    grad_mean: Tensor | None = None,
    grad_invstd: Tensor | None = None,
) -> Gradients:
    """Unlike the faster ones, this can be differentiated again.

    Every replica builds the same graph, whether or not its values count, so that all make the
    same collectives in the next backward.
    """
    x, weight, mean, invstd = saved
    grad, grad_x = grad.to(mean.dtype), None
    centred, scale = x - by_channel(mean, x), scale_of(invstd, weight)
    sum_grad, sum_centred = grad.sum(_axes(x)), (grad * centred).sum(_axes(x))
    if ctx.needs_input_grad[0]:
        to_mean = -scale * sum_grad + (0 if grad_mean is None else grad_mean)
        to_invstd = scale_of(sum_centred, weight) + (0 if grad_invstd is None else grad_invstd)
        sums = torch.stack([to_mean, to_invstd]).double()
        sums = ctx.layer.sum_gradients(sums, ctx.layer.backward_call)
        # Of n values, one moves the mean by 1 / n, and invstd by -invstd**3 * centred / n.
        to_mean, to_invstd = (sums * ctx.is_counted / _count(ctx)).to(mean.dtype)
        grad_x = grad * by_channel(scale, x) + by_channel(to_mean, x)
        grad_x = grad_x - centred * by_channel(to_invstd * invstd * invstd * invstd, x)
    return grad_x, sum_centred * invstd, sum_grad


def tangents(
    ctx: Any, saved: Saved, of_x: Tensor | None, of_weight: Tensor | None, of_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For forward mode: the tangents of the output, mean and invstd, from those of the inputs."""
    x, weight, mean, invstd = saved
    centred = x - by_channel(mean, x)
    if of_x is None:
        of_x, of_mean, of_invstd = map(torch.zeros_like, (centred, mean, invstd))
    else:
        counted = slice(None if ctx.is_counted else 0)
        own = of_x[counted].to(mean.dtype)
        sums = torch.stack([own.sum(_axes(x)), (own * centred[counted]).sum(_axes(x))])
        of_mean, of_half_var = ctx.layer.sum(sums, ctx.layer.tangent_call) / _count(ctx)
        of_invstd = -of_half_var * invstd * invstd * invstd
    of_scale = scale_of(of_invstd, weight) + (0 if of_weight is None else invstd * of_weight)
    of_output = (of_x - by_channel(of_mean, x)) * by_channel(scale_of(invstd, weight), x)
    of_output = of_output + centred * by_channel(of_scale, x)
    of_output = of_output if of_bias is None else of_output + by_channel(of_bias, x)
    return of_output.to(x.dtype), of_mean, of_invstd


def _count(ctx: Any) -> Any:
    """The whole batch's values a channel, as a divisor. GPUs keep a tensor of each replica's."""
    return ctx.count.sum().clamp(min=1) if isinstance(ctx.count, Tensor) else max(ctx.count, 1)


def _axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def scale_of(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def memory_format(x: Tensor) -> torch.memory_format:
    """The dense layout that torch would give a result of `x`."""
    if x.is_contiguous() or x.ndim not in (4, 5):
        return torch.contiguous_format
    strides = [x.stride(axis) for axis in (0, *range(2, x.ndim), 1) if x.shape[axis] > 1]
    if 0 in strides or strides != sorted(strides, reverse=True):
        return torch.contiguous_format
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d
