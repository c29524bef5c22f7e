"""Modules that look row-wise and are not, or that are and do not look it."""

import contextlib
import enum
import functools
import gc
import itertools
import math
import random
import sys
import warnings
import weakref
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from tests.support.harness import run
from tests.support.whole import (
    ROWS,
    Case,
    batch,
    check,
    check_all,
    mlp,
    plain_loss,
    reasons_to_open,
    verdict,
)


class Around(nn.Module):
    """An MLP whose output goes through `fn(self, output)`."""

    def __init__(self, fn, **attributes):
        super().__init__()
        self.body, self.fn = mlp(), fn
        for name, value in attributes.items():
            is_buffer = type(value) is torch.Tensor and not value.requires_grad
            self.register_buffer(name, value) if is_buffer else setattr(self, name, value)

    def forward(self, x):
        return self.fn(self, self.body(x))


def around(fn, loss=plain_loss, share=1.05, **makers):
    return Case(lambda: Around(fn, **{k: make() for k, make in makers.items()}), loss, share)


def up_to_capacity(self, out):
    chosen = F.one_hot(out.argmax(1), 4)
    return out * ((chosen.cumsum(0) * chosen).sum(1, keepdim=True) <= 3)


def kept_in_an_attribute(self, out):
    self.spread = out.std(0).sum()
    return out


def kept_in_a_queue(self, out):
    self.queue.append(out.detach())
    return out + 0.1 * torch.cat([*self.queue]).mean(0)


def counted(self, out):
    self.calls += 1
    return out * (1 + 1 / self.calls)


def averaged_in_place(self, out):
    self.centre.data.lerp_(out.detach().mean(0), 0.3)
    return out - self.centre


def averaged_by_setting_data(self, out):
    self.centre.data = 0.7 * self.centre + 0.3 * out.detach().mean(0)
    return out - self.centre


def hooked_inside(self, out):
    out.register_hook(lambda grad: grad / grad.norm())
    return out


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -0.5 * grad)


class Clamped(Reversed):
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.02, 0.02))


class Centred(Reversed):
    backward = staticmethod(lambda ctx, grad: grad - grad.mean(0))


class Injected(torch.autograd.Function):
    """Passes its first argument on, and makes its second a part of the loss."""

    forward = staticmethod(lambda ctx, x, loss: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))


class Remembering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, memory):
        ctx.memory = memory
        return x + memory

    @staticmethod
    def backward(ctx, grad):
        ctx.memory += grad.square().sum(0)
        return grad, None


class Unwinding(torch.autograd.Function):
    """A reversible block: it rebuilds its input, and calls `backward` from its own."""

    @staticmethod
    def forward(ctx, x, layer):
        a, b = x.chunk(2, 1)
        ctx.layer, ctx.b = layer, b
        return torch.cat([a + layer(b), b], 1)

    @staticmethod
    def backward(ctx, grad):
        da, db = grad.chunk(2, 1)
        with torch.enable_grad():
            ctx.layer(b := ctx.b.detach().requires_grad_()).backward(da)
        return torch.cat([da, db + b.grad], 1), None


def checkpointed(fn):
    return lambda _, out: checkpoint(fn, out, use_reentrant=True)


def switched_on_later(model, step):
    model.is_centring = step >= 2
    return plain_loss(model)


def switch(get, put, **makers):
    def loss(model, step):
        put(model, step >= 2)
        return plain_loss(model)

    return around(lambda self, out: out - out.mean(0) if get(self) else out, loss, **makers)


class Switched(Around):
    def forward(self, x, is_on):
        return self.body(x - x.mean(0) if is_on else x)


def with_an_outside_tensor(model, step):
    model.offset = model.body(torch.randn(ROWS, 6)).mean(0)
    return plain_loss(model)


def zero():
    return nn.Parameter(torch.zeros(()))


