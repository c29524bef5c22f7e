"""Losses and loops that no weighting of shares could get right equal plain PyTorch's."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.whole import ROWS, Case, batch, check_all, mlp, plain_loss


def with_class_weights_and_a_penalty(model, step):
    x, y = batch()
    loss = F.cross_entropy(model(x), y, torch.tensor([0.2, 1, 3, 7]), ignore_index=1)
    return loss + 0.01 * sum(p.abs().sum() for p in model.parameters())


def contrastive(model, step):
    x, _ = batch()
    one, other = (F.normalize(model(x + 0.2 * torch.randn_like(x))) for _ in range(2))
    return F.cross_entropy(5 * one @ other.T, torch.arange(len(x)))


def dice(model, step):
    x, y = batch()
    guess, truth = model(x).softmax(1), F.one_hot(y, 4)
    return (1 - 2 * (guess * truth).sum(0) / (guess + truth).sum(0)).mean()


def mixup(model, step):
    (x, y), partner, part = batch(), torch.randperm(ROWS), torch.rand(())
    logits = model(x.lerp(x[partner], part))
    return F.cross_entropy(logits, y).lerp(F.cross_entropy(logits, y[partner]), part)


def summed(model, step):
    x, _ = batch()
    return F.mse_loss(model(x), x[:, :4], reduction="sum") / 50


def two_denominators(model, step):
    x, y = batch()
    logits, kept = model(x), x[:, 1] > -0.7
    return F.cross_entropy(logits[kept], y[kept]) + logits[y > 0].square().sum() / (y > 0).sum()


def gradient_penalty(model, step):
    x = batch()[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def balanced_by_gradient_norms(model, step):
    losses = plain_loss(model), summed(model, step)
    norms = [
        torch.autograd.grad(each, model[0].weight, retain_graph=True)[0].norm() for each in losses
    ]
    return losses[0] + norms[0] / norms[1] * losses[1]


def penalty_on_the_parameters_gradient(model, step):
    loss = plain_loss(model)
    slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(slope.square().sum() for slope in slopes)


def with_batched_gradients(model, step):
    x = batch()[0].requires_grad_()
    losses, wanted = model(x)[:, :2].square().mean(0), (x, model[0].weight)
    slopes = partial(torch.autograd.grad, losses, wanted, create_graph=True)
    found = *slopes(torch.eye(2), is_grads_batched=True), *torch.vmap(slopes)(torch.rand(3, 2))
    return sum(each.sin().sum() for each in found)


def meta_learning(model, step):
    weights = dict(model.named_parameters())
    for _ in range(2):
        x, y = batch()
        loss = F.cross_entropy(torch.func.functional_call(model, weights, x), y)
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=step % 2 == 0)
        weights = {
            k: w - 0.1 * slope for (k, w), slope in zip(weights.items(), slopes, strict=True)
        }
    x, y = batch()
    return F.cross_entropy(torch.func.functional_call(model, weights, x), y)


def with_curvature(model, step):
    with warnings.catch_warnings(action="ignore"):  # Torch warns of a reference cycle.
        plain_loss(model).backward(create_graph=True)
    weights = list(model.parameters())
    slopes = [weight.grad for weight in weights]
    curvature = torch.autograd.grad(slopes, weights, [torch.randn_like(w) for w in weights])
    model.zero_grad()
    return plain_loss(model) * (1 + sum(each.square().sum() for each in curvature)).log()


def clipped_by_a_hook(model, step):
    if step == 1:
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    return plain_loss(model)


def accumulated(model, step):
    plain_loss(model).backward()
    return plain_loss(model)


def with_a_jacobian(model, step):
    x, y = batch()
    logits, slope = torch.func.jvp(model, (x,), (x.sin(),))
    return F.cross_entropy(logits, y) + slope.square().mean()


def evaluated_between_steps(model, step):
    with torch.inference_mode() if step % 2 else torch.no_grad():
        x, y = batch()
        accuracy = (model.eval()(x).argmax(1) == y).double().mean().item()
    return plain_loss(model.train()) * (1 + accuracy)


def checkpointed(reentrant):
    def loss(model, step):
        x, y = batch()
        return F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y)

    return loss


def layer_by_layer(model, step):
    x, y = batch()
    for layer in model:
        x = layer(x)
    return F.cross_entropy(x, y)


class Gan(nn.ModuleDict):
    def __init__(self):
        super().__init__({"maker": mlp(outputs=6), "critic": mlp(nn.BatchNorm1d(16), outputs=1)})

    def loss(self, step):
        real, fake = batch()[0], self["maker"](torch.randn(ROWS, 6))
        return F.softplus(self["critic"](fake) - self["critic"](real).mean()).mean()


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.read = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.lstm = nn.LSTM(8, 8, batch_first=batch_first)

    def forward(self, tokens, state):
        hidden, state = self.lstm(self.embed(tokens), state)
        return self.read(hidden), state


def carried_state(batch_first):
    carried = {}

    def loss(model, step):
        state = carried[model] if step else (torch.zeros(1, ROWS, 8),) * 2
        tokens = torch.randint(20, (ROWS, 6) if batch_first else (6, ROWS))
        logits, state = model(tokens, state)
        carried[model] = tuple(each.detach() for each in state)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flip(0).flatten())

    return loss


def with_norm():
    return mlp(nn.BatchNorm1d(16))


def sparse_table():
    return nn.Sequential(nn.EmbeddingBag(30, 6, sparse=True), mlp())


def looked_up(model, step):
    return F.cross_entropy(model(torch.randint(30, (ROWS, 3))), batch()[1])


def maps():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 3, 1)
    )


def segmented(model, step):
    logits, truth = model(torch.randn(ROWS, 1, 32, 36)), torch.randint(3, (ROWS, 32, 36))
    overlap = (logits.softmax(1) * F.one_hot(truth, 3).permute(0, 3, 1, 2)).sum((0, 2, 3))
    return F.cross_entropy(logits, truth) - (overlap / truth.numel()).mean()


def of_sizes(*sizes):
    return lambda model, step: plain_loss(model, rows=sizes[step])


LOSSES = {
    "plain": Case(mlp, plain_loss),
    "class weights": Case(mlp, with_class_weights_and_a_penalty),
    "contrastive": Case(mlp, contrastive, share=2),
    "dice": Case(mlp, dice),
    "mixup": Case(mlp, mixup),
    "summed": Case(mlp, summed),
    "two denominators": Case(mlp, two_denominators),
    "batch norm": Case(with_norm, with_class_weights_and_a_penalty),
    "large outputs": Case(maps, segmented),
    "time first": Case(lambda: Recurrent(False), carried_state(False)),
    "state on another axis": Case(lambda: Recurrent(True), carried_state(True)),
    "sparse embedding": Case(sparse_table, looked_up),
    "two models": Case(Gan, Gan.loss),
}
LOOPS = {
    "gradient penalty": Case(mlp, gradient_penalty),
    "gradient penalty through batch norm": Case(with_norm, gradient_penalty),
    "gradient by a parameter": Case(mlp, balanced_by_gradient_norms),
    "its second derivative": Case(with_norm, penalty_on_the_parameters_gradient),
    "curvature through `.grad`": Case(mlp, with_curvature),
    "batched gradients": Case(with_norm, with_batched_gradients, steps=2),
    "batched gradients of a large output": Case(
        lambda: mlp(outputs=3000), with_batched_gradients, steps=2
    ),
    "meta-learning": Case(mlp, meta_learning, share=2),
    "hook on a parameter": Case(mlp, clipped_by_a_hook),
    "accumulation": Case(with_norm, accumulated),
    "evaluation": Case(with_norm, evaluated_between_steps),
    "checkpoint": Case(with_norm, checkpointed(reentrant=False)),
    "reentrant checkpoint": Case(with_norm, checkpointed(reentrant=True)),
    "children called directly": Case(mlp, layer_by_layer),
    "torch.func": Case(mlp, with_a_jacobian, share=None, warning="under `torch.func`"),
    "short last batch": Case(with_norm, of_sizes(ROWS, ROWS, ROWS, 2), share=1.3),
    "short first batch": Case(with_norm, of_sizes(2, ROWS, ROWS, ROWS), share=1.3),
    "one row each": Case(with_norm, of_sizes(5, 3, 2, ROWS), share=None),
}


@pytest.mark.parametrize("replicas", [2, 1, 5])  # Three run across hosts, below.
@pytest.mark.parametrize("cases", [LOSSES, LOOPS], ids=["losses", "loops"])
@pytest.mark.extra_for(replicas=2)
@pytest.mark.extra_for(replicas=5)
def test_one_process_s_weights_buffers_and_losses(cases, replicas):
    check_all(replicas, cases)


@pytest.mark.slow
def test_on_gloo():
    check_all(2, LOSSES, transport="gloo")


@pytest.mark.slow
def test_across_hosts():
    check_all(3, LOSSES | LOOPS, env=lambda rank: {"SHOAL_HOST": "aba"[rank]})
