"""What differs between kinds of device.

The user may have made any device torch's default. So every tensor that Shoal makes names its own,
and library code that expects the CPU runs `on_the_host`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shoal.compat.threads import default_device


def on_the_host() -> AbstractContextManager[Any]:
    """In this block the default device is the CPU."""
    device = default_device()
    # Naming a default slows every call of torch, so do it only to override another.
    return nullcontext() if device is None or device.type == "cpu" else torch.device("cpu")


def accelerator() -> torch.device | None:
    """The kind of GPU that this machine has and torch can use, such as "cuda", "mps" or "xpu"."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.accelerator.current_accelerator(check_available=True)


def has_generator(device: torch.device) -> bool:
    """Whether it draws from a random stream of its own, whose state torch can give."""
    return device.type in ("cuda", "mps", "xpu")


def in_float64(tensor: Tensor) -> Tensor:
    """On its own device if that has float64. Apple's GPUs and some of Intel's do not."""
    device = tensor.device
    lacks_it = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return (tensor.cpu() if lacks_it else tensor).double()
