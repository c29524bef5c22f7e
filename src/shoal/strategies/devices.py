"""Naming and choosing devices."""

import torch

DeviceLike = str | int | torch.device


def canonical(device: DeviceLike) -> torch.device:
    """The one spelling of a device that exists. Raises `ValueError` otherwise."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"{device!r} is not a device. Use 'cpu' or 'cuda:0', say.") from None
    if parsed.type != "cuda":
        return parsed
    index, count = parsed.index or 0, torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"There is no cuda:{index}: torch sees {count} GPUs here. Use 'cpu'.")
    return torch.device("cuda", index)


def default_device(local_rank: int) -> torch.device:
    """A GPU of its own for the `local_rank`-th process of a host, or the CPU if it has none."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count and local_rank >= count:
        raise ValueError(
            f"This host has {count} GPUs, too few for process {local_rank} to have its own. Start "
            f"at most {count} processes here, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return torch.device("cuda", local_rank) if count else torch.device("cpu")
