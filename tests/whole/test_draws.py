"""Random draws inside a model are one process's, and leave the generator where its would be."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from shoal.whole import draws
from shoal.whole.split.storage import lies_in, order_of
from tests.support.harness import run
from tests.support.whole import ROWS, Case, batch, check_all, mlp, plain_loss, verdict

BERNOULLI = torch.ops.aten.bernoulli_.float


@pytest.mark.parametrize("fill", [draws.fill, draws._fill_plainly])
def test_any_part_of_a_mask_is_torch_s_own(fill):
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.bool
    orders = None, (2, 0, 1)
    for seed, (dtype, order, axis) in enumerate(itertools.product(dtypes, orders, range(3))):
        sizes, chance = (3, 0, 1, 2), (0.9, 0.001, 0.5, 1.0, 0.0)[seed % 5]
        shape = [6 if each == axis else 37 + each for each in range(3)]
        whole = torch.empty_permuted(shape, order or (0, 1, 2), dtype=dtype)
        torch.manual_seed(seed), torch.rand(seed)
        start = torch.get_rng_state()
        expected, end = whole.bernoulli_(chance).split(sizes, axis), torch.get_rng_state()
        for rank, rows in enumerate(expected):
            torch.set_rng_state(start)
            own = torch.empty(rows.shape, dtype=dtype)
            fill(BERNOULLI, own, draws.DrawnRows(axis, sizes, rank, order), chance)
            assert torch.equal(own, rows)
            assert torch.equal(torch.get_rng_state(), end)


def test_the_order_of_any_strides_is_the_one_that_torch_draws_in():
    for shape in itertools.product((1, 2, 3), repeat=3):
        for strides in itertools.product((0, 1, 2, 6), repeat=3):
            tensor = torch.empty_strided(shape, strides)
            assert lies_in(torch.empty_like(tensor), order_of(tensor)), (shape, strides)


def test_the_kernel_is_in_use():
    assert draws.kernel_is_right() or not draws.HAS_KERNEL


class Around(nn.Linear):
    def __init__(self, fn, inputs=6, outputs=4):
        super().__init__(inputs, outputs)
        self.fn = fn

    def forward(self, x):
        return self.fn(super().forward(x))


def around(fn, loss=plain_loss):
    return Case(lambda: Around(fn), loss)


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = mlp(nn.Dropout(0.2), outputs=12), mlp(outputs=6)

    def forward(self, x):
        mean, spread = self.encode(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, spread.exp(), validate_args=False).rsample()
        return self.decode(code + 0.1 * torch.randn_like(code))


class StochasticDepth(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x) * x.new_empty(len(x), 1).bernoulli_(0.7) / 0.7


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.lstm = nn.Dropout(0.1), nn.LSTM(6, 8, 2, dropout=0.3)
        self.block, self.read = nn.TransformerEncoderLayer(8, 2, 8, 0.2), nn.Linear(8, 6)

    def forward(self, x):
        return self.read(self.block(self.lstm(self.drop(x))[0]))


class Flattening(TimeFirst):
    def forward(self, x):
        hidden = self.lstm(x)[0]
        return self.read(self.drop(hidden.flatten(0, 1))).view(x.shape)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        x = checkpoint(nn.Sequential(*[*self][1:]), self[0](x), use_reentrant=self.reentrant)
        return checkpoint(F.dropout, x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class Experts(nn.ModuleList):
    def forward(self, x):
        out = x.new_zeros(len(x), 4)
        for expert, is_chosen in zip(self, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            out[is_chosen] = expert(x[is_chosen])
        return out


def on(*shape, **layout):
    def loss(model, step):
        x = torch.randn(shape).contiguous(**layout)
        return (model(x) - x).square().mean()

    return loss


def noisy_pictures():
    noise = Around(lambda x: x + torch.randn_like(x), 4, 4)
    return nn.Sequential(
        nn.Conv2d(3, 3, 1), nn.Dropout2d(), noise, nn.Conv2d(3, 3, 1), nn.Dropout()
    )


class Tagger(nn.Module):
    """A batch-first LSTM's result is time-first in memory."""

    def __init__(self):
        super().__init__()
        self.lstm, self.read = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 6)

    def forward(self, x):
        return self.read(F.dropout(self.lstm(x)[0])).mean()  # The mean opens it.


