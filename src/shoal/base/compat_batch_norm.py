"""The private torch names needed to stand in for BatchNorm's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal.base.compat import BatchNorm

_STOCK_FORWARD = BatchNorm.forward

# How many modes expect to see every operator, as tracers and counters of operations do.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_stock_forward(module: BatchNorm) -> bool:
    return type(module).forward is _STOCK_FORWARD


def train_with(batch_norm: Callable[..., Tensor], module: Any, input: Tensor) -> Tensor:
    """What the stock `forward` does in training mode, with `batch_norm` in place of torch's."""
    module._check_input_dim(input)
    momentum, mean, var = module.momentum, None, None
    if module.track_running_stats:
        mean, var, batches = module.running_mean, module.running_var, module.num_batches_tracked
        if batches is not None:
            batches.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
    weight, bias = module.weight, module.bias
    return batch_norm(input, mean, var, weight, bias, True, momentum or 0.0, module.eps)
