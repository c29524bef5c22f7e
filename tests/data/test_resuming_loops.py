"""Loops with more than one pass open resume exactly, from every step of their first two epochs."""

import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import shoal
from tests.support.harness import case

STEPS = 3  # In an epoch.


def forever(loader):
    while True:
        yield from loader


def evaluate(loader):
    with torch.no_grad():
        list(loader)


def zipped(pair):
    def loop(job):
        lasting = forever(job.short)
        for _ in job.epochs():
            for batches in zip(*pair(job, lasting), strict=False):
                job.train(*batches)
                job.save()

    return loop


def with_an_iterator_for_each_epoch(job):
    for _ in job.epochs():
        others = iter(job.long)
        for x in job.loader:
            job.train(x, next(others))
            job.save()


def evaluating_after_each_step(job):
    for _ in job.epochs():
        for x in job.loader:
            job.train(x)
            evaluate(job.loader)
            next(iter(job.loader))
            job.save()


def evaluating_before_each_step(job):
    for _ in job.epochs():
        for x in job.loader:
            evaluate(job.loader)
            job.train(x)
            job.save()


def evaluating_between_calls_of_next(job):
    batches = forever(job.loader)
    while job.step < 3 * STEPS:
        job.train(next(batches))
        evaluate(job.loader)
        job.save()


def evaluating_after_an_epoch_whose_iterator_is_held(job):
    while job.step < 3 * STEPS:
        batches = iter(job.loader)
        for _ in range(STEPS):
            job.train(next(batches))
        evaluate(job.loader)
        job.save()


LOOPS = {
    "zip, shorter first": zipped(lambda job, _: (job.loader, job.long)),
    "zip, longer first": zipped(lambda job, _: (job.long, job.loader)),
    "a new generator last": zipped(lambda job, _: (job.loader, forever(job.short))),
    "a new generator first": zipped(lambda job, _: (forever(job.short), job.loader)),
    "a lasting generator last": zipped(lambda job, lasting: (job.loader, lasting)),
    "a lasting generator first": zipped(lambda job, lasting: (lasting, job.loader)),
    "both generators": zipped(lambda job, lasting: (job.loader, lasting, forever(job.long))),
    "an iterator for each epoch": with_an_iterator_for_each_epoch,
    "evaluating after": evaluating_after_each_step,
    "evaluating before": evaluating_before_each_step,
    "evaluating with next": evaluating_between_calls_of_next,
    "evaluating between epochs": evaluating_after_an_epoch_whose_iterator_is_held,
}


class Job:
    def __init__(self, strategy, way, folder, saves):
        torch.manual_seed(0)
        wrap = getattr(strategy, way, lambda plain: plain)
        plains = (DataLoader(range(2 * n), 2, shuffle=True) for n in (STEPS, 2, 5))
        self.loader, self.short, self.long = map(wrap, plains)
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        if way == "distribute_dataset":
            self.model, self.optimizer = strategy.prepare(self.model, self.optimizer)
        else:
            self.model = strategy.distribute(self.model)
        self.epoch, self.rows, self.saves = torch.tensor(0), {}, saves
        named = {"model": self.model, "optimizer": self.optimizer, "epoch": self.epoch}
        self.checkpointer = shoal.Checkpointer(strategy, folder, keep=99, **named)
        self.step = self.checkpointer.restore()

    def epochs(self):
        while self.epoch < 3:
            yield
            self.epoch += 1

    def train(self, *batches):
        self.optimizer.zero_grad()
        self.model(batches[0].float()[:, None]).mean().backward()
        self.optimizer.step()
        self.step += 1
        self.rows[self.step] = [each.tolist() for each in batches]

    def save(self):
        if self.saves and self.step <= 2 * STEPS:
            self.checkpointer.save(self.step)


@pytest.mark.parametrize("way", ["plain", "distribute", "distribute_dataset"])
@pytest.mark.parametrize("loop", LOOPS)
def test_every_step_resumes(tmp_path, way, loop):
    def rows(folder, saves):
        with shoal.OneDeviceStrategy("cpu") as strategy:
            job = Job(strategy, way, folder, saves)
            LOOPS[loop](job)
            return job.rows

    unbroken = rows(tmp_path / "all", saves=True)
    assert len(unbroken) == 3 * STEPS
    for step, saved in sorted((int(p.name[5:]), p) for p in tmp_path.glob("all/step-*")):
        shutil.copytree(saved, tmp_path / str(step) / saved.name)
        with case(f"step {step}"):
            rest = {later: each for later, each in unbroken.items() if later > step}
            assert rows(tmp_path / str(step), saves=False) == rest


def test_a_pass_that_outlives_its_strategy_leaves_later_draws_alone():
    with shoal.OneDeviceStrategy("cpu") as strategy:
        batches = iter(strategy.distribute_dataset(DataLoader(range(6), 2)))
        next(batches)
    torch.manual_seed(7)
    del batches  # As the collector might, at any time.
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))
