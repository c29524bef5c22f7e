"""What each replica runs for `shoal bench backend`."""

from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoal import MultiWorkerMirroredStrategy
from shoal.bench.timing import Comparison, compare
from shoal.bench.workloads import build_for_training, train_step


def measure(workload: str, tuned: bool, rounds: int, seconds: float) -> Comparison:
    strategy = MultiWorkerMirroredStrategy(["cpu"])
    dist.init_process_group("shoal")
    groups = {"Shoal": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    steps = {who: _step(group, workload, tuned) for who, group in groups.items()}
    result = compare(strategy, steps, rounds, seconds)
    del steps
    dist.destroy_process_group()
    return result


def _step(group: object, workload: str, tuned: bool) -> Callable[[], object]:
    model, optimizer, x, y = build_for_training(workload, dist.get_rank())
    model = DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=tuned, static_graph=tuned
    )
    return partial(train_step, model, optimizer, x, y)
