"""What each replica runs for `shoal bench train`."""

from collections.abc import Callable
from functools import partial

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from shoal.cli.bench.timing import Comparison, compare
from shoal.cli.bench.workloads import WORKLOADS
from shoal.strategies.mirrored import MirroredStrategy
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy
from shoal.strategies.strategy import Strategy


def measure(workload: str, rounds: int, seconds: float) -> Comparison:
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    dist.init_process_group("gloo")
    steps = {who: _step(strategy, workload, who) for who in ("Shoal", "DDP", "limit")}
    result = compare(strategy, steps, rounds, seconds)
    del steps
    dist.destroy_process_group()
    return result


def measure_threads(workload: str, rounds: int, seconds: float) -> dict[str, Comparison]:
    """The chief runs every replica as a thread, while the other processes sleep."""
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    dist.init_process_group("gloo")
    devices = [f"cpu:{index}" for index in range(strategy.num_replicas)]
    turns, threads = MirroredStrategy(devices), MirroredStrategy(devices, concurrent=True)
    contenders: dict[str, Callable[[], object]] = {
        "threads": partial(threads.run, _step(threads, workload, "Shoal")),
        "taking turns": partial(turns.run, lambda: None),
        "concurrent": partial(threads.run, lambda: None),
    }
    if not strategy.is_chief:
        contenders = dict.fromkeys(contenders, lambda: None)
    steps = {"threads": contenders.pop("threads"), "DDP": _step(strategy, workload, "DDP")}
    results = {"step": compare(strategy, steps, rounds, seconds)}
    results["run"] = compare(strategy, contenders, rounds, seconds / 5)
    del steps
    dist.destroy_process_group()
    return results


def memory(workload: str, who: str) -> int:
    """This replica's proportional set size, in bytes, at its highest over some steps."""
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    if who == "DDP":
        dist.init_process_group("gloo")
    step, samples = _step(strategy, workload, who), []
    for _ in range(10):
        step()
        strategy.barrier()
        samples.append(psutil.Process().memory_full_info().pss)
        strategy.barrier()
    del step
    if who == "DDP":
        dist.destroy_process_group()
    return max(samples)


def _step(strategy: Strategy, workload: str, who: str) -> Callable[[], None]:
    # A model that has learnt its one batch by heart has denormal gradients, which are slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(strategy.replica_id)
    model, inputs, targets = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if who == "Shoal":
        model, optimizer = strategy.prepare(model, optimizer)
    elif who == "DDP":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    return step
