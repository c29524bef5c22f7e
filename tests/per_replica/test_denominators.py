"""Each of torch's means in a loss counts by its own denominator, as it does in one process."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from tests.support import cuda
from tests.support.harness import attempt, case, run
from tests.support.models import Plain

SIZES = (9, 8, 7, 6, 2, 4, 9, 5, 8, 7, 3)  # Even, uneven and empty shares.


def batches(padded_from=0):
    """Rows of 6 tokens. The first keeps all of its labels, and some others have none."""
    generator = torch.Generator().manual_seed(0)
    for number, rows in enumerate(SIZES):
        lengths = torch.randint(7, (rows, 1), generator=generator)
        lengths[0] = 6
        y = torch.randint(3, (rows, 6), generator=generator)
        is_padding = (torch.arange(6) >= lengths) & (number >= padded_from)
        yield torch.randn(rows, 4, 6, generator=generator).double(), y.masked_fill(is_padding, -100)


def tokens(z, y, **options):
    return F.cross_entropy(z, y, **options)


def weighted(z, y):
    return F.cross_entropy(z[..., 0], y[:, 0].abs() % 3, z.new_tensor([1, 5, 20]))


def shifted(z, y):
    return F.cross_entropy(z[..., :-1].transpose(1, 2).flatten(0, 1), y[:, 1:].flatten())


def masked(z, y):
    return (z[:, 0].square() * (y >= 0)).sum() / (y >= 0).sum()


def total(z, y):
    return (z[:, 0].square() * (y >= 0)).sum()


def long_and_shared(z, y):
    """Its graph is deeper than Python's stack, and has 2**40 paths to the mean."""
    loss = tokens(z, y)
    for _ in range(40):
        loss = 0.75 * loss + loss / 4
    return sum([z.new_zeros(())] * 1100, loss)


def packed(z, y):
    """As a batch of graphs is: its rows hold different numbers of elements."""
    return z[:, 0].flatten().index_select(0, y.flatten().ge(0).nonzero()[:, 0])


def by_rows(z, y):
    y = torch.cat([y[:, :1].abs() % 3, y[:, 1:]], 1)
    return sum((tokens(z[i].T, y[i]) for i in range(len(z))), 0 * z.sum()) / max(len(z), 1)


def over_classes(z, y):
    weights = z.new_tensor([1, 2, 3])
    return (z.square().mean((0, 2)) * weights).sum() / weights.sum()


LOSSES = {
    "ignored labels": tokens,
    "class weights": weighted,
    "another ignore_index": lambda z, y: tokens(z, y.abs().clamp(max=9), ignore_index=9),
    "label smoothing": partial(tokens, label_smoothing=0.2),
    "shifted": shifted,
    "a mask": masked,
    "a selection": lambda z, y: F.mse_loss(z[:, 0][y >= 0], y[y >= 0].double()),
    "packed tokens": lambda z, y: packed(z, y).square().mean(),
    "a mean of a scalar": lambda z, y: tokens(z, y).unsqueeze(0).squeeze().mean(),
    "a sum over a count": lambda z, y: tokens(z, y, reduction="sum") / (y >= 0).sum(),
    "several": lambda z, y: (tokens(z, y) - 0.3 * weighted(z, y) + masked(z, y) + z.mean()) / 2,
    "stacked": lambda z, y: torch.stack([tokens(z, y), shifted(z, y)]).mean(),
    "only where there are labels": lambda z, y: z.mean() + (tokens(z, y) if y.ge(0).any() else 0),
    "long and shared": long_and_shared,
    "of one element": lambda z, y: z.new_zeros(1) + tokens(z, y),
    "guarded": lambda z, y: tokens(z, y).nan_to_num() + shifted(z, y).where(y.ge(0).any(), 0),
    "a weighted stack": lambda z, y: (
        z.new_tensor([1, 0.3]) * torch.stack([tokens(z, y), shifted(z, y)])
    ).sum(),
    "the target first": lambda z, y: F.mse_loss(y[y >= 0].double(), z[:, 0][y >= 0]),
    "sums that are scaled": lambda z, y: -(0.5 * total(z, y) - total(z + 1, y)) / (y >= 0).sum(),
    "a sum in two stages": lambda z, y: (z[:, 0].square() * (y >= 0)).sum(1).sum(0) / y.ge(0).sum(),
    "a summed loss over a count": lambda z, y: (
        F.mse_loss(z[:, 0] * (y >= 0), y.clamp(min=0).double(), reduction="sum") / (y >= 0).sum()
    ),
    "over a constant tensor": lambda z, y: (masked(z, y) + 0 * z.sum()) / torch.tensor(2.0),
    # These are means over rows, and must stay so.
    "one mean a row": by_rows,
    "a weighted mean of means": over_classes,
    "a sum over its rows": lambda z, y: z.square().sum() / max(len(z), 1) / torch.tensor(50.0),
    "squeezed to one row": lambda z, y: z.square().mean((1, 2)).squeeze().mean(),
    "a mean of means": lambda z, y: z.square().mean(0).mean(),
    "beside labels": lambda z, y: z.square().mean(0).mean() + z.mean() + tokens(z, y),
}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


