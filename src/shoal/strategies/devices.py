"""Naming and choosing devices."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.base.arguments import require_whole_number
from shoal.base.errors import warn
from shoal.cluster.job import Job, find_job
from shoal.groups.connect import connect
from shoal.groups.group import Group
from shoal.strategies.gpus import GpuClaim
from shoal.tensors.devices import accelerator

DeviceLike = str | int | torch.device

# Among the ways in which `torch.load` may place a tensor; CUDA's is 20. Torch fails on a tie, as
# with another library's or after a second import of Shoal, so this has a fraction of its own.
_BEFORE_CUDAS: Any = 19 + time.time() % 1
_ON_ANOTHERS_GPU = (
    "The model was on another replica's GPU, and has been moved to this one's. That costs the "
    'other memory, and the script\'s other tensors may still be there. Write "cuda" with no '
    "number, and call `shoal.get_strategy()` before the first use of a GPU."
)
_GIVES_LOCAL_RANK = re.compile("LOCAL_?(RANK|ID)|TF_CONFIG")  # Finds every launcher's variable.


def canonical(device: DeviceLike) -> torch.device:
    """The one spelling of a device that exists; "cuda" is the current GPU. Raises `ValueError`."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"{device!r} is not a device. Use 'cpu' or 'cuda:0', say.") from None
    if parsed.type != "cuda":
        return parsed
    count = torch.cuda.device_count()
    index = torch.cuda.current_device() if count and parsed.index is None else parsed.index or 0
    if index >= count:
        raise ValueError(f"There is no cuda:{index}: torch sees {count} GPUs here. Use 'cpu'.")
    return torch.device("cuda", index)


def device_for_one() -> torch.device:
    """For a job of one replica: the current GPU, of whatever kind, or else the CPU."""
    return canonical(accelerator() or "cpu")


def default_device(local_rank: int | None) -> torch.device:
    """The GPU that suits the `local_rank`-th process of a host, or the CPU if it sees none.

    A process may be shown only its own GPUs, so its local rank may be past the last of them.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return torch.device("cuda", (local_rank or 0) % count) if count else torch.device("cpu")


def may_be_in_a_job() -> bool:
    """It reads only the variables' names. A template that read their values could not be forked."""
    return any(map(_GIVES_LOCAL_RANK.search, os.environ))


@cache
def prefer_own_gpu() -> None:
    """In a job of several processes, have "cuda" mean this one's GPU from the first use on.

    `distribute(model.cuda())` moves the model before there is a strategy. This starts no CUDA and
    reads no variable now, so the script may still fork, or hide GPUs. Its own `set_device` wins.
    """
    compat.when_cuda_starts(_take_own_gpu)
    torch.serialization.register_package(_BEFORE_CUDAS, lambda _: None, _load_on_own_gpu)


def _own_gpu() -> int:
    with suppress(ValueError):  # If the script makes a strategy, that reports it.
        return default_device(find_job().local_rank).index or 0
    return 0


def _take_own_gpu() -> None:
    if own := _own_gpu():
        torch.cuda.set_device(own)


def _load_on_own_gpu(storage: Any, location: str) -> Any:
    """A file names the GPU of the chief, who wrote it. Returning None leaves it to torch."""
    if location == "cuda:0" and (own := _own_gpu()) and own == torch.cuda.current_device():
        return torch.serialization.default_restore_location(storage, f"cuda:{own}")
    return None


def move_model(model: nn.Module, device: torch.device) -> None:
    """A quantised model may refuse `to`, so one that is in place is left alone."""
    device = torch.device("cpu") if device.type == "cpu" else device
    others = {tensor.device for tensor in (*model.parameters(), *model.buffers())} - {device}
    if others:
        model.to(device)
    if device.type == "cuda" and any(other.type == "cuda" for other in others):
        torch.cuda.empty_cache()  # Or torch would keep the old copy's memory for good.


def keep_on_own_gpu(model: nn.Module, device: torch.device) -> None:
    """A model that is on any GPU belongs on this replica's."""
    gpus = {each.device for each in model.parameters() if each.device.type == device.type != "cpu"}
    if gpus:
        move_model(model, device)
    if gpus - {device}:
        warn(_ON_ANOTHERS_GPU)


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


def connect_worker(
    job: Job, devices: Sequence[DeviceLike] | None, transport: str, timeout: float
) -> tuple[list[torch.device], Group]:
    """Join the job's other processes. Returns this one's devices, and the group of processes.

    By default it gets a GPU, which it shares only if there are too few, or else the CPU. A first
    GPU becomes current.
    """
    chosen = [default_device(job.local_rank)] if devices is None else device_list(devices)
    if on_gpu := chosen[0].type == "cuda":
        prefer_own_gpu()  # The script may have set the job's variables after it imported Shoal.
    if on_gpu and (devices is not None or job.local_rank is not None):
        torch.cuda.set_device(chosen[0])
    claim = GpuClaim(chosen, devices is not None, job.rank, job.local_rank)
    workers = connect(job, transport, timeout, on_gpu, len(chosen), claim.settle)
    return claim.devices, workers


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
