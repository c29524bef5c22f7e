"""The benchmarks of whole jobs, under `shoal run` and torchrun: start, epoch and restart.

The scripts are text so that torchrun's import none of Shoal.
"""

import json
import os
import signal
import sys
import time
from itertools import count
from typing import Annotated

from typer import Option

from shoal import ShoalError
from shoal.bench.jobs import RunningJob, launcher_words, running
from shoal.bench.report import Comparisons, Results, duration, ratios, spread, table
from shoal.bench.runner import Runner, benchmark
from shoal.bench.timing import Samples, take_turns
from shoal.bench.workloads import MLPS, ROWS_A_REPLICA

Spans = dict[str, float]  # The seconds that parts of one job took.

_PLAIN = "one process"  # Started by `python`, with all the cores.
_FIRST_STEP = "launch to first step"
_KILL, _RESIZE, _COLD = "after a kill", "after a resize", "from a cold start"
_DEADLINE_SECONDS = 120.0
_TRAINING_SECONDS = 3.0  # Before the kill. The launcher gets ready for a restart meanwhile.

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

# After its first step each worker leaves a file, with its pid, the time and the step it restored.
_ENDLESS = """
import itertools, os, time, torch
from torch import nn

def train(model, optimizer, start, save):
    x, y = torch.randn(32, 64) + int(os.environ["RANK"]), torch.randint(10, (32,))
    for step in itertools.count(start + 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step == start + 1:
            name = "-".join(map(os.getenv, ["TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE", "RANK"]))
            with open(f"{name}.part", "w") as file:
                print(os.getpid(), time.time(), start, file=file)
            os.replace(f"{name}.part", name)
        save(step)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
"""
_ENDLESS_ENDINGS = {
    "Shoal": """
import shoal

def save(step):
    if strategy.any(os.path.exists(f"grow-from-{strategy.num_replicas}")):
        strategy.resize(strategy.num_replicas + 1)
    checkpointer.save(step)

strategy = shoal.auto_strategy()
model, optimizer = strategy.prepare(model, optimizer)
checkpointer = shoal.Checkpointer(strategy, "saved", every=10**9, model=model, optimizer=optimizer)
train(model, optimizer, checkpointer.restore(), save)
""",
    "torchrun": """
def save(step):
    if step % 10 == 0 and torch.distributed.get_rank() == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "saved.part")
        os.replace("saved.part", "saved")

torch.distributed.init_process_group("gloo")
start = 0
if os.path.exists("saved"):
    start, weights, state = torch.load("saved")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
train(nn.parallel.DistributedDataParallel(model), optimizer, start, save)
""",
}


@benchmark(replicas=2, rounds=7)
def start(runner: Runner) -> Results:
    """From the command to the first step, beside one plain process and torchrun with DDP."""
    n = runner.replicas
    jobs = take_turns(_EPOCH_ENDINGS, runner.rounds, lambda who: _epoch(who, n, ROWS_A_REPLICA * n))
    samples = _by_span(jobs)[_FIRST_STEP]
    note = f"Time over that of one process: {spread(ratios(samples, 'Shoal', _PLAIN))}"
    title = f"From the command to the first step on {n} replicas"
    return Comparisons(title, "span", {_FIRST_STEP: samples}, notes=[note])


@benchmark(replicas=2, rounds=7)
def epoch(
    runner: Runner,
    model: Annotated[str, Option(help=f"One of {', '.join(MLPS)}.")] = "small-mlp",
    rows: Annotated[int, Option(min=1, help="Of synthetic data.")] = 60_000,
    workers: Annotated[int, Option(min=0, help="Of each replica's DataLoader.")] = 0,
) -> Results:
    """A job of one epoch, from launch to exit, beside torchrun with tuned DDP."""
    if model not in MLPS:
        raise ValueError(f"An epoch trains an MLP, not {model!r}. Use one of {', '.join(MLPS)}.")
    n, rounds = runner.replicas, runner.rounds
    jobs = take_turns(("Shoal", "DDP"), rounds, lambda who: _epoch(who, n, rows, model, workers))
    title = f"An epoch of {model} on {n} replicas: {rows:,} rows, {workers} loader workers"
    return Comparisons(title, "span", _by_span(jobs))


