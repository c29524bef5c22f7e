"""`skip_padding`, beside plain PyTorch on the padded batch."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.whole.divisions.batch import Level, level_of_rows, shares_by_work
from shoal.whole.padding import token_losses
from shoal.whole.padding.batch import Spans
from shoal.whole.padding.pieces import pieces_of
from tests.support.harness import run
from tests.support.texts import WORDS, compare, padded
from tests.support.whole import seed


class Encoder(nn.Module):
    def __init__(self, mixing=None):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, 8), nn.Embedding(128, 8)
        self.qkv, self.out, self.mixing = nn.Linear(8, 24), nn.Linear(8, 8), mixing

    def forward(self, input_ids, attention_mask, position_ids=None):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])[None]
        x = F.dropout(self.words(input_ids) + self.places(position_ids), 0.1, self.training)
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mask = None if attention_mask.all() else attention_mask[:, None, None].bool()
        attended = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.1 * self.training)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x if self.mixing is None else x + self.mixing(x)


class Tagger(nn.Module):
    def __init__(self, mixing=None, wrap=None):
        super().__init__()
        self.encoder, self.head, self.wrap = Encoder(mixing), nn.Linear(8, WORDS), wrap

    def forward(self, input_ids, attention_mask):
        encode = partial(self.wrap, self.encoder) if self.wrap else self.encoder
        return self.head(encode(input_ids, attention_mask))


class Smoothing(nn.Conv1d):
    """It starts at zero, and then reads the padding beside a row's last token."""

    def __init__(self):
        super().__init__(8, 8, 3, padding=1, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return super().forward(x.mT).mT


class InBlocks(nn.Embedding):
    """A position attends to those in its own block, as in chunked attention."""

    def forward(self, input_ids, attention_mask):
        blocks = torch.arange(input_ids.shape[1]) // 32
        x = super().forward(input_ids) * attention_mask[..., None]
        return (blocks[:, None] == blocks).to(x) @ x


def in_blocks():
    model = Tagger()
    model.encoder = InBlocks(WORDS, 8)
    return model


def with_patched_head():
    model = Tagger()
    model.head.forward = lambda x: F.linear(x, model.head.weight) * 2
    return model


def over_all_positions(x):
    return x.mean(1, keepdim=True) * 1e-3


def by_width(x):
    return x * (x.shape[1] > 90)


def over_rows(x):
    return x.mean(0)


def usual(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "usual": usual,
    "smoothed": partial(usual, label_smoothing=0.1),
    "by token": lambda *both: usual(*both, reduction="none").square().mean(),
    "weighted": lambda *both: usual(*both, weight=torch.linspace(1, 2, WORDS)),
    "sliced and capped": lambda x, y: usual((x[:, 1:].contiguous() / 3).tanh() * 3, y[:, 1:]),
    "classes second": lambda x, y: F.cross_entropy(x.mT, y),
    "edited": lambda x, y: (lambda half: usual(half, y) + usual(x.mul_(2), y))(x / 2),
    "used twice": lambda x, y: usual(x, y) + x[y >= 0].square().mean(),
    "partly constant": lambda x, y: usual(torch.no_grad()(x.div)(2), y) + usual(x, y),
}


def tagging(loss=usual, **layout):
    def compute(model, step):
        inputs = padded(
            **{key: value(step) for key, value in layout.items() if callable(value)}
            | {key: value for key, value in layout.items() if not callable(value)}
        )
        labels = inputs.pop("labels")
        return loss(model(**inputs), labels)

    return compute


def check_results(strategy):
    for side in "right", "left", "both":
        share, explained = compare(strategy, Tagger, tagging(side=side))
        assert share < 0.6 / strategy.num_replicas, (side, share)
        assert "`encoder` (Encoder): divided by tokens" in explained
    compare(strategy, Tagger, tagging(has_holes=True))
    compare(strategy, Tagger, tagging(rows=2))
    for name, loss in LOSSES.items():
        assert "only where it is used" in compare(strategy, Tagger, tagging(loss), steps=2)[1], name
    for is_reentrant in False, True:
        wrap = partial(checkpoint, use_reentrant=is_reentrant)
        compare(strategy, partial(Tagger, wrap=wrap), tagging(), steps=2)


def check_padding_that_matters(strategy):
    for build in (
        lambda: Tagger(Smoothing()),
        partial(Tagger, over_all_positions),
        partial(Tagger, over_rows),
    ):
        assert "Padding is computed, as `encoder`" in compare(strategy, build, tagging())[1]
    growing = tagging(width=lambda step: 80 + 8 * step)
    assert (
        "Padding is computed" in compare(strategy, partial(Tagger, by_width), growing, steps=4)[1]
    )


def check_what_a_script_sees(strategy):
    seed(0)
    plain = Tagger().eval()
    model = strategy.distribute(copy.deepcopy(plain), skip_padding=True)
    inputs = padded(side="both")
    labels, shown = inputs.pop("labels"), inputs["attention_mask"].bool()
    hidden, expected = model.encoder(**inputs), plain.encoder(**inputs)
    torch.testing.assert_close(hidden, expected * shown[..., None])

    logits, expected = model(**inputs), plain(**inputs)
    usual(logits, labels).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()  # They are still those of the old weights.
    torch.testing.assert_close(logits[shown], expected[shown])

    with torch.no_grad():
        for read in lambda x: x, np.asarray, lambda x: pickle.loads(pickle.dumps(x)):
            values = torch.as_tensor(read(model(**inputs)), dtype=torch.float32)
            torch.testing.assert_close(values[shown], model(**inputs)[shown].float())

    usual(logits := model(**inputs), labels)
    with pytest.raises(shoal.ShoalError, match="computed without these logits"):
        logits.retain_grad()
    with pytest.raises(shoal.ShoalError, match=r"Give it `logits\.clone\(\)`"):
        checkpoint(usual, model(**inputs), labels, use_reentrant=True)
    model.encoder.requires_grad_(False)
    with pytest.raises(shoal.ShoalError, match="reached a position that `attention_mask` hides"):
        usual(model(**inputs), inputs["input_ids"]).backward()


def check_unusual_scripts(strategy):
    def noted_by_the_chief(model, step):
        if strategy.is_chief:
            model.encoder.saved_at = step
        return tagging()(model, step)

    def in_a_checkpoint(model, step):
        inputs, start = padded(), torch.ones((), requires_grad=True)
        labels = inputs.pop("labels")
        return usual(checkpoint(lambda _: model(**inputs), start, use_reentrant=True), labels)

    compare(strategy, Tagger, noted_by_the_chief, steps=2)
    compare(strategy, Tagger, in_a_checkpoint, steps=2)
    compare(strategy, with_patched_head, tagging(), steps=2)
    compare(strategy, in_blocks, tagging(side="left"))


def everything(strategy):
    check_results(strategy)
    check_padding_that_matters(strategy)
    check_what_a_script_sees(strategy)


@pytest.mark.parametrize(
    "replicas", [2, *(pytest.param(n, marks=pytest.mark.extra) for n in (1, 3, 5))]
)
def test_skipping_padding_gives_one_processs_result_with_less_work(replicas):
    run(replicas, everything)


@pytest.mark.extra
def test_it_does_so_under_unusual_scripts():
    run(2, check_unusual_scripts)


@pytest.mark.parametrize("kept", [0, 300 * WORDS, 1 << 28])
def test_losses_in_chunks_have_the_plain_first_and_second_derivatives(monkeypatch, kept):
    monkeypatch.setattr(token_losses, "_CHUNK_ON_CPU", 1)
    monkeypatch.setattr(token_losses, "MOST_KEPT", kept)
    seed(0)
    operands = [torch.randn(s).double().requires_grad_() for s in ((700, 8), (WORDS, 8), WORDS)]
    labels, loss = torch.randint(WORDS, (700,)), token_losses.plain_loss

    def derivatives(losses):
        first = torch.autograd.grad(losses.square().sum(), operands, retain_graph=True)
        again = torch.autograd.grad(losses.sum(), operands, create_graph=True)
        return losses, first, torch.autograd.grad(sum(g.square().sum() for g in again), operands)

    expected = derivatives(loss(F.linear(*operands), labels))
    result = derivatives(token_losses.token_losses(*operands, labels, loss))
    torch.testing.assert_close(result, expected)


@given(st.lists(st.integers(2, 300), min_size=5, max_size=40), st.integers(1, 5))
def test_each_row_is_computed_once_and_shares_are_within_a_row_of_equal(lengths, replicas):
    lengths = np.array(lengths)
    sizes = shares_by_work([level_of_rows(len(lengths)), Level(lengths)], replicas, least=1)
    shares = np.split(np.arange(len(lengths)), np.cumsum(sizes)[:-1])
    assert len(shares) == replicas
    assert all(0 < lengths[x].sum() <= lengths.sum() / replicas + 2 * lengths.max() for x in shares)

    spans = Spans.of(torch.arange(300) < torch.tensor(lengths)[:, None], ())
    pieces = pieces_of(np.argsort(-lengths), [spans], 48)
    assert sorted(row for piece in pieces for row in piece) == list(range(len(lengths)))
    cost = sum(48 + len(piece) * lengths[piece].max() for piece in pieces)
    assert cost <= 48 + len(lengths) * lengths.max()
