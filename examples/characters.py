"""A character-level language model in one short script, with no DataLoader.

    shoal run -n 2 examples/characters.py [TEXT_FILE]

Every replica draws the same batch, and runs the model on its own rows of it. With no file, the
model learns Python's own `argparse.py`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import shoal

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, nargs="?", default=argparse.__file__)
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

CONTEXT, ROWS, WIDTH = 64, 16, 96
data = torch.tensor(list(args.text.read_bytes()))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.blocks, self.head = nn.TransformerEncoder(block, 2), nn.Linear(WIDTH, 256)

    def forward(self, text, targets=None):
        length = text.shape[1]
        x = self.characters(text) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        logits = self.head(self.blocks(x, mask, is_causal=True))
        return logits if targets is None else F.cross_entropy(logits.transpose(1, 2), targets)


torch.manual_seed(0)
model = shoal.distribute(Transformer())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, args.steps + 1):
    windows = data[torch.randint(len(data) - CONTEXT, (ROWS, 1)) + torch.arange(CONTEXT + 1)]
    loss = model(windows[:, :-1], windows[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 50 == 0 or step == args.steps:
        print(f"step {step}: loss {loss.item():.3f}")

strategy = shoal.get_strategy()
if strategy.is_chief:
    with strategy.alone(), torch.no_grad():
        text = data[None, :1]
        for _ in range(200):
            following = model(text[:, -CONTEXT:])[:, -1].softmax(1).multinomial(1)
            text = torch.cat([text, following], 1)
    print(bytes(text[0].tolist()).decode(errors="replace"))
