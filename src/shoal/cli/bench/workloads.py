"""The standard workloads. Each is a model and one replica's batch, trained by cross-entropy."""

import os
import pkgutil
import sys
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from shoal.cli.bench.resnet import resnet50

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
    "resnet50": lambda: (resnet50(), torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))),
}
STANDARD = ("small-mlp", "wide-mlp", "transformer")


def find(name: str) -> Callable[[], object]:
    """What builds a named workload, or a `module:function` from the working directory or path."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    repair = f"Use one of {', '.join(WORKLOADS)}, or `module:function`."
    if ":" not in name:
        raise ValueError(f"Unknown model {name!r}. {repair}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: object = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import the model {name!r}: {error}. {repair}") from None
    if not callable(function):
        raise ValueError(f"The model {name!r} is not a function. {repair}")
    return function


def build(name: str) -> Workload:
    match find(name)():
        case (nn.Module() as model, Tensor() as inputs, Tensor() as targets):
            return model, inputs, targets
        case other:
            raise ValueError(
                f"{name} returned a {type(other).__name__} that is not a module and two tensors. "
                "End it with `return model, inputs, targets`."
            )
