"""Train one MLP on Fashion-MNIST with every algorithm, and print each one's test accuracy.

    apt-get install dataset-fashion-mnist
    python examples/convergence.py

The data are Zalando's (Xiao, Rasul and Vollgraf, 2017). Their README lists 0.8833 for this model.
"""

import argparse
import gzip
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import shoal

PUBLISHED = 0.8833
GLOBAL_BATCH_SIZE = 512
PEAK_RATE = 4e-3

# Each takes the number of steps in the run.
ALGORITHMS = {
    "sync": lambda steps: shoal.SynchronousSGD(),
    "pair": lambda steps: shoal.PairAveraging(),
    "sma": lambda steps: shoal.SynchronousAveraging(),
    "adaptive": lambda steps: shoal.AdaptiveSGD(steps // 2),
    "local": lambda steps: shoal.LocalSGD(16),
    "diloco": lambda steps: shoal.DiLoCo(16),
}
ON_SERVERS = ("ps", "ps-sync")


class Images(Dataset):
    """Serves a whole batch by one indexing, since row by row would cost more than the model."""

    def __init__(self, folder, part):
        self.pixels = read(folder / f"{part}-images-idx3-ubyte.gz", 16).view(-1, 28 * 28)
        self.labels = read(folder / f"{part}-labels-idx1-ubyte.gz", 8).long()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, rows):
        return (self.pixels[rows] - 73.0) / 90, self.labels[rows]  # The mean and deviation.

    def __getitems__(self, rows):
        return self[torch.tensor(rows, dtype=torch.long)]


def read(path, header_bytes):
    content = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


def fit(strategy, name, images, epochs):
    torch.manual_seed(0)
    widths = 28 * 28, 256, 128, 100, 10
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    loader = DataLoader(images, GLOBAL_BATCH_SIZE, shuffle=True, collate_fn=lambda batch: batch)
    steps = epochs * len(loader)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    algorithm = None if name in ON_SERVERS else ALGORITHMS[name](steps)
    model, optimizer = strategy.prepare(model, optimizer, algorithm=algorithm)
    # An asynchronous server takes a step for each share, where the others take one for the batch.
    rate = PEAK_RATE / strategy.num_replicas if name == "ps" else PEAK_RATE
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)

    batches = strategy.distribute_dataset(loader)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y, label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    strategy.synchronize(model)
    return model


def job(names, folder, epochs):
    """The row of the table for each of `names`."""
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to these, which are slow.
    train, test = Images(folder, "train"), Images(folder, "t10k")
    rows = []
    for name in names:
        if name in ON_SERVERS:
            strategy = shoal.ParameterServerStrategy(["cpu"], synchronous=name == "ps-sync")
        else:
            strategy = shoal.MultiWorkerMirroredStrategy(["cpu"])
        start = time.perf_counter()
        model = fit(strategy, name, train, epochs)
        seconds, (x, y) = time.perf_counter() - start, test[:]
        with torch.no_grad():
            accuracy = (model(x).argmax(1) == y).double().mean().item()
        rows.append(f"{name:10}{accuracy:10.4f}{accuracy - PUBLISHED:+14.4f}{seconds:9.0f}")
    return rows


def main():
    everything = [*ALGORITHMS, *ON_SERVERS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=everything, action="append", help="may be repeated")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("-n", "--replicas", type=int, default=4)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if len(list(options.data.glob("*-ubyte.gz"))) < 4:
        sys.exit(
            f"Fashion-MNIST's four files are not in {options.data}. Install them with "
            "`apt-get install dataset-fashion-mnist`, or give their folder with --data."
        )

    print(f"{'algorithm':10}{'accuracy':>10}{f'over {PUBLISHED}':>14}{'seconds':>9}", flush=True)
    names = options.only or everything
    # Starting processes is slow, so most share one job. A server lasts only as long as a strategy.
    jobs = [([name for name in names if name in ALGORITHMS], 0)]
    jobs += [([name], 1) for name in names if name in ON_SERVERS]
    for chosen, servers in jobs:
        if chosen:
            args = chosen, options.data, options.epochs
            for row in shoal.launch(job, options.replicas, args, ps=servers)[0]:
                print(row, flush=True)


if __name__ == "__main__":
    main()
