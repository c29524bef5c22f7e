"""The standard workloads. Each is a model and one replica's batch, trained by cross-entropy."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, Tensor, Tensor]


def _mlp(*widths: int, rows: int = 32) -> Workload:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    inputs, targets = torch.randn(rows, widths[0]), torch.randint(widths[-1], (rows,))
    return nn.Sequential(*layers[:-1]), inputs, targets


def _transformer(vocabulary: int = 8192, width: int = 256) -> Workload:
    blocks = [nn.TransformerEncoderLayer(width, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    head = nn.Linear(width, vocabulary)
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, head, nn.Flatten(0, 1))
    return model, torch.randint(vocabulary, (4, 64)), torch.randint(vocabulary, (4 * 64,))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "small-mlp": lambda: _mlp(64, 256, 256, 10),
    "wide-mlp": lambda: _mlp(784, 2048, 2048, 2048, 10),
    "transformer": _transformer,
}
