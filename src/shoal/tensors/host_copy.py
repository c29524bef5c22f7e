"""Reading a GPU's tensor without making the host wait for the GPU."""

from typing import final

import torch
from torch import Tensor


@final
class HostCopy:
    """What a tensor holds at this point of its stream. `tensor` is valid once it `is_ready`."""

    def __init__(self, source: Tensor) -> None:
        self.tensor = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        self.tensor.copy_(source.detach(), non_blocking=True)
        self._copied = torch.cuda.Event()
        self._copied.record(torch.cuda.current_stream(source.device))

    def is_ready(self) -> bool:
        return bool(self._copied.query())
