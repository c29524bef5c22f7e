"""The settings that torch keeps for each thread, some of which only its private interface shows."""

from contextlib import ExitStack
from typing import Any

import torch

from shoal.compat.borrowing import borrow

_DeviceContext = borrow("torch.utils._device.DeviceContext")
_AUTOCAST_KINDS = ("cpu", "cuda", "xpu", "mps", "xla")


def default_device() -> torch.device | None:
    """The default device as the user named it, or None if they named none.

    `torch.get_default_device` would turn "cuda" into this thread's GPU, and allocate to find it.
    """
    if not torch._C._len_torch_function_stack():
        return None
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _DeviceContext)), None)


def thread_modes() -> tuple[Any, ...]:
    """The settings that replicas inherit from the caller of `run`."""
    autocasts = [
        (kind, torch.get_autocast_dtype(kind))
        for kind in (_AUTOCAST_KINDS if torch._C._is_any_autocast_enabled() else ())
        if torch.is_autocast_enabled(kind)
    ]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts, default_device()


def enter_thread_modes(stack: ExitStack, modes: tuple[Any, ...]) -> None:
    grad_enabled, inference, autocasts, device = modes
    stack.enter_context(torch.inference_mode(inference))
    stack.enter_context(torch.set_grad_enabled(grad_enabled))
    for kind, dtype in autocasts:
        stack.enter_context(torch.autocast(kind, dtype))
    if device is not None:
        stack.enter_context(device)
