"""The workloads. Each is a model and one replica's batch, trained by cross-entropy."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self

import torch
from torch import Tensor, nn, optim
from typer import Option

from shoal import Strategy
from shoal.bench import models
from shoal.bench.models import VOCABULARY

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


@dataclass
class Trainee:
    """A model, its optimizer and a batch. A call takes a step, on that batch or on another."""

    model: nn.Module
    optimizer: optim.Optimizer
    batch: Sequence[Tensor]
    clips: bool = False

    def __call__(self, *batch: Tensor) -> Tensor:
        inputs, targets = batch or self.batch
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(inputs), targets)
        loss.backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss

    def prepare(self, strategy: Strategy, **options: Any) -> Self:
        self.model, self.optimizer = strategy.prepare(self.model, self.optimizer, **options)
        return self


def _with_rows(model: nn.Module, *shape: int, classes: int = 10) -> ModelAndBatch:
    return model, torch.randn(shape), torch.randint(classes, shape[:1])


def _mlp(*widths: int) -> ModelAndBatch:
    return _with_rows(models.mlp(widths), ROWS_A_REPLICA, widths[0])


def _recommender(fields: int = 4, entries: int = 100_000, rows: int = 256) -> ModelAndBatch:
    ids = torch.randint(entries, (rows, fields))
    return models.Recommender(fields, entries), ids, torch.randint(2, (rows,))


def _with_tokens(model: nn.Module) -> ModelAndBatch:
    return model, *tokens(4)


def tokens(rows: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets for a language model, with 64 tokens a row."""
    return torch.randint(VOCABULARY, (rows, 64)), torch.randint(VOCABULARY, (rows * 64,))


WORKLOADS = {
    **{name: Workload(partial(_mlp, *widths)) for name, widths in MLPS.items()},
    "some-tensors": Workload(lambda: _with_rows(models.small_tensors(200), ROWS_A_REPLICA, 32)),
    "many-tensors": Workload(lambda: _with_rows(models.small_tensors(2000), ROWS_A_REPLICA, 32)),
    "transformer": Workload(lambda: _with_tokens(models.transformer())),
    "resnet": Workload(lambda: _with_rows(models.half_resnet18(), 32, 3, 64, 64), "momentum"),
    "llama": Workload(lambda: _with_tokens(models.llama()), may_fuse=False, clips=True),
    "tabular": Workload(
        lambda: _with_rows(models.tabular(), 128, 100), "adam", may_fuse=False, clips=True
    ),
    "resnet50": Workload(lambda: _with_rows(models.resnet50(), 2, 3, 224, 224, classes=1000)),
    "recommender": Workload(_recommender),  # 12.9 million parameters, of which a step uses 1%.
}
SIMPLE = ("small-mlp", "wide-mlp", "transformer")  # With no BatchNorm and no clipping.
STANDARD = (*SIMPLE, "resnet", "llama", "tabular")
Models = Annotated[
    list[str] | None,
    Option(
        help=f"One of {', '.join(WORKLOADS)}; or module:function, which returns a model, inputs "
        f"and targets. [default: {', '.join(SIMPLE)}; in train also {', '.join(STANDARD[3:])}]"
    ),
]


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


def trainee(
    name: str, seed: int, optimizer: str | None = None, device: torch.device | str = "cpu"
) -> Trainee:
    # A model that has learnt its one batch by heart has denormal gradients, which are slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    workload, (model, *batch) = find(name), build(name)
    # None is torch's default. On a GPU, False would also turn its multi-tensor kernels off.
    options = {} if workload.may_fuse else {"fused": None}
    stepper = OPTIMIZERS[optimizer or workload.optimizer](model.to(device).parameters(), **options)
    return Trainee(model, stepper, [tensor.to(device) for tensor in batch], workload.clips)
