"""A script resumes exactly with only its model and optimizer named, or is refused before a step."""

import copy
import itertools
import os
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader, Sampler, TensorDataset

import shoal
from tests.support import drawn_scripts
from tests.support.harness import assert_all_raised, attempt, run

ROWS, BATCHES = 16, 4


class Stopped(Exception):
    pass


class Job:
    """One start of a script. With no strategy it is plain PyTorch, and saves nothing."""

    def __init__(self, strategy=None, folder=None, stop=None):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        self.data = TensorDataset(torch.randn(ROWS, 3).double(), torch.randn(ROWS, 1).double())
        layers = nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1)
        self.model = nn.Sequential(*layers).double()
        self.optimizer = optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.strategy, self.folder, self.stop = strategy, folder, stop
        self.steps, self.start = 0, 0
        if strategy:
            strategy.distribute(self.model)

    def loader(self, is_distributed=False, **options):
        plain = DataLoader(self.data, ROWS // BATCHES, "sampler" not in options, **options)
        if not is_distributed:
            return plain
        return self.strategy.distribute(plain) if self.strategy else drawn_scripts.Counted(plain)

    def restore(self, **options):
        kind = shoal.Checkpointer if self.strategy else drawn_scripts.Unsaved
        objects = {"model": self.model, "optimizer": self.optimizer}
        self.checkpointer = kind(self.strategy, self.folder, **objects, **options)
        self.steps = self.start = self.checkpointer.restore()
        return self.steps

    def backward(self, x, y):
        self.halt()
        (self.model(x) - y).square().mean().backward()
        self.steps += 1

    def train(self, x, y):
        self.backward(x, y)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, **options):
        self.checkpointer.save(self.steps, **options)

    def halt(self):
        if self.steps == self.stop:
            raise Stopped

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for x, _ in DataLoader(self.data, 8):
                self.model(x)
        self.model.train()


@pytest.fixture
def strategy():
    with shoal.OneDeviceStrategy("cpu") as strategy:
        yield strategy


def interrupt(script, strategy, folder, stop):
    """Returns the job that is to resume."""
    with pytest.raises(Stopped):
        script(Job(strategy, folder, stop))
    return Job(strategy, folder)


def assert_resumes(script, strategy, folder, stop, start=None):
    extra = script(resumed := interrupt(script, strategy, folder, stop))
    assert resumed.start == (stop if start is None else start)
    expected = script(plain := Job())
    assert resumed.steps == plain.steps
    states = [[job.model.state_dict(), e or []] for job, e in [(resumed, extra), (plain, expected)]]
    torch.testing.assert_close(*states, rtol=0, atol=1e-12)


def assert_refused(script, strategy, folder, stop, phrase):
    job = interrupt(script, strategy, folder, stop)
    with pytest.raises(shoal.CheckpointError, match=phrase):
        script(job)
    assert job.steps <= job.start + 1
    saved = Job(strategy, folder)
    shoal.Checkpointer(strategy, folder, model=saved.model).restore()
    torch.testing.assert_close(job.model.state_dict(), saved.model.state_dict(), rtol=0, atol=0)


