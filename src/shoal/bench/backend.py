"""What each replica runs for `shoal bench backend`."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from shoal.bench.timing import Comparison, compare
from shoal.bench.workloads import build
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy


def measure(workload: str, tuned: bool, rounds: int, seconds: float) -> Comparison:
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    dist.init_process_group("shoal")
    groups = {"Shoal": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    steps = {who: _step(group, workload, tuned) for who, group in groups.items()}
    result = compare(strategy, steps, rounds, seconds)
    del steps
    dist.destroy_process_group()
    return result


def _step(group: object, workload: str, tuned: bool) -> Callable[[], None]:
    # A model that has learnt its one batch by heart has denormal gradients, which are slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(dist.get_rank())
    model, inputs, targets = build(workload)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    model = DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=tuned, static_graph=tuned
    )

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    return step
