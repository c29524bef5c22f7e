"""Running a test's function on GPUs: real ones if there are any, and otherwise simulated ones.

The simulation gives a torch built without CUDA devices that compute real values, and stands in for
NCCL. It raises "Missing wait" where a GPU would race, and `counted()` counts what would stall one.
It counts each GPU's memory, for `torch.cuda.memory_allocated` and its kin, but sets no limit. It
knows nothing of time, and runs neither DDP, cuDNN nor Inductor. Only other processes load it, so
the tests' own never has a GPU.
"""

import os

import pytest
import torch

import shoal
from shoal.base.nests import map_tensors
from shoal.strategies.devices import prefer_own_gpu
from tests.support import harness
from tests.support.cuda import batch_norm, build, device, kernels, nccl, process_groups
from tests.support.cuda.counting import counted, uncounted

__all__ = [
    "REAL_GPUS",
    "THOROUGH",
    "at_most",
    "attempt",
    "case",
    "counted",
    "gpu_numbers",
    "only_real",
    "only_simulated",
    "outcomes",
    "require",
    "run",
    "simulate",
    "uncounted",
]

REAL_GPUS = torch.cuda.device_count()
# The suite's time is short, so on the simulation it leaves out some costly cases unless asked.
THOROUGH = bool(REAL_GPUS or os.environ.get("ALL_CUDA_TESTS"))

only_real = pytest.mark.skipif(not REAL_GPUS, reason="needs a real GPU")
only_simulated = pytest.mark.skipif(REAL_GPUS > 0, reason="only the simulation can tell")


def simulate(library=None):
    """Give this process a simulated GPU for each number in `CUDA_VISIBLE_DEVICES`."""
    device.load(library or build.library())
    for part in (kernels, batch_norm, nccl, process_groups):
        part.register()


def outcomes(n, fn, *, gpus=None, hosts=None, env=None, **options):
    """As `harness.outcomes`, with the tensors in the results moved to the CPU.

    `hosts` has a letter for each process, such as "aabb". Each host has `gpus` GPUs, by default as
    many as the fullest has processes. The test is skipped if those cannot be had.
    """
    hosts = hosts or "a" * n
    names = sorted(set(hosts))
    gpus = max(map(hosts.count, names)) if gpus is None else gpus
    numbers, library = gpu_numbers(gpus * len(names)), require()

    def environment(rank):
        first = names.index(hosts[rank]) * gpus
        own = {
            "CUDA_VISIBLE_DEVICES": ",".join(numbers[first : first + gpus]),
            "LOCAL_RANK": str(hosts[:rank].count(hosts[rank])),
            "NCCL_SOCKET_IFNAME": "lo",
        }
        return own | ({"SHOAL_HOST": hosts[rank]} if names[1:] else {}) | (env(rank) if env else {})

    def call():
        prefer_own_gpu()  # As the launcher does in a worker that it forks.
        if library:
            simulate(library)
        return _on_the_cpu(fn())

    return harness.outcomes(n, call, env=environment, **options)


def _on_the_cpu(result):
    torch.cuda.set_sync_debug_mode("default")
    return map_tensors(lambda tensor: tensor.detach().cpu(), result)


def attempt(n, fn, *args, **options):
    """What `fn(strategy, *args)` returned or raised on each replica."""

    def job():
        # These processes run no exit handlers. Closing waits, as those would, for the collectives
        # that a replica has only queued, and that the others still need.
        with shoal.auto_strategy() as strategy:
            return _on_the_cpu(fn(strategy, *args))

    return outcomes(n, job, **options)


def run(n, fn, *args, **options):
    """What `fn(strategy, *args)` returned on each replica. Raises what went wrong first."""
    return harness.unless_failed(attempt(n, fn, *args, **options))


case = harness.case


def at_most(count):
    """For `gpus=`, in a test whose processes may share a real GPU if there are too few."""
    return min(REAL_GPUS or count, count)


def gpu_numbers(count):
    if 0 < REAL_GPUS < count:
        pytest.skip(f"needs {count} GPUs")
    ours = os.environ.get("CUDA_VISIBLE_DEVICES") if REAL_GPUS else None
    return ours.split(",") if ours else [str(number) for number in range(count)]


def require():
    """Skip the test unless there are GPUs. Returns the simulation's library, if that is needed."""
    try:
        return None if REAL_GPUS else build.library()
    except build.Unavailable as reason:
        pytest.skip(f"no GPU, and none can be simulated: {reason}")
