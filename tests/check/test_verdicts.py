"""Whole checks, with forked processes in place of launched ones."""

import os
import random
import time
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

import shoal
from shoal.check.probe import Probe
from shoal.check.records import Run
from shoal.check.verdict import judge
from shoal.data import shares
from tests.support.harness import Died, outcomes


def check(folder, script, size=3, steps=3, run_on=0):
    def probed(run):
        warnings.simplefilter("ignore", shoal.ShoalWarning)  # These scripts are meant to be wrong.
        (probe := Probe(run)).install()
        script()
        probe.finish()

    def execute(run):
        results = outcomes(run.size, partial(probed, run))
        errors = [r for r in results if isinstance(r, Exception) and not isinstance(r, Died)]
        return f"raised {errors[0]!r} {errors[0].__notes__}" if errors else ""

    verdict = judge(execute, folder, size, steps, run_on)
    return verdict.exit_code, " ".join(verdict.paragraphs)


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))


def rows():
    return TensorDataset(torch.randn(64, 6), torch.randint(4, (64,)))


def mean_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def train(loop, loss=mean_loss, build=mlp, data=rows, algorithm=None, rate=None, **loading):
    """A script with no seed. `loop` says what it gives to Shoal."""
    model, loader = build(), DataLoader(data(), 16, shuffle=True, **loading)
    optimizer = torch.optim.Adam(model.parameters(), rate() if rate else 0.01)
    if loop == "whole":
        shoal.distribute(model, algorithm=algorithm)
    elif loop != "plain":
        strategy = shoal.auto_strategy()
        strategy.prepare(model, optimizer, algorithm=algorithm)
        loader = strategy.distribute_dataset(loader) if loop == "shares" else loader
    for x, y in loader:
        optimizer.zero_grad()
        loss(model, x, y).backward()
        optimizer.step()


class Augmented(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = np.random.default_rng().normal(size=6) + np.random.rand(6) * random.random()
        return torch.randn(6) + torch.tensor(noise).float(), index % 4


class AugmentedAlike(Augmented):
    """With no generator of its own, which a real job's replicas would each seed differently."""

    def __getitem__(self, index):
        return torch.randn(6) + torch.tensor(np.random.rand(6) * random.random()).float(), index % 4


class Chancy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 4)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)

    def forward(self, x):
        x = self.embed(x[..., None])
        kept = (0.8 + torch.rand(len(x), 1, 1)).floor()  # Drop-path.
        x = x + kept * self.block(x + 0.1 * torch.randn_like(x))
        return self.head(x.mean(1))


def noisy_loss(model, x, y):
    x = x + torch.randn(len(x), 6) + torch.tensor(np.random.randn(*x.shape)).float()
    x = 0.7 * x + 0.3 * x[torch.randperm(len(x))] * random.random()
    return F.cross_entropy(F.dropout(model(x), 0.2), y)


def noisy_collate(items):
    x, y = default_collate(items)
    return x * random.random() + torch.randn_like(x), y


def bfloat16_loss(model, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return mean_loss(model, x, y)


def summed_loss(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


def contrastive_loss(model, x, y):
    z = model(x)
    return F.cross_entropy(z @ z.T, torch.arange(len(z)))


def gan():
    strategy = shoal.auto_strategy()
    maker = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 6))
    critic = nn.Linear(6, 1)
    makers, critics = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
    strategy.prepare(maker, makers), strategy.prepare(critic, critics)
    for x, _ in strategy.distribute_dataset(DataLoader(rows(), 16)):
        fake = maker(torch.randn(len(x), 3))
        critics.zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(x))).mean().backward()
        critics.step()
        makers.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        makers.step()