def train(strategy, loss, before=None, every=1, kind=nn.Sequential, skips=False, padded_from=0):
    torch.manual_seed(0)
    norm = nn.Identity() if skips else nn.BatchNorm1d(5)
    model = kind(nn.Conv1d(4, 5, 1), norm, nn.Tanh(), nn.Conv1d(5, 3, 1)).double()
    model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
    is_plain = isinstance(strategy, Plain)

    def step(number, x, y):
        before and before(strategy, y)
        with strategy.no_sync() if number % every and not is_plain else nullcontext():
            if len(x) or not skips:
                loss(model(x), y).backward()
        if not number % every:
            optimizer.step()
            optimizer.zero_grad()

    for number, batch in enumerate(strategy.distribute_dataset([*batches(padded_from)]), 1):
        strategy.run(step, (number, *batch))
    return {name: value.cpu() for name, value in model.state_dict().items()}


def assert_as_one_process(loops, results):
    for name, loop in loops.items():
        with case(name):
            expected = loop(plain := Plain())
            plain.assert_weights_moved()
            for result in results:
                torch.testing.assert_close(result[name], expected, rtol=1e-7, atol=1e-7)


def each_of(loops, strategy):
    """Each has a strategy of its own, which has yet to learn that it must count."""
    results = {}
    for name, loop in loops.items():
        with case(name), shoal.auto_strategy() as own:
            results[name] = loop(own)
    return results


@pytest.mark.parametrize("n", [3, 2])
@pytest.mark.extra_for(n=2)
def test_means_count_by_their_denominators(n):
    loops = {name: partial(train, loss=loss) for name, loss in LOSSES.items()}
    assert_as_one_process(loops, run(n, partial(each_of, loops)))


def test_in_any_kind_of_loop():
    loops = {
        "accumulating": partial(train, loss=lambda z, y: tokens(z, y) / 3, every=3),
        "weighed": partial(
            train, loss=tokens, before=lambda s, y: s.weigh((y >= 0).sum()), skips=True
        ),
        "weighed by rows": partial(train, loss=weighted, before=lambda s, y: s.weigh(len(y))),
        "weighed unshifted": partial(train, loss=shifted, before=lambda s, y: s.weigh(y.numel())),
        "no backward on no rows": partial(train, loss=tokens, skips=True),
        "reentrant checkpoints": partial(train, loss=tokens, kind=Checkpointed),
        "padding begins late": partial(train, loss=tokens, padded_from=5),
    }
    assert_as_one_process(loops, run(3, partial(each_of, loops)))


def test_a_learned_factor_counts_as_its_mean_does():
    def gradients(strategy):
        torch.manual_seed(0)
        model = nn.Conv1d(4, 3, 1).double()
        model.s = nn.Parameter(torch.tensor([0.5, 2.0]).double())
        strategy.prepare(model)
        for x, y in strategy.distribute_dataset([*batches()]):
            z, (a, b) = model(x), model.s
            loss = tokens(z, y)
            terms = [a.exp() * loss + weighted(z, y) / b + a * b, loss + b * (a * loss)]
            torch.autograd.backward(terms)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(run(3, gradients), [gradients(Plain())] * 3)


def test_on_threads():
    with shoal.MirroredStrategy(["cpu:0", "cpu:1"]) as strategy:
        result = train(strategy, LOSSES["several"])
    assert_as_one_process({"": partial(train, loss=LOSSES["several"])}, [{"": result}])


def test_a_script_that_weights_its_own_loss_is_left_alone():
    def gradient(strategy, reduction="mean"):
        torch.manual_seed(0)
        model = strategy.prepare(nn.Conv1d(4, 3, 1).double())
        x, y = [*batches()][1]
        own = slice(strategy.replica_id, None, strategy.num_replicas)
        loss = tokens(model(x[own]), y[own], reduction=reduction)
        count = (y[own] >= 0).sum() if reduction == "mean" else 1
        (loss * count * strategy.num_replicas / int((y >= 0).sum())).backward()
        return model.weight.grad

    for grads in run(2, lambda strategy: [gradient(strategy), gradient(strategy, "sum")]):
        torch.testing.assert_close(grads, [gradient(Plain())] * 2)


def test_one_replica_may_train_a_model_of_its_own():
    def probe(strategy, y):
        if strategy.is_chief:
            F.cross_entropy(nn.Linear(2, 2)(torch.ones(2, 2)), torch.tensor([0, -100])).backward()

    loops = {"": partial(train, loss=tokens, before=probe)}
    assert_as_one_process(loops, run(2, partial(each_of, loops)))


def with_a_late_label_to_ignore(strategy):
    model = strategy.prepare(nn.Linear(2, 2))
    data = [(torch.randn(4, 2), torch.tensor([0, -100 * (n == 4), 1, 1])) for n in range(7)]
    for x, y in strategy.distribute_dataset(data):
        F.cross_entropy(model(x), y).backward()
        model.weight.sum().item()


@pytest.mark.parametrize("harness", [attempt, cuda.attempt])
def test_a_label_to_ignore_after_plain_means_is_an_error(harness):
    error = harness(2, with_a_late_label_to_ignore)[0]
    assert isinstance(error, shoal.ShoalError)
    assert "a mean over 1 things, but this replica counted for 2" in str(error)


def test_on_gpus():
    loops = {name: partial(train, loss=LOSSES[name]) for name in ("several", "label smoothing")}
    assert_as_one_process(loops, cuda.run(2, lambda s: {k: loop(s) for k, loop in loops.items()}))
