"""What is trained: models, rows and losses. Each function here builds one `Task`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

from benchmarks import models

TASKS: dict[str, Callable[[], "Task"]] = {}


@dataclass
class Task:
    """Each model has a loss, which is given all the models and, by name, a batch's tensors."""

    losses: dict[nn.Module, Callable[..., Tensor]]
    rows: int  # In the whole batch.
    make_row: Callable[[], Any]
    collate: Callable[[list[Any]], dict[str, Tensor]] = default_collate
    prompt: Callable[[list[Any]], dict[str, Tensor]] | None = None  # From rows, for `generate`.

    @property
    def parameters(self):
        return sum(each.numel() for model in self.losses for each in model.parameters())

    @property
    def is_large(self):
        return self.parameters > 20e6

    @property
    def warm_steps(self):
        """Shoal tries each module at first, and again after 16 calls. Then it seldom does.

        A large model is timed between the two, since its steps take a second each.
        """
        return 1 if self.is_large else 18


def task(build):
    TASKS[build.__name__] = build
    return build


def label(classes, *shape):
    return torch.randint(1, classes, shape)


def picture(side):
    return torch.rand(3, side, side)


@task
def lstm():
    def loss(model, words):
        return F.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())

    return Task({models.WordModel(5000, 200): loss}, 32, lambda: {"words": label(5000, 36)})


@task
def forecast():
    def loss(model, series):
        return F.l1_loss(model(series[:, :-12]), series[:, -12:])

    return Task({models.Forecaster(8, 96, 12): loss}, 128, lambda: {"series": torch.randn(60, 8)})


@task
def unet(norm=nn.BatchNorm2d):
    def loss(model, image, mask):
        scores = model(image)
        chances, truth = scores.softmax(1), F.one_hot(mask, 8).permute(0, 3, 1, 2).float()
        dice = 2 * (chances * truth).sum((0, 2, 3)) / ((chances + truth).sum((0, 2, 3)) + 1)
        return F.cross_entropy(scores, mask) + 1 - dice.mean()

    model = models.UNet((16, 32, 64), classes=8, norm=norm)
    return Task({model: loss}, 8, lambda: {"image": picture(96), "mask": label(8, 96, 96)})


@task
def unet_instance():
    return unet(partial(nn.InstanceNorm2d, affine=True))


@task
def gan():
    def judged(scores, truth):
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, truth))

    def telling_apart(judge, maker, image):
        with torch.no_grad():
            fakes = maker(torch.randn(len(image), 64, 1, 1))
        return judged(judge(image), 1) + judged(judge(fakes), 0)

    def fooling(judge, maker, image):
        return judged(judge(maker(torch.randn(len(image), 64, 1, 1))), 1)

    judge, maker = models.discriminator((32, 64, 128)), models.generator(64, (128, 64, 32))
    return Task({judge: telling_apart, maker: fooling}, 64, lambda: {"image": picture(32)})


def _matching(left, right):
    """Each row's match is the one beside it, and the rest of the batch are its negatives."""
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


@task
def towers():
    def loss(model, user, item):
        return _matching(*model(user, item))

    model = models.TwoTowers(50_000, 20_000, 64)
    return Task({model: loss}, 1024, lambda: {"user": label(50_000), "item": label(20_000)})


@task
def contrastive():
    def loss(model, view, other):
        return _matching(*F.normalize(model(torch.cat([view, other]))).chunk(2))

    model = models.image_encoder((32, 64, 128, 256))
    return Task({model: loss}, 128, lambda: {"view": picture(32), "other": picture(32)})


@task
def diffusion():
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0).view(-1, 1, 1, 1)

    def loss(model, image):
        steps, noise = torch.randint(1000, (len(image),)), torch.randn_like(image)
        noisy = kept[steps].sqrt() * image + (1 - kept[steps]).sqrt() * noise
        return F.mse_loss(model(noisy, steps), noise)

    return Task({models.Denoiser(32): loss}, 16, lambda: {"image": picture(32)})


@task
def vae():
    def loss(model, pixels):
        scores, mean, log_variance = model(pixels)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        error = F.binary_cross_entropy_with_logits(scores, pixels, reduction="sum")
        return (error + divergence) / len(pixels)

    return Task({models.Autoencoder(784, 400, 20): loss}, 128, lambda: {"pixels": torch.rand(784)})


@task
def graph():
    def molecule():
        atoms = int(torch.randint(10, 40, ()))
        return {"x": torch.randn(atoms, 16), "edges": torch.randint(atoms, (2, 2 * atoms))}

    def collate(rows):
        sizes = torch.tensor([len(row["x"]) for row in rows])
        starts, x = sizes.cumsum(0) - sizes, torch.cat([row["x"] for row in rows])
        edges = torch.cat([row["edges"] + at for row, at in zip(rows, starts, strict=True)], 1)
        return {"x": x, "edges": edges, "batch": torch.repeat_interleave(sizes), "y": sizes / 40}

    def loss(model, x, edges, batch, y):
        return F.mse_loss(model(x, edges, batch).squeeze(1), y)

    return Task({models.GraphNetwork(16, 128, 4): loss}, 128, molecule, collate)


@task
def ctc():
    def loss(model, spectrum, letters):
        chances = model(spectrum)
        lengths = (torch.full((len(letters),), n) for n in (len(chances), letters.shape[1]))
        return F.ctc_loss(chances, letters, *lengths)

    def utterance():
        return {"spectrum": torch.randn(80, 200), "letters": label(32, 25)}

    return Task({models.Listener(80, 128, 32): loss}, 16, utterance)
