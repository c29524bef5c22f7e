"""Keeping ReLU from blowing up rounding.

An activation that rounds to the other side of 0 switches its whole gradient on or off. With
rounding of 1e-6 that befalls a millionth of them, which moves a layer's gradient by the square root
of that, 0.1%, and a deep network's by more than a real fault would. So in every run of a check the
slope rises along a short ramp in place of the jump.
"""

from typing import Any

import torch
from torch import Tensor

_RELU = torch.ops.aten.threshold_backward.default
_LEAKY_RELU = torch.ops.aten.leaky_relu_backward.default
_RAMP_WIDTHS = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.1}  # float64 needs none.


def is_kinked(op: Any, args: Any) -> bool:
    return (op is _RELU or op is _LEAKY_RELU) and args[1].dtype in _RAMP_WIDTHS


def smoothed(op: Any, grad: Tensor, activation: Tensor, setting: float, *_: Any) -> Tensor:
    """The backward of an activation whose `setting` is its threshold, or its negative slope."""
    threshold, leak = (setting, 0.0) if op is _RELU else (0.0, setting)
    ramp = ((activation - threshold) / _RAMP_WIDTHS[activation.dtype]).clamp(0, 1)
    slope = leak + (1 - leak) * ramp
    return torch.where(slope == 0, 0, grad * slope)  # Like ReLU, it stops an infinite gradient.