class Pictures(nn.Conv2d):
    def forward(self, x):
        x = super().forward(x)
        results = torch.cat([x, x], 1), F.pad(x, (1, 1)), x.masked_fill(x > 0, 0.5)
        return sum(F.dropout(each).square().mean() for each in results)


def after_dropout(*shape):
    return lambda model, step: F.dropout(model(torch.randn(shape))).square().mean()


def after_inference(model, step):
    with torch.inference_mode():
        spread = model(batch()[0]).std().item()
    return plain_loss(model) * spread


def on_turned_pictures(model, step):
    return model(torch.randn(ROWS, 4, 5, 3).transpose(1, 3)).square().mean()


def on_windows(model, step):
    """The batch has more windows than a window has entries, and a share has fewer."""
    return model(torch.randn(ROWS + 5).unfold(0, 6, 1)).square().mean()


class Grey(nn.Sequential):
    def forward(self, x):
        return super().forward(x - 0.5).square().mean()


CASES = {
    "windows in": Case(lambda: nn.Sequential(nn.Dropout(), mlp()), on_windows),
    "windows out": around(
        lambda x: F.dropout(x.unfold(1, 3, 1)).mean(), lambda m, _: m(batch()[0])
    ),
    "a tagger": Case(Tagger, on(ROWS, 5, 6)),
    "a small result": around(lambda x: x.mT, after_dropout(ROWS, 5, 6)),
    "a large result": around(lambda x: x.mT, after_dropout(ROWS, 2000, 6)),
    "batch first": Case(
        lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), on(ROWS, 5, 6)
    ),
    "joined and padded": Case(
        lambda: Pictures(3, 3, 1), on(ROWS, 3, 4, 4, memory_format=torch.channels_last)
    ),
    "turned": Case(lambda: nn.Sequential(nn.BatchNorm2d(3), nn.Dropout()), on_turned_pictures),
    "a slice": around(lambda x: x + torch.zeros_like(x)[:, :3].normal_().sum(1, True)),
    "inference mode": Case(lambda: mlp(nn.Dropout()), after_inference),
    "dropout": Case(lambda: mlp(nn.Dropout(), nn.AlphaDropout(0.2)), plain_loss),
    "a VAE": Case(Vae, on(ROWS, 6)),
    "stochastic depth": Case(lambda: mlp(StochasticDepth(nn.Linear(16, 16))), plain_loss),
    "time first": Case(TimeFirst, on(5, ROWS, 6)),
    "time first, flattened": Case(Flattening, on(5, ROWS, 6), share=1.5),
    "channels last": Case(noisy_pictures, on(ROWS, 3, 4, 4, memory_format=torch.channels_last)),
    "a checkpoint": Case(lambda: Checkpointed(*mlp(nn.Dropout())), plain_loss),
    "a reentrant one": Case(lambda: Reentrant(*mlp(nn.Dropout())), plain_loss),
    "experts": Case(lambda: Experts(mlp(nn.Dropout()) for _ in range(2)), plain_loss, share=None),
    "factories": around(lambda x: x * torch.rand(x.shape) + torch.randint(3, x.shape)),
    "chances": around(lambda x: x * torch.bernoulli(x.detach().sigmoid())),
    "Gumbel": around(F.gumbel_softmax),
    "means": around(lambda x: x + torch.normal(x.detach(), 1.0)),
    "by the values": around(lambda x: F.rrelu(x, training=True) + torch.poisson(x.detach().exp())),
    "classes": around(lambda x: x * x.detach().softmax(1).multinomial(1)),
    "on two axes": around(
        lambda x: F.dropout(F.dropout(x).T).T + F.dropout(x.flatten()).view(-1, 4)
    ),
}


