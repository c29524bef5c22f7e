"""The time from a worker's death to the job's next step, under `shoal run` and under torchrun."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from shoal.base.errors import ShoalError
from shoal.cli.bench.timing import Comparison
from shoal.cluster.addresses import LOOPBACK
from shoal.cluster.machine import usable_cores
from shoal.launch.generation import loopback_interface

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
    for round in range(rounds):
        for name in sorted(_SCRIPTS, reverse=round % 2 == 1):
            with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
                seconds[name].append(_recover(name, Path(folder), replicas, round % replicas))
    return Comparison(seconds)


def show(result: Comparison, replicas: int) -> None:
    title = f"From a kill to the next step on {replicas} replicas, s"
    table = Table("launcher", "median", "quartiles", "range", title=title, min_width=len(title))
    for name, seconds in result.seconds.items():
        least, lower, median, upper, most = np.quantile(seconds, [0, 0.25, 0.5, 0.75, 1])
        table.add_row(name, f"{median:.2f}", f"{lower:.2f}-{upper:.2f}", f"{least:.2f}-{most:.2f}")
    Console().print(table)
    print("Speed over torchrun: {1:.2f} ({0:.2f}-{2:.2f})".format(*result.speed_over("torchrun")))


def _recover(name: str, folder: Path, replicas: int, victim: int) -> float:
    (folder / "train.py").write_text(_COMMON + _SCRIPTS[name])
    variables = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // replicas)),
        "GLOO_SOCKET_IFNAME": loopback_interface(),
        "CUDA_VISIBLE_DEVICES": "",
        # Otherwise torchrun's new workers find the old ones' addresses, and never recover.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    words = [sys.executable, "-m", *_launcher(name, replicas), "--max-restarts=1", "train.py"]
    with (folder / "log").open("w") as log:
        job = subprocess.Popen(
            words, cwd=folder, env=os.environ | variables, stdout=log, stderr=log
        )
    try:
        pids, _, _ = _first_steps(job, folder, 0, replicas)
        time.sleep(_TRAINING_SECONDS)
        killed_at = time.time()
        os.kill(int(pids[victim]), signal.SIGKILL)
        _, times, starts = _first_steps(job, folder, 1, replicas)
    finally:
        job.send_signal(signal.SIGINT)
        try:
            job.wait(_DEADLINE_SECONDS)
        finally:
            job.kill()
    if not all(starts):
        raise ShoalError(
            f"{name} had saved nothing when its worker was killed. Try an idle machine."
        )
    return max(times) - killed_at


def _launcher(name: str, replicas: int) -> list[str]:
    if name == "Shoal":
        return ["shoal", "run", f"--replicas={replicas}"]
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    return [
        *("torch.distributed.run", f"--nproc-per-node={replicas}", f"--local-addr={LOOPBACK}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:{port}"),
    ]


def _first_steps(
    job: "subprocess.Popen[bytes]", folder: Path, generation: int, replicas: int
) -> list[tuple[float, ...]]:
    """The workers' pids, the times of their first steps, and the steps that they restored."""
    files = [folder / f"{generation}-{rank}" for rank in range(replicas)]
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not all(file.exists() for file in files):
        if job.poll() is not None or time.monotonic() > deadline:
            raise ShoalError(f"The job took no step:\n{(folder / 'log').read_text()[-2000:]}")
        time.sleep(0.05)
    return list(zip(*(map(float, file.read_text().split()) for file in files), strict=True))
