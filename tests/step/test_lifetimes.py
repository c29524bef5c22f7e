"""Models come and go, and differ in their algorithms, without disturbing one another's steps."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim import optimizer as torch_optimizer

import shoal
from shoal.step import messages
from tests.support.harness import run
from tests.support.models import (
    Plain,
    Scalar,
    assert_same_as_one_process,
    everything,
    fit,
    loader,
    network,
    own,
    scalar,
    step,
    values,
)

WORDS = st.integers(0, 2**63 - 1)
STATES = st.dictionaries(st.integers(0, 2**32 - 1), st.binary(max_size=9), max_size=3)


@given(
    st.builds(messages.BackwardMessage, *[WORDS] * 4, *[st.booleans()] * 2, STATES)
    | st.builds(
        messages.StepMessage, WORDS, st.booleans(), *[WORDS] * 3, *[st.booleans()] * 3, STATES
    )
)
def test_messages_survive_the_wire(message):
    received = messages.unpack(messages.pack(message))
    assert (type(received), received) == (type(message), message)


@pytest.mark.slow
@pytest.mark.parametrize("left", ["stepped", "postponed", "set by hand"])
@pytest.mark.extra_for(left="postponed")
@pytest.mark.extra_for(left="set by hand")
def test_the_collector_may_run_at_any_moment_of_a_step(left):
    """An earlier model is garbage, and the chief collects it `delay` allocations into a step."""

    def sweep(strategy):
        gc.freeze()
        weights = []
        for delay in range(0, 160, 3):
            gc.disable()
            old, optimizer = scalar(strategy)
            step(optimizer, old(values(1)).mean())
            if left == "postponed":
                with strategy.no_sync():
                    old(values(1)).mean().backward()
            elif left == "set by hand":
                old.w.grad = own(strategy, [1], [2])[0]
            old.cycle = [old, optimizer]
            model, optimizer = scalar(strategy)
            del old
            x = own(strategy, [1, 2, 3], [10])
            if strategy.is_chief:
                gc.set_threshold(gc.get_count()[0] + delay)
                gc.enable()
            for _ in range(2):
                strategy.weigh(len(x))
                step(optimizer, model(x).mean())
            gc.collect(0)
            weights.append(model.w.item())
        return set(weights)

    assert run(2, sweep) == [{-8}] * 2


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_model_may_be_dropped_between_forward_and_backward(has_optimizer):
    def train(strategy):
        model = Scalar()
        weight, optimizers = model.w, [optim.SGD(model.parameters(), 1)] * has_optimizer
        strategy.prepare(model, *optimizers)
        loss = model(own(strategy, [1], [3])).mean()
        if strategy.is_chief:
            del model
            gc.collect()
        loss.backward()
        return weight.grad.item()

    assert run(2, train) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["by the chief", "by all", "by none"])
@pytest.mark.extra_for(kept="by all")
def test_folds_that_share_a_backbone(kept):
    def train(strategy):
        backbone, batches, earlier = network()[:5], strategy.distribute_dataset(loader()), []
        for fold in range(3):
            torch.manual_seed(fold)
            model = nn.Sequential(backbone, nn.Linear(200, 3).double())
            model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.05, 0.9))
            fit(model, optimizer, batches, 1)
            if kept == "by all" or (kept == "by the chief" and strategy.is_chief):
                earlier.append((model, optimizer))
            gc.collect()
        if kept == "by all":
            model, optimizer = earlier[0]
            earlier.clear()
            gc.collect()
        return fit(model, optimizer, batches, 1)

    assert_same_as_one_process(run(3, train), train(Plain()))


def test_a_gradient_outlives_a_model_that_only_some_replicas_have_collected():
    def train(strategy):
        shared = Scalar()
        old = strategy.prepare(nn.Sequential(shared))
        old(own(strategy, [1], [3])).mean().backward()
        if strategy.is_chief:
            del old
            gc.collect()
        model = strategy.prepare(nn.ModuleList([shared, Scalar()]))
        x = own(strategy, [1, 2, 3], [10])
        strategy.weigh(len(x))
        model[0](x).mean().backward()
        return shared.w.grad.item()

    assert run(2, train) == [2 + 4] * 2


def test_a_postponed_gradient_is_averaged_after_another_model_takes_its_parameter():
    def train(strategy):
        shared, (other, _) = Scalar(), scalar(strategy)
        old = strategy.prepare(nn.Sequential(shared))
        with strategy.no_sync():
            old(own(strategy, [1], [3])).mean().backward()
        model = nn.ModuleList([shared, Scalar()])
        _, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 1))
        other(values(1)).mean().backward()
        optimizer.step()
        return shared.w.grad.item(), shared.w.item()

    assert run(2, train) == [(2, -2)] * 2


@pytest.mark.parametrize("gossip_first", [True, False])
@pytest.mark.parametrize("by", ["weigh", "rows"])
def test_an_asynchronous_model_leaves_a_synchronous_one_alone(gossip_first, by):
    def train(strategy):
        kinds = [shoal.PairAveraging(), None][:: 1 if gossip_first else -1]
        model, _ = {kind: scalar(strategy, algorithm=kind) for kind in kinds}[None]
        batches = [own(strategy, [1, 2, 3], [10])]
        if by == "rows":
            batches = strategy.distribute_datasets_from_function(lambda _, given=batches: given)
        for x in batches:
            if by == "weigh":
                strategy.weigh(len(x))
            model(x).mean().backward()
            return model.w.grad.item(), strategy.mean(x.mean()).item()

    assert run(2, train) == [(4, 4)] * 2


def test_a_synchronous_model_does_not_make_an_asynchronous_one_wait():
    def train(strategy):
        earlier, optimizer = scalar(strategy)
        step(optimizer, earlier(values(1)).mean())
        model, optimizer = scalar(strategy, algorithm=shoal.PairAveraging())
        teacher, totals = strategy.prepare(Scalar()), []
        for _ in range(1 + 2 * strategy.replica_id):
            teacher(values(1))
            totals.append(strategy.weigh(5))
            step(optimizer, model(values(1)).mean())
        strategy.barrier()
        return totals

    assert run(2, train) == [[5], [5] * 3]


@pytest.mark.parametrize(
    "algorithm",
    [
        shoal.SynchronousSGD(monitor=shoal.GradientMonitor()),
        shoal.DiLoCo(2),
        shoal.AdaptiveSGD(2),
        shoal.PairAveraging(),
    ],
    ids=repr,
)
def test_closing_leaves_a_plain_model_and_optimizer(algorithm):
    def hooks(thing):
        return {name: len(held) for name, held in vars(thing).items() if name.endswith("_hooks")}

    def train(strategy):
        model, before = network(), dict(torch_optimizer._global_optimizer_pre_hooks)
        optimizer = optim.AdamW(model.parameters())
        things = [optimizer, *model.modules()]
        plain = [(hooks(thing), set(vars(thing))) for thing in things]
        strategy.prepare(model, optimizer, algorithm=algorithm)
        fit(model, optimizer, strategy.distribute_dataset(loader(32)))
        strategy.barrier()
        strategy.close()
        assert [(hooks(thing), set(vars(thing))) for thing in things] == plain
        assert torch_optimizer._global_optimizer_pre_hooks == before

        twin = network()
        twin.load_state_dict(model.state_dict())
        twins_optimizer = optim.AdamW(twin.parameters())
        twins_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for x, y in [*loader()][strategy.replica_id :]:  # Each goes its own way now.
            step(optimizer, F.cross_entropy(model(x), y))
            step(twins_optimizer, F.cross_entropy(twin(x), y))
        torch.testing.assert_close(
            everything(model, optimizer), everything(twin, twins_optimizer), rtol=0, atol=0
        )

    run(2, train)
