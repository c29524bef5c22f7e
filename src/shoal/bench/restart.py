"""The time from a worker's death to the job's next step, under `shoal run` and under torchrun."""

import os
import signal
import time

from shoal import ShoalError
from shoal.bench.jobs import Job, launcher_words, running
from shoal.bench.timing import Comparison, turns

_DEADLINE_SECONDS = 120.0
_TRAINING_SECONDS = 1.0  # Before the kill.

# The scripts are text so that torchrun's imports none of Shoal. Each worker leaves a file, with its
# pid and the time, after the first step of each generation.
_COMMON = """
import itertools, os, time, torch
from torch import nn

def train(model, optimizer, start, save):
    x, y = torch.randn(32, 64), torch.randint(10, (32,))
    for step in itertools.count(start + 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step == start + 1:
            name = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ['RANK']}"
            with open(f"{name}.part", "w") as file:
                print(os.getpid(), time.time(), start, file=file)
            os.replace(f"{name}.part", name)
        save(step)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
"""
_SCRIPTS = {
    "Shoal": """
import shoal

strategy = shoal.auto_strategy()
model, optimizer = strategy.prepare(model, optimizer)
checkpointer = shoal.Checkpointer(strategy, "saved", every=10, model=model, optimizer=optimizer)
train(model, optimizer, checkpointer.restore(), checkpointer.save)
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


def measure(replicas: int, rounds: int) -> Comparison:
    """Each round starts a job of each contender, and kills one of its workers."""
    seconds: dict[str, list[float]] = {name: [] for name in _SCRIPTS}
    for name in turns(list(_SCRIPTS), rounds):
        seconds[name].append(_recover(name, replicas, victim=len(seconds[name]) % replicas))
    return Comparison(seconds)


def _recover(name: str, replicas: int, victim: int) -> float:
    words = [*launcher_words(name, replicas, restarts=1), "train.py"]
    files = {"train.py": (_COMMON + _SCRIPTS[name]).encode()}
    # Without the variable, torchrun's new workers find the old ones' addresses, and never recover.
    with running(words, replicas, files, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1") as job:
        pids, _, _ = _first_steps(job, 0, replicas)
        time.sleep(_TRAINING_SECONDS)
        killed_at = time.time()
        os.kill(int(pids[victim]), signal.SIGKILL)
        _, times, starts = _first_steps(job, 1, replicas)
    if not all(starts):
        raise ShoalError(
            f"{name} had saved nothing when its worker was killed. Try an idle machine."
        )
    return max(times) - killed_at


def _first_steps(job: Job, generation: int, replicas: int) -> list[tuple[float, ...]]:
    """The workers' pids, the times of their first steps, and the steps that they restored."""
    files = [job.folder / f"{generation}-{rank}" for rank in range(replicas)]
    job.wait_until(lambda: all(file.exists() for file in files), "take a step", _DEADLINE_SECONDS)
    return list(zip(*(map(float, file.read_text().split()) for file in files), strict=True))
