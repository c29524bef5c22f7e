"""The commands that time whole jobs, under `shoal run` and torchrun: start and epoch.

The scripts are text so that torchrun's import none of Shoal.
"""

import json
import sys
import time
from typing import Annotated

import typer

from shoal.bench.jobs import launcher_words, running
from shoal.bench.options import Replicas, Rounds
from shoal.bench.report import Chart, Comparisons, describe_speed
from shoal.bench.timing import take_turns
from shoal.bench.workloads import MLPS, ROWS_A_REPLICA

_PLAIN = "one process"  # Started by `python`, with all the cores.
_FIRST_STEP = "launch to first step"

# Each worker leaves a file with the times at which its epoch began, took its first step and ended.
_EPOCH = """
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
    Path(f"times-{os.getpid()}").write_text(json.dumps([began, stepped, time.time()]))

widths, rows, workers, global_batch_size = json.loads(Path("settings").read_text())
torch.set_flush_denormal(True)
torch.manual_seed(0)
data = TensorDataset(torch.randn(rows, widths[0]), torch.randint(widths[-1], (rows,)))
layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
model = nn.Sequential(*layers[:-1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
"""
_EPOCH_ENDINGS = {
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
    _PLAIN: """
train(model, optimizer, DataLoader(data, global_batch_size, shuffle=True, num_workers=workers))
""",
}


def start(replicas: Replicas = 2, rounds: Rounds = 7) -> Chart:
    """From the command to the first step, beside one plain process and torchrun with DDP."""
    global_batch_size = ROWS_A_REPLICA * replicas
    settings = json.dumps([MLPS["small-mlp"], global_batch_size, 0, global_batch_size])
    samples = take_turns(
        _EPOCH_ENDINGS, rounds, lambda who: _time_epoch(who, settings, replicas)[_FIRST_STEP]
    )
    title = f"From the command to the first step on {replicas} replicas"
    chart = Comparisons(title, "span", {_FIRST_STEP: samples}).show()
    print(f"Time over that of one process: {describe_speed(samples, 'Shoal', of=_PLAIN)}")
    return chart


def epoch(
    replicas: Replicas = 2,
    rounds: Rounds = 7,
    model: Annotated[str, typer.Option(help=f"One of {', '.join(MLPS)}.")] = "small-mlp",
    rows: Annotated[int, typer.Option(min=1, help="Of synthetic data.")] = 60_000,
    workers: Annotated[int, typer.Option(min=0, help="Of each replica's DataLoader.")] = 0,
) -> Chart:
    """A job of one epoch, from launch to exit, beside torchrun with tuned DDP."""
    if model not in MLPS:
        raise ValueError(f"An epoch trains an MLP, not {model!r}. Use one of {', '.join(MLPS)}.")
    settings = json.dumps([MLPS[model], rows, workers, ROWS_A_REPLICA * replicas])
    jobs = take_turns(("Shoal", "DDP"), rounds, lambda who: _time_epoch(who, settings, replicas))
    spans = {
        span: {who: [job[span] for job in jobs[who]] for who in jobs} for span in jobs["DDP"][0]
    }
    title = f"An epoch of {model} on {replicas} replicas: {rows:,} rows, {workers} loader workers"
    return Comparisons(title, "span", spans).show()


def _time_epoch(name: str, settings: str, replicas: int) -> dict[str, float]:
    if name == _PLAIN:
        words, replicas = [sys.executable], 1
    else:
        words = launcher_words("torchrun" if name == "DDP" else name, replicas)
    files = {"train.py": (_EPOCH + _EPOCH_ENDINGS[name]).encode(), "settings": settings.encode()}
    with running([*words, "train.py"], replicas, files) as job:
        job.finish()
        exited = time.time()
        times = [json.loads(file.read_text()) for file in job.folder.glob("times-*")]
    began, stepped, ended = map(max, zip(*times, strict=True))  # The slowest replica counts.
    return {
        _FIRST_STEP: stepped - job.launched_at,
        "the epoch alone": ended - began,
        "launch to exit": exited - job.launched_at,
    }
