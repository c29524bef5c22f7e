"""A distributed model on GPUs equals a plain copy on the same GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests.support import cuda, whole
from tests.support.whole import ROWS, Case

pytestmark = pytest.mark.slow


def mlp():
    return whole.mlp(nn.BatchNorm1d(16)).cuda()


def batch(rows=ROWS):
    return [part.cuda() for part in whole.batch(rows)]


def plain_loss(model, step, rows=ROWS):
    x, y = batch(rows)
    return F.cross_entropy(model(x), y)


def contrastive(model, step):
    x, _ = batch()
    one, other = (F.normalize(model(x + 0.2 * torch.randn_like(x))) for _ in range(2))
    return F.cross_entropy(5 * one @ other.T, torch.arange(len(x), device="cuda"))


def masked_and_weighted(model, step):
    x, y = batch()
    kept = x[:, 1] > -0.7
    return F.cross_entropy(model(x)[kept], y[kept], x.new_tensor([0.2, 1, 3, 7]))


def gradient_penalty(model, step):
    x = batch()[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def accumulated_and_clipped(model, step):
    plain_loss(model, step).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return plain_loss(model, step)


def checkpointed(model, step):
    x, y = batch()
    return F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=step % 2 == 0), y)


def maps():
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(True), nn.Conv2d(2, 3, 1)
    return nn.Sequential(*layers).cuda()


def segmented(model, step):
    """Its output is large enough to stay split."""
    logits = model(torch.randn(ROWS, 1, 32, 36, device="cuda"))
    return F.cross_entropy(logits, torch.randint(3, (ROWS, 32, 36), device="cuda"))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 8), layer, nn.Linear(8, 9)).cuda()


def reversed_tokens(model, step):
    tokens = torch.randint(9, (ROWS, 4)).cuda()
    return F.cross_entropy(model(tokens).mT, tokens.flip(1))


class Noisy(nn.Linear):
    def forward(self, x):
        kept = x.new_empty(len(x), 1).bernoulli_(0.8)
        return super().forward(x * kept + torch.randn_like(x))


FEW = {
    "noise": Case(lambda: Noisy(6, 4).cuda(), plain_loss, steps=2),
    "short last batch": Case(
        mlp, lambda m, step: plain_loss(m, step, (ROWS, 2)[step]), 1.3, steps=2
    ),
}
ALL = FEW | {
    "accumulation": Case(mlp, accumulated_and_clipped, steps=2),
    "large outputs": Case(maps, segmented, steps=2),
    "contrastive": Case(mlp, contrastive, share=2, steps=2),
    "masked": Case(mlp, masked_and_weighted, steps=2),
    "gradient penalty": Case(mlp, gradient_penalty, steps=2),
    "checkpoints": Case(mlp, checkpointed, steps=2),
    "transformer": Case(transformer, reversed_tokens, steps=2),
}


def half_precision_skips_the_steps_that_one_process_does(strategy):
    def train(distribute):
        whole.seed(0)
        model, scaler = distribute(mlp().float()), torch.GradScaler(init_scale=2.0**10)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        for factor in (1, torch.inf, 1):
            x, y = batch()
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.cross_entropy(model(x.float()), y) * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**9
        return model.state_dict()

    torch.testing.assert_close(train(strategy.distribute), train(lambda m: m), rtol=0, atol=2e-3)


def each_row_has_its_own_dropout_mask(strategy):
    model = strategy.distribute(nn.Sequential(nn.Linear(1, 64), nn.Dropout()).cuda())
    masks = [model(torch.ones(ROWS, 1, device="cuda")) == 0 for _ in range(2)]
    assert len({tuple(row) for mask in masks for row in mask.tolist()}) == 2 * ROWS
    assert "not one process's" in strategy.explain(model)
    return torch.rand(1, device="cuda").item()


def a_loader_pins_its_batches(strategy):
    rows = TensorDataset(torch.randn(4, 1 << 14), torch.arange(4))  # The first stays split.
    for collate in (None, lambda samples: default_collate(samples)):
        loader = DataLoader(rows, 4, collate_fn=collate, pin_memory=True)
        ((wide, narrow),) = strategy.distribute(loader)
        assert narrow.is_pinned()
        assert torch.equal(wide.cuda(non_blocking=True), rows.tensors[0].cuda())


def job(strategy, cases):
    for name, case in cases.items():
        with cuda.case(name):
            whole.check(strategy, case)
    if cases.keys() == ALL.keys():
        half_precision_skips_the_steps_that_one_process_does(strategy)
        a_loader_pins_its_batches(strategy)
    return each_row_has_its_own_dropout_mask(strategy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "cases", "layout"),
    [(2, ALL, {}), (3, FEW, {"hosts": "aab"}), (2, FEW, {"gpus": 1})],
    ids=["a GPU each", "two hosts", "one GPU"],
)
def test_one_process_s_weights_buffers_and_losses(n, cases, layout):
    next_draws = cuda.run(n, job, ALL if cuda.THOROUGH else cases, **layout)
    assert len(set(next_draws)) == 1


def test_a_sharded_model_equals_a_plain_one():
    def train(model):
        whole.seed(1)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
        for step in range(3):
            optimizer.zero_grad()
            plain_loss(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    def job(strategy):
        plain = mlp()
        sharded = strategy.distribute(copy.deepcopy(plain), shard=True)
        before = strategy.full_state_dict(plain)
        return before, *(strategy.full_state_dict(train(model)) for model in (plain, sharded))

    before, expected, actual = cuda.run(2, job, gpus=cuda.at_most(2))[0]
    assert not any(before[key].equal(expected[key]) for key in before if key.endswith("weight"))
    torch.testing.assert_close(actual, expected)
