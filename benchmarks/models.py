"""Architectures, written as their users write them."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


class WordModel(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(words, width), nn.Dropout(0.2)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        states, _ = self.lstm(self.dropout(self.embedding(tokens)))
        return self.head(self.dropout(states))


class Forecaster(nn.Module):
    """It reads a series, and then feeds on its own predictions."""

    def __init__(self, features, width, horizon):
        super().__init__()
        self.encoder = nn.GRU(features, width, batch_first=True)
        self.cell, self.head = nn.GRUCell(features, width), nn.Linear(width, features)
        self.horizon = horizon

    def forward(self, series):
        state, predictions = self.encoder(series)[1][0], [series[:, -1]]
        for _ in range(self.horizon):
            state = self.cell(predictions[-1], state)
            predictions.append(self.head(state))
        return torch.stack(predictions[1:], 1)


def convolution(inputs, outputs, stride=1, norm=nn.BatchNorm2d):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(layer, norm(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    """Ronneberger et al., 2015, with a `norm` after each convolution."""

    def __init__(self, widths, classes, norm):
        super().__init__()

        def double(inputs, outputs):
            return nn.Sequential(*(convolution(n, outputs, norm=norm) for n in (inputs, outputs)))

        rising = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(double(*pair) for pair in pairwise((3, *widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in rising)
        self.up = nn.ModuleList(double(2 * width, width) for _, width in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for enlarge, block, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


def generator(noise, widths):
    """Radford et al., 2016, for images of 32 pixels a side."""
    layers = [nn.ConvTranspose2d(noise, widths[0], 4, bias=False)]
    for inputs, outputs in pairwise((*widths, 3)):
        enlarge = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        layers += nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), enlarge
    return nn.Sequential(*layers, nn.Tanh())


def discriminator(widths):
    layers = [nn.Conv2d(3, widths[0], 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True)]
    for inputs, outputs in pairwise(widths):
        shrink = nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False)
        layers += shrink, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, inplace=True)
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Flatten(0))


class TwoTowers(nn.Module):
    def __init__(self, users, items, width):
        super().__init__()
        self.user, self.item = (
            nn.Sequential(
                nn.Embedding(n, width), nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, width)
            )
            for n in (users, items)
        )

    def forward(self, users, items):
        return F.normalize(self.user(users)), F.normalize(self.item(items))


class TimedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.time = nn.Linear(width, width)
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(8, width), nn.SiLU(), nn.Dropout(p), nn.Conv2d(width, width, 3, 1, 1)
            )
            for p in (0, 0.1)
        )

    def forward(self, x, time):
        return x + self.second(self.first(x) + self.time(time)[..., None, None])


class Denoiser(nn.Module):
    """After Ho et al., 2020, with two resolutions and attention at the lower."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("rates", (-math.log(1e4) * torch.linspace(0, 1, width // 2)).exp())
        self.stem, self.head = nn.Conv2d(3, width, 3, 1, 1), nn.Conv2d(width, 3, 3, 1, 1)
        self.down, self.middle, self.up = (TimedBlock(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)

    def forward(self, x, steps):
        angles = steps[:, None] * self.rates
        time = torch.cat([angles.sin(), angles.cos()], 1)
        skip = self.down(self.stem(x), time)
        x = self.middle(F.avg_pool2d(skip, 2), time)
        pixels = x.flatten(2).transpose(1, 2)
        x = x + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.reshape(x.shape)
        return self.head(self.up(F.interpolate(x, scale_factor=2) + skip, time))


class GraphNetwork(nn.Module):
    """Xu et al., 2019. A batch is one graph of many parts, as PyTorch Geometric has it."""

    def __init__(self, features, width, depth):
        super().__init__()
        self.stem, self.head = nn.Linear(features, width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            for _ in range(depth)
        )

    def forward(self, x, edge_index, batch):
        x, (sources, targets) = self.stem(x), edge_index
        for layer in self.layers:
            x = layer(x.index_add(0, targets, x.index_select(0, sources))).relu()
        return self.head(x.new_zeros(int(batch.max()) + 1, x.shape[1]).index_add(0, batch, x))


class Listener(nn.Module):
    """After Amodei et al., 2016. It gives what `ctc_loss` takes, with time first."""

    def __init__(self, bands, width, letters):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(bands, width, 5, 2, 2), nn.BatchNorm1d(width), nn.GELU()
        )
        self.lstm = nn.LSTM(width, width, 2, bidirectional=True)
        self.head = nn.Linear(2 * width, letters)

    def forward(self, spectra):
        return self.head(self.lstm(self.stem(spectra).permute(2, 0, 1))[0]).log_softmax(2)


def image_encoder(widths):
    layers = [convolution(*pair, stride=2) for pair in pairwise((3, *widths))]
    head = nn.Linear(widths[-1], 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 128)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


class Autoencoder(nn.Module):
    """Kingma and Welling, 2014."""

    def __init__(self, pixels, width, code):
        super().__init__()
        self.encoder, self.decoder = (
            nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))
            for inputs, outputs in ((pixels, 2 * code), (code, pixels))
        )

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance
