"""The architectures behind the workloads, written here so that no library is needed."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 8192


def mlp(widths: Sequence[int]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def tabular() -> nn.Module:
    blocks = [(nn.Linear(n, 512), nn.BatchNorm1d(512), nn.ReLU()) for n in (100, 512, 512)]
    return nn.Sequential(*chain(*blocks), nn.Linear(512, 10))


class Recommender(nn.Module):
    """A table for each field of a row, and an MLP on what they give. Gradients are dense."""

    def __init__(self, fields: int, entries: int, width: int = 32) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(entries, width) for _ in range(fields))
        self.head = mlp((fields * width, 256, 128, 2))

    def forward(self, ids: Tensor) -> Any:
        return self.head(torch.cat([table(ids[:, i]) for i, table in enumerate(self.tables)], 1))


class _Residual(nn.Linear):
    """One of `depth` layers. Each adds 1 / `depth` of the variance, so that at any depth the
    activations and gradients neither vanish nor explode."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(width, width)
        self._scale: float = depth**-0.5

    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input).tanh(), alpha=self._scale)


def small_tensors(count: int) -> nn.Module:
    depth = count // 2 - 1  # Each layer has a weight and a bias, and so has the head.
    return nn.Sequential(*(_Residual(32, depth) for _ in range(depth)), nn.Linear(32, 10))


class ResNetBlock(nn.Module):
    """He et al., 2016. A bottleneck's stride is on its 3x3 convolution, as torchvision has it."""

    def __init__(self, inputs: int, outputs: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        narrow = outputs // 4
        bottleneck = (inputs, narrow, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1)
        basic = (inputs, outputs, 3, stride), (outputs, outputs, 3)
        shapes = bottleneck if is_bottleneck else basic
        layers = [
            each for shape in shapes for each in (_convolution(*shape), nn.ReLU(inplace=True))
        ]
        self.body = nn.Sequential(*layers[:-1])
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def _resnet(channels: int, stages: dict[int, int], classes: int, is_bottleneck: bool) -> nn.Module:
    """`channels` leave the stem. `stages` has the number of blocks at each width."""
    layers = [_convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, (width, blocks) in enumerate(stages.items()):
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            layers.append(ResNetBlock(channels, width, stride, is_bottleneck))
            channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


half_resnet18 = partial(_resnet, 32, {32: 2, 64: 2, 128: 2, 256: 2}, 10, is_bottleneck=False)
resnet50 = partial(_resnet, 64, {256: 3, 512: 4, 1024: 6, 2048: 3}, 1000, is_bottleneck=True)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def transformer(width: int = 256) -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(width, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    head = nn.Linear(width, VOCABULARY)
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, head, nn.Flatten(0, 1))


class LlamaBlock(nn.Module):
    """Touvron et al., 2023: RMS norms, causal attention with rotary positions, and SwiGLU."""

    def __init__(self, width: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(x)
        return x.add(self.down(F.silu(self.gate(normed)) * self.up(normed)))  # type: ignore[no-any-return]


def llama(width: int = 256, hidden: int = 768, heads: int = 4, blocks: int = 4) -> nn.Module:
    """It gives a row of logits for each token."""
    body = [LlamaBlock(width, hidden, heads) for _ in range(blocks)]
    head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False), nn.Flatten(0, 1)
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *body, *head)


def _rotate(x: Tensor) -> Tensor:
    """Turn each pair of features by an angle that grows with the token's position."""
    length, pairs = x.shape[-2], x.shape[-1] // 2
    positions, features = (torch.arange(n, device=x.device) for n in (length, pairs))
    angles = torch.outer(positions, 1e-4 ** (features / pairs)).to(x)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
