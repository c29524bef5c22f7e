"""`shoal bench soak`: whether memory stays level over a long run, or a sweep of many models."""

import gc
import random
import shutil
import tempfile
from collections.abc import Callable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer import Option

from shoal import Checkpointer, PairAveraging, Strategy
from shoal.bench.report import MemoryCurve, Results, table
from shoal.bench.runner import Runner, benchmark
from shoal.bench.workloads import MLPS, ROWS_A_REPLICA, trainee

_BATCHES_AN_EPOCH = 99.5  # Short, so that what an epoch leaks shows too; and with a ragged end.

# Each takes the strategy, a model, its optimizer and a loader, and returns the last three.
LOOPS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "prepare": lambda s, m, o, data: (*s.prepare(m, o), s.distribute_dataset(data)),
    "PairAveraging": lambda s, m, o, data: (
        *s.prepare(m, o, algorithm=PairAveraging()),
        s.distribute_dataset(data),
    ),
    "distribute": lambda s, m, o, data: (s.distribute(m), o, s.distribute(data)),
}


class Usage(NamedTuple):
    resident_bytes: int
    threads: int
    descriptors: int
    objects: int  # Those that the collector tracks, but for the ones that it has frozen.

    @classmethod
    def now(cls) -> "Usage":
        gc.collect()
        process, objects = psutil.Process(), len(gc.get_objects())
        return cls(process.memory_info().rss, process.num_threads(), process.num_fds(), objects)


@benchmark(replicas=2)
def soak(
    runner: Runner,
    steps: Annotated[int, Option(min=2, help="The first tenth is a warm-up.")] = 100_000,
    models: Annotated[int | None, Option(min=2, help="Train so many tiny models instead.")] = None,
) -> Results:
    """Memory over a long run of small-mlp, from a DataLoader; or over many models in turn."""
    if models is not None:
        return _sweep(runner, models)
    title = f"{steps:,} steps of small-mlp on {runner.replicas} replicas"
    sizes = runner.job(_train_long, steps)
    since = [step for step in sizes if 10 * step >= steps]
    warm, highest = since[0], max(since, key=sizes.__getitem__)
    rows = {
        when: {"step": f"{at:,}", "memory of all replicas (RSS), MiB": f"{sizes[at] / 2**20:,.2f}"}
        for when, at in (("after warm-up", warm), ("highest since", highest), ("at the end", steps))
    }
    grown = sizes[steps] - sizes[warm]
    change = (
        f"After warm-up, memory changed by {grown / 2**20:+,.2f} MiB ({grown / sizes[warm]:+.2%}), "
        f"or {grown / (steps - warm):+,.1f} bytes a step."
    )
    return MemoryCurve(title, sizes, warm, notes=[table(title, "when", rows), change])


def _train_long(strategy: Strategy, steps: int) -> dict[int, int]:
    """The resident bytes of all replicas, by step, at even intervals and at the last step.

    It reads RSS and not PSS, which moves whenever another process maps the same libraries.
    """
    train, process = trainee("small-mlp", seed=0).prepare(strategy), psutil.Process()
    features, *_, classes = MLPS["small-mlp"]
    global_batch_size = ROWS_A_REPLICA * strategy.num_replicas
    rows = int(_BATCHES_AN_EPOCH * global_batch_size)
    data = TensorDataset(torch.randn(rows, features), torch.randint(classes, (rows,)))
    batches = strategy.distribute_dataset(DataLoader(data, global_batch_size, shuffle=True))
    interval, resident = max(1, steps // 100), {}
    for step, batch in enumerate(islice(chain.from_iterable(repeat(batches)), steps), 1):
        strategy.mean(train(*batch))
        if step % interval == 0 or step == steps:
            resident[step] = process.memory_info().rss
    return _summed(strategy, resident)


def _summed(strategy: Strategy, samples: dict[int, Any]) -> dict[int, Any]:
    totals = strategy.all_reduce(torch.tensor(list(samples.values())))
    return dict(zip(samples, totals.tolist(), strict=True))


def _sweep(runner: Runner, models: int) -> Results:
    rows, sizes = {}, dict[int, int]()
    for index, loop in enumerate(LOOPS):
        with tempfile.TemporaryDirectory() as folder:
            options = loop, models, Path(folder)
            totals = runner.job(
                lambda own, *args: _summed(own, train_in_turn(own, *args)), *options
            )
        warm = min(done for done in totals if 10 * done >= models)
        columns = ("memory (RSS), MiB", "threads", "descriptors", "Python objects")
        ends = [[round(totals[at][0] / 2**20, 2), *totals[at][1:]] for at in (warm, models)]
        rows[loop] = {name: f"{a:,} to {b:,}" for name, a, b in zip(columns, *ends, strict=True)}
        sizes |= {index * models + done: usage[0] for done, usage in totals.items()}
    title = f"{models:,} models in turn on {runner.replicas} replicas"
    notes = [table(title, "loop", rows, f"Totals over replicas, from model {warm:,} to the last.")]
    return MemoryCurve(f"{title}, for each of {', '.join(LOOPS)}", sizes, warm, notes=notes)


def train_in_turn(strategy: Strategy, loop: str, models: int, folder: Path) -> dict[int, Usage]:
    """This process's usage by the number of models done, at even intervals and at the end.

    The collector runs at random moments, which differ between replicas. It is left that way.
    """
    chance, interval = random.Random(strategy.replica_id), max(1, models // 20)
    gc.freeze()  # A full collection then passes over the modules, and is quick.
    usage = {}
    for done in range(1, models + 1):
        gc.set_threshold(chance.randint(20, 2000), chance.randint(1, 3), chance.randint(1, 3))
        if is_sampled := done % interval == 0 or done == models:
            gc.collect()  # Or the sample would count the gossip of however many await collection.
        _train_one(strategy, loop, folder / str(done))
        strategy.barrier()
        if strategy.is_chief:
            shutil.rmtree(folder / str(done))
        if is_sampled:
            usage[done] = Usage.now()
    return usage


def _train_one(strategy: Strategy, loop: str, folder: Path) -> None:
    torch.manual_seed(0)
    model: Any = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 2))
    rows = 4 * strategy.num_replicas
    data = TensorDataset(torch.randn(3 * rows, 8), torch.randint(2, (3 * rows,)))
    model, optimizer, batches = LOOPS[loop](
        strategy, model, torch.optim.Adam(model.parameters()), DataLoader(data, rows)
    )
    saver = Checkpointer(
        strategy, folder, every=3, background=True, model=model, optimizer=optimizer, data=batches
    )
    for step, (x, y) in enumerate(batches, saver.restore() + 1):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        saver.save(step)
    saver.wait()
