"""`shoal bench restart` and `shoal bench ready`: what a death costs, and being ready for one.

The scripts are text so that torchrun's import none of Shoal.
"""

import os
import signal
import tempfile
import time
from itertools import count
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from shoal import Checkpointer, MultiWorkerMirroredStrategy, ShoalError, launch
from shoal.bench.jobs import Job, launcher_words, running
from shoal.bench.options import Replicas, Rounds
from shoal.bench.report import Chart, Comparisons, describe_speed, duration, print_table, quartiles
from shoal.bench.timing import Samples, take_turns
from shoal.bench.workloads import build_for_training, find, train_step

_DEADLINE_SECONDS = 120.0
_TRAINING_SECONDS = 3.0  # Before the kill. The launcher gets ready for a restart meanwhile.
_KILL, _RESIZE, _COLD = "after a kill", "after a resize", "from a cold start"

# After its first step each worker leaves a file, with its pid, the time and the step it restored.
_SCRIPT = """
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
_ENDINGS = {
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


class _FirstSteps(NamedTuple):
    pids: list[int]
    ended_at: float  # On the slowest worker.


def restart(replicas: Replicas = 2, rounds: Rounds = 7) -> Chart:
    """From a kill or a resize to the next step, beside a cold start, and torchrun with DDP."""
    turns = {who: count() for who in _ENDINGS}  # Each round kills the next replica.
    jobs = take_turns(
        turns, rounds, lambda who: _recover(who, replicas, next(turns[who]) % replicas)
    )
    rows = {}
    for who, spans in jobs.items():
        for event in spans[0]:
            lower, median, upper = map(duration, quartiles([each[event] for each in spans]))
            ratio = quartiles([each[event] / each[_COLD] for each in spans])
            rows[f"{who}, {event}"] = {
                "median": median,
                "quartiles": f"{lower} to {upper}",
                "over its cold start": "{1:.2f} ({0:.2f}-{2:.2f})".format(*ratio),
            }
    title = f"The time to the next step on {replicas} replicas"
    print_table(title, "launcher", rows)
    samples = {who: [each[_KILL] for each in spans] for who, spans in jobs.items()}
    print(f"Speed over torchrun, {_KILL}: {describe_speed(samples, 'torchrun')}")
    return Comparisons(title, "event", {"a worker is killed": samples})


def _recover(name: str, replicas: int, victim: int) -> dict[str, float]:
    words = [*launcher_words(name, replicas, restarts=1), "train.py"]
    files = {"train.py": (_SCRIPT + _ENDINGS[name]).encode()}
    # Without the variable, torchrun's new workers find the old ones' addresses, and never recover.
    with running(words, replicas, files, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1") as job:
        first = _first_steps(job, 0, replicas)
        spans = {_COLD: first.ended_at - job.launched_at}
        time.sleep(_TRAINING_SECONDS)
        killed_at = time.time()
        os.kill(first.pids[victim], signal.SIGKILL)
        spans[_KILL] = _first_steps(job, 1, replicas).ended_at - killed_at
        if name == "Shoal":
            asked_at = time.time()
            (job.folder / f"grow-from-{replicas}").touch()
            spans[_RESIZE] = _first_steps(job, 1, replicas + 1).ended_at - asked_at
    return spans


def _first_steps(job: Job, restarts: int, replicas: int) -> _FirstSteps:
    files = [job.folder / f"{restarts}-{replicas}-{rank}" for rank in range(replicas)]
    job.wait_until(lambda: all(file.exists() for file in files), "take a step", _DEADLINE_SECONDS)
    pids, times, starts = zip(*(file.read_text().split() for file in files), strict=True)
    if restarts and "0" in starts:
        raise ShoalError("Nothing was saved when the worker was killed. Try an idle machine.")
    return _FirstSteps([*map(int, pids)], max(map(float, times)))


def ready(
    replicas: Replicas = 2,
    steps: Annotated[int, typer.Option(min=2, help="To time, in each loop.")] = 400,
    model: Annotated[str, typer.Option(help="As for `train`.")] = "wide-mlp",
) -> Chart:
    """What being ready for a death adds to a `save` that is not due, as a part of a step."""
    find(model)
    loops = launch(_time_saves, replicas, (model, steps))[0]
    rows = {}
    for loop, samples in loops.items():
        rows[loop] = {name: duration(quartiles(seconds)[1]) for name, seconds in samples.items()}
        saves, bare_saves, totals = map(torch.tensor, samples.values())
        for name, seconds in {"whole save, %": saves, "being ready, %": saves - bare_saves}.items():
            shares = quartiles((100 * seconds / totals).tolist())
            rows[loop][name] = "{1:.2f} ({0:.2f}-{2:.2f})".format(*shares)
    title = f"Being ready to save {model} on {replicas} replicas"
    caption = "Medians over steps, with quartiles. A bare save only agrees on whether to stop."
    print_table(title, "loop", rows, caption)
    return Comparisons(title, "loop", loops)


def _time_saves(workload: str, steps: int) -> dict[str, Samples]:
    """Each save is timed where it stands, just after a step has emptied the caches.

    Every other one is bare: it takes no snapshot. The time is the CPU's, which a busy machine
    disturbs less than the clock's.
    """
    strategy, loops = MultiWorkerMirroredStrategy(["cpu"]), {}
    for loop in ("per-replica", "whole-batch"):
        model, optimizer, x, y = build_for_training(workload, strategy.replica_id)
        x, y = strategy.gather((x, y))
        torch.manual_seed(0)
        # Each row has its targets, which in a language model are one a token.
        rows = ConcatDataset[Any]([TensorDataset(x, y.view(len(x), -1))] * (steps // 2 * 2))
        loader = DataLoader(rows, len(x), shuffle=True)
        batches: Any
        if loop == "whole-batch":
            model, batches = strategy.distribute(model), strategy.distribute(loader)
        else:
            model, optimizer = strategy.prepare(model, optimizer)
            batches = strategy.distribute_dataset(loader)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": batches}
        times = []
        with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
            checkpointer = Checkpointer(strategy, folder, every=steps + 1, **objects)
            checkpointer.save(0)
            rescue = checkpointer._rescue  # The first save made it.
            for step, (x, y) in enumerate(batches, 1):
                checkpointer._rescue = rescue if step % 2 else None
                began = time.process_time()
                train_step(model, optimizer, x, y.flatten(), find(workload).clips)
                schedule.step()
                stepped = time.process_time()
                checkpointer.save(step)
                times.append([time.process_time() - stepped, stepped - began])
        saves, totals = strategy.all_reduce(torch.tensor(times), "mean").T.tolist()
        loops[loop] = {"save": saves[::2], "bare save": saves[1::2], "step": totals[::2]}
    return loops
