"""One training function gives one process's weights under every strategy."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import shoal
from tests.support.harness import outcomes
from tests.support.models import (
    Plain,
    assert_same_as_one_process,
    everything,
    loader,
    network,
)
from tests.support.strategies import STRATEGIES, cpus, trainer


def with_a_scheduler(strategy):
    model = network()
    model, optimizer = strategy.prepare(model, optim.AdamW(model.parameters(), 0.01))
    scheduler, epoch = (
        optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        trainer(strategy, model, optimizer),
    )
    losses = [(epoch(), scheduler.step())[0] for _ in range(2)]
    return losses, everything(model, optimizer)


def changed_between_runs(strategy):
    model = network()
    model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.05, momentum=0.9))
    epoch = trainer(strategy, model, optimizer)
    epoch()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    assert model.eval() is model
    epoch()
    model.train().load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    model[0].requires_grad_(False)
    model[3].momentum = 0.5
    epoch()
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    epoch()
    assert type(copy.deepcopy(model)) is nn.Sequential
    return everything(model, optimizer)


def stepped_outside_run(strategy):
    model = network()
    model, optimizer = strategy.prepare(model, optim.AdamW(model.parameters()))
    for index, batch in enumerate(strategy.distribute_dataset(loader())):
        with strategy.no_sync() if index == 0 else torch.enable_grad():
            strategy.run(lambda x, y: F.cross_entropy(model(x), y).backward(), batch)
        if index:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return everything(model, optimizer)


def after_a_failure(strategy):
    model = network(norm=False)
    model, optimizer = strategy.prepare(model, optim.AdamW(model.parameters()))

    def fail():
        strategy.weigh(1 + strategy.replica_id)
        with strategy.no_sync():
            model(torch.ones(1, 6).double()).sum().backward()
        raise KeyError

    with pytest.raises(KeyError):
        strategy.run(fail)
    return trainer(strategy, model, optimizer)(), everything(model, optimizer)


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize(
    "train", [with_a_scheduler, changed_between_runs, stepped_outside_run, after_a_failure]
)
def test_the_same_answer(name, train):
    processes, build = STRATEGIES[name]
    results = outcomes(processes, lambda: train(build())) if processes else [train(build())]
    assert not any(isinstance(result, Exception) for result in results), results
    assert_same_as_one_process(results, train(Plain()))


def test_a_lazy_model_is_prepared_at_its_first_call():
    def train(strategy):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3)).double()
        model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
        trainer(strategy, model, optimizer)()
        return model.state_dict()

    assert_same_as_one_process(
        [train(shoal.MirroredStrategy(cpus(3)))], train(shoal.auto_strategy())
    )


@pytest.mark.parametrize("misuse", ["the original model", "a scheduler"])
def test_what_replicas_must_not_share_is_refused(misuse):
    strategy, original = shoal.MirroredStrategy(cpus(2)), nn.Linear(1, 1)
    _, optimizer = strategy.prepare(original, optim.SGD(original.parameters(), 0.1))
    if misuse == "a scheduler":
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, partial(pow, 0.5))
        with pytest.raises(shoal.MismatchError, match="outside `run`"):
            strategy.run(lambda: (optimizer.step(), scheduler.step()))
    else:
        with pytest.raises(RuntimeError, match="what `prepare` returned"):
            strategy.run(lambda: original(torch.ones(1)).backward())


class Tempered(nn.Sequential):
    def __init__(self):
        super().__init__(*network())
        self.settings = {"temperature": 1.0}
        self[0].weight.register_hook(lambda grad: grad * 0.5)

    def forward(self, x):
        return super().forward(x) / self.settings["temperature"]


@pytest.mark.parametrize("name", ["mirrored", "central"])
def test_scalers_hooks_attributes_and_held_parameters(name):
    def train(strategy):
        model = Tempered()
        model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1, 0.9))
        model, scaler = model.to("cpu"), torch.amp.GradScaler("cpu", init_scale=4.0)
        held = list(model.parameters())

        def backward(x, y):
            scaler.scale(F.cross_entropy(model.train()(x), y)).backward()

        for batch in strategy.distribute_dataset(loader()):
            optimizer.zero_grad()
            strategy.run(backward, batch)
            scaler.step(optimizer)
            scaler.update()
            model.eval()
            strategy.run(lambda x, _: model(x), batch)
            held[0].data.clamp_(-0.2, 0.2)
            model.settings["temperature"] *= 2
        return everything(model, optimizer)

    assert_same_as_one_process([train(STRATEGIES[name][1]())], train(Plain()))


def test_a_layer_replaced_outside_run_is_refused():
    strategy = shoal.MirroredStrategy(cpus(2))
    model = strategy.prepare(nn.Sequential(nn.Linear(1, 1), nn.Tanh()))
    model.add_module("1", nn.ReLU())
    with pytest.raises(RuntimeError, match="before `prepare`"):
        strategy.run(print)
