"""A time-first tensor stays split when it is flattened, though its rows then lie in folds."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.splits import check, random_sizes
from tests.support.whole import ROWS, Case, check_all

TIME, BATCH, WORDS = 3, 5, 4


def flat(x):
    return x.view(-1, WORDS)


def smoothed(x, y):
    options = {"weight": torch.arange(1.0, WORDS + 1).double(), "ignore_index": 1}
    return F.cross_entropy(flat(x), y.view(-1), label_smoothing=0.1, **options)


def written(x, y):
    x = x * 1
    flat(x).mul_(y.view(-1, 1))[:, 0] = 2
    return x


STAY_SPLIT = [
    lambda x, y: F.nll_loss(flat(x).log_softmax(1), y.view(-1)),
    lambda x, y: F.cross_entropy(flat(x), y.view(-1), reduction="none").view(TIME, BATCH).sum(0),
    lambda x, y: F.cross_entropy(flat(x[:-1]), y[1:].flatten()),
    lambda x, y: F.cross_entropy(x.permute(1, 2, 0), y.T),
    lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    lambda x, y: F.cross_entropy(x.transpose(0, 1).reshape(-1, WORDS), y.T.flatten()),
    lambda x, y: flat(x).log_softmax(1).gather(1, y.view(-1, 1)).sum(),
    lambda x, y: (flat(x).argmax(1) == y.flatten()).double().mean(),
    lambda x, y: F.linear(x, torch.ones(2, WORDS).double(), x.mean((0, 1))[:2]),
    lambda x, y: (flat(x).T * 2, flat(x).T.cumsum(0).T.reshape(x.shape), x.flatten().var()),
    smoothed,
    written,
]
# These go by where an entry stands.
GATHER = [
    lambda x, y: flat(x)[torch.arange(TIME * BATCH), y.view(-1)],
    lambda x, y: flat(x)[y.view(-1) > 0],
    lambda x, y: flat(x).masked_select(flat(x) > 0),
    lambda x, y: (flat(x).argmax(), *flat(x).max(0), flat(x).cumsum(0)),
    lambda x, y: torch.cat([each * 2 for each in flat(x * 1).split(BATCH + 1)]),
    lambda x, y: torch.cat([flat(x), flat(x)]),
    lambda x, y: (flat(x)[BATCH:] * 2, flat(x)[: 2 * BATCH] * 2, flat(x)[1:3] * 2),
    lambda x, y: flat(x) * x.transpose(0, 1).reshape(-1, WORDS),
    lambda x, y: flat(x) @ flat(x).T,
    lambda x, y: (z := flat(x * 1), z[0].zero_(), z.add_(1) * 2),
    lambda x, y: flat(x * 1).index_put_([y.view(-1) > 0], x.sum()),
    lambda x, y: flat(x).detach().tolist(),
]


@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_it_acts_as_a_plain_one_and_its_losses_gather_nothing(replicas):
    rng = random.Random(replicas)
    torch.manual_seed(replicas)
    for number, fn in enumerate(STAY_SPLIT + GATHER):
        x = torch.randn(TIME, BATCH, WORDS, dtype=torch.float64, requires_grad=True)
        division = 1, random_sizes(rng, BATCH, replicas)
        divisions = [division, rng.choice([division, None])]
        gathered = check(fn, [x, torch.randint(WORDS, (TIME, BATCH))], divisions, order=1)
        most = x.nbytes / 2 if fn is smoothed else 0  # That one picks from its tokens' losses.
        assert fn in GATHER or gathered.total() <= most, (number, gathered)


class Recurrent(nn.Module):
    """As in PyTorch's own example of a language model."""

    def __init__(self, finish):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(900, 8), nn.GRU(8, 8), nn.Linear(8, 900)
        self.finish = finish

    def forward(self, words):
        return self.finish(self.head, self.rnn(self.embed(words))[0]).log_softmax(1)


def next_word_loss(model, step):
    words = torch.randint(900, (13, ROWS))
    return F.nll_loss(model(words[:-1]), words[1:].view(-1))


def test_a_time_first_language_model_trains_as_in_one_process():
    endings = {
        "logits": lambda head, x: F.dropout(head(x).view(-1, 900)),
        "states": lambda head, x: head(F.dropout(x.view(-1, 8))),
    }
    check_all(
        2,
        {
            name: Case(lambda finish=finish: Recurrent(finish), next_word_loss, steps=2)
            for name, finish in endings.items()
        },
    )
