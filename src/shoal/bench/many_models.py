"""`shoal bench soak --models`: a job that trains many models in turn, as a sweep does."""

import gc
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shoal import Checkpointer, MultiWorkerMirroredStrategy, PairAveraging, Strategy, launch
from shoal.bench.report import Chart, MemoryCurve, print_table

_SAMPLES = 20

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


def soak_models(replicas: int, models: int) -> Chart:
    rows, sizes = {}, dict[int, int]()
    for index, loop in enumerate(LOOPS):
        with tempfile.TemporaryDirectory() as folder:
            everyone = launch(_measure, replicas, (loop, models, Path(folder)))
        totals = {
            done: Usage(*map(sum, zip(*(theirs[done] for theirs in everyone), strict=True)))
            for done in everyone[0]
        }
        warm = min(done for done in totals if 10 * done >= models)
        first, last = totals[warm], totals[models]
        rows[loop] = {
            "memory (RSS), MiB": " to ".join(
                f"{usage.resident_bytes / 2**20:,.2f}" for usage in (first, last)
            ),
            "threads": f"{first.threads} to {last.threads}",
            "descriptors": f"{first.descriptors} to {last.descriptors}",
            "Python objects": f"{first.objects:,} to {last.objects:,}",
        }
        sizes |= {index * models + done: usage.resident_bytes for done, usage in totals.items()}
    title = f"{models:,} models in turn on {replicas} replicas"
    print_table(title, "loop", rows, f"Totals over replicas, from model {warm:,} to the last.")
    return MemoryCurve(f"{title}, for each of {', '.join(LOOPS)}", sizes, warm)


def _measure(loop: str, models: int, folder: Path) -> dict[int, Usage]:
    return train_in_turn(MultiWorkerMirroredStrategy(["cpu"]), loop, models, folder)


def train_in_turn(strategy: Strategy, loop: str, models: int, folder: Path) -> dict[int, Usage]:
    """This process's usage by the number of models done, at even intervals and at the end.

    The collector runs at random moments, which differ between replicas. It is left that way.
    """
    chance, interval = random.Random(strategy.replica_id), max(1, models // _SAMPLES)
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