def by_step(job, loader, epochs=3):
    for _ in range(job.steps // BATCHES, epochs):
        for x, y in loader:
            job.train(x, y)
            job.save()


# ---- Loaders ----


class Rotating(Sampler):
    passes = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.passes += 1
        return iter(torch.arange(ROWS).roll(3 * self.passes).tolist())


LOADERS = {
    "plain": lambda job: job.loader(),
    "distributed": lambda job: job.loader(True),
    "own generator": lambda job: job.loader(generator=torch.Generator().manual_seed(3)),
    "plain with a counting sampler": lambda job: job.loader(sampler=Rotating()),
    "distributed with a counting sampler": lambda job: job.loader(True, sampler=Rotating()),
    "persistent workers": lambda job: job.loader(num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("stop", [6, 4])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_that_is_not_named(kind, stop, strategy, tmp_path):
    def script(job):
        loader = LOADERS[kind](job)
        job.restore()
        by_step(job, loader)

    assert_resumes(script, strategy, tmp_path, stop)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_loader_that_is_made_in_each_epoch(is_distributed, strategy, tmp_path):
    def script(job):
        for _ in range(job.restore() // BATCHES, 3):
            for x, y in job.loader(is_distributed):
                job.train(x, y)
                job.save()

    assert_resumes(script, strategy, tmp_path, 6)


def test_an_endless_loader_and_one_that_is_only_sampled(strategy, tmp_path):
    def endless(loader):
        while True:
            yield from loader

    def script(job):
        batches, samples = endless(job.loader()), job.loader()
        for _ in range(job.restore(), 11):
            job.train(*next(batches))
            next(iter(samples))
            job.save()

    assert_resumes(script, strategy, tmp_path, 6)


def test_an_evaluation_before_the_loop_draws_nothing_a_second_time(strategy, tmp_path):
    def script(job):
        loader = job.loader()
        job.restore()
        job.evaluate()
        by_step(job, loader)

    assert_resumes(script, strategy, tmp_path, 6)


@pytest.mark.parametrize("stop", [3, 4, 6])
def test_epochs_go_on_from_the_restored_one(stop, strategy, tmp_path):
    def script(job):
        loader, schedule = job.loader(True), StepLR(job.optimizer, 1, 0.5)
        job.restore()
        for phase in (1, 2):
            for _ in loader.epochs(phase):
                for x, y in loader:
                    job.train(x, y)
                    job.save()
                if phase == 2:
                    schedule.step()

    assert_resumes(script, strategy, tmp_path, stop)


def test_epochs_that_are_cut_short_and_saved_at_their_end(strategy, tmp_path):
    def script(job):
        loader = job.loader(True)
        job.restore(**{"data": loader} if job.strategy else {})
        for _ in loader.epochs(4):
            for x, y in itertools.islice(loader, 2):
                job.train(x, y)
            job.save()

    assert_resumes(script, strategy, tmp_path, 4)


def test_epochs_of_the_per_replica_loop(tmp_path):
    def script(strategy, folder, stop=None):
        job = Job(stop=stop)
        strategy.prepare(job.model, job.optimizer)
        batches = strategy.distribute_dataset(job.loader())
        job.strategy, job.folder = strategy, tmp_path / folder
        job.restore()
        for _ in batches.epochs(3):
            for x, y in batches:
                job.train(x, y)
                job.save()
        return job.steps, job.model.state_dict()

    assert_all_raised(attempt(2, script, "broken", 6), Stopped)
    resumed, unbroken = run(2, script, "broken"), run(2, script, "unbroken")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def starts_again(job):
    loader = job.loader()
    job.restore()
    for _ in range(3):
        for x, y in loader:
            job.train(x, y)
            job.save()


def counts_from_zero(job):
    job.restore()
    for _ in range(12):
        job.train(*job.data[:4])
        job.save()


def skips_by_itself(job):
    loader = job.loader()
    for _ in range(job.restore() // BATCHES, 3):
        for x, y in itertools.islice(loader, job.steps % BATCHES, None):
            job.train(x, y)
            job.save()


def skips_the_end_of_an_epoch(job):
    loader, schedule = job.loader(), StepLR(job.optimizer, 1)
    for _ in range(job.restore() // BATCHES, 3):
        for x, y in loader:
            job.train(x, y)
            job.save()
        schedule.step()


def loops_over_a_list(job, skips=False):
    batches = [job.data[start : start + 4] for start in range(0, ROWS, 4)]
    for _ in range(job.restore() // BATCHES, 3):
        remaining = batches[job.steps % BATCHES :] if skips else batches
        for x, y in remaining:
            job.train(x, y)
            job.save()


@pytest.mark.parametrize(("stop", "skips"), [(4, False), (6, True)])
def test_a_list_that_is_resumed_between_epochs_or_sliced(stop, skips, strategy, tmp_path):
    assert_resumes(partial(loops_over_a_list, skips=skips), strategy, tmp_path, stop)


def makes_the_scheduler_late(job):
    job.restore()
    schedule = LambdaLR(job.optimizer, lambda step: 0.9**step)
    for _ in range(job.steps, 12):
        job.train(*job.data[:4])
        schedule.step()
        job.save()


@pytest.mark.parametrize(
    ("script", "stop", "phrase"),
    [
        (starts_again, 6, r"started again at 0.*loader\.epochs\(n\)"),
        (starts_again, 8, "started again at 0"),
        (counts_from_zero, 1, "started again at 0"),
        (skips_by_itself, 5, "skipped batches as well"),
        (skips_the_end_of_an_epoch, 4, "would skip the code after the batch loop"),
        (loops_over_a_list, 6, "started again at its first item"),
        (makes_the_scheduler_late, 5, r"`schedule`.*Make it before"),
    ],
)
def test_what_cannot_resume_is_refused_before_a_step(script, stop, phrase, strategy, tmp_path):
    assert_refused(script, strategy, tmp_path, stop, phrase)


def test_a_loop_that_is_meant_to_start_again(strategy, tmp_path):
    counts_from_zero(Job(strategy, tmp_path))
    shoal.allow("restarted_loop")
    counts_from_zero(job := Job(strategy, tmp_path))
    assert job.steps == 24


def test_an_iterator_from_before_the_checkpointer_is_refused_at_the_first_write(strategy, tmp_path):
    job = Job(strategy, tmp_path)
    batches = iter(job.loader())
    job.restore(every=2)
    with pytest.raises(shoal.CheckpointError, match=r"`batches`.*after `restore\(\)`"):
        by_step(job, batches)
    assert job.steps == 2


# ---- Other objects ----


def test_whatever_training_changes_is_saved_and_nothing_else(strategy, tmp_path):
    def script(job):
        teacher, average = copy.deepcopy(job.model), copy.deepcopy(job.model)
        shadow = {name: each.detach().clone() for name, each in job.model.named_parameters()}
        scale = nn.Parameter(torch.ones(()).double())
        second, noise, total = optim.Adam([scale], 0.1), np.random.default_rng(1), torch.zeros(())
        schedule = LambdaLR(job.optimizer, lambda step: 0.9**step)
        for step in range(job.restore(), 9):
            if step == 2:
                job.model[0].bias.requires_grad_(False), job.model[1].eval()
            x, y = job.data[noise.integers(ROWS, size=4)]
            (scale * 2 - 1).square().backward(), second.step(), second.zero_grad()
            job.train(x * scale.detach(), y + teacher[0](x).detach().mean())
            schedule.step(), total.add_(step)
            for (name, new), old in zip(
                job.model.named_parameters(), average.parameters(), strict=True
            ):
                old.data.lerp_(new.data, 0.3)
                shadow[name] = shadow[name].lerp(new.detach(), 0.1)
            job.save()
        return [average.state_dict(), shadow, scale, total]

    assert_resumes(script, strategy, tmp_path, 5)
    saved = {path.stem for path in tmp_path.glob("step-*/*.safetensors")}
    assert saved == {"model", "found-average", "shoal-state"}


def test_an_object_that_differed_between_replicas_refuses_another_size(tmp_path):
    def restore(strategy):
        total = torch.tensor(float(strategy.replica_id))
        checkpointer = shoal.Checkpointer(strategy, tmp_path, total=total)
        checkpointer.save(checkpointer.restore() + 1)

    run(2, restore)
    assert_all_raised(attempt(3, restore), shoal.CheckpointError, "`total` differed", "lost_state")


# ---- Accumulation ----


def accumulates(job, every, force_at=None):
    for step in range(job.restore(every=every), 12):
        job.backward(*job.data[step : step + 4])
        if job.steps % 4 == 0:
            job.optimizer.step(), job.optimizer.zero_grad(set_to_none=False)
        job.save(force=job.steps == force_at)


def test_a_step_that_is_due_waits_for_the_optimizer(strategy, tmp_path):
    assert_resumes(partial(accumulates, every=5), strategy, tmp_path, 11, start=8)


def test_a_step_that_is_forced_keeps_its_gradients(strategy, tmp_path):
    assert_resumes(partial(accumulates, every=100, force_at=6), strategy, tmp_path, 7, start=6)


def test_gradients_that_a_gan_throws_away_hold_up_no_save(strategy, tmp_path):
    job = Job(strategy, tmp_path)
    critic = nn.Linear(1, 1).double()
    critics = optim.Adam(critic.parameters())
    job.restore(critic=critic, critics=critics, keep=9)
    for step in range(1, 5):
        x, y = job.data[:4]
        critics.zero_grad(), critic(y).mean().backward(), critics.step()
        job.optimizer.zero_grad(), critic(job.model(x)).mean().backward(), job.optimizer.step()
        job.checkpointer.save(step)
    assert len([*tmp_path.glob("step-*")]) == 4


def test_one_replica_that_is_told_to_stop_finishes_its_accumulation(tmp_path):
    def script(strategy):
        job = Job(strategy, tmp_path)
        job.halt = lambda: job.steps == 5 and os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(SystemExit):
            accumulates(job, every=100)

    run(1, script)
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000008"]


def test_a_save_that_no_optimizer_step_can_follow_does_not_wait(strategy, tmp_path):
    job = Job(strategy)
    job.train(*job.data[:4])
    saver = shoal.Checkpointer(strategy, tmp_path, keep=9, model=job.model, optimizer=job.optimizer)
    for step in 1, 2:  # Training has ended, and left its gradients.
        saver.save(step)
    job.model(job.data[:4][0]).sum().backward()
    saver.save(3)  # No loop is around this.
    assert len([*tmp_path.glob("step-*")]) == 3


# ---- The code after `save` ----


def works_after_save(job, every=1, stops_in_tail=False):
    schedule = LambdaLR(job.optimizer, lambda step: 0.9**step)
    step = job.restore(every=every)
    while True:
        job.train(*job.data[step : step + 4])
        with torch.no_grad():
            job.save()
        if stops_in_tail:
            job.halt()
        schedule.step()
        if (step := step + 1) % 3 == 0:
            job.evaluate()
        if step == 10:
            break


@pytest.mark.parametrize("every", [1, 6])
def test_a_checkpoint_holds_what_the_code_after_save_did(every, strategy, tmp_path):
    assert_resumes(partial(works_after_save, every=every), strategy, tmp_path, 6)
    assert sys.gettrace() is None


def test_a_step_whose_tail_was_cut_short_is_passed_over(strategy, tmp_path):
    script = partial(works_after_save, every=3, stops_in_tail=True)
    assert_resumes(script, strategy, tmp_path, 6, start=3)
    assert not [*tmp_path.glob("unended-*")]


def test_a_first_step_that_was_cut_short_still_gives_its_weights(strategy, tmp_path):
    script = partial(works_after_save, every=3, stops_in_tail=True)
    job = interrupt(script, strategy, tmp_path, 3)
    with pytest.raises(shoal.CheckpointError, match=r"delete \S*unended-step-000000003"):
        script(job)
    assert shoal.Checkpointer(strategy, tmp_path, model=job.model).restore() == 3


@pytest.mark.parametrize("stop", [1, 5])
def test_a_loop_that_saves_first(stop, strategy, tmp_path):
    def script(job):
        for step in range(job.restore(), 8):
            job.save()
            job.train(*job.data[step : step + 4])

    assert_resumes(script, strategy, tmp_path, stop)


# ---- Two checkpointers ----


def two_halves(strategy, folder, signal_at=None, dies_between=None):
    job = Job(strategy)
    body, head = job.model[0], job.model[2]
    optimizers = [optim.Adam(each.parameters()) for each in (body, head)]
    first = shoal.Checkpointer(strategy, folder / "a", every=4, m=body, o=optimizers[0])
    second = shoal.Checkpointer(strategy, folder / "b", every=4, m=head, o=optimizers[1])
    archive = shoal.Checkpointer(strategy, folder / "c", every=100, m=body, o=optimizers[0])
    if any(steps := [first.restore(), second.restore()]):
        return steps
    for step in range(1, 12):
        job.backward(*job.data[:4])
        for each in optimizers:
            each.step(), each.zero_grad()
        archive.save(step)
        first.save(step)
        if step == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if step == dies_between:
            raise Stopped
        second.save(step)


def test_after_sigterm_all_that_resume_do_so_from_one_step(tmp_path):
    def script(strategy):
        with pytest.raises(SystemExit):
            two_halves(strategy, tmp_path, signal_at=5)

    run(2, script)
    assert run(2, two_halves, tmp_path) == [[6, 6]] * 2


def test_two_that_would_resume_from_different_steps_are_refused(strategy, tmp_path):
    with pytest.raises(Stopped):
        two_halves(strategy, tmp_path, dies_between=8)
    with pytest.raises(shoal.CheckpointError, match=r"from step 8, and \S+ from step 4"):
        two_halves(strategy, tmp_path)


# ---- All of it together ----


@pytest.mark.parametrize(
    "seed", [0, 1, 300, 361, *(pytest.param(n, marks=pytest.mark.extra) for n in range(2, 8))]
)
def test_a_drawn_script_ends_exactly_or_is_refused_before_a_wrong_step(seed, tmp_path):
    outcome = drawn_scripts.judge(parts := drawn_scripts.draw(seed), tmp_path)
    allowed = ["exact"] if parts.loop in ("epochs", "loader.epoch") else ["exact", "refused"]
    assert outcome.verdict in allowed, f"{outcome.detail}\n{drawn_scripts.source(parts)}"