@pytest.mark.parametrize("replicas", [3, 1, 2, 5])
@pytest.mark.extra_for(replicas=2)
@pytest.mark.extra_for(replicas=5)
def test_weights_losses_and_the_next_draw_are_one_process_s(replicas):
    def afterwards(strategy):
        for name, x in ("a VAE", batch()[0]), ("time first", torch.randn(5, ROWS, 6)):
            assert replicas == 1 or "divided" in verdict(strategy, CASES[name].build(), x), name

    check_all(replicas, CASES, afterwards)


def in_turns(*shape):
    """Batches of 3 and of 2 rows, which are also contiguous in every other pair of steps."""

    def loss(model, step):
        x = torch.randn(3 - step % 2, *shape).movedim(-1, 1)
        return F.dropout(model(x if step < 2 else x.contiguous())).square().mean()

    return loss


def test_a_share_of_one_row_is_divided_and_draws_in_the_whole_batch_s_order():
    def cnn(channels):
        return nn.Conv2d(channels, 3, 2), nn.Dropout2d(0.2), nn.Dropout()

    def time_first(model, step):
        return model(torch.randn(5, 3, 6).transpose(0, 1)).square().mean()

    cases = {
        "channels last": (lambda: nn.Sequential(*cnn(3)), in_turns(4, 4, 3)),
        "one channel": (lambda: Grey(*cnn(1)), in_turns(4, 4, 1)),
        "time first in memory": (lambda: nn.Sequential(nn.Dropout(), mlp()), time_first),
        "a tagger": (Tagger, in_turns(6, 5)),
        "attention": (
            lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
            in_turns(6, 5),
        ),
    }
    check_all(2, {name: Case(*case, share=1.25) for name, case in cases.items()})


def test_work_is_counted_in_inference_mode():
    def job(strategy):
        layers = nn.Conv1d(5, 5, 1), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        counts = []
        for mode in torch.no_grad, torch.inference_mode:
            model = strategy.distribute(copy.deepcopy(nn.Sequential(*layers)))
            with mode():
                model(torch.randn(5, 5, 6))
            counts.append(strategy.explain(model).splitlines()[0])
        return counts

    usual, inferring = run(2, job)[0]
    assert inferring == usual
    assert "does 60%" in usual


def test_a_time_first_layer_that_is_given_one_sequence_warns_of_nothing():
    def job(strategy):
        layer = strategy.distribute(nn.TransformerEncoderLayer(6, 2, 8))
        lstm = strategy.distribute(nn.LSTM(6, 6))
        layer(torch.randn(5, 4, 6))
        with torch.no_grad():
            lstm(layer.eval()(torch.randn(5, 1, 6)))

    run(2, job)


def test_a_sparse_argument_is_named_as_the_reason():
    class Graph(nn.Linear):
        def forward(self, x, edges):
            return edges @ super().forward(x)

    def job(strategy):
        return verdict(strategy, Graph(6, 4), torch.randn(4, 6), torch.eye(4).to_sparse())

    assert "takes a sparse tensor" in run(2, job)[0]


def test_a_result_can_be_viewed_if_one_process_s_can():
    def job(strategy):
        attention = strategy.distribute(nn.MultiheadAttention(8, 2, batch_first=True)).eval()
        with torch.no_grad():
            batches = [torch.randn(rows, 5, 8) for rows in (8, 3, 2, 1)]
            return [len(attention(x, x, x)[0].view(-1, 8)) for x in batches]

    assert run(2, job)[0] == [40, 15, 10, 5]


@pytest.mark.slow
def test_explain_says_when_compiled_code_draws_apart():
    def job(strategy):
        model = strategy.distribute(nn.Sequential(nn.Linear(1, 64), nn.Dropout()))
        masks = torch.compile(model, backend="eager")(torch.ones(6, 1)) != 0
        return len(masks.unique(dim=0)), strategy.explain(model)

    distinct, explanation = run(2, job)[0]
    assert distinct == 6
    assert "not one process's" in explanation
