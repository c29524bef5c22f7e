"""The private torch names needed to stand in for BatchNorm's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal.compat.core import BatchNorm
from shoal.compat.tracing import OnlookingMode

_STOCK_FORWARD = BatchNorm.forward


def is_observed() -> bool:
    """Whether a mode expects to see every operator, as a tracer does."""
    count = torch._C._len_torch_dispatch_stack()
    modes = map(torch._C._get_dispatch_stack_at, range(count))
    return count > 0 and not all(isinstance(mode, OnlookingMode) for mode in modes)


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
