"""What the pinned runs share. Only the public interface is used, so that any release can run them.

Do not change the numbers here: the recorded results depend on them.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DOUBLE = {"dtype": torch.float64}


class Dropout(nn.Module):
    """torch's own draws its mask in a way that depends on the build."""

    def forward(self, x):
        return x * (torch.rand_like(x) > 0.25)


def network(width, middle=None):
    """At a width of 200, the replicas on a host divide the middle layer's update among them."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, width, **DOUBLE),
        nn.Tanh(),
        nn.Linear(width, width, bias=False, **DOUBLE),
        middle or nn.Identity(),
        nn.Tanh(),
        nn.Linear(width, 3, **DOUBLE),
    )


def loader(rows, batch_size, shuffle=False):
    generator = torch.Generator().manual_seed(1)
    x = torch.rand(rows, 6, generator=generator, **DOUBLE) * 4 - 2
    y = torch.randint(3, (rows,), generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size, shuffle)


def fingerprint(tensor):
    """One number that depends on every element and on its place."""
    pattern = torch.arange(tensor.numel(), **DOUBLE).cos()
    return (tensor.detach().double().flatten() @ pattern / pattern.norm()).item()