COUPLED = {
    "mean": around(lambda _, out: out - out.mean(0)),
    "softmax": around(lambda _, out: out.softmax(0)),
    "neighbours": around(lambda _, out: out + out.roll(1, 0)),
    "similarities": around(lambda _, out: (out @ out.T).tanh() @ out, share=None),
    "behind a closed gate": around(lambda self, out: out + self.gate * out.mean(0), gate=zero),
    "attention behind a closed gate": around(
        lambda self, out: (
            out + self.gate * F.scaled_dot_product_attention(*[out[None, None]] * 3)[0, 0]
        ),
        gate=zero,
        share=None,
    )._replace(warning="works along its rows"),
    "in the gradient only": around(lambda _, out: out + out.mean(0) - out.mean(0).detach()),
    "capacity": around(up_to_capacity),
    "position": around(lambda _, out: out * (torch.arange(len(out)) < 6)[:, None]),
    "slice": around(lambda _, out: torch.cat([out[:6], out[6:] * 0])),
    "slice written to": around(lambda _, out: (out[:8].mul_(2), out)[1]),
    "number of rows": around(lambda _, out: out / len(out)),
    "a maximum read in Python": around(lambda _, out: out / out.abs().max().item()),
    "a branch on any row": around(lambda _, out: out / 2 if (out > 0.75).any() else out),
    "through NumPy": around(lambda _, out: out * float(out.detach().numpy().std())),
    "a loop over rows": around(
        lambda _, out: torch.stack([r * (i < 6) for i, r in enumerate(out)])
    ),
    "switched on later": around(
        lambda self, out: out - out.mean(0) if self.is_centring else out, switched_on_later
    ),
    "switch in a configuration": switch(
        lambda self: self.config.is_on,
        lambda model, is_on: setattr(model.config, "is_on", is_on),
        config=SimpleNamespace,
    ),
    "switch in a global": switch(
        lambda _: SETTINGS["centres"], lambda _, is_on: SETTINGS.update(centres=is_on)
    ),
    "switch in a buffer": switch(
        lambda self: self.is_on,
        lambda model, is_on: model.is_on.fill_(is_on),
        is_on=lambda: torch.tensor(False),
    ),
    "switch in a tensor argument": Case(
        lambda: Switched(None),
        lambda model, step: model(batch()[0], torch.tensor(step) > 1).square().mean(),
    ),
    "hook inside": around(hooked_inside),
    "a backward that is not linear": around(lambda _, out: Clamped.apply(out)),
    "a backward that mixes rows": around(lambda _, out: Centred.apply(out)),
    "a clamp in a checkpoint": around(checkpointed(Clamped.apply)),
    "an injected loss": around(
        checkpointed(lambda out: Injected.apply(out, out.mean(0).square().sum()))
    ),
    "a backward that remembers": around(
        lambda self, out: Remembering.apply(out, self.memory), memory=lambda: torch.zeros(4)
    ),
    "a reversible block": around(
        lambda self, out: Unwinding.apply(out, self.layer), share=1.1, layer=lambda: nn.Linear(2, 2)
    ),
    "outside tensor": around(
        lambda self, out: out + vars(self).get("offset", 0), with_an_outside_tensor
    ),
    "one draw for all rows": around(lambda _, out: out * 2 if torch.rand(()) < 0.5 else out),
    "Python's generator": around(lambda _, out: out * random.random()),
    "a generator of its own": around(
        lambda self, out: out + torch.randn(out.shape, generator=self.own), own=torch.Generator
    ),
    "the first row": around(lambda _, out: out + out[(out[:, 0] > 9).long()]),
    "shuffled rows": around(lambda _, out: out + out[torch.randperm(len(out))]),
}


def in_a_stack(*makers, **options):
    return Case(lambda: mlp(*[make() for make in makers]), plain_loss, **options)


def instance_norm():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (2, 8)), norm, nn.Flatten())


def renormalised_rows(model, step):
    return F.cross_entropy(model(torch.randint(30, (ROWS,))), batch()[1])


PENALTIES, SETTINGS, CALLS = [], {"centres": False}, 0


def kept_in_a_global(self, out):
    PENALTIES.append(out.square().mean(1))
    return out


def with_the_penalties(model, step):
    PENALTIES.clear()
    return plain_loss(model) + torch.cat(PENALTIES).std()


def counted_in_a_global(self, out):
    global CALLS
    CALLS += 1
    return out * (1 + 1 / CALLS)


def counting_from_zero(model, step):
    global CALLS
    CALLS *= step > 0
    Counting.calls *= step > 0
    return plain_loss(model)


def in_a_closure():
    latest = {}
    case = around(lambda _, out: latest.update(out=out) or out.tanh())
    return case._replace(loss=lambda model, _: plain_loss(model) + latest["out"].std())


