"""Kill a job's workers at random, and check that it ends as if none had been killed.

    python tests/support/chaos.py --kills 50 --seed 0

The job's workers run this file too, as `chaos.py worker FOLDER`.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

REPLICAS, ROWS, BATCH = 2, 53, 8
STEPS_AN_EPOCH = -(-ROWS // BATCH)
DEADLINE = 120


def train(folder, epochs, dropout=0.2, pace=0.0):
    """Train from the last checkpoint in `folder`, and leave the result there.

    Until the folder has a file `calm`, a step lasts at least `pace` and the job does not end.
    """
    status = os.open(folder / f"status-{os.environ['LOCAL_RANK']}", os.O_WRONLY | os.O_CREAT)

    def tell(doing, step=0):
        os.pwrite(status, f"{os.getpid()} {step} {doing}".ljust(40).encode(), 0)

    tell("starting")
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import shoal

    torch.manual_seed(0)
    data = TensorDataset(torch.arange(ROWS), torch.randn(ROWS, 8), torch.randn(ROWS, 1))
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 1))
    initial = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    tally = nn.Module()  # How often each sample has counted, by epoch.
    tally.register_buffer("counts", torch.zeros(epochs, ROWS, dtype=torch.int64))

    strategy = shoal.auto_strategy()
    model, optimizer = strategy.prepare(model, optimizer)
    batches = strategy.distribute_dataset(DataLoader(data, BATCH, shuffle=True))
    objects = {"model": model, "optimizer": optimizer, "batches": batches, "tally": tally}
    checkpointer = shoal.Checkpointer(strategy, folder / "checkpoints", **objects)
    step = checkpointer.restore()
    strategy.print(f"from step {step} on {strategy.num_replicas}")
    while (epoch := batches.epoch) < epochs:
        for rows, x, y in batches:
            tell("training", step)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            tally.counts[epoch] += strategy.all_reduce(rows.bincount(minlength=ROWS))
            time.sleep(0 if (folder / "calm").exists() else pace)
            step += 1
            tell("saving", step)
            checkpointer.save(step)
    tell("finishing", step)
    until(lambda: (folder / "calm").exists())
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    result = {"initial": initial, "weights": weights, "counts": tally.counts}
    torch.save(result, folder / f"result-{os.environ['LOCAL_RANK']}")


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)
    return found


def status(folder, rank):
    """A worker's pid, its step, and what it is doing."""
    try:
        pid, step, doing = (folder / f"status-{rank}").read_text().split()
    except (FileNotFoundError, ValueError):
        return 0, 0, "absent"
    return int(pid), int(step), doing


def unbroken(folder, replicas, *args):
    """The result of a job that is left in peace."""
    import torch

    from tests.support.harness import outcomes

    folder.mkdir()
    (folder / "calm").touch()
    ends = outcomes(replicas, lambda: train(folder, *args), env=lambda r: {"LOCAL_RANK": str(r)})
    assert ends == [None] * replicas, ends
    result = torch.load(folder / "result-0")
    assert (result["weights"] - result["initial"]).abs().max() > 0.01
    return result


def kill_one(job, folder, chance, step, dead):
    """Kill a worker soon after `step`, or as it starts. Returns what it was doing."""

    def everyone():
        assert job.poll() is None, "the job has ended"
        pids = {status(folder, rank)[0] for rank in range(REPLICAS)}
        return not pids & dead and pids

    dead |= until(everyone)
    victim = chance.randrange(REPLICAS)
    early = time.monotonic() + (chance.uniform(0, 4) if chance.random() < 0.1 else DEADLINE)
    until(lambda: status(folder, victim)[1] >= step or time.monotonic() > early)
    time.sleep(chance.uniform(0, 0.02))
    os.kill(status(folder, victim)[0], signal.SIGKILL)
    time.sleep(0.005)
    return status(folder, victim)[2]


def survive(folder, kills, seed):
    """Returns what the victims were doing, and how many kills left half a checkpoint behind."""
    import torch

    chance, epochs = random.Random(seed), 2 + 2 * kills
    expected = unbroken(folder / "unbroken", REPLICAS, epochs)
    options = f"--replicas={REPLICAS}", f"--max-restarts={kills}", "--timeout=60"
    words = sys.executable, "-m", "shoal", "run", *options, __file__, "worker", folder, str(epochs)
    with (folder / "log").open("w") as log:
        job = subprocess.Popen(
            words, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, stderr=log
        )
    doings, torn, dead = Counter(), 0, {0}
    try:
        for step in sorted(chance.sample(range(1, (epochs - 1) * STEPS_AN_EPOCH), kills)):
            doings[kill_one(job, folder, chance, step, dead)] += 1
            time.sleep(0.1)
            torn += any(folder.glob("checkpoints/.partial-*"))
        (folder / "calm").touch()
        assert job.wait(DEADLINE) == 0
    except BaseException as error:
        error.add_note((folder / "log").read_text()[-3000:])
        raise
    finally:
        job.kill()
        job.wait()

    assert (folder / "log").read_text().count("This is restart") == kills
    for rank in range(REPLICAS):
        result = torch.load(folder / f"result-{rank}")
        assert torch.equal(result["weights"], expected["weights"]), "the weights differ"
        assert (result["counts"] == 1).all(), "a sample was skipped or repeated"
    return doings, torn


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        doings, torn = survive(Path(folder), options.kills, options.seed)
    when = ", ".join(f"{count} while {doing}" for doing, count in doings.most_common())
    print(f"{options.kills} kills: {when}. After {torn}, a half-written checkpoint lay on disk.")
    print("The weights equal the unbroken run's, bit for bit. Each sample counted once an epoch.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        train(Path(sys.argv[2]), int(sys.argv[3]), *map(float, sys.argv[4:]))
    else:
        main()
