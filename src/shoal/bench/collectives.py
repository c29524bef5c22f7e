"""What each replica runs for `shoal bench collectives`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from shoal import MultiWorkerMirroredStrategy
from shoal.bench import gloo, mpi
from shoal.bench.timing import Comparison, compare

_SIZES = {
    "4 B": 4,
    "256 B": 256,
    "4 KiB": 4 << 10,
    "64 KiB": 64 << 10,
    "256 KiB": 256 << 10,
    "1 MiB": 1 << 20,
    "4 MiB": 4 << 20,
    "16 MiB": 16 << 20,
    "64 MiB": 64 << 20,
}


def measure(
    max_bytes: int, rounds: int, seconds: float, with_mpi: bool = False
) -> dict[str, Comparison]:
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    gloo.join_on_one_host(strategy)
    results = {}
    for label, nbytes in _SIZES.items():
        if nbytes <= max_bytes:
            tensor = torch.empty(nbytes // 4).fill_(0)  # Zeros stay finite, however often summed.
            contenders: dict[str, Callable[[], object]] = {
                "Shoal": partial(strategy.all_reduce, tensor),
                "Gloo": partial(dist.all_reduce, tensor),
            }
            if with_mpi:
                contenders["MPI"] = mpi.all_reduce(tensor)
            results[label] = compare(strategy, contenders, rounds, seconds)
    dist.destroy_process_group()
    return results
