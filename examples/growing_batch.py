"""Grow the batch and the job as the gradient noise scale rises, on handwritten digits.

    shoal run -n 2 examples/growing_batch.py --folder growing

Early on, gradients agree, and a small batch is enough. Later they are mostly noise, which a larger
batch averages out; and a larger batch has work for more replicas. So the script asks for them, and
is started again from its checkpoint. The data are the UCI optical digits of E. Alpaydin and
C. Kaynak.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import shoal

FIRST_BATCH_SIZE, LARGEST_BATCH_SIZE = 16, 256
ROWS_A_REPLICA = 64  # More than this, and another replica is asked for.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--folder", default="growing", help="for checkpoints")
    options = parser.parse_args()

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

    batch_size = torch.tensor(FIRST_BATCH_SIZE)  # A tensor, so that it can be saved.
    checkpointer = shoal.Checkpointer(
        strategy, options.folder, model=model, optimizer=optimizer, batch_size=batch_size
    )
    for epoch in range(checkpointer.restore() + 1, options.epochs + 1):
        size = int(batch_size)
        for x, y in strategy.distribute_dataset(DataLoader(train, size, shuffle=True)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        scale, replicas = monitor.noise_scale, strategy.num_replicas
        strategy.print(f"epoch {epoch:2}: batch {size:3} on {replicas}, noise scale {scale:.0f}")
        # Every replica reads the same value, so all change together. An estimate below zero means
        # that the signal is too small to measure.
        if not 0 <= scale < 2 * size:
            batch_size.fill_(min(2 * size, LARGEST_BATCH_SIZE))
        try:
            strategy.resize(max(replicas, int(batch_size) // ROWS_A_REPLICA))
        except shoal.ShoalError as error:  # As under torchrun.
            strategy.print(error)
        checkpointer.save(epoch)

    x, y = (part.to(strategy.device) for part in test[:])
    with torch.no_grad():
        strategy.print(f"accuracy: {(model(x).argmax(1) == y).float().mean():.2%}")


if __name__ == "__main__":
    main()
