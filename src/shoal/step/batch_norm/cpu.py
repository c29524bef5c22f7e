"""Global BatchNorm on CPUs, through our own kernel: two passes over the batch in each direction.

It exchanges just what `plain` does, so each replica can choose for itself at each call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.step.batch_norm.plain import (
    Gradients,
    Normalising,
    Saved,
    memory_format,
    statistics_dtype,
)

try:
    from shoal.step.batch_norm import _batch_norm as kernel

    HAS_KERNEL = True
except ImportError:
    HAS_KERNEL = False

# Numbered as in kernel/passes.h.
_ELEMENTS = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_PLAIN_TYPES = (Tensor, nn.Parameter)


def takes(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether the kernel can read `x`, and these tensors that should have a value a channel."""
    if not (HAS_KERNEL and _is_in_memory(x) and x.dtype in _ELEMENTS):
        return False
    shape = (x.shape[1],)
    for each in vectors:
        if each is not None and not (
            _is_in_memory(each) and each.shape == shape and each.is_contiguous()
        ):
            return False
    return not compat.batch_norm.is_observed()


def takes_backward(saved: Saved, grad: Tensor) -> bool:
    """Hooks on saved tensors may have given back others than the forward had."""
    x, dtype = saved[0], statistics_dtype(saved[0])
    return (
        takes(*saved)
        and _is_in_memory(grad)
        and (grad.dtype, grad.shape) == (x.dtype, x.shape)
        and saved[2].dtype is saved[3].dtype is dtype
        and (saved[1] is None or saved[1].dtype is dtype)
    )


def _is_in_memory(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.is_cpu and not tensor.is_neg()


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Normalising
) -> tuple[Tensor, Tensor, Tensor, int]:
    layer, own_count, running, momentum, eps = settings
    layout, group, dtype = memory_format(x), layer.group, statistics_dtype(x)
    form, x = _form(x, layout), x.contiguous(memory_format=layout)
    channels = form[2]
    table = x.new_empty((group.size, 1 + 2 * channels), dtype=torch.float64)
    kernel.own_statistics(form, x, table, group.rank, group.size, own_count > 0)
    layer.add_up(table, layer.forward_call)

    mean = x.new_empty(channels, dtype=dtype)
    output, invstd = torch.empty_like(x), torch.empty_like(mean)
    updated: Any = running or (None, None)
    is_converted = running and not (running[0].dtype is running[1].dtype is dtype)
    if is_converted:
        updated = [each.to(dtype) for each in updated]
    count = kernel.normalise(
        form, x, table, group.size, weight, bias, updated, momentum, eps, output, mean, invstd
    )
    if running and is_converted:
        with compat.unnoticed(*running):  # As with torch's own kernel.
            compat.copy_each(running, updated)
    return output, mean, invstd, count


def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    x, weight, mean, invstd = saved
    layout, layer = memory_format(x), ctx.layer
    form = _form(x, layout)
    x, grad = x.contiguous(memory_format=layout), grad.contiguous(memory_format=layout)
    sums = mean.new_empty((2, form[2]), dtype=torch.float64)
    grad_x, grad_weight, grad_bias = None, torch.empty_like(mean), torch.empty_like(mean)
    kernel.own_gradients(form, x, grad, weight, mean, invstd, sums, grad_weight, grad_bias)
    if ctx.needs_input_grad[0]:
        sums = layer.sum_gradients(sums, layer.backward_call, in_place=True)
        influence = 1 / ctx.count if ctx.is_counted else 0.0
        grad_x = torch.empty_like(x)
        kernel.input_gradient(form, x, grad, weight, mean, invstd, sums, influence, grad_x)
    return grad_x, grad_weight, grad_bias


def _form(x: Tensor, layout: torch.memory_format) -> tuple[int, int, int, int, int]:
    shape = x.shape
    rows, plane = shape[0], shape[2:].numel()
    if layout is not torch.contiguous_format:
        rows, plane = rows * plane, 1
    return _ELEMENTS[x.dtype], rows, shape[1], plane, torch.get_num_threads()
