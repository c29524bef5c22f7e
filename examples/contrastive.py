"""Learn features of handwritten digits without labels, by SimCLR's loss (Chen et al., 2020).

    shoal run -n 2 examples/contrastive.py

Each image is contrasted with every other in the batch, so a replica that saw only its own rows
would train another model. Here the loss is the same at any number of replicas.
The data are the UCI optical digits of E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import shoal

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=20)
epochs = parser.parse_args().epochs

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)


def augmented(x):
    return x * (torch.rand_like(x) > 0.2) + 0.15 * torch.randn_like(x)


def contrastive_loss(features, temperature=0.3):
    """Row `i` is to pick out its other view, which is half a batch away."""
    unit, count = F.normalize(features), len(features)
    similarities = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarities, torch.arange(count).roll(count // 2))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 32))
model = shoal.distribute(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for epoch in range(1, epochs + 1):
    for x in images[torch.randperm(len(images))].split(128):
        optimizer.zero_grad()
        loss = contrastive_loss(model(torch.cat([augmented(x), augmented(x)])))
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

with torch.no_grad():
    unit = F.normalize(model.eval()(images))
    nearest = (unit[1400:] @ unit[:1400].T).argmax(1)
matches = labels[nearest] == labels[1400:]
print(f"nearest neighbours with the same digit: {matches.float().mean():.1%}")
