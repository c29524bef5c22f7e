"""A training script that stops at a given step, and resumes from its folder."""

import json
import os
from collections import Counter

import torch
import torch.nn.functional as F
import xxhash
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset

import shoal


class Samples(Dataset):
    def __init__(self, rows=12, noise=0.0):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(rows, 6, dtype=torch.float64, generator=generator)
        self.y = torch.randint(3, (rows,), generator=generator)
        self.noise = noise
        self.read = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.read.append(index)
        return index, self.x[index] + self.noise * torch.randn(6), self.y[index]


class Log:
    """A user's own object: the ids of each batch."""

    def __init__(self):
        self.batches = []

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]

    def each_once(self, rows, epochs):
        ids = [index for batch in self.batches for index in batch]
        passes = [Counter(ids[start : start + rows]) for start in range(0, len(ids), rows)]
        return passes == [Counter(range(rows))] * epochs


def counting(strategy, folder, steps=(), size=4, **options):
    """A model whose weights are the step at which it was saved."""
    model = nn.ParameterList([torch.zeros(size)])
    checkpointer = shoal.Checkpointer(strategy, folder, model=model, **options)

    def save(step, value=None):
        model[0].data.fill_(step if value is None else value)
        checkpointer.save(step)

    for step in steps:
        save(step)
    return checkpointer, save, lambda: (checkpointer.restore(), model[0][0].item())


def go_on(strategy, folder, step, **options):
    """Resume as `counting` left off, and save one more step."""
    checkpointer, save, restore = counting(strategy, folder, **options)
    restore()
    save(step)
    checkpointer.wait()


def contents(folder):
    return sorted(set(os.listdir(folder)) - {".lock"})


def steps_in(folder):
    """Fails if the folder holds anything else."""
    return [int(name.removeprefix("step-")) for name in contents(folder)]


def build(dropout=0.0, norm=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    layers = nn.Linear(6, 8, bias=not norm), middle, nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


def train(
    strategy,
    folder,
    stop=None,
    *,
    algorithm=None,
    dropout=0.0,
    norm=False,
    workers=0,
    rows=12,
    batch_size=4,
    kind=lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    after_step=lambda step: None,
    **options,
):
    """Three epochs. Returns all that the run has come to, or None if it stops before the end."""
    model = build(dropout, norm)
    model, optimizer = strategy.prepare(model, kind(model.parameters()), algorithm=algorithm)
    scheduler, log = optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5), Log()
    samples = Samples(rows, noise=dropout)
    batches = strategy.distribute_dataset(
        DataLoader(samples, batch_size, shuffle=True, num_workers=workers)
    )
    with strategy.scope():
        seen = shoal.Variable(0, "seen", "sum", "on_read")
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "seen": seen}
    checkpointer = shoal.Checkpointer(
        strategy, folder, batches=batches, log=log, **objects, **options
    )

    def train_step(ids, x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        seen.assign_add(len(ids))
        return ids

    step = first = checkpointer.restore()
    while batches.epoch < 3:
        for batch in batches:
            log.batches.append(strategy.gather(strategy.run(train_step, batch)).tolist())
            step += 1
            after_step(step)
            checkpointer.save(step)
            if step == stop:
                return checkpointer.wait()
        scheduler.step()
        torch.rand(1)  # The shared stream moves on between epochs.
    checkpointer.wait()
    assert log.each_once(rows, 3)
    copies = zip(*map(strategy.local_results, (model, optimizer)), strict=True)
    return {
        "steps": step,
        "ids": log.batches,
        "seen": strategy.reduce("sum", seen).item(),
        "next draw": torch.rand(1),
        "states": [(m.state_dict(), o.state_dict()["state"]) for m, o in copies],
    }, {"resumed at": first, "read": len(samples.read)}


def forge(path, text):
    """Write a checkpoint's file, with a checksum that matches."""
    path.write_bytes(text)
    manifest = json.loads(path.with_name("manifest.json").read_text())
    manifest["files"][path.name] = {"bytes": len(text), "xxh128": xxhash.xxh3_128_hexdigest(text)}
    path.with_name("manifest.json").write_text(json.dumps(manifest))


def log_and_set_rate(optimizer, rate, note):
    print(note)
    for group in optimizer.param_groups:
        group["lr"] = rate
