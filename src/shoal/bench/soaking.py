"""`shoal bench soak`."""

from itertools import chain, islice, repeat
from typing import Annotated

import psutil
import torch
import typer
from torch.utils.data import DataLoader, TensorDataset

from shoal import MultiWorkerMirroredStrategy, launch
from shoal.bench.many_models import soak_models
from shoal.bench.options import Replicas
from shoal.bench.report import Chart, MemoryCurve, print_table
from shoal.bench.workloads import MLPS, ROWS_A_REPLICA, build_for_training, train_step

_SAMPLES = 100
_BATCHES_AN_EPOCH = 99.5  # Short, so that what an epoch leaks shows too; and with a ragged end.


def soak(
    replicas: Replicas = 2,
    steps: Annotated[int, typer.Option(min=2, help="The first tenth is a warm-up.")] = 100_000,
    models: Annotated[
        int | None, typer.Option(min=2, help="Train this many tiny models in turn, instead.")
    ] = None,
) -> Chart:
    """Memory over a long run of small-mlp, from a DataLoader; or over many models."""
    if models is not None:
        return soak_models(replicas, models)
    title = f"{steps:,} steps of small-mlp on {replicas} replicas"
    sizes = launch(_measure, replicas, (steps,))[0]
    since = [step for step in sizes if 10 * step >= steps]
    warm, highest = since[0], max(since, key=sizes.__getitem__)
    rows = {
        when: {"step": f"{at:,}", "memory of all replicas (RSS), MiB": f"{sizes[at] / 2**20:,.2f}"}
        for when, at in {
            "after warm-up": warm,
            "highest since": highest,
            "at the end": steps,
        }.items()
    }
    print_table(title, "when", rows)
    grown = sizes[steps] - sizes[warm]
    print(
        f"After warm-up, memory changed by {grown / 2**20:+,.2f} MiB ({grown / sizes[warm]:+.2%}), "
        f"or {grown / (steps - warm):+,.1f} bytes a step."
    )
    return MemoryCurve(title, sizes, warm)


def _measure(steps: int) -> dict[int, int]:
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