def with_closure_and_sparse_gradients():
    model = shoal.distribute(nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def closure():
        optimizer.zero_grad()
        model(torch.randint(9, (12,))).square().mean().backward()

    for _ in range(9):
        optimizer.step(closure)


def accumulating():
    strategy, model = shoal.auto_strategy(), mlp()
    _, optimizer = strategy.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    for number, (x, y) in enumerate(strategy.distribute_dataset(DataLoader(rows(), 8)), 1):
        with strategy.no_sync() if number % 4 else nullcontext():
            mean_loss(model, x, y).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


def with_activations_on_the_kink():
    """Whether each is above 0 is a matter of rounding, here of the replicas' number."""
    model = shoal.distribute(nn.Linear(6, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    y = model(torch.randn(12, 6))
    nearly_zero = y - y.detach() + (1e-7 if size() > 1 else -1e-7)
    (y.square() + F.relu(nearly_zero) + F.leaky_relu(nearly_zero)).mean().backward()
    optimizer.step()


def in_place(model, loss):
    loss.backward()
    for weight in model.parameters():
        weight.data.add_(weight.grad.sign(), alpha=-0.01)  # As Adam does, it blows up rounding.
    model.zero_grad()


def by_assignment(model, loss):
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.data - 0.1 * weight.grad


def by_autograd(model, loss):
    gradients = torch.autograd.grad(loss, model.parameters())
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight -= 0.1 * gradient


def sharded(loss=mean_loss):
    train("plain", loss, build=lambda: shoal.distribute(mlp(), shard=True))


def by_hand(update, loss=mean_loss):
    model = shoal.distribute(mlp())
    for x, y in DataLoader(rows(), 24):
        update(model, loss(model, x, y))


CHANCY = {"loss": noisy_loss, "build": Chancy, "data": Augmented}
RIGHT = {
    "chance, by shares": partial(
        train, "shares", **CHANCY, num_workers=1, collate_fn=noisy_collate
    ),
    "chance, whole": partial(train, "whole", **CHANCY | {"data": AugmentedAlike}),
    "contrastive, whole": partial(train, "whole", contrastive_loss),
    "bfloat16, by shares": partial(train, "shares", bfloat16_loss),
    "bfloat16, whole": partial(train, "whole", bfloat16_loss),
    "gan": gan,
    "sharded": sharded,
    "by hand, by autograd": partial(by_hand, by_autograd),
    "by hand, in place": partial(by_hand, in_place),
    "by hand, by assignment": partial(by_hand, by_assignment),
    "kinks": with_activations_on_the_kink,
    "closure": with_closure_and_sparse_gradients,
    "accumulation": accumulating,
}


@pytest.mark.extra_for(case="bfloat16, by shares")
@pytest.mark.extra_for(case="contrastive, whole")
@pytest.mark.parametrize("case", RIGHT)
def test_a_right_script_agrees_and_is_divided(case, tmp_path):
    size = 3 if "chance" in case else 2  # Draws are hardest to follow in uneven shares.
    code, said = check(tmp_path, RIGHT[case], size)
    assert code == 0, said
    assert "100% of the work is divided" in said
    assert f"to {'bfloat16' if 'bfloat16' in case else 'float32'} rounding" in said


@pytest.mark.parametrize(("loop", "advice"), [("plain", "No model"), ("model", "Take the batches")])
def test_a_script_that_divides_nothing_is_told_so(loop, advice, tmp_path):
    def script():
        shoal.get_strategy()
        shoal.allow("same_rows")
        train(loop)

    code, said = check(tmp_path, script, size=2, steps=9)
    assert code == 0, said
    assert "over 4 steps, which is all" in said
    assert f"None of the work is divided: every replica does all of it. {advice}" in said


@pytest.mark.parametrize("steps", [1, 9], ids=["it is stopped", "it ends"])
def test_a_script_that_never_calls_shoal_is_not_called_the_same(steps, tmp_path):
    code, said = check(tmp_path, partial(train, "plain"), size=2, steps=steps)
    assert code == 2, said
    assert "never called Shoal" in said


@pytest.mark.parametrize(
    ("every", "code", "words"), [(3, 1, "at step 4"), (99, 0, "An optimizer had not stepped")]
)
def test_an_optimizer_that_steps_seldom_is_waited_for(every, code, words, tmp_path):
    def script():
        model = shoal.distribute(mlp())
        often, seldom = (torch.optim.Adam(model[index].parameters()) for index in (0, 3))
        for step in range(1, 10):
            mean_loss(model, *rows()[:8]).backward()
            often.step()
            if step % every == 0:
                model[3].weight.grad *= size()
                seldom.step()

    found, said = check(tmp_path, script, size=2, steps=2)
    assert (found, words in said) == (code, True), said


def test_a_difference_under_autocast_is_judged_without_it(tmp_path):
    def loss(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(x)
        rounding = 0.2 * (size() - 1) * (logits.dtype == torch.bfloat16)
        return F.cross_entropy(logits, y) * (1 + rounding)

    code, said = check(tmp_path, partial(train, "whole", loss), size=2, steps=1)
    assert code == 0, said
    assert "float32 rounding" in said
    assert "with autocast off, since under it the gradient of" in said


def size():
    return int(os.environ["WORLD_SIZE"])


def with_a_forgotten_head():
    strategy, body, head = shoal.auto_strategy(), nn.Linear(6, 4), nn.Linear(4, 4)
    strategy.prepare(body.requires_grad_(False))
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    for x, y in strategy.distribute_dataset(DataLoader(rows(), 16)):
        F.cross_entropy(head(body(x)), y).backward()
        optimizer.step()


def with_unsharded_data():
    strategy, model, data = shoal.auto_strategy(), mlp(), rows()
    _, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for x, y in DataLoader(data, 12 // size()):
        mean_loss(model, x, y).backward()
        optimizer.step()


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("seen", torch.zeros(6))

    def forward(self, x):
        self.seen.lerp_(x.mean(0), 0.1)
        return super().forward(x)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def with_a_false_claim():
    train("plain", build=lambda: shoal.distribute(Centring(6, 4), row_wise=Centring))


def by_shares(*args, **options):
    return partial(train, "shares", *args, **options)


WRONG = {
    "1/3 of one process's": by_shares(summed_loss),
    "`strategy.weigh(count)`": by_shares(
        lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=0).relu()
    ),
    "so the loss is a sum": by_shares(lambda m, x, y: bfloat16_loss(m, x, y) * len(x)),
    "couples rows": by_shares(contrastive_loss, Chancy, Augmented),
    "BatchNorm sees only": by_shares(algorithm=shoal.SynchronousSGD(global_batch_norm=False)),
    "`row_wise` names Centring": with_a_false_claim,
    "the same rows": with_unsharded_data,
    "never given to Shoal": with_a_forgotten_head,
    "the learning rate is 0.03": by_shares(rate=lambda: 0.01 * size()),
    "the learning rate is 3e-12": by_shares(
        build=lambda: nn.Linear(6, 4), rate=lambda: 1e-12 * size()
    ),
    "`Sequential.0.weight` is off by 2% ": partial(
        by_hand, in_place, lambda *batch: mean_loss(*batch) * (1.02 if size() > 1 else 1)
    ),
    "`Sequential.0.weight` is off by 3% ": partial(
        sharded, lambda *batch: mean_loss(*batch) * (1.03 if size() > 1 else 1)
    ),
    "`Averaging.seen` is off": by_shares(build=Averaging),
    "`Sequential.0.weight` is off by 1% ": partial(
        train, "whole", lambda *batch: mean_loss(*batch) * (1.01 if size() > 1 else 1)
    ),
}


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_script_differs_and_hears_why(words, tmp_path):
    code, said = check(tmp_path, WRONG[words], steps=2)
    assert code == 1, said
    assert "at step 1 on 3 replicas" in said
    assert words in said


def seeded_by_the_clock():
    torch.manual_seed(time.time_ns())
    train("shares")


class OwnGenerator(Augmented):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return torch.tensor(self.generator.normal(index, size=6)).float(), 0


def on_its_own_device():
    shoal.OneDeviceStrategy("cpu")
    train("whole")


def with_data_drawn_before_any_seed():
    x = torch.tensor(np.random.default_rng().normal(size=(8, 6))).float()
    model = shoal.distribute(mlp())
    in_place(model, model(x).square().mean())


def test_a_script_that_fails_after_the_compared_steps_is_not_called_the_same(tmp_path):
    def script():
        train("whole")
        assert size() == 1

    code, said = check(tmp_path, script, size=2, steps=1, run_on=30)
    assert code == 2, said
    assert "`shoal run -n 2` would fail" in said


@pytest.mark.parametrize("is_divided", [False, True])
def test_a_batch_size_per_replica_gives_both_runs_the_same_whole_batch(is_divided, tmp_path):
    def script():
        model = shoal.distribute(mlp())
        count = shares.rows_of_all(8 // size() if is_divided else 4, size())  # As `Trainer` does.
        in_place(model, mean_loss(model, *rows()[:count]))

    code, said = check(tmp_path, script, size=2, steps=1)
    assert code == 0, said
    assert ("2 times the per-device batch" in said) != is_divided


def test_no_checkpoint_is_saved_where_no_sandbox_would_undo_it(tmp_path):
    def script(folder):
        model = shoal.distribute(mlp())
        checkpointer = shoal.Checkpointer(shoal.get_strategy(), folder, model=model)
        checkpointer.save(1)
        assert checkpointer.restore() == 0

    def probed(is_sandboxed, folder):
        Probe(Run(tmp_path, "unchanged", 1, 1, is_sandboxed=is_sandboxed)).install()
        script(folder)

    assert outcomes(1, partial(probed, False, tmp_path / "saved")) == [None]
    assert outcomes(1, partial(probed, True, "memory://bucket/run")) == [None]


BEYOND_JUDGING = {
    "Replicas have different batches": with_data_drawn_before_any_seed,
    "without an optimizer step": mlp,
    "trains with LocalSGD": by_shares(algorithm=shoal.LocalSGD(2)),
    "is not finite at step 1": by_shares(lambda *batch: mean_loss(*batch) * torch.nan),
    "every gradient is zero": by_shares(lambda *batch: mean_loss(*batch) * 0),
    "Two runs on one process differ": seeded_by_the_clock,
    "do not add up to the batch": by_shares(data=OwnGenerator),
    "chooses its own replicas": on_its_own_device,
    "On 2 replicas the script raised ZeroDivisionError": by_shares(rate=lambda: 1 / (2 - size())),
}


@pytest.mark.parametrize("words", BEYOND_JUDGING)
def test_a_script_that_cannot_be_judged_hears_why(words, tmp_path):
    code, said = check(tmp_path, BEYOND_JUDGING[words], size=2, steps=1)
    assert code == 2, said
    assert words in said
