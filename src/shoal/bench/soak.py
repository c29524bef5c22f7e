"""What each replica runs for `shoal bench soak`."""

from itertools import chain, islice, repeat

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

from shoal import MultiWorkerMirroredStrategy
from shoal.bench.workloads import MLPS, ROWS_A_REPLICA, build_for_training, train_step

_SAMPLES = 100
_BATCHES_AN_EPOCH = 99.5  # Short, so that what an epoch leaks shows too; and with a ragged end.


def measure(steps: int) -> dict[int, int]:
    """The resident bytes of all replicas, by step, at even intervals and at the last step.

    It reads RSS and not PSS, which moves whenever another process maps the same libraries.
    """
    strategy, process = MultiWorkerMirroredStrategy(["cpu"]), psutil.Process()
    model, optimizer = strategy.prepare(*build_for_training("small-mlp", seed=0)[:2])
    features, *_, classes = MLPS["small-mlp"]
    global_batch_size = ROWS_A_REPLICA * strategy.num_replicas
    rows = int(_BATCHES_AN_EPOCH * global_batch_size)
    data = TensorDataset(torch.randn(rows, features), torch.randint(classes, (rows,)))
    batches = strategy.distribute_dataset(DataLoader(data, global_batch_size, shuffle=True))

    endless = chain.from_iterable(repeat(batches))
    interval, resident = max(1, steps // _SAMPLES), {}
    for step, (x, y) in enumerate(islice(endless, steps), 1):
        strategy.mean(train_step(model, optimizer, x, y))
        if step % interval == 0 or step == steps:
            resident[step] = process.memory_info().rss
    totals = strategy.all_reduce(torch.tensor(list(resident.values())))
    return dict(zip(resident, totals.tolist(), strict=True))