class Counting(Around):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return self.body(x) * Counting.calls


class ChangingItsInput(Around):
    def forward(self, x):
        return self.body(x.mul_(0.5))


def input_as_target(model, step):
    x = torch.randn(ROWS, 12)[:, :: 1 + step % 2][:, :6]
    return F.mse_loss(model(x), x[:, :4])


def quantised():
    model = mlp()
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.prepare_qat(model).float()


def in_float32(model, step):
    x, y = batch()
    return F.cross_entropy(model(x.float()), y)


def swallowing(self, out):
    with contextlib.suppress(BaseException):
        self.centre.add_(out.detach().sum(0))
    return out


@functools.cache
def total_of(width):
    return torch.zeros(width)


def from_zero(model, step):
    total_of(4).mul_(step > 0)
    return plain_loss(model) * (1 + total_of(4).square().mean() / 1000)


class Collecting(nn.Linear):
    def forward(self, x, penalties):
        penalties.append(self.weight.square().sum())
        return super().forward(x)


def with_a_list(model, step):
    return model(batch()[0], penalties := []).square().mean() + sum(penalties)


STATEFUL = {
    "despite a bare except": around(swallowing, centre=lambda: torch.zeros(4)),
    "memoised": around(lambda _, out: (total_of(4).add_(out.detach().sum(0)), out)[1], from_zero),
    "a list that it is given": Case(lambda: Collecting(6, 4), with_a_list),
    "global list": around(kept_in_a_global, with_the_penalties),
    "global counter": around(counted_in_a_global, counting_from_zero),
    "closure": in_a_closure(),
    "class variable": Case(lambda: Counting(None), counting_from_zero),
    "iterator": around(lambda self, out: out * next(self.numbers), numbers=itertools.count),
    "its input": Case(lambda: ChangingItsInput(None), input_as_target),
    "quantisation": Case(quantised, in_float32, share=None, tolerance=1e-4),
    "frequencies": Case(
        lambda: nn.Sequential(nn.Embedding(30, 6, scale_grad_by_freq=True), mlp()),
        renormalised_rows,
    ),
    "attribute": around(kept_in_an_attribute, lambda model, _: plain_loss(model) + model.spread),
    "queue": around(kept_in_a_queue, queue=lambda: deque(maxlen=2)),
    "counter": around(counted, calls=int)._replace(steps=24),
    "buffer": around(averaged_in_place, centre=lambda: torch.zeros(4)),
    "data": around(averaged_by_setting_data, centre=lambda: torch.zeros(4)),
    "instance norm": in_a_stack(instance_norm),
    "spectral norm": in_a_stack(lambda: parametrizations.spectral_norm(nn.Linear(16, 16)), share=2),
    "old spectral norm": in_a_stack(lambda: nn.utils.spectral_norm(nn.Linear(16, 16)), share=2),
    "max norm": Case(
        lambda: nn.Sequential(nn.Embedding(30, 6, max_norm=1.0), mlp()), renormalised_rows
    ),
}


@dataclass
class Result:
    logits: torch.Tensor


class Box:
    def __init__(self, logits):
        self.held = [Result(logits)]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 3), nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        weight, chosen = self.gate(x).softmax(1).max(1)
        out = x.new_zeros(len(x), 4)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weight[rows, None])
        return out


