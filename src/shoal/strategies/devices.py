"""Naming and choosing devices."""

from collections.abc import Sequence

import torch

from shoal.base.arguments import require_whole_number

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


def device_list(devices: Sequence[DeviceLike] | None) -> list[torch.device]:
    """Distinct devices, each with an index. By default every GPU, or else the CPU."""
    if devices is None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        devices = [f"cuda:{index}" for index in range(count)] or ["cpu"]
    if isinstance(devices, (str, int, torch.device)) or not devices:
        raise ValueError(f"`devices` must list some, such as ['cpu:0', 'cpu:1'], not {devices!r}.")
    chosen = [torch.device(d.type, d.index or 0) for d in map(canonical, devices)]
    for device in chosen:
        if chosen.count(device) > 1:
            raise ValueError(f"{device} is listed twice in {list(devices)}. List each device once.")
    return chosen


def worker_devices(devices: Sequence[DeviceLike] | None, local_rank: int) -> list[torch.device]:
    """Those of one process of a job. If the first is a GPU, it becomes the current one."""
    chosen = [default_device(local_rank)] if devices is None else device_list(devices)
    if chosen[0].type == "cuda":
        torch.cuda.set_device(chosen[0])
    return chosen


def central_device(devices: Sequence[torch.device]) -> torch.device:
    """Where central storage keeps the variables."""
    return devices[0] if len(devices) == 1 else torch.device("cpu", 0)


def reduces_on_one_device(
    devices: Sequence[torch.device], concurrent: bool, ops: str | None
) -> bool:
    """Dividing a sum among devices pays only if they are alike, and can work at the same time."""
    if ops not in (None, "all_reduce", "one_device"):
        raise ValueError(f"Unknown cross_device_ops {ops!r}. Use 'all_reduce' or 'one_device'.")
    kinds = {device.type for device in devices}
    divisible = kinds == {"cuda"} or (kinds == {"cpu"} and concurrent)
    return not divisible if ops is None else ops == "one_device"


def xla_cores(devices: Sequence[torch.device], max_cores: int | None) -> list[torch.device]:
    """The first `max_cores` XLA devices among `devices`, in numeric order."""
    if max_cores is not None:
        require_whole_number("`max_cores`", max_cores, 1)
    if not (cores := [device for device in devices if device.type == "xla"]):
        raise ValueError("There is no XLA device. Set PJRT_DEVICE to TPU or CPU.")
    return sorted(cores, key=lambda core: core.index or 0)[:max_cores]
