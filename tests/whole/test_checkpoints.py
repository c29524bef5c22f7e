"""The Checkpointer under the whole-batch loop: a resumed run against one that never stopped."""

import random
import shutil
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import shoal
from tests.support.harness import run
from tests.support.whole import mlp, plain_loss, seed

LENGTH, BATCH, EPOCHS = 30, 7, 3  # Five steps an epoch, of which the last has two rows.


class Augmented(data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        noise = torch.randn(6) * random.random() + np.random.rand()
        return torch.arange(6.0).mul(index).sin() + noise / 10, index % 4


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in torch.randperm(LENGTH).tolist())


class Pools:
    """A batch sampler that shuffles again in mid-epoch, from the stream that dropout moves on."""

    def __iter__(self):
        for pool in torch.arange(LENGTH).split(15):
            yield from (part.tolist() for part in pool[torch.randperm(15)].split(5))


def mixup(samples):
    x, y = data.default_collate(samples)
    return x.lerp(x[torch.randperm(len(x))], np.random.rand() / 2), y


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), BATCH, shuffle=True),
    "generator": lambda: DataLoader(Augmented(), BATCH, True, generator=torch.Generator()),
    "pools": lambda: DataLoader(Augmented(), batch_sampler=Pools()),
    "stream": lambda: DataLoader(Stream(), BATCH),
    "workers": lambda: DataLoader(
        Augmented(), batch_sampler=Pools(), collate_fn=mixup, num_workers=1, persistent_workers=True
    ),
}


class Result(NamedTuple):
    losses: dict
    weights: dict
    next_draw: float


def train(strategy, folder, kind, dropout, is_resumed=False):
    """A first run saves every step. A resumed one starts from another seed, and saves none."""
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("error", shoal.ShoalWarning)
    warnings.filterwarnings("ignore", ".*no indices")
    seed(int(is_resumed))
    model = strategy.distribute(mlp(nn.BatchNorm1d(16), nn.Dropout(dropout)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    objects = {"model": model, "optimizer": optimizer}
    if kind is not None:
        objects["loader"] = loader = strategy.distribute(LOADERS[kind]())
    checkpointer = shoal.Checkpointer(strategy, folder, keep=99, **objects)
    step, losses = checkpointer.restore(), {}

    def all_losses():
        if kind is None:
            yield from (plain_loss(model) for _ in range(step, 10))
        else:
            for _ in range(loader.epoch, EPOCHS):
                yield from (nn.functional.cross_entropy(model(x), y) for x, y in loader)

    for loss in all_losses():
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step := step + 1] = loss.item()
        if not is_resumed and step in STOPS:
            checkpointer.save(step)
    return Result(losses, dict(model.state_dict()), torch.rand(()).item())


STOPS = (4, 5, 8)  # Before the short batch; at an epoch's last batch; in a later epoch.


def copy_of(folder, step):
    """A folder with only that step's checkpoint."""
    (saved,) = [path for path in folder.iterdir() if path.name.lstrip("step-0") == str(step)]
    target = folder.with_name(f"{folder.name}-{step}")
    shutil.copytree(saved, target / saved.name, dirs_exist_ok=True)
    return target


def resume(strategy, folder, kind, dropout, unbroken, tolerance):
    for step in STOPS:
        own = strategy.broadcast(str(copy_of(folder, step)) if strategy.is_chief else None)
        result = train(strategy, own, kind, dropout, is_resumed=True)
        expected = unbroken._replace(losses={s: v for s, v in unbroken.losses.items() if s > step})
        assert expected.losses
        torch.testing.assert_close(
            result, expected, rtol=0, atol=tolerance, msg=lambda m, s=step: f"{kind}, {s}: {m}"
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replicas", "kinds"), [(2, [*LOADERS, None]), (3, ["shuffled"]), (1, ["shuffled"])]
)
def test_a_resume_at_the_same_size_is_bit_equal(tmp_path, replicas, kinds):
    def job(strategy):
        for kind in kinds:
            folder = tmp_path / str(kind)
            resume(strategy, folder, kind, 0.3, train(strategy, folder, kind, 0.3), tolerance=0)

    run(replicas, job)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(3, [1, 2]), (1, [5])])
def test_a_resume_at_another_size_is_equal_to_rounding(tmp_path, before, after):
    kinds = ["shuffled", None]
    unbroken = run(before, lambda s: [train(s, tmp_path / str(k), k, 0.3) for k in kinds])[0]

    def job(strategy):
        for kind, expected in zip(kinds, unbroken, strict=True):
            resume(strategy, tmp_path / str(kind), kind, 0.3, expected, tolerance=1e-9)

    for replicas in after:
        run(replicas, job)


def test_newcomers_share_the_chiefs_stream_though_it_had_drawn_by_itself(tmp_path):
    def job(strategy, saves):
        checkpointer = shoal.Checkpointer(
            strategy, tmp_path, model=(m := strategy.distribute(mlp()))
        )
        if saves and strategy.is_chief:
            random.random()
        checkpointer.save(1) if saves else checkpointer.restore()
        return plain_loss(m).item()

    expected = run(2, job, True)[0]
    assert run(3, job, False) == pytest.approx([expected] * 3, rel=1e-5)


class Turning(data.Sampler):
    """Its order depends on state that no checkpoint has."""

    turns = 0

    def __iter__(self):
        self.turns += 1
        return iter(np.roll(np.arange(LENGTH), self.turns).tolist())


@pytest.fixture
def strategy():
    with shoal.OneDeviceStrategy("cpu") as strategy:
        yield strategy


def saved_in_second_epoch(strategy, folder, plain):
    loader = strategy.distribute(plain)
    list(loader)
    batches = iter(loader)
    next(batches)
    shoal.Checkpointer(strategy, folder, loader=loader).save(1)
    return [y.tolist() for _, y in batches]


def restored(strategy, folder, loader):
    shoal.Checkpointer(strategy, folder, loader=loader).restore()
    return loader


def test_an_iterator_from_before_the_restore_goes_on_from_the_checkpoint(strategy, tmp_path):
    rest = saved_in_second_epoch(strategy, tmp_path, LOADERS["shuffled"]())
    batches = iter(loader := strategy.distribute(LOADERS["shuffled"]()))
    restored(strategy, tmp_path, loader)
    assert ([y.tolist() for _, y in batches], loader.epoch) == (rest, 2)


def test_a_sampler_that_counts_its_passes_resumes_even_after_a_peek(strategy, tmp_path):
    def build():
        return DataLoader(Augmented(), BATCH, sampler=Turning())

    rest = saved_in_second_epoch(strategy, tmp_path, build())
    loader = restored(strategy, tmp_path, strategy.distribute(build()))
    next(iter(loader))
    assert [y.tolist() for _, y in loader] == rest


def test_a_loader_that_does_not_fit_is_refused(strategy, tmp_path):
    saved_in_second_epoch(strategy, tmp_path, plain := LOADERS["shuffled"]())
    with pytest.raises(TypeError, match=r"is a DataLoader.*`distribute\(loader\)`"):
        restored(strategy, tmp_path, plain)
    with pytest.raises(shoal.CheckpointError, match="batch size was 7 and not 8"):
        restored(strategy, tmp_path, strategy.distribute(DataLoader(Augmented(), 8)))
    with pytest.raises(shoal.CheckpointError, match="came from `distribute` in the checkpoint"):
        restored(strategy, tmp_path, strategy.distribute_dataset(plain))
