"""What each replica runs for `shoal bench soak`."""

import psutil
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from shoal.bench.setup import OPTIMIZERS
from shoal.bench.workloads import MLPS, ROWS_A_REPLICA, build
from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy

_SAMPLES = 100
_BATCHES_AN_EPOCH = 99.5  # Short, so that what an epoch leaks shows too; and with a ragged end.


def measure(steps: int) -> dict[int, int]:
    """The resident bytes of all replicas, by step, at even intervals and at the last step.

    It reads RSS and not PSS, which moves whenever another process maps the same libraries.
    """
    strategy, process = MultiWorkerMirroredStrategy(["cpu"]), psutil.Process()
    # A model that has learnt its data by heart has denormal gradients, which are slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model, _, _ = build("small-mlp")
    model, optimizer = strategy.prepare(model, OPTIMIZERS["adamw"](model.parameters()))
    features, *_, classes = MLPS["small-mlp"]
    global_batch_size = ROWS_A_REPLICA * strategy.num_replicas
    rows = int(_BATCHES_AN_EPOCH * global_batch_size)
    data = TensorDataset(torch.randn(rows, features), torch.randint(classes, (rows,)))
    batches = strategy.distribute_dataset(DataLoader(data, global_batch_size, shuffle=True))

    step, interval, resident = 0, max(1, steps // _SAMPLES), {}
    while step < steps:
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            strategy.mean(loss)
            step += 1
            if step % interval == 0 or step == steps:
                resident[step] = process.memory_info().rss
            if step == steps:
                break
    totals = strategy.all_reduce(torch.tensor(list(resident.values())))
    return dict(zip(resident, totals.tolist(), strict=True))