def _epoch(who: str, n: int, rows: int, model: str = "small-mlp", workers: int = 0) -> Spans:
    settings = json.dumps([MLPS[model], rows, workers, ROWS_A_REPLICA * n])
    files = {"train.py": (_EPOCH + _EPOCH_ENDINGS[who]).encode(), "settings": settings.encode()}
    words, processes = ([sys.executable], 1) if who == _PLAIN else (launcher_words(who, n), n)
    with running([*words, "train.py"], processes, files) as job:
        job.finish()
        exited = time.time()
        times = [json.loads(file.read_text()) for file in job.folder.glob("times-*")]
    began, stepped, ended = map(max, zip(*times, strict=True))  # The slowest replica counts.
    return {
        _FIRST_STEP: stepped - job.launched_at,
        "the epoch alone": ended - began,
        "launch to exit": exited - job.launched_at,
    }


@benchmark(replicas=2, rounds=7)
def restart(runner: Runner) -> Results:
    """From a kill or a resize to the next step, beside a cold start, and torchrun with DDP."""
    n, turns = runner.replicas, {who: count() for who in _ENDLESS_ENDINGS}
    # Each round kills the next replica.
    jobs = take_turns(turns, runner.rounds, lambda who: _recover(who, n, next(turns[who]) % n))
    rows = {
        f"{who}, {event}": {
            "time": spread([each[event] for each in spans], duration),
            "over its cold start": spread([each[event] / each[_COLD] for each in spans]),
        }
        for who, spans in jobs.items()
        for event in spans[0]
    }
    title, notes = f"The time to the next step on {n} replicas", [table("", "launcher", rows)]
    return Comparisons(title, "event", {_KILL: _by_span(jobs)[_KILL]}, notes=notes)


def _recover(who: str, replicas: int, victim: int) -> Spans:
    # Without the variable, torchrun's new workers find the old ones' addresses, and never recover.
    words = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *launcher_words(who, replicas, 1)]
    files = {"train.py": (_ENDLESS + _ENDLESS_ENDINGS[who]).encode()}
    with running([*words, "train.py"], replicas, files) as job:
        pids, stepped_at = _first_steps(job, 0, replicas)
        spans = {_COLD: stepped_at - job.launched_at}
        time.sleep(_TRAINING_SECONDS)
        killed_at = time.time()
        os.kill(pids[victim], signal.SIGKILL)
        spans[_KILL] = _first_steps(job, 1, replicas)[1] - killed_at
        if who == "Shoal":
            asked_at = time.time()
            (job.folder / f"grow-from-{replicas}").touch()
            spans[_RESIZE] = _first_steps(job, 1, replicas + 1)[1] - asked_at
    return spans


def _first_steps(job: RunningJob, restarts: int, replicas: int) -> tuple[list[int], float]:
    """The pids of a generation's workers, and the time at which the slowest had taken a step."""
    files = [job.folder / f"{restarts}-{replicas}-{rank}" for rank in range(replicas)]
    job.wait_until(lambda: all(file.exists() for file in files), "take a step", _DEADLINE_SECONDS)
    pids, times, starts = zip(*(file.read_text().split() for file in files), strict=True)
    if restarts and "0" in starts:
        raise ShoalError("Nothing was saved when the worker was killed. Try an idle machine.")
    return [*map(int, pids)], max(map(float, times))


def _by_span(jobs: dict[str, list[Spans]]) -> dict[str, Samples]:
    """The samples of each span that all contenders have."""
    shared = min((spans[0] for spans in jobs.values()), key=len)
    return {span: {who: [job[span] for job in jobs[who]] for who in jobs} for span in shared}
