"""Kill a job's workers at random, and check that it ends as if none had been killed.

    python -m tests.support.chaos --kills 200 --seed 0

The job's workers run this file too, as `chaos.py worker FOLDER SETTINGS`.
"""

import argparse
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shoal

REPLICAS, FEATURES = 2, 8
DEADLINE = 120
LOOPS = ("per-replica", "whole-batch")


class Settings(NamedTuple):
    epochs: int
    loop: str = LOOPS[0]
    every: int = 1000
    width: int = 32  # From 512 the weights are too large to copy, so that a kill can tear them.
    batch: int = 8  # An epoch has six of these, and a short one.
    dropout: float = 0.2
    pace: float = 0.0  # Until the folder has a file `calm`, a step lasts at least this long.


def train(folder, settings):
    """Train from the last checkpoint in `folder`, and leave the result there.

    The job does not end until the folder has a file `calm`.
    """
    status = os.open(folder / f"status-{os.environ['LOCAL_RANK']}", os.O_WRONLY | os.O_CREAT)

    def tell(doing, step=0):
        os.pwrite(status, f"{os.getpid()} {step} {doing}".ljust(40).encode(), 0)

    tell("starting")
    epochs, loop, every, width, batch, dropout, pace = settings
    total = 6 * batch + 5
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(total), torch.randn(total, FEATURES), torch.randn(total, 1))
    hidden = nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, width)
    model = nn.Sequential(*hidden, nn.Dropout(dropout), nn.Tanh(), nn.Linear(width, 1))
    initial = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    counts = torch.zeros(total, dtype=torch.int64)  # How often each sample has counted.

    strategy, loader = shoal.auto_strategy(), DataLoader(data, batch, shuffle=True)
    if loop == "whole-batch":
        model, batches = strategy.distribute(model), strategy.distribute(loader)
    else:
        model, optimizer = strategy.prepare(model, optimizer)
        batches = strategy.distribute_dataset(loader)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "counts": counts}
    checkpointer = shoal.Checkpointer(
        strategy, folder / "checkpoints", every=every, batches=batches, **objects
    )
    step = checkpointer.restore()
    strategy.print(f"from step {step} on {strategy.num_replicas}")
    tell("restored", step)
    while batches.epoch < epochs:
        for rows, x, y in batches:
            seen = rows.bincount(minlength=total)
            counts += seen if loop == "whole-batch" else strategy.all_reduce(seen)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            tell("updating", step)
            optimizer.step()
            tell("saving", step := step + 1)
            schedule.step()
            time.sleep(0 if (folder / "calm").exists() else pace)
            checkpointer.save(step)
            tell("training", step)
    checkpointer.save(step, force=True)
    tell("finishing", step)
    until(lambda: (folder / "calm").exists())
    state = {"weights": nn.utils.parameters_to_vector(model.parameters()).detach()}
    state |= {"buffers": list(model.buffers()), "counts": counts}
    torch.save(state | {"initial": initial}, folder / f"result-{os.environ['LOCAL_RANK']}")


def worker_words(folder, settings):
    return [__file__, "worker", folder, json.dumps(settings)]


def until(condition):
    start = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - start
        assert waited < DEADLINE, "waited in vain"
        time.sleep(min(0.001 + waited / 20, 0.02))  # A long wait must leave the cores to the job.
    return found


def status(folder, rank):
    """A worker's pid, how many steps it has finished, and what it is doing."""
    try:
        pid, step, doing = (folder / f"status-{rank}").read_text().split()
    except (FileNotFoundError, ValueError):
        return 0, 0, "absent"
    return int(pid), int(step), doing


def unbroken(folder, replicas, settings):
    """The result of a job that is left in peace."""
    from tests.support import harness

    folder.mkdir()
    (folder / "calm").touch()
    env = lambda rank: {"LOCAL_RANK": str(rank)}  # noqa: E731
    harness.unless_failed(harness.outcomes(replicas, lambda: train(folder, settings), env=env))
    result = torch.load(folder / "result-0")
    assert (result["weights"] - result["initial"]).abs().max() > 0.001
    return result


class Kill(NamedTuple):
    doing: str  # The victim.
    steps_lost: int  # Of those whose update the victim had finished.


def kill_one(job, folder, chance, dead):
    """Kill a worker at a random moment of a step, and wait until the job has resumed."""

    def have_stepped():
        assert job.process.is_alive(), "the job has ended"
        pids, _, doings = zip(*(status(folder, rank) for rank in range(REPLICAS)), strict=True)
        return dead.isdisjoint(pids) and set(doings) - {"starting", "restored"} and pids

    def starts():
        return [*map(int, re.findall(r"from step (\d+) on", log(folder)))]

    pids, before = until(have_stepped), len(until(starts))
    victim, first = chance.randrange(REPLICAS), starts()[-1] + chance.randint(1, 3)
    until(lambda: status(folder, victim)[1] >= first)
    began = time.monotonic()
    until(lambda: status(folder, victim)[1] > first or status(folder, victim)[2] == "finishing")
    time.sleep(chance.uniform(0, 2 * (time.monotonic() - began)))
    os.kill(pids[victim], signal.SIGKILL)
    dead.update(pids)
    time.sleep(0.01)
    _, finished, doing = status(folder, victim)
    until(lambda: len(starts()) > before)
    return Kill(doing, max(0, finished - starts()[before]))


def log(folder):
    return (folder / "log").read_text()


def survive(folder, kills, seed, is_warm=False, **options):
    """Returns each `Kill`."""
    from tests.support.launchers import Launcher

    chance, settings = random.Random(seed), Settings(epochs=2 + kills, **options)
    expected = unbroken(folder / "unbroken", REPLICAS, settings)
    flags = f"--replicas={REPLICAS}", f"--max-restarts={kills}", "--timeout=60"
    job = Launcher([*flags, *worker_words(folder, settings)], folder / "log", is_warm=is_warm)
    try:
        dead = {0}
        done = [kill_one(job, folder, chance, dead) for _ in range(kills)]
        (folder / "calm").touch()
        job.ends(0)
    except BaseException as error:
        error.add_note(log(folder)[-3000:])
        raise
    finally:
        job.close()

    assert log(folder).count("This is restart") == kills
    for rank in range(REPLICAS):
        result = torch.load(folder / f"result-{rank}")
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert (result["counts"] == settings.epochs).all(), "a sample was skipped or repeated"
    return done


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200, help="in each loop")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--loop", choices=LOOPS, action="append")
    options = parser.parse_args()
    for loop in options.loop or LOOPS:
        with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
            sizes = {"width": options.width, "batch": options.batch}
            done = survive(Path(folder), options.kills, options.seed, loop=loop, **sizes)
        doings = Counter(kill.doing for kill in done).most_common()
        print(f"{loop}: {len(done)} kills,", ", ".join(f"{n} while {what}" for what, n in doings))
        print(f"  {sum(not kill.steps_lost for kill in done)} lost no finished step.")
        print("  The result has the unbroken run's bits. Each sample counted once an epoch.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        train(Path(sys.argv[2]), Settings(*json.loads(sys.argv[3])))
    else:
        main()
