"""Naming and choosing devices."""

import json
from collections.abc import Sequence

import torch

from shoal.base.arguments import require_whole_number
from shoal.base.errors import name_replicas
from shoal.cluster.job import Job
from shoal.groups.connect import connect
from shoal.groups.group import Group, named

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


def default_device(local_rank: int | None) -> torch.device:
    """The GPU that suits the `local_rank`-th process of a host, or the CPU if it sees none.

    A process may be shown only its own GPUs, so its local rank may be past the last of them.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return torch.device("cuda", (local_rank or 0) % count) if count else torch.device("cpu")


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

    By default it gets a GPU that no other has, or else the CPU. A first GPU becomes current.
    """
    chosen = [default_device(job.local_rank)] if devices is None else device_list(devices)
    on_gpu = chosen[0].type == "cuda"
    if on_gpu and (devices is not None or job.local_rank is not None):
        torch.cuda.set_device(chosen[0])
    workers = connect(job, transport, timeout, on_gpu, len(chosen))
    try:
        index = _claim_gpu(workers, job.local_rank, wants_one=on_gpu and devices is None)
    except BaseException:
        workers.close()
        raise
    if index is not None:
        chosen = [torch.device("cuda", index)]
        torch.cuda.set_device(chosen[0])
    return chosen, workers


def _claim_gpu(workers: Group, local_rank: int | None, wants_one: bool) -> int | None:
    """Divide each set of GPUs among the processes that see it. Every process calls this.

    Only a GPU's UUID tells whether two see the same one: in a container, or under Slurm, each may
    know a different one as number 0.
    """
    count = torch.cuda.device_count() if wants_one else 0
    own = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    offer = json.dumps([own, local_rank]).encode()
    offers = [json.loads(each) for each in workers.all_gather_bytes(named("the start"), offer)]
    viewers: dict[tuple[str, ...], list[int]] = {}
    for rank, (gpus, _) in enumerate(offers):
        viewers.setdefault(tuple(gpus), []).append(rank)
    for gpus, ranks in viewers.items():
        if 0 < len(gpus) < len(ranks):
            who = name_replicas(replica for rank in ranks for replica in workers.members[rank])
            raise ValueError(
                f"{who.capitalize()} see the same {len(gpus)} GPU(s), too few for each to have its "
                f"own. Start at most {len(gpus)} processes there, or set CUDA_VISIBLE_DEVICES= to "
                "train on the CPU."
            )
    if not wants_one:
        return None
    sharers = viewers[tuple(own)]
    usable = {offers[rank][1] for rank in sharers} & set(range(count))
    return local_rank if len(usable) == len(sharers) else sharers.index(workers.rank)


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
