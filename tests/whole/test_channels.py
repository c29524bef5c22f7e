"""Layers that fold the rows into the channels, frozen BatchNorm, CTC and confusion matrices."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.splits import check, on_threads, split
from tests.support.whole import ROWS, Case, check_all, trial

draw = partial(torch.randn, dtype=torch.float64, requires_grad=True)


def shares(rng):
    """Of 2, 3 or 5 replicas, none of them empty."""
    return tuple(rng.randint(1, 3) for _ in range(rng.choice([2, 3, 5])))


def convolved_row_by_row(x, weights, bias=None, convolve=F.conv2d):
    bias = bias if bias is None else bias.flatten()
    y = convolve(x.reshape(1, -1, *x.shape[2:]), weights.flatten(0, 1), bias, groups=len(x))
    return y.reshape(len(x), -1, *y.shape[2:])


@pytest.mark.parametrize("seed", range(4))
def test_instance_norm_gathers_nothing(seed):
    rng = random.Random(seed)
    sizes = shares(rng)
    x = draw(sum(sizes), 3, *[4] * rng.randint(1, 3))
    assert not check(F.instance_norm, [x], [(0, sizes)], order=1)
    inputs, divisions = [x, draw(3), draw(3)], [(0, sizes), None, None]
    check(lambda x, *affine: F.instance_norm(x, None, None, *affine), inputs, divisions)


def test_instance_norm_moves_running_statistics_as_one_process_does():
    inputs = [draw(5, 3, 4), torch.zeros(3).double(), torch.ones(3).double()]
    check(F.instance_norm, inputs, [(0, (3, 2)), None, None], order=1)


@pytest.mark.parametrize("sizes", [(3, 2), (1, 0, 4)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_frozen_batch_norm_gathers_nothing(sizes, layout):
    mean, variance = torch.randn(3).double(), torch.rand(3).double() + 1

    def frozen(x, weight, bias):
        return F.batch_norm(x.contiguous(memory_format=layout), mean, variance, weight, bias)

    inputs, divisions = [draw(5, 3, 2, 2), draw(3), draw(3)], [(0, sizes), None, None]
    assert not check(frozen, inputs, divisions, order=1)
    check(frozen, inputs, divisions)


@pytest.mark.parametrize("seed", range(4))
def test_a_convolution_with_weights_for_each_row_gathers_nothing(seed):
    sizes = shares(random.Random(seed))
    rows, is_transposed = sum(sizes), seed % 2
    convolve = F.conv_transpose2d if is_transposed else F.conv2d
    weights = draw(rows, 2, 3, 2, 2) if is_transposed else draw(rows, 3, 2, 2, 2)
    inputs, fn = [draw(rows, 2, 4, 4), weights, draw(rows, 3)], convolved_row_by_row
    assert not check(partial(fn, convolve=convolve), inputs, [(0, sizes)] * 3, order=1)
    check(partial(fn, convolve=convolve), inputs, [(0, sizes), None, None])


def test_a_group_that_spans_replicas_is_gathered():
    inputs = [draw(2, 6, 4), draw(4, 3, 2)]
    assert check(partial(F.conv1d, groups=2), inputs, [(1, (2, 4)), None])


@pytest.mark.parametrize("seed", range(8))
def test_ctc_gathers_no_scores(seed):
    rng = random.Random(seed)
    sizes = shares(rng)
    frames = [rng.randint(2, 9) for _ in range(sum(sizes))]  # Some are too few for their labels.
    labels = [rng.randint(0, 4) for _ in frames]
    targets = torch.randint(1, 5, (len(labels), 5) if seed % 2 else (sum(labels),))
    lengths = map(torch.tensor, (frames, labels)) if seed & 2 else (frames, labels)
    settings = dict(zip(("input_lengths", "target_lengths"), lengths, strict=True))
    settings |= {"reduction": rng.choice(["none", "sum", "mean"]), "zero_infinity": True}

    def loss(scores):
        return F.ctc_loss(scores.log_softmax(2).transpose(0, 1), targets, **settings)

    assert not check(loss, [draw(len(frames), 9, 5)], [(0, sizes)], order=1)


def test_one_replicas_bad_length_fails_ctc_on_all():
    def replica(communicator):
        scores = split(torch.zeros(3, 2, 4), communicator, (1, 1), axis=1)
        with pytest.raises(RuntimeError, match="input_lengths"):
            F.ctc_loss(scores, torch.ones(2, 1).long(), [3, 4], [1, 1])

    on_threads(2, replica)


@pytest.mark.parametrize("sizes", [(4, 3), (2, 0, 5)])
@pytest.mark.parametrize("bins", [0, 12])
def test_a_histogram_gathers_nothing(sizes, bins):
    values = torch.tensor([1, 0, 1, 2, 8, 2, 2])
    assert not check(partial(torch.bincount, minlength=bins), [values], [(0, sizes)], order=0)


def normalised(**options):
    layers = nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4, **options), nn.Dropout(), nn.Conv2d(4, 2, 3)
    return nn.Sequential(*layers)


def test_instance_norm_is_row_wise_unless_it_keeps_statistics():
    images = torch.randn(ROWS, 2, 6, 6)
    assert trial(normalised(affine=True), images) == ""
    assert trial(normalised(track_running_stats=True), images)


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.style, self.weight = nn.Linear(2, 2), nn.Parameter(torch.randn(3, 2, 3, 3))

    def forward(self, x):
        style = self.style(x.mean((2, 3)))[:, None, :, None, None]
        return convolved_row_by_row(x, self.weight * style)


def test_such_models_train_as_in_one_process_with_their_work_divided():
    def loss(model, step):
        return (model(torch.randn(ROWS, 2, 6, 6)) - torch.rand(())).square().mean()

    builds = {"instance norm": partial(normalised, affine=True), "modulated": Modulated}
    check_all(2, {name: Case(build, loss, steps=2) for name, build in builds.items()})
