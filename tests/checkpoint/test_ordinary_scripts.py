"""Scripts as people write them, stopped and resumed. Plain PyTorch gives each step's weights."""

import ast
import copy
import itertools
import json
import random
import runpy
import sys
import time
from collections import deque
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import shoal
from shoal.checkpoint.script import loops
from tests.support import drawn_scripts
from tests.support.resumable import forge, log_and_set_rate

ROWS, BATCHES = 20, 5


class Stopped(Exception):
    pass


class Job:
    """One start of a script. With no strategy it is plain PyTorch, and saves nothing."""

    def __init__(self, strategy=None, folder=None, stop=None):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        self.data = TensorDataset(torch.randn(ROWS, 3).double(), torch.randn(ROWS, 1).double())
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1)).double()
        self.optimizer = optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.loader = DataLoader(self.data, ROWS // BATCHES, shuffle=True)
        self.strategy, self.folder = strategy, folder
        if strategy:
            strategy.distribute(self.model)
        weights, calls = [], itertools.count(1)  # In closures, where no checkpointer looks.
        self.weights, self.is_stopping = lambda: weights, lambda: next(calls) == stop

    def distributed(self):
        return (self.strategy or drawn_scripts.PlainTorch()).distribute(self.loader)

    def restore(self, **options):
        kind = shoal.Checkpointer if self.strategy else drawn_scripts.Unsaved
        objects = {"model": self.model, "optimizer": self.optimizer}
        checkpointer = kind(self.strategy, self.folder, **objects, **options)
        self.save = checkpointer.save
        return checkpointer.restore()

    def backward(self, x, y):
        if self.is_stopping():
            raise Stopped
        (loss := (self.model(x) - y).square().mean()).backward()
        return loss.item()

    def step(self):
        self.optimizer.step(), self.optimizer.zero_grad()
        self.note(self.model)

    def train(self, x, y):
        loss = self.backward(x, y)
        self.step()
        return loss

    def note(self, model):
        self.weights().append(nn.utils.parameters_to_vector(model.parameters()).detach())

    def set_rate(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate

    def sample(self):
        return self.data[torch.randint(ROWS, (4,))]

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        loss = sum((self.model(x) - y).square().sum() for x, y in DataLoader(self.data, 10))
        self.model.train()
        return loss.item()


@pytest.fixture
def strategy():
    with shoal.OneDeviceStrategy("cpu") as strategy:
        yield strategy


def verdict(script, strategy, folder, stop):
    """The job stops before that batch, and again a little later. Returns "exact" or the error."""
    script(plain := Job())
    expected = plain.weights()
    for each in stop, 3, None:
        job, error = Job(strategy, folder, each), None
        try:
            script(job)
        except (Stopped, shoal.CheckpointError) as raised:
            error = raised.with_traceback(None)
        for weights in job.weights():
            assert any(torch.allclose(weights, e, 0, 1e-12) for e in expected), "A step was wrong."
        assert sys.gettrace() is None or not job.weights()
        if not isinstance(error, Stopped):
            break
    if error:
        return str(error)
    torch.testing.assert_close(job.weights()[-1], expected[-1], rtol=0, atol=1e-12)
    return "exact"


class Stopper:
    def __init__(self):
        self.best, self.bad = None, 0

    def is_done(self, score):
        self.bad = 0 if self.best is None or score < self.best - 3 else self.bad + 1
        self.best = min(score, self.best or score)
        return self.bad >= 2


class Trainer:
    def __init__(self, job):
        self.job, self.loader, self.stopper = job, job.loader, Stopper()
        self.epoch = self.step = 0
        self.config = SimpleNamespace(rate=0.1, epochs=9)

    def fit(self):
        self.step = self.job.restore()
        for self.epoch in range(self.epoch, self.config.epochs):  # noqa: B020
            self.train_epoch()
            self.config.rate *= 0.5
            if self.stopper.is_done(self.job.evaluate()):
                break

    def train_epoch(self):
        for x, y in tqdm(self.loader, disable=True):
            self.job.set_rate(self.config.rate)
            self.job.train(x, y)
            self.step += 1
            self.job.save(self.step)


def trainer_class(job):
    Trainer(job).fit()


def one_epoch(job, loader, step):
    total = count = 0
    for x, y in loader:
        total += job.train(x, y)
        count += 1
        job.save(step := step + 1)
    return step, total / count


def plateau_on_the_training_loss(job):
    loader = job.distributed()
    schedule = lr_scheduler.ReduceLROnPlateau(job.optimizer, patience=0, threshold=0.3)
    step = job.restore()
    for _ in loader.epochs(4):
        step, loss = one_epoch(job, loader, step)
        schedule.step(loss)
        job.set_rate(job.optimizer.param_groups[0]["lr"] * (1 + loss / 10))


def best_weights_saved_each_epoch(job):
    start = job.restore()
    best, best_state, bad, recent = float("inf"), None, 0, deque(maxlen=2)
    for epoch in range(start, 9):
        for x, y in job.loader:
            job.train(x, y)
        recent.append(score := job.evaluate())
        job.set_rate(sum(recent) / 400)
        if score < best - 3:
            best, best_state, bad = score, copy.deepcopy(job.model.state_dict()), 0
        elif (bad := bad + 1) == 3:
            break
        job.save(epoch + 1)
    job.model.load_state_dict(best_state)
    job.note(job.model)


def fetches_the_next_batch_early(job):
    step = job.restore()
    x, y = job.sample()
    rate, began = 0.1, time.time()
    while True:
        rate *= 0.9
        job.set_rate(rate)
        job.backward(x, y)
        x, y = job.sample()
        job.step()
        job.save(step := step + 1)
        began = time.time() if step % 2 else began
        if step >= 14:
            break


def helper_that_restarts_the_loader(job):
    def next_batch():
        nonlocal batches
        try:
            return next(batches)
        except StopIteration:
            batches = iter(job.loader)
            return next(batches)

    step = job.restore()
    batches = iter(job.loader)
    while step < 14:
        job.train(*next_batch())
        job.save(step := step + 1)


def enumerates_to_accumulate(job):
    loader, step = job.distributed(), job.restore()
    for _ in loader.epochs(3):
        for index, (x, y) in enumerate(tqdm(loader, disable=True)):
            job.backward(x, y)
            if (index + 1) % 2 == 0 or index + 1 == BATCHES:
                job.step()
                job.save(step := step + 1)


def enumerates_for_the_step(job):
    for epoch in range(job.restore() // BATCHES, 3):
        for index, (x, y) in enumerate(job.loader, 1):
            job.set_rate(0.1 / (step := epoch * BATCHES + index))
            job.train(x, y)
            job.save(step)


def works_at_the_top_of_an_epoch(job):
    loader, schedule = job.distributed(), lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    step, noise = job.restore(), 1.0
    for epoch in loader.epochs(3):
        if epoch:
            schedule.step()
        job.optimizer.param_groups[0]["momentum"] *= 0.9
        noise *= 0.5
        shift = random.random()
        for x, y in loader:
            job.train(x + shift + noise * torch.randn_like(x), y)
            job.save(step := step + 1)


def shuffles_by_hand(job):
    step, rows = job.restore(), list(range(ROWS))
    for _ in range(step // BATCHES, 3):
        random.shuffle(rows)
        order = torch.randperm(ROWS)
        for index in range(step % BATCHES, BATCHES):
            job.train(*job.data[order[rows[4 * index : 4 * index + 4]]])
            job.save(step := step + 1)


def counts_epochs_in_a_while(job):
    step, epoch = job.restore(), 0
    while epoch < 3:
        epoch += 1
        job.set_rate(0.1 / epoch)
        for x, y in job.loader:
            job.train(x, y)
            job.save(step := step + 1)


def skips_through_a_list(job):
    batches = [job.data[start : start + 4] for start in range(0, ROWS, 4)]
    step = job.restore()
    skip = step % BATCHES
    for _ in range(step // BATCHES, 3):
        for x, y in batches:
            if skip:
                skip -= 1
                continue
            job.train(x, y)
            job.save(step := step + 1)


class Reader:
    position = 0

    def read(self, data):
        self.position = (self.position + 3) % 16
        return data[self.position : self.position + 4]


def keeps_a_position_and_a_memory(job):
    reader, memory, state = Reader(), torch.zeros(4, 3).double(), {"level": 1}
    for step in range(job.restore(), 14):
        x, y = reader.read(job.data)
        memory = 0.5 * memory + x
        job.train(memory / state["level"], y)
        if step % 3 == 2:
            state["level"] += 1
            job.model[1].p += 0.1
        job.save(step + 1)


def unfreezes_and_averages_late(job):
    job.model[0].requires_grad_(False)
    scaler, average = torch.amp.GradScaler("cpu", growth_interval=2), swa_utils.AveragedModel
    average, shadow = average(copy.deepcopy(job.model)), None
    for step in range(job.restore(), 14):
        if step == 3:
            job.model[0].requires_grad_(True)
            shadow = {name: each.clone() for name, each in job.model.state_dict().items()}
        job.train(*job.sample())
        for name, each in job.model.state_dict().items() if shadow else ():
            shadow[name].lerp_(each, 0.1)
        if step > 4:
            average.update_parameters(job.model)
        scaler.scale(torch.ones(()))
        job.save(step + 1)
    job.note(average)
    job.model.load_state_dict(shadow)
    job.note(job.model)


def trains_a_critic_more_often(job):
    critic = nn.Linear(1, 1).double()
    critics = optim.Adam(critic.parameters(), 0.1)
    loader, step = job.distributed(), job.restore()
    for _ in loader.epochs(3):
        for index, (x, y) in enumerate(loader):
            critics.zero_grad(), critic(y).square().mean().backward(), critics.step()
            job.backward(x, critic(y))
            if index % 3 == 0:
                job.step()
            job.optimizer.zero_grad()
            job.save(step := step + 1)


def has_two_phases(job):
    step, rate = job.restore(), 0.1
    while step < 4:
        job.train(*job.sample())
        rate *= 0.8
        job.save(step := step + 1)
    scale = 1.0
    while step < 14:
        job.set_rate(rate * (scale := scale * 0.9))
        job.train(*job.sample())
        job.save(step := step + 1)


def cycles(job):
    step = job.restore()
    batches = itertools.cycle(job.loader)
    while step < 14:
        job.train(*next(batches))
        job.save(step := step + 1)


def splits_a_permutation(job):
    step = job.restore()
    for _ in range(step // BATCHES, 3):
        for rows in torch.randperm(ROWS).split(4):
            job.train(*job.data[rows])
            job.save(step := step + 1)


def prefetches_before_the_loop(job):
    step = job.restore()
    batches = itertools.chain.from_iterable(itertools.repeat(job.loader))
    batch = next(batches)
    while step < 14:
        job.train(*batch)
        batch = next(batches)
        job.save(step := step + 1)


def makes_an_average_late(job):
    average = None
    for step in range(job.restore(), 14):
        job.train(*job.sample())
        average = average or swa_utils.AveragedModel(copy.deepcopy(job.model))
        average.update_parameters(job.model)
        job.save(step + 1)
    job.note(average)


def logs_and_counts(job):
    """None of these variables steers, or else the script works it out."""
    loader, step = job.distributed(), job.restore()
    began, losses, steps_in_this_run, mask = time.time(), [], 0, None
    rate, stats = 0.1 * 0.9**step, {"scale": 2, "seen": 0}
    for epoch in loader.epochs(3):
        running, noise = 0.0, 0.1 / (epoch + 1)
        for index, (x, y) in enumerate(tqdm(loader, disable=True)):
            if mask is None:
                mask = torch.ones(3)
            job.set_rate(rate)
            loss = job.train(x * mask + noise, y / stats["scale"])
            losses.append(loss)
            running, rate, steps_in_this_run = running + loss, rate * 0.9, steps_in_this_run + 1
            stats["seen"] += len(x)
            if index % 2 == 0:
                loss = running / (index + 1)
                print(loss, stats["seen"] / (time.time() - began))
            job.save(step := step + 1)
            if steps_in_this_run > 99:
                return


def counts_after_saving(job):
    def fit(step):
        batches = 0
        while step < 14:
            batches += 1
            job.set_rate(0.1 / step)
            job.train(*(each * batches for each in job.sample()))
            job.save(step)
            step, batches = step + 1, 0

    fit(job.restore() + 1)


def accumulates_by_its_count(job):
    job.loader = DataLoader(job.data, 5, shuffle=True)
    loader, step = job.distributed(), job.restore()
    for _ in loader.epochs(4):
        for index, (x, y) in enumerate(loader):
            job.backward(x, y)
            if index % 2 == 1:
                job.step()
                job.save(step := step + 1)


def seeds_each_epoch(job):
    step = job.restore()
    for epoch in range(step // BATCHES, 3):
        order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(epoch))
        for index in range(step % BATCHES, BATCHES):
            job.train(*job.data[order[4 * index : 4 * index + 4]])
            job.save(step := step + 1)


def keeps_its_state_in_tensors(job):
    memory, rate = torch.zeros(4, 3).double(), torch.tensor(0.1)
    for step in range(job.restore(), 14):
        x, y = job.sample()
        job.set_rate(rate.mul_(0.9).item())
        job.train(memory.lerp_(x, 0.5), y)
        job.save(step + 1)


def has_a_default_that_it_replaces(job, mixes=True):
    step, share, weight, state = job.restore(), 1.0, 0.0, SimpleNamespace(scale=1.0)
    while step < 14:
        x, y = job.sample()
        if mixes: share = np.random.beta(1, 1)  # noqa: E701  # fmt: skip
        if step >= 3:
            weight = 0.5 if step < 7 else 0.0
        state.scale = random.random()
        job.train(x * share * state.scale, y + weight)
        job.save(step := step + 1)


def replaces_a_default_now_and_then(job):
    weight = 0.0
    for step in range(job.restore(), 14):
        if step % 4 == 1: weight = step / 10  # noqa: E701  # fmt: skip
        job.train(*(each + weight for each in job.sample()))
        job.save(step + 1)


def uses_a_default_before_it_replaces_it(job):
    weight = 0.0
    for step in range(job.restore(), 14):
        job.set_rate(0.1 + weight)
        weight = 0.1 / (step + 1)
        job.train(*job.sample())
        job.save(step + 1)


class Meter:
    sum = 0.0

    def update(self, value):
        self.sum += value


class Logging:
    """Its meter's `sum`, its `loss` and `step`, and its log's "lr" only seem to steer."""

    def fit(self, job):
        loader, self.step, self.loss = job.distributed(), job.restore(), 0.0
        timer, last = Meter(), time.perf_counter()
        for _ in loader.epochs(3):
            for index, (x, y) in enumerate(loader):
                if job.is_stopping():
                    raise Stopped
                out = {"loss": (job.model(x) - y).square().sum() / 4}
                out["loss"].backward()
                job.step()
                self.loss, self.step = out["loss"].item(), self.step + 1
                timer.update(time.perf_counter() - last)
                if index % 10 == 0:
                    print(self.step)
                if time.perf_counter() - last > 1e-6:
                    logs, last = {}, time.perf_counter()
                    logs["lr"] = job.optimizer.param_groups[0]["lr"]
                job.save(self.step)


def logs_under_names_that_training_uses(job):
    Logging().fit(job)


def train(job):
    """`Job` has a method of this name."""
    rate = 0.1
    for step in range(job.restore(), 14):
        rate *= 0.9
        for _, group in enumerate(job.optimizer.param_groups):
            group["lr"] = rate
        job.train(*job.sample())
        job.save(step + 1)


def trains_in_an_else(job):
    try:
        start = job.restore()
    except KeyError:
        return
    else:
        rate = 0.1
        for step in range(start, 14):
            job.set_rate(rate := rate * 0.9)
            job.train(*job.sample())
            job.save(step + 1)


def skips_through_a_seeded_permutation(job):
    step = job.restore()
    for epoch in range(step // BATCHES, 3):
        own = torch.Generator().manual_seed(epoch)
        for rows in islice(torch.randperm(ROWS, generator=own).split(4), step % BATCHES, None):
            job.train(*job.data[rows])
            job.save(step := step + 1)


def skips_through_a_new_permutation(job):
    step = job.restore()
    for _ in range(step // BATCHES, 3):
        for rows in torch.randperm(ROWS).split(4)[step % BATCHES :]:
            job.train(*job.data[rows])
            job.save(step := step + 1)


def sets_a_constant_once(job):
    step = job.restore()
    weight = 1.0
    while step < 14:
        x, y = job.sample()
        if step == 2:
            weight = 0.5
        job.train(x * weight, y)
        job.save(step := step + 1)


def gets_a_key(job):
    state = {"weight": 1.0}
    for step in range(job.restore(), 14):
        job.train(*(each * state.get("weight") for each in job.sample()))
        state["weight"] *= 0.9
        job.save(step + 1)


class Schedule:
    def __init__(self):
        self.latest = 0.0

    def adjust(self, job, step):
        self.latest = 0.1 / (step + 1)
        job.set_rate(self.latest)


def sets_an_attribute_before_it_uses_it(job):
    schedule = Schedule()
    for step in range(job.restore(), 14):
        schedule.adjust(job, step)
        job.train(*job.sample())
        job.save(step + 1)


def saves_between_two_steps(job):
    critic = nn.Linear(1, 1).double()
    critics = optim.Adam(critic.parameters(), 0.1)

    def take_turn(x, y, step):
        critics.zero_grad(), critic(y).square().mean().backward(), critics.step()
        job.save(step)
        job.train(x, critic(y).detach())

    for step in range(job.restore(), 14):
        take_turn(*job.sample(), step + 1)


def saves_first(job):
    for step in range(job.restore(), 14):
        if step == 0:
            job.optimizer.step()  # With no gradients, it changes nothing.
        job.save(step)
        job.train(*job.sample())


def saves_one_short(job):
    for step in range(job.restore(), 14):
        job.train(*job.sample())
        job.save(step)


def fetches_ahead_in_a_generator(job):
    def ahead(batches):
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held

    loader, step = job.distributed(), job.restore()
    for _ in loader.epochs(3):
        for x, y in ahead(iter(loader)):
            job.train(x, y)
            job.save(step := step + 1)


def steers_through_another_file(job):
    rate = 0.1
    for step in range(job.restore(), 14):
        rate *= 0.9
        log_and_set_rate(job.optimizer, rate, step)
        job.train(*job.sample())
        job.save(step + 1)


def logs_through_another_file(job):
    seen = 0
    for step in range(job.restore(), 14):
        seen += 4
        log_and_set_rate(job.optimizer, 0.1 / (step + 1), seen)
        job.train(*job.sample())
        job.save(step + 1)


def decays_at_the_top_of_an_epoch(job):
    step, noise = job.restore(), 1.0
    for _ in range(step // BATCHES, 4):
        noise *= 0.5
        for x, y in job.loader:
            job.train(x + noise, y)
            job.save(step := step + 1)


def lowers_the_rate_at_the_top_of_an_epoch(job):
    loader, step = job.distributed(), job.restore()
    for _ in loader.epochs(3):
        for group in job.optimizer.param_groups:
            group["lr"] *= 0.9
        for x, y in loader:
            job.train(x, y)
            job.save(step := step + 1)


def skips_bad_batches(job):
    loader, step = job.distributed(), job.restore()
    for _ in loader.epochs(5):
        for x, y in loader:
            score = y.mean()
            if score > 0.3:
                continue
            job.train(x, y)
            job.save(step := step + 1)


def saves_an_epoch_short(job):
    for epoch in range(job.restore(), 3):
        for x, y in job.loader:
            job.train(x, y)
        job.save(epoch)


def switches_at_the_top_of_an_epoch(job):
    step, noise = job.restore(), 1.0
    for epoch in range(step // BATCHES, 4):
        if epoch == 1:
            noise = 0.5
        for x, y in job.loader:
            job.train(x + noise, y)
            job.save(step := step + 1)


def works_out_each_epochs_values(job):
    step, noise, weight = job.restore(), 1.0, 1.0
    for epoch in range(step // BATCHES, 4):
        if epoch >= 1:
            noise = 1 / (epoch + 1)
        scale = 1.0
        scale *= 0.5**epoch
        for _, (x, y) in enumerate(job.loader):
            if step >= 3:
                weight = 0.5
            job.train(x * scale + noise, y * weight)
            job.save(step := step + 1)


RIGHT = [
    *(saves_between_two_steps, saves_first, logs_through_another_file),
    *(works_out_each_epochs_values, skips_bad_batches),
    sets_an_attribute_before_it_uses_it,
    skips_through_a_seeded_permutation,
    *(has_a_default_that_it_replaces, logs_under_names_that_training_uses),
    *(helper_that_restarts_the_loader, skips_through_a_list, accumulates_by_its_count),
    *(logs_and_counts, counts_after_saving, seeds_each_epoch, keeps_its_state_in_tensors),
]
REFUSED = {
    saves_an_epoch_short: "Write `save(epoch + 1)`",
    lowers_the_rate_at_the_top_of_an_epoch: "Step it after the batch loop",
    saves_one_short: "Write `save(step + 1)`",
    fetches_ahead_in_a_generator: "had fetched some ahead",
    steers_through_another_file: "`rate` steers training",
    sets_a_constant_once: "`weight` steers training",
    gets_a_key: "`state.weight` steers training",
    skips_through_a_new_permutation: "in a new order",
    replaces_a_default_now_and_then: "`weight` steers training",
    uses_a_default_before_it_replaces_it: "`weight` steers training",
    train: "`rate` steers training",
    trains_in_an_else: "`rate` steers training",
    trainer_class: "`self.config.rate` steers training",
    plateau_on_the_training_loss: "`count` steers training",
    best_weights_saved_each_epoch: "`best` steers training",
    fetches_the_next_batch_early: "`rate` steers training",
    enumerates_to_accumulate: "has started it again",
    trains_a_critic_more_often: "has started it again",
    enumerates_for_the_step: "has started it again",
    works_at_the_top_of_an_epoch: "Step it after the batch loop",
    shuffles_by_hand: "`order` steers training",
    counts_epochs_in_a_while: "it was 2, and is 1",
    keeps_a_position_and_a_memory: "`memory` steers training",
    unfreezes_and_averages_late: "`shadow`",
    has_two_phases: "`rate` steers training",
    cycles: "while True: yield from",
    splits_a_permutation: "would repeat steps",
    prefetches_before_the_loop: "`batch` steers training",
    makes_an_average_late: "`average`",
}


@pytest.mark.parametrize("stop", [12, 6, 2])
@pytest.mark.parametrize("script", RIGHT)
@pytest.mark.extra_for(stop=2)  # The same place in an epoch as 12.
def test_a_right_script_ends_with_the_unbroken_weights(script, stop, strategy, tmp_path):
    assert verdict(script, strategy, tmp_path, stop) == "exact"


@pytest.mark.parametrize("script", REFUSED)
def test_a_script_that_would_go_astray_is_refused_before_a_wrong_step(script, strategy, tmp_path):
    assert REFUSED[script] in verdict(script, strategy, tmp_path, 8)


@pytest.mark.parametrize("script", [decays_at_the_top_of_an_epoch, switches_at_the_top_of_an_epoch])
def test_a_value_that_the_next_epoch_would_lack_is_refused(script, strategy, tmp_path):
    assert "`noise` steers training" in verdict(script, strategy, tmp_path, 2 * BATCHES + 1)


WRAPPED = """
from itertools import count, cycle, islice

def forever(loader):
    while True:
        yield from loader

loader, other = job.distributed(), type(job.loader)(job.data, 10, shuffle=True)
step, debug, limit, endless = job.restore(), False, None, forever(other)
for epoch in loader.epochs(3):
    {above}
    for {head}:
        {before}
        job.backward(*batch)
        if {steps}:
            job.step()
        step += 1
        {after}
        if {steps}:
            job.save(step)
        {last}
"""
COUNTED = "i, batch in enumerate(loader)"
LONG, AGAIN, CYCLE = "would run long", "has started it again", "while True: yield from"
ENDED = "before the loop was cut short"
STOPS = 3, 4, 5, 6, 8  # At and around the ends of short and whole epochs.
WRAPPINGS = [
    (LONG, {"head": "batch in islice(loader, 3)"}),
    (LONG, {"head": "_, batch in zip(range(3), loader)"}),
    (LONG, {"above": "some = enumerate(islice(loader, 0, 3))", "head": "_, batch in some"}),
    (AGAIN, {"before": "if i == 3: break"}),
    (AGAIN, {"before": "if i > 2: continue"}),
    (AGAIN, {"head": "batch, i in zip(loader, count())", "after": "if i >= 2: break"}),
    (AGAIN, {"steps": "(i + 1) % 2 == 0 or i + 1 == len(job.loader)"}),
    (AGAIN, {"before": "is_last = i == 4", "steps": "i % 2 or is_last"}),
    (CYCLE, {"head": "batch in cycle(loader)", "after": "if step % 12 == 0: break"}),
    (CYCLE, {"head": "_, batch in zip(loader, cycle(other))"}),
    (ENDED, {"before": "if step == 3 * epoch + 3: break"}),
    (ENDED, {"head": "batch in islice(loader, 3 * epoch + 3 - step)"}),
    (ENDED, {"last": "if step % 3 == 0: break"}),
    (ENDED, {"last": "if i == 3: break", "steps": "i == 3"}),
    (AGAIN, {"head": "i, batch in enumerate(loader, 1)", "before": "if i > 4: break"}),
    # The repairs that those name.
    ("exact", {"after": "if step % 3 == 0: break"}),
    ("exact", {"head": "i, batch in enumerate(loader, step % 5)", "steps": "i % 2 or i == 4"}),
    ("exact", {"head": "_, batch in zip(loader, endless)"}),
    # Counts and limits that change nothing.
    ("exact", {"head": "batch in islice(loader, limit)"}),
    ("exact", {"head": "_, batch in zip(range(5), loader)"}),
    ("exact", {"head": "batch in islice(loader, 13 - step)"}),
    ("exact", {"before": "if i == 5 or i == limit or (debug and i == 1): break"}),
    ("exact", {"before": "if step >= 8: break"}),
    ("exact", {"last": "if i % 2: continue"}),
    ("exact", {"above": "cycle = iter", "head": "batch in cycle(loader)"}),
    ("exact", {"head": "batch, _ in zip(loader, cycle([0] * 5))"}),
]


@pytest.mark.parametrize(("expected", "parts"), WRAPPINGS, ids=str)
def test_what_wraps_a_loader_is_exact_or_refused_at_each_stop(expected, parts, strategy, tmp_path):
    parts = dict.fromkeys(["above", "before", "after", "last"], "") | parts
    path = tmp_path / "train.py"
    path.write_text(WRAPPED.format_map({"head": COUNTED, "steps": True} | parts))

    def script(job):
        try:
            runpy.run_path(str(path), {"job": job})
        finally:
            del job.save  # The script's globals linger, and the checkpointer must not.

    verdicts = {verdict(script, strategy, tmp_path / str(stop), stop) for stop in STOPS}
    assert all(expected in each for each in verdicts - {"exact"}), verdicts
    assert any(expected in each for each in verdicts)


def test_a_cycle_that_would_end_the_job_is_refused(strategy, tmp_path):
    def script(job):
        step = job.restore()
        for x, y in itertools.cycle(job.loader):
            job.train(x, y)
            job.save(step := step + 1)
            if step == 14:
                break

    assert CYCLE in verdict(script, strategy, tmp_path, BATCHES + 1)


def test_a_limit_far_ahead_is_refused(strategy, tmp_path):
    def script(job):
        loader, step = DataLoader(range(10**5)), job.restore()
        for index, _ in enumerate(loader):
            if index == 50_000:
                break
            job.train(*job.sample())
            job.save(step := step + 1)

    with pytest.raises(Stopped):
        script(Job(strategy, tmp_path, 3))
    with pytest.raises(shoal.CheckpointError, match=AGAIN):
        script(Job(strategy, tmp_path, 2))


class Traced(TensorDataset):
    def __getitem__(self, index):
        assert sys.gettrace() is None
        return super().__getitem__(index)


def test_a_loaders_workers_are_not_traced(strategy, tmp_path):
    def script(job):
        loader, step = DataLoader(Traced(*job.data.tensors), 4, num_workers=1), job.restore()
        for _, (x, y) in enumerate(loader):
            job.train(x, y)
            job.save(step := step + 1)

    with pytest.raises(Stopped):
        script(Job(strategy, tmp_path, 3))
    script(Job(strategy, tmp_path))


def test_code_on_the_way_to_the_loop_is_not_examined(strategy, tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("for step in range(3):\n    pass\n")
    (path := tmp_path / "train.py").write_text(
        "step = job.restore()\n"
        "import imported_late\n"
        "for _ in range(1000):\n"
        "    pass\n"
        "for _, (x, y) in enumerate(job.loader):\n"
        "    job.train(x, y)\n"
        "    job.save(step := step + 1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Stopped):
        runpy.run_path(str(path), {"job": Job(strategy, tmp_path / "run", 3)})
    del sys.modules["imported_late"]
    examined, nesting = [], loops._nesting
    monkeypatch.setattr(loops, "_nesting", lambda *args: examined.append(args) or nesting(*args))
    with patch("ast.parse", wraps=ast.parse) as parse:
        runpy.run_path(str(path), {"job": Job(strategy, tmp_path / "run")})
    del sys.modules["imported_late"]
    assert "range(3):\\n    pass" not in str(parse.call_args_list)
    assert len(examined) < 100


def test_a_checkpoint_that_noted_no_values_resumes(strategy, tmp_path):
    with pytest.raises(Stopped):
        seeds_each_epoch(Job(strategy, tmp_path, 3))
    path = tmp_path / "step-000000002/shoal-state.json"
    state = json.loads(path.read_text())
    outline = state["replicas"][0]["shoal-script"]
    outline["dict"] = [pair for pair in outline["dict"] if pair[0] != "values"]
    forge(path, json.dumps(state).encode())
    seeds_each_epoch(job := Job(strategy, tmp_path))
    assert len(job.weights()) == 3 * BATCHES - 2


def test_only_the_scripts_own_frames_are_searched(strategy, tmp_path):
    library = {"__name__": "runner"}
    source = "def run(main, own):\n    main()\n"
    exec(compile(source, str(tmp_path / "site-packages/runner/core.py"), "exec"), library)

    class Private:
        def state_dict(self):
            pytest.fail("A library's variable was read.")

        load_state_dict = state_dict

    library["run"](lambda: seeds_each_epoch(Job(strategy, tmp_path / "run")), Private())
