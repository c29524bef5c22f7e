"""What is trained: models, rows and losses. Each function here builds one `Task`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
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


def task(build):
    TASKS[build.__name__] = build
    return build


def _label(classes, *shape):
    return torch.randint(1, classes, shape)


def _image(side):
    return torch.rand(3, side, side)


@task
def lstm():
    def loss(model, words):
        return F.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())

    return Task({models.WordModel(5000, 200): loss}, 32, lambda: {"words": _label(5000, 36)})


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
    return Task({model: loss}, 8, lambda: {"image": _image(96), "mask": _label(8, 96, 96)})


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
    return Task({judge: telling_apart, maker: fooling}, 64, lambda: {"image": _image(32)})


def _matching(left, right):
    """Each row's match is the one beside it, and the rest of the batch are its negatives."""
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


@task
def towers():
    def loss(model, user, item):
        return _matching(*model(user, item))

    model = models.TwoTowers(50_000, 20_000, 64)
    return Task({model: loss}, 1024, lambda: {"user": _label(50_000), "item": _label(20_000)})


@task
def contrastive():
    def loss(model, view, other):
        return _matching(*F.normalize(model(torch.cat([view, other]))).chunk(2))

    model = models.image_encoder((32, 64, 128, 256))
    return Task({model: loss}, 128, lambda: {"view": _image(32), "other": _image(32)})


@task
def diffusion():
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0).view(-1, 1, 1, 1)

    def loss(model, image):
        steps, noise = torch.randint(1000, (len(image),)), torch.randn_like(image)
        noisy = kept[steps].sqrt() * image + (1 - kept[steps]).sqrt() * noise
        return F.mse_loss(model(noisy, steps), noise)

    return Task({models.Denoiser(32): loss}, 16, lambda: {"image": _image(32)})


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
        return {"spectrum": torch.randn(80, 200), "letters": _label(32, 25)}

    return Task({models.Listener(80, 128, 32): loss}, 16, utterance)


# ---- From Transformers, whose models compute their own losses ----

_SIZES = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}


def _with_own_loss(kind, **sizes):
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, kind)
    return {model(model.config_class(**sizes)): lambda model, **batch: model(**batch).loss}


def _sentence():
    return _label(8000, int(min(10 + torch.empty(()).log_normal_(3.4, 0.5), 128)))


def _padded(sentences):
    tokens = pad_sequence(sentences, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


@task
def vit():
    sizes = _SIZES | {"intermediate_size": 768, "image_size": 64, "patch_size": 8, "num_labels": 10}
    losses = _with_own_loss("ViTForImageClassification", **sizes)
    return Task(losses, 16, lambda: {"pixel_values": _image(64), "labels": _label(10)})


@task
def bert():
    def collate(rows):
        return _padded(rows) | {"labels": torch.stack([row[0] % 2 for row in rows])}

    sizes = _SIZES | {"intermediate_size": 768, "vocab_size": 8000}
    return Task(_with_own_loss("BertForSequenceClassification", **sizes), 16, _sentence, collate)


@task
def gpt2():
    def collate(rows):
        batch = _padded(rows)
        return batch | {"labels": batch["input_ids"].where(batch["input_ids"] > 0, -100)}

    sizes = _SIZES | {"vocab_size": 8000, "bos_token_id": 0, "eos_token_id": 0}
    return Task(_with_own_loss("GPT2LMHeadModel", **sizes), 8, _sentence, collate)


@task
def whisper():
    def utterance():
        return {"input_features": torch.randn(80, 300), "labels": _label(4000, 24)}

    parts = {"layers": 2, "attention_heads": 4, "ffn_dim": 768}
    sizes = {f"{side}_{part}": n for side in ("encoder", "decoder") for part, n in parts.items()}
    sizes |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes |= {"d_model": 192, "vocab_size": 4000, "max_source_positions": 150}
    return Task(_with_own_loss("WhisperForConditionalGeneration", **sizes), 8, utterance)
