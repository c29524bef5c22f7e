"""A model that is awkward to shard, and a loop that saves and resumes it."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn, optim

import shoal


class Awkward(nn.Module):
    """Tied, frozen, unused and scalar parameters, a buffer, and fewer rows than replicas."""

    def __init__(self, width=5):
        super().__init__()
        self.embedding = nn.Embedding(7, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.blocks[0].bias.requires_grad_(False)
        self.gate = nn.Linear(width, 1)
        self.unused = nn.Parameter(torch.ones(2, 3))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offsets", torch.randint(3, (3,), dtype=torch.int16))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x * self.gate(x).sigmoid()) * self.scale + self.offsets.sum()


def build(seed=0, **options):
    torch.manual_seed(seed)
    return Awkward(**options).double()


def take_step(model, optimizer, step, rank=0, size=1):
    """On one replica's equal share of 12 rows."""
    tokens = (torch.arange(12) * (step + 1) + step)[rank::size] % 7
    optimizer.zero_grad()
    F.cross_entropy(model(tokens), (tokens * 3 + 1) % 7).backward()
    optimizer.step()


def one_process(steps, kind=optim.AdamW):
    """The weights that plain PyTorch reaches."""
    optimizer = kind((model := build()).parameters(), 0.05)
    for step in range(steps):
        take_step(model, optimizer, step)
    return model.state_dict()


class Run:
    def __init__(self, strategy, folder, *, shard=True, seed=0, kind=optim.AdamW, **options):
        self.strategy, self.step = strategy, 0
        self.model = strategy.prepare(build(seed), shard=shard)
        self.optimizer = kind(self.model.parameters(), 0.05)
        self.checkpointer = shoal.Checkpointer(
            strategy, folder, model=self.model, optimizer=self.optimizer, **options
        )

    def restore(self):
        self.step = self.checkpointer.restore()
        return self

    def train(self, until):
        place = self.strategy.replica_id, self.strategy.num_replicas
        while self.step < until:
            take_step(self.model, self.optimizer, self.step, *place)
            self.step += 1
            self.checkpointer.save(self.step)
        return self

    def weights(self):
        self.checkpointer.wait()
        return self.strategy.full_state_dict(self.model)


def weights_in(step_folder, name="model"):
    """As the manual loads them, with no Shoal."""
    index = json.loads((step_folder / f"{name}.safetensors.index.json").read_text())
    weights = {}
    for file in set(index["weight_map"].values()):
        weights |= load_file(step_folder / file)
    assert weights.keys() == index["weight_map"].keys()
    return weights
