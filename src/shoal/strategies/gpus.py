"""Dividing GPUs among a job's processes.

Only a GPU's UUID tells whether two see the same one: in a container, or under Slurm, each may know
a different one as number 0.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

import torch

log = logging.getLogger("shoal")

_UNLIKE = (
    "shoal: the job's GPUs have %s multiprocessors, so they draw different random numbers from one "
    "seed. Draw on the CPU what all replicas must share, such as noise for a batch, or they will "
    "stop with a MismatchError."
)


def report_idle_gpus(used: int, seen: int) -> None:
    if used < seen:
        log.warning(
            "shoal: the job uses %d of the %d GPUs that it sees. Start a process for each, as with "
            "`shoal run -n %d`, or hide the others with CUDA_VISIBLE_DEVICES.",
            *(used, seen, torch.cuda.device_count()),
        )


class _Request(NamedTuple):
    uuids: list[str]  # Of the GPUs that the process sees, in its own order.
    processors: list[int]  # How many each of those has.
    named: list[int] | None  # The numbers of those that it was told to use, if it was told.
    local_rank: int | None


@final
class GpuClaim:
    """This process's `devices`. Unless they `are_named`, it may be given another GPU instead."""

    def __init__(
        self, devices: list[torch.device], are_named: bool, rank: int, local_rank: int | None
    ) -> None:
        self.devices = devices
        self._are_named = are_named
        self._rank = rank
        self._local_rank = local_rank

    def settle(self, all_gather: Callable[[bytes], list[bytes]]) -> list[int]:
        """Agree on who takes which. Every process calls this, and gets the ranks that share one."""
        gpus = [device.index for device in self.devices if device.type == "cuda"]
        count = torch.cuda.device_count() if gpus else 0
        seen = [*map(torch.cuda.get_device_properties, range(count))]
        own = _Request(
            [str(gpu.uuid) for gpu in seen],
            [gpu.multi_processor_count for gpu in seen],
            gpus if self._are_named or not gpus else None,
            self._local_rank,
        )
        requests = [_Request(*json.loads(each)) for each in all_gather(json.dumps(own).encode())]
        numbers = [_numbers_for(rank, requests) for rank in range(len(requests))]
        if own.named is None:
            self.devices = [torch.device("cuda", numbers[self._rank][0])]
            torch.cuda.set_device(self.devices[0])
        taken = [[r.uuids[n] for n in its] for r, its in zip(requests, numbers, strict=True)]
        users = Counter(uuid for its in taken for uuid in its)
        if self._rank == 0 and own.named is None:
            report_idle_gpus(len(users), len({uuid for each in requests for uuid in each.uuids}))
        sizes = {r.processors[n] for r, its in zip(requests, numbers, strict=True) for n in its}
        if self._rank == 0 and len(sizes) > 1:
            log.warning(_UNLIKE, " or ".join(map(str, sorted(sizes))))
        return [rank for rank, its in enumerate(taken) if any(users[uuid] > 1 for uuid in its)]


def _numbers_for(rank: int, requests: Sequence[_Request]) -> list[int]:
    """Processes that see the same GPUs go by their local ranks, or failing that take turns."""
    uuids, _, named, local_rank = requests[rank]
    if named is not None:
        return named
    rivals = [r for r, each in enumerate(requests) if each.uuids == uuids and each.named is None]
    usable = {requests[rival].local_rank for rival in rivals} & set(range(len(uuids)))
    if local_rank is not None and len(usable) == len(rivals):
        return [local_rank]
    return [rivals.index(rank) % len(uuids)]
