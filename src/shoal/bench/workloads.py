"""The workloads. Each is a model and one replica's batch, trained by cross-entropy."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn, optim

from shoal.bench.models import basic_block, bottleneck, llama, resnet

ModelAndBatch = tuple[nn.Module, Tensor, Tensor]

ROWS_A_REPLICA = 32
MLPS = {  # The widths of the layers.
    "small-mlp": (64, 256, 256, 10),
    "wide-mlp": (784, 2048, 2048, 2048, 10),  # 10.0 million parameters.
    "huge-mlp": (784, 6880, 6880, 6880, 10),  # 100.2 million.
}
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": partial(optim.SGD, lr=0.01),
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.9),
    "adam": partial(optim.Adam, lr=0.01, fused=True),
    "adamw": partial(optim.AdamW, lr=1e-4, fused=True),
}


@dataclass(frozen=True)
class Workload:
    """What builds a model and its batch, and how that model is trained."""

    build: Callable[[], object]
    optimizer: str = "adamw"  # Unless `--optimizer` names another.
    may_fuse: bool = True  # Otherwise Adam is as torch makes it by default, and as most scripts do.
    clips: bool = False


class _Residual(nn.Linear):
    """One of `depth` layers. Each adds 1 / `depth` of the variance, so that at any depth the
    activations and gradients neither vanish nor explode."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(width, width)
        self._scale: float = depth**-0.5

    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input).tanh(), alpha=self._scale)


def _mlp(*widths: int, rows: int = ROWS_A_REPLICA) -> ModelAndBatch:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    inputs, targets = torch.randn(rows, widths[0]), torch.randint(widths[-1], (rows,))
    return nn.Sequential(*layers[:-1]), inputs, targets


def _tabular(rows: int = 128) -> ModelAndBatch:
    layers = [
        layer
        for inputs, outputs in pairwise((100, 512, 512, 512))
        for layer in (nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Linear(512, 10))
    return model, torch.randn(rows, 100), torch.randint(10, (rows,))


def _small_tensors(count: int, width: int = 32, rows: int = ROWS_A_REPLICA) -> ModelAndBatch:
    depth = count // 2 - 1  # Each layer has a weight and a bias, and so has the head.
    model = nn.Sequential(*(_Residual(width, depth) for _ in range(depth)), nn.Linear(width, 10))
    return model, torch.randn(rows, width), torch.randint(10, (rows,))


def _transformer(vocabulary: int = 8192, width: int = 256) -> ModelAndBatch:
    blocks = [nn.TransformerEncoderLayer(width, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    head = nn.Linear(width, vocabulary)
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, head, nn.Flatten(0, 1))
    return model, torch.randint(vocabulary, (4, 64)), torch.randint(vocabulary, (4 * 64,))


def _llama(vocabulary: int = 8192, width: int = 256) -> ModelAndBatch:
    model = llama(vocabulary, width, hidden=768, heads=4, blocks=4)
    return model, torch.randint(vocabulary, (4, 64)), torch.randint(vocabulary, (4 * 64,))


def _resnet(rows: int = ROWS_A_REPLICA) -> ModelAndBatch:
    """ResNet-18 at half its width."""
    model = resnet(basic_block, 32, {32: 2, 64: 2, 128: 2, 256: 2}, classes=10)
    return model, torch.randn(rows, 3, 64, 64), torch.randint(10, (rows,))


def _resnet50() -> ModelAndBatch:
    model = resnet(bottleneck, 64, {256: 3, 512: 4, 1024: 6, 2048: 3}, classes=1000)
    return model, torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))


WORKLOADS = {
    **{name: Workload(partial(_mlp, *widths)) for name, widths in MLPS.items()},
    "some-tensors": Workload(partial(_small_tensors, 200)),
    "many-tensors": Workload(partial(_small_tensors, 2000)),
    "transformer": Workload(_transformer),
    "resnet": Workload(_resnet, "momentum"),
    "llama": Workload(_llama, "adamw", may_fuse=False, clips=True),
    "tabular": Workload(_tabular, "adam", may_fuse=False, clips=True),
    "resnet50": Workload(_resnet50),
}
SIMPLE = ("small-mlp", "wide-mlp", "transformer")  # With no BatchNorm and no clipping.
STANDARD = (*SIMPLE, "resnet", "llama", "tabular")


def find(name: str) -> Workload:
    """A named workload, or one from a `module:function` in the working directory or the path."""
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
    return Workload(function)


def choose(names: list[str] | None, default: Sequence[str]) -> list[str]:
    for name in names or ():
        find(name)  # Fail before any process starts.
    return names or list(default)


def build(name: str) -> ModelAndBatch:
    match find(name).build():
        case (nn.Module() as model, Tensor() as inputs, Tensor() as targets):
            return model, inputs, targets
        case other:
            raise ValueError(
                f"{name} returned a {type(other).__name__} that is not a module and two tensors. "
                "End it with `return model, inputs, targets`."
            )


def build_for_training(
    name: str, seed: int, optimizer: str | None = None, device: torch.device | str = "cpu"
) -> tuple[nn.Module, optim.Optimizer, Tensor, Tensor]:
    # A model that has learnt its one batch by heart has denormal gradients, which are slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    model, inputs, targets = build(name)
    model, inputs, targets = model.to(device), inputs.to(device), targets.to(device)
    workload = find(name)
    # None is torch's default. On a GPU, False would also turn its multi-tensor kernels off.
    options = {} if workload.may_fuse else {"fused": None}
    make_optimizer = OPTIMIZERS[optimizer or workload.optimizer]
    return model, make_optimizer(model.parameters(), **options), inputs, targets


def train_step(
    model: nn.Module, optimizer: optim.Optimizer, x: Tensor, y: Tensor, clips: bool = False
) -> Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    if clips:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss
