"""Small `LightningModule`s in float64, and 41 padded rows for them."""

import lightning as L
import peft
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

ROWS, WORDS, WIDTH, PADDING = 41, 13, 8, 0


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def loader(batch_size=9, **options):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(2, 9, (ROWS,), generator=generator).tolist()
    rows = [torch.randint(1, WORDS, (length,), generator=generator) for length in lengths]
    return DataLoader(rows, batch_size, **{"collate_fn": pad} | options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x.cumsum(1)).tanh())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network()
        self.bias = nn.Parameter(torch.zeros(WORDS))
        self.tokens = SumMetric()

    def forward(self, tokens):
        if self.training:  # A trial of this would log its own rows.
            self.log("length", (tokens != PADDING).sum(1).double().mean(), on_epoch=True)
        return self.network(tokens)

    def loss(self, tokens):
        logits = self(tokens[:, :-1]) + self.bias
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=PADDING)

    def training_step(self, tokens, index):
        return self.loss(tokens)

    def validation_step(self, tokens, index):
        self.tokens((tokens != PADDING).sum())
        self.log("loss", self.loss(tokens), sync_dist=True)
        self.log("rows", float(len(tokens)), sync_dist=True, reduce_fx="sum")
        self.log("tokens", self.tokens)

    def test_step(self, tokens, index):
        self.log("test_loss", self.loss(tokens))

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0.01, fused=True)  # Shards are slow to warm up.
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


class WithLoRA(LanguageModel):
    def __init__(self):
        super().__init__()
        config = peft.LoraConfig(r=2, target_modules=["up", "down"])
        self.network = peft.get_peft_model(self.network, config)


class Skipping(LanguageModel):
    """With two batches a step, it skips the last of one step's, and the first of the next."""

    def training_step(self, tokens, index):
        return None if index in (1, 2) else self.loss(tokens)


class Manual(LanguageModel):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def loss(self, tokens):
        logits = self(tokens[:, :-1])
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=PADDING)

    def training_step(self, tokens, index):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(tokens))
                self.clip_gradients(optimizer, 0.05, "value")
                optimizer.step()

    def configure_optimizers(self):
        blocks, embedding = self.network.blocks, self.network.embedding
        return torch.optim.SGD(blocks.parameters(), 0.1), torch.optim.Adam(embedding.parameters())
