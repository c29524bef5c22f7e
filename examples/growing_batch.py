"""Grow the batch as the gradient noise scale rises, on scikit-learn's handwritten digits.

    shoal run -n 2 examples/growing_batch.py

Early on, gradients agree, and a small batch is enough. Later they are mostly noise, which a
larger batch averages out. The data are the UCI optical digits of E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import shoal

FIRST_BATCH_SIZE, LARGEST_BATCH_SIZE = 16, 256


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    strategy = shoal.auto_strategy()
    if strategy.num_replicas < 2:
        parser.error("the noise scale compares replicas, so start it with `shoal run -n 2`")
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    train, test = random_split(TensorDataset(images, labels), [1437, 360])

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    monitor = shoal.GradientMonitor(decay=0.98)
    algorithm = shoal.SynchronousSGD(monitor=monitor)
    model, optimizer = strategy.prepare(model, optimizer, algorithm=algorithm)

    batch_size = FIRST_BATCH_SIZE
    for epoch in range(1, epochs + 1):
        for x, y in strategy.distribute_dataset(DataLoader(train, batch_size, shuffle=True)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        scale = monitor.noise_scale
        strategy.print(f"epoch {epoch:2}: batch {batch_size:3}, noise scale {scale:.0f}")
        # Every replica reads the same value, so all change together. An estimate below zero means
        # that the signal is too small to measure.
        if not 0 <= scale < 2 * batch_size:
            batch_size = min(2 * batch_size, LARGEST_BATCH_SIZE)

    x, y = (part.to(strategy.device) for part in test[:])
    with torch.no_grad():
        strategy.print(f"accuracy: {(model(x).argmax(1) == y).float().mean():.2%}")


if __name__ == "__main__":
    main()
