"""Train a small convolutional network on scikit-learn's 1,797 handwritten digits.

    shoal run -n 2 examples/digits.py

The chief then trains the same model alone, in plain PyTorch, and compares the weights.
The data are the UCI optical digits of E. Alpaydin and C. Kaynak.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

import shoal


def build():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 8 * 8, 64), nn.ReLU(), nn.Linear(64, 10)),
    ).double()  # In float64 rounding is too small to hide a wrong result.
    return model, torch.optim.AdamW(model.parameters(), lr=2e-3)


def train_step(model, optimizer, images, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    strategy = shoal.auto_strategy()
    strategy.print(strategy)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16), torch.tensor(digits.target)
    model, optimizer = strategy.prepare(*build())
    train, test = random_split(
        TensorDataset(torch.arange(len(images)), images, labels), [1437, 360]
    )

    # 1,437 rows in batches of 64 leave a last batch of 29, which no two replicas share evenly.
    batches = strategy.distribute_dataset(DataLoader(train, batch_size=64, shuffle=True))
    history = []
    for epoch in range(1, epochs + 1):
        title = f"epoch {epoch:2}/{epochs}"
        bar = tqdm(batches, title, file=sys.stdout, mininterval=0.02, disable=not strategy.is_chief)
        for ids, x, y in bar:
            loss = strategy.mean(train_step(model, optimizer, x, y))
            history.append(strategy.gather(ids).cpu())
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)

    model.eval()
    correct = rows = 0
    with torch.no_grad():
        for _, x, y in strategy.distribute_dataset(DataLoader(test, batch_size=100)):
            correct += int((model(x).argmax(1) == y).sum())
            rows += len(y)
    correct, rows = strategy.reduce("sum", (correct, rows))
    strategy.print(f"accuracy: {correct} of {rows} ({correct / rows:.2%})")

    if strategy.is_chief:
        alone, its_optimizer = build()
        for ids in history:
            train_step(alone, its_optimizer, images[ids], labels[ids])
        pairs = zip(model.state_dict().values(), alone.state_dict().values(), strict=True)
        gap = max(float((ours.cpu() - theirs).abs().max()) for ours, theirs in pairs)
        print(f"largest difference from the weights of one plain process: {gap:.1e}")
        if not gap < 1e-9:
            sys.exit("The weights should agree to 1e-9.")


if __name__ == "__main__":
    main()
