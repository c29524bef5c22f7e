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
    )
    return model.double()  # In float64 rounding is too small to hide a wrong result.


def train(model, epochs, shows_progress):
    """A one-process training loop. Returns how many of the 360 test images it then gets right."""
    digits = load_digits()
    dataset = TensorDataset(torch.tensor(digits.images[:, None] / 16), torch.tensor(digits.target))
    torch.manual_seed(1)
    training, test = random_split(dataset, [1437, 360])
    # The last batch has 29 rows, which no two replicas share evenly.
    batches = DataLoader(training, batch_size=64, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    for epoch in range(1, epochs + 1):
        title = f"epoch {epoch:2}/{epochs}"
        bar = tqdm(batches, title, file=sys.stdout, mininterval=0.02, disable=not shows_progress)
        for images, labels in bar:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            bar.set_postfix_str(f"loss {loss.item():.4f}", refresh=False)

    images, labels = test[:]
    with torch.no_grad():
        return int((model.eval()(images).argmax(1) == labels).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    model = shoal.distribute(build())  # The one line.
    print(strategy := shoal.get_strategy())
    correct = train(model, epochs, shows_progress=True)
    print(f"accuracy: {correct} of 360 ({correct / 360:.2%})")
    print(strategy.explain(model))

    if strategy.is_chief:
        train(plain := build(), epochs, shows_progress=False)
        pairs = zip(model.state_dict().values(), plain.state_dict().values(), strict=True)
        gap = max(float((ours - theirs).abs().max()) for ours, theirs in pairs)
        print(f"largest difference from the weights of one plain process: {gap:.1e}")
        if not gap < 1e-9:
            sys.exit("The weights should agree to 1e-9.")


if __name__ == "__main__":
    main()
