"""The architectures behind the larger workloads, written here so that no library is needed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResNetBlock(nn.Module):
    """He et al., 2016: some layers, and a shortcut around them."""

    def __init__(self, inputs: int, outputs: int, stride: int, *body: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def basic_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
    return ResNetBlock(inputs, outputs, stride, first, nn.ReLU(inplace=True), second)


def bottleneck(inputs: int, outputs: int, stride: int) -> nn.Module:
    """The stride is on the 3x3 convolution, as torchvision has it."""
    width = outputs // 4
    body = (
        *(convolution(inputs, width, 1), nn.ReLU(inplace=True)),
        *(convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
        convolution(width, outputs, 1),
    )
    return ResNetBlock(inputs, outputs, stride, *body)


def resnet(
    block: Callable[[int, int, int], nn.Module], channels: int, stages: dict[int, int], classes: int
) -> nn.Module:
    """`channels` leave the stem. `stages` has the number of blocks at each width."""
    layers = [convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, (width, blocks) in enumerate(stages.items()):
        for index in range(blocks):
            layers.append(block(channels, width, 2 if stage and not index else 1))
            channels = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers, *head)


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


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


def llama(vocabulary: int, width: int, hidden: int, heads: int, blocks: int) -> nn.Module:
    """It gives a row of logits for each token."""
    body = [LlamaBlock(width, hidden, heads) for _ in range(blocks)]
    head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False), nn.Flatten(0, 1)
    return nn.Sequential(nn.Embedding(vocabulary, width), *body, *head)


def _rotate(x: Tensor) -> Tensor:
    """Turn each pair of features by an angle that grows with the token's position."""
    length, pairs = x.shape[-2], x.shape[-1] // 2
    positions, features = (torch.arange(n, device=x.device) for n in (length, pairs))
    angles = torch.outer(positions, 1e-4 ** (features / pairs)).to(x)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