class Scaled(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale


class InPieces(nn.Sequential):
    reentrant = False

    def forward(self, x):
        x = self[0](x)
        for layer in [*self][1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


class InReentrantPieces(InPieces):
    reentrant = True


def with_scale(make):
    return lambda model, _: F.cross_entropy(model(batch()[0], make(model)), batch()[1])


def unboxed(model, step):
    x, y = batch()
    return F.cross_entropy(model(x).held[0].logits, y)


def on_picked_rows(model, step):
    return model(batch()[0]).square().mean()


ROW_WISE = {
    "an object": around(lambda _, out: Box(out), unboxed),
    "indexed by position": around(
        lambda _, out: out + out[torch.arange(len(out)), out.argmax(1)][:, None]
    ),
    "a linear backward": around(lambda _, out: Reversed.apply(out)),
    "flattened": around(lambda _, out: out.reshape(-1), on_picked_rows),
    "some rows": around(lambda _, out: out[out[:, 0] > out[:, 1] - 0.4], on_picked_rows),
    "squeezed": around(lambda _, out: out[:, :1].squeeze(), on_picked_rows),
    "experts": Case(Experts, plain_loss, share=1.6),
    "an axis as long as the batch": Case(
        lambda: Scaled(6, ROWS), with_scale(lambda _: torch.rand(ROWS))
    ),
    "an argument with a gradient": Case(
        lambda: Scaled(6, 4), with_scale(lambda model: model.bias.exp())
    ),
    "a number that keeps changing": Case(
        lambda: Scaled(6, 4), with_scale(lambda _: random.random()), share=None, steps=3
    ),
    "checkpoints inside": Case(lambda: InPieces(*mlp(nn.BatchNorm1d(16))), plain_loss),
    "reentrant ones": Case(lambda: InReentrantPieces(*mlp(nn.BatchNorm1d(16))), plain_loss),
}


def spied_on(model, step):
    seen = []
    with model[1].register_forward_hook(lambda module, args, output: seen.append(output)):
        loss = plain_loss(model)
    (hidden,) = seen
    return loss + hidden.var(0).sum()


def grown(model, step):
    if step == 2:
        model.insert(1, nn.BatchNorm1d(16))
        model[-1] = nn.Linear(16, 5).requires_grad_(False)
    return plain_loss(model)


def converted(model, step):
    model.to(torch.float32 if step == 1 else torch.float64)
    for parameter in model.parameters():
        parameter.data = (parameter.data * 64).round() / 64
    x, y = batch()
    return F.cross_entropy(model.double()(x), y)


def written_to(model, step):
    x, y = batch()
    logits = model(x).clone()
    logits[0], logits[:, 1] = 0, logits[:, 2]
    return F.cross_entropy(logits, y)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.read = nn.GRU(6, 16), nn.Linear(16, 4)

    def forward(self, packed):
        return self.read(self.gru(packed)[1][0])


def of_sequences(model, step):
    sequences = [torch.randn(1 + row % 4, 6) for row in range(ROWS)]
    return F.cross_entropy(model(rnn.pack_sequence(sequences, enforce_sorted=False)), batch()[1])


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.look, self.read = nn.Conv2d(6, 8, 2), nn.Linear(8, 4)

    def forward(self, pictures):
        return self.read(torch.stack([self.look(each).mean((1, 2)) for each in pictures]))


def of_pictures(model, step):
    pictures = [torch.randn(6, 4 + row % 3, 5) for row in range(ROWS)]
    return F.cross_entropy(model(pictures), batch()[1])


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = mlp(outputs=6), mlp()

    def forward(self, x, edges):
        x = self.before(x)
        return self.after(x.index_add(0, edges[1], x[edges[0]]))


def of_a_graph(model, step):
    x, y = batch()
    return F.cross_entropy(model(x, torch.randint(ROWS, (2, ROWS + step))), y)


def with_saliency(model, step):
    scores, features = model(batch()[0])
    (slope,) = torch.autograd.grad(scores.sum(), features, create_graph=True)
    return (slope * features).square().mean()


CHANGING = {
    "a result computed from another": around(lambda _, out: (out.sin(), out), with_saliency),
    "the same, and a counter": around(
        lambda self, out: (counted(self, out), out), with_saliency, calls=int
    ),
    "a hook added later": Case(mlp, spied_on),
    "layers added later": Case(mlp, grown),
    "conversions": Case(mlp, converted),
    "outputs written to": Case(mlp, written_to),
    "packed sequences": Case(Packed, of_sequences, share=1.3),
    "lists of pictures": Case(Pictures, of_pictures, share=1.3),
    "graphs": Case(Graph, of_a_graph),
}
KINDS = {"coupled": COUPLED, "stateful": STATEFUL, "row-wise": ROW_WISE, "changing": CHANGING}


# What a trial says of each at its last step.
REASONS = {
    "combines its rows": [
        *("mean", "behind a closed gate", "in the gradient only", "a maximum read in Python"),
        *("a branch on any row", "switched on later", "switch in a configuration"),
        "switch in a global",
    ],
    "works along its rows": ["softmax", "neighbours", "attention behind a closed gate", "capacity"],
    "pairs its rows": ["similarities"],
    "goes by where a row stands": ["position"],
    "slices its rows": ["slice", "slice written to"],
    "computes with the number of rows": ["number of rows"],
    "reads its rows' values": ["through NumPy"],
    "runs other operations on more rows": ["a loop over rows"],
    "as a switch might": ["switch in a buffer", "switch in a tensor argument"],
    "a gradient in its forward": ["hook inside"],
    "has a backward of its own": [
        *("a backward that is not linear", "a backward that mixes rows", "a clamp in a checkpoint"),
        *("an injected loss", "a backward that remembers", "a reversible block"),
    ],
    "neither an argument nor a parameter": ["outside tensor"],
    "once for the whole batch": ["one draw for all rows"],
    "which a trial cannot copy": ["Python's generator", "a generator of its own", "iterator"],
    "other results beside other rows": ["the first row"],
    "shuffles its rows": ["shuffled rows"],
    "writes what it learns": ["despite a bare except", "memoised", "buffer", "max norm"],
    "changes a list": ["a list that it is given"],
    "keeps state in": [
        *("global list", "global counter", "closure", "class variable", "attribute", "queue"),
        "counter",
    ],
    "changes its input": ["its input"],
    "has a hook": ["quantisation"],
    "by counts over the batch": ["frequencies"],
    "sets `.data`": ["data"],
    "keeps something of its rows": ["instance norm"],
}


@pytest.mark.parametrize("reason", REASONS)
def test_a_trial_finds_the_reason_to_open_a_module_and_leaves_no_trace(reason):
    for name in REASONS[reason]:
        assert reason in reasons_to_open((COUPLED | STATEFUL)[name])[-1], name


def test_a_trial_finds_no_reason_to_open_a_row_wise_module():
    names = [
        *("an object", "indexed by position", "flattened", "squeezed", "checkpoints inside"),
        *("an axis as long as the batch", "an argument with a gradient", "spectral norm"),
    ]
    if torch.__version__ < "2.13":  # An older checkpoint has an autograd function, so it is opened.
        names.remove("checkpoints inside")
    for name in names:
        assert not any(reasons_to_open((ROW_WISE | STATEFUL)[name])), name


@pytest.mark.slow
def test_a_job_acts_on_the_verdicts():
    """One case for each reason, and all in which more than the verdict matters."""
    others = {name for _, *names in REASONS.values() for name in names if "switch" not in name}
    cases = COUPLED | STATEFUL | ROW_WISE | CHANGING
    check_all(2, {name: case for name, case in cases.items() if name not in others})


@pytest.mark.extra
@pytest.mark.parametrize("replicas", [2, 1, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_one_process_s_and_the_layers_are_divided(kind, replicas):
    check_all(replicas, KINDS[kind])


def centred_if(condition):
    return around(lambda _, out: out - out.mean(0) if condition(out) else out)


def on_lengths(model, step):
    return model(torch.randn(ROWS, 3 + 2 * step, 6)).square().mean()


BY_LENGTH = {
    "over the share": centred_if(lambda out: len(out) > 8),
    "only the share": centred_if(lambda out: 4 < out.shape[0] < 8),
    "a fraction": centred_if(lambda out: int(0.1 * out.size(0))),
    "elements": centred_if(lambda out: out.numel() >= 40),
    "odd": centred_if(lambda out: len(out) % 2 and len(out) > 1),
    "in a table": centred_if(lambda out: {ROWS: True}.get(len(out))),
    "a logarithm": centred_if(lambda out: math.log2(len(out)) > 3),
    "a quotient": around(lambda _, out: out * (1 + len(out) // 8)),
    "a least": around(lambda _, out: out / max(len(out), 5)),
    "another axis": centred_if(lambda out: out.shape[1] > 6)._replace(loss=on_lengths),
    "a derived axis": centred_if(lambda out: out[:, 1:].shape[1] > 6)._replace(loss=on_lengths),
    "a loop": centred_if(lambda out: 6 in range(out.shape[1]))._replace(loss=on_lengths),
    "segments": centred_if(lambda out: out.split(6, 1)[1:])._replace(loss=on_lengths),
    "NumPy's float": centred_if(lambda out: len(out) > np.sqrt(64)),
    "a short batch": centred_if(lambda out: len(out) == 7)._replace(
        loss=lambda model, step: plain_loss(model, rows=(ROWS, ROWS, 7, ROWS)[step]), share=1.1
    ),
}


def test_python_that_goes_by_a_length_is_followed():
    for name, case in BY_LENGTH.items():
        assert any(reasons_to_open(case)), name
    harmless = centred_if(lambda out: len(out) > 99 or out.shape != (out.numel() // 4, 4))
    assert not any(reasons_to_open(harmless))


def test_a_job_tries_again_on_lengths_that_no_trial_has_covered():
    names = (
        "only the share",
        "another axis",
        "a derived axis",
        "a loop",
        "segments",
        "a short batch",
    )
    check_all(2, {name: BY_LENGTH[name] for name in names})


@pytest.mark.extra
def test_code_that_goes_by_a_length_gives_one_process_s_result():
    check_all(2, BY_LENGTH)


def test_a_library_is_no_different_from_the_script():
    def switched(model, step):
        sys.is_centring = step >= 2
        return plain_loss(model)

    def collected(model, step):
        sys.collected = []
        return plain_loss(model) + torch.cat(sys.collected).std()

    cases = {
        "switch": around(lambda _, out: out - out.mean(0) if sys.is_centring else out, switched),
        "list": around(lambda _, out: sys.collected.append(out) or out, collected),
        "latest": around(
            lambda _, out: setattr(sys, "latest", out) or out,
            lambda model, _: plain_loss(model) + sys.latest.std(),
        ),
    }
    check_all(2, cases)


class Feature(enum.Enum):
    CENTRES = "centres"

    @property
    def is_on(self):
        return SETTINGS[self.value]


def patched_later(model, step):
    stock = F.linear
    F.linear = (lambda x, *rest: stock(x - x.mean(0), *rest)) if step >= 2 else stock
    try:
        return plain_loss(model)
    finally:
        F.linear = stock


def test_code_that_is_reached_through_torch_or_an_enum_is_not_missed():
    def job(strategy):
        @torch.library.custom_op("shoal_tests::switched", mutates_args=())
        def switched(x: torch.Tensor) -> torch.Tensor:
            return x - x.mean(0) if SETTINGS["centres"] else x.clone()

        def put(_, is_on):
            SETTINGS.update(centres=is_on)

        switched.register_autograd(lambda ctx, grad: grad)
        check(strategy, switch(lambda _: Feature.CENTRES.is_on, put))
        check(strategy, switch(None, put)._replace(build=lambda: Around(lambda _, x: switched(x))))
        check(strategy, Case(mlp, patched_later, share=None))

    run(2, job)


class Handle:
    closed = 0

    def __del__(self):
        Handle.closed += 1


@functools.cache
def say_once(message):
    print(message)


def test_a_trial_runs_no_finaliser_and_fills_no_cache_with_its_own_shapes():
    def job(strategy):
        model = Around(lambda _, out: say_once(f"{len(out)} rows") or out, handle=Handle())
        plain_loss(strategy.distribute(model))
        gc.collect()
        assert not Handle.closed
        return say_once.cache_info().currsize

    assert run(2, job) == [1, 1]


def test_a_trial_keeps_no_model_alive():
    def job(strategy):
        plain_loss(model := strategy.distribute(Around(lambda _, out: out.tanh())))
        reference, model = weakref.ref(model), None
        gc.collect()
        return reference() is None

    assert run(2, job) == [True, True]


def with_an_import(self, out):
    import imported_late

    return out * imported_late.SCALE


def test_an_import_in_a_forward_runs_once(tmp_path):
    def job(strategy):
        sys.path.append(str(tmp_path))
        sys.imports = []
        model = Around(with_an_import)
        return verdict(strategy, model, batch()[0]), sys.imports

    text = "import sys, torch\nsys.imports.append(1)\nSCALE = (lambda x: int(x))(torch.ones(()))"
    (tmp_path / "imported_late.py").write_text(text)
    assert run(2, job)[0] == ("divided along axis 0", [1])


def test_trust_does_not_depend_on_where_a_package_lies():
    def job(strategy):
        model = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        for function in type(model).forward, nn.Linear.forward, F.multi_head_attention_forward:
            function.__code__ = function.__code__.replace(co_filename="/anywhere/else.py")
        return verdict(strategy, model, torch.randn(ROWS, 3, 6))

    assert run(2, job)[0] == "divided along axis 0"
