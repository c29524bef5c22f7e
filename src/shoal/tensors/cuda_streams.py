"""CUDA streams, for a thread that works on another's behalf.

Each thread has its own current stream on each GPU. Work that is queued on any other stream could
run before the tensors that it reads are ready.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

Stream = torch.cuda.Stream


def current_streams(devices: Iterable[torch.device]) -> list[Stream]:
    """This thread's, on those of `devices` that have streams."""
    return [torch.cuda.current_stream(device) for device in set(devices) if device.type == "cuda"]


@contextmanager
def on_streams(streams: Iterable[Stream]) -> Iterator[None]:
    """Work in this block follows what these streams hold, and precedes what they get afterwards."""
    first: dict[torch.device, Stream] = {}
    with ExitStack() as stack:
        for stream in streams:
            chosen = first.setdefault(stream.device, stream)
            if chosen != stream:  # Only one can be current on a GPU.
                chosen.wait_stream(stream)
                stack.callback(stream.wait_stream, chosen)
        for device, stream in first.items():
            if (before := torch.cuda.current_stream(device)) != stream:
                stack.callback(_make_current, before)
                _make_current(stream)
        yield


def _make_current(stream: Stream) -> None:
    with torch.cuda.device(stream.device):  # Or its GPU would become the current one.
        torch.cuda.set_stream(stream)
