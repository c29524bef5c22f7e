"""Torch's private optimizer kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def fused_adam(
    weights: list[Tensor], grads: list[Any], state: list[list[Tensor]], group: dict[str, Any]
) -> None:
    """What a fused Adam or AdamW does with a parameter group, once it has counted the step."""
    averages, squares, steps = state
    kernel: Callable[..., None] = (
        torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    )
    kernel(
        *(weights, grads, averages, squares, [], steps),
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )


def fused_sgd(
    weights: list[Tensor], grads: list[Any], state: list[list[Tensor]], group: dict[str, Any]
) -> None:
    """What a fused SGD does with a parameter group, once any momentum buffers exist."""
    torch._fused_sgd_(
        weights,
        grads,
        state[0] if state else [],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=False,
    )
