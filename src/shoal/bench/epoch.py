"""A whole job of one epoch, from launch to exit, under `shoal run` and under torchrun with DDP."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence

from shoal.bench.jobs import launcher_words, running
from shoal.bench.timing import Comparison, turns
from shoal.bench.workloads import ROWS_A_REPLICA

# The scripts are text so that torchrun's imports none of Shoal. Each worker leaves a file with the
# times at which its epoch began, took its first step and ended.
_COMMON = """
import itertools, json, os, time, torch
from pathlib import Path
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def train(model, optimizer, batches):
    began = time.time()
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step == 0:
            stepped = time.time()
    Path(f"times-{os.environ['RANK']}").write_text(json.dumps([began, stepped, time.time()]))

widths, rows, workers, global_batch_size = json.loads(Path("settings").read_text())
torch.set_flush_denormal(True)
torch.manual_seed(0)
data = TensorDataset(torch.randn(rows, widths[0]), torch.randint(widths[-1], (rows,)))
layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
model = nn.Sequential(*layers[:-1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
"""
_SCRIPTS = {
    "Shoal": """
import shoal

strategy = shoal.auto_strategy()
model, optimizer = strategy.prepare(model, optimizer)
loader = DataLoader(data, global_batch_size, shuffle=True, num_workers=workers)
train(model, optimizer, strategy.distribute_dataset(loader))
""",
    "DDP": """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
batch_size = global_batch_size // torch.distributed.get_world_size()
loader = DataLoader(data, batch_size, sampler=DistributedSampler(data), num_workers=workers)
train(model, optimizer, loader)
del model
torch.distributed.destroy_process_group()
""",
}


def measure(
    widths: Sequence[int], rows: int, workers: int, replicas: int, rounds: int
) -> dict[str, Comparison]:
    """A comparison for each span of the job. Each round runs one job of each contender.

    `widths` are those of the MLP's layers, and each replica's loader has `workers`.
    """
    settings = json.dumps([widths, rows, workers, ROWS_A_REPLICA * replicas])
    spans: dict[str, dict[str, list[float]]] = defaultdict(lambda: {name: [] for name in _SCRIPTS})
    for name in turns(list(_SCRIPTS), rounds):
        for span, seconds in _time_job(name, settings, replicas).items():
            spans[span][name].append(seconds)
    return {span: Comparison(seconds) for span, seconds in spans.items()}


def _time_job(name: str, settings: str, replicas: int) -> dict[str, float]:
    words = [*launcher_words("torchrun" if name == "DDP" else name, replicas), "train.py"]
    files = {"train.py": (_COMMON + _SCRIPTS[name]).encode(), "settings": settings.encode()}
    with running(words, replicas, files) as job:
        job.finish()
        exited = time.time()
        times = [json.loads((job.folder / f"times-{rank}").read_text()) for rank in range(replicas)]
    began, stepped, ended = map(max, zip(*times, strict=True))  # The slowest replica counts.
    return {
        "launch to first step": stepped - job.launched_at,
        "the epoch alone": ended - began,
        "launch to exit": exited - job.launched_at,
    }
