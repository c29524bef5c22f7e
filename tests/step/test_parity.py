"""N replicas end where one process of plain PyTorch does."""

import copy
import io
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.data import DataLoader

import shoal
from shoal.step.host import shards, update
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.loops import (
    LOOPS,
    OPTIMIZERS,
    prepared,
    scaled,
)
from tests.support.models import (
    Plain,
    check_loops,
    everything,
    fit,
    loader,
    network,
    step,
)


def check(n, train, tolerance=1e-9):
    return check_loops(n, {"train": train}, tolerance)["train"]


def fit_with(make):
    return lambda strategy: fit(*prepared(strategy, make))


@pytest.mark.parametrize(
    ("n", "transport"), [(2, "shm"), (1, "auto"), (3, "shm"), (5, "shm"), (2, "gloo"), (5, "gloo")]
)
def test_weights_buffers_and_optimizer_state(n, transport):
    loops = {name: fit_with(make) for name, make in OPTIMIZERS.items()}
    for expected in check_loops(n, loops, transport=transport).values():
        for key, before in network().state_dict().items():
            assert (expected["model"][key] - before).abs().max() > 1e-4


@pytest.mark.slow
def test_sixteen_replicas():
    check(16, lambda strategy: fit(*prepared(strategy)))


@pytest.mark.slow
def test_every_optimizer_of_torch():
    makers = [
        *update._ELEMENTWISE,
        partial(optim.AdamW, fused=True),
        partial(optim.Adam, amsgrad=True, lr=torch.tensor(0.01)),
        partial(optim.SGD, momentum=0.9, nesterov=True, fused=True),
        partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
        optim.Adafactor,
    ]
    check_loops(3, {repr(make): fit_with(make) for make in makers}, tolerance=1e-8)


@given(st.lists(st.integers(0, 300_000), min_size=1, max_size=9), st.integers(1, 9))
def test_updates_are_divided_completely_and_evenly(sizes, owners):
    loads = [0] * owners
    for size, pieces in zip(sizes, shards.divide(sizes, owners), strict=True):
        starts, stops, _ = zip(*pieces, strict=True)
        assert [*starts, size] == [0, *stops]
        for start, stop, owner in pieces:
            loads[owner] += stop - start
    assert max(loads) <= sum(sizes) / owners + 8192 * (len(sizes) + 3)


def test_each_element_is_updated_once_a_host():
    def counted(strategy):
        module, counts = sys.modules["torch.optim.adam"], []
        original = module.adam

        def adam(parameters, *args, **kwargs):
            counts.append(sum(parameter.numel() for parameter in parameters))
            original(parameters, *args, **kwargs)

        module.adam = adam
        fit(*prepared(strategy, optim.Adam), epochs=1)
        return counts[-1]

    total = sum(parameter.numel() for parameter in network().parameters())
    counts = run(2, counted)
    assert sum(counts) == total
    assert max(counts) < 0.85 * total


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 5])
@pytest.mark.extra_for(n=2)
def test_ordinary_loops(n):
    check_loops(n, LOOPS)


def test_a_gradient_scaler_skips_the_same_step_everywhere():
    assert check(3, scaled, tolerance=1e-4)[1] == 2.0


def test_bfloat16_autocast():
    def train(strategy):
        model, optimizer, batches = prepared(strategy, OPTIMIZERS["sgd"], network().float())
        for x, y in batches:
            with torch.autocast("cpu", torch.bfloat16):
                output = model(x.float())
                loss = F.cross_entropy(output, y)
            assert output.dtype == torch.bfloat16
            step(optimizer, loss)
        return model.state_dict()

    check(3, train, tolerance=5e-3)


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, lr=0.1)])
def test_sparse_embeddings(make):
    def train(strategy):
        torch.manual_seed(0)
        model = nn.Embedding(50, 4, sparse=True).double()
        model, optimizer = strategy.prepare(model, make(model.parameters()))
        for ids in strategy.distribute_dataset(DataLoader(torch.arange(18) * 7 % 11, 8)):
            step(optimizer, model(ids).square().mean())
            assert model.weight.grad.is_sparse
        return everything(model, optimizer)

    check(3, train)


@pytest.mark.parametrize("can_share", [True, False])
def test_optimizer_state_falls_back_to_private_memory(can_share):
    def train(strategy):
        if strategy.replica_id == 1 and not can_share:
            shoal.groups.regions.open_memory = lambda address: open("/no/such/memory")  # noqa: SIM115
        model, optimizer, batches = prepared(strategy)
        result = fit(model, optimizer, batches)
        if strategy.num_replicas > 1:
            address = optimizer.state[model[2].weight]["exp_avg"].data_ptr()
            assert ("memfd:shoal" in mapping_at(address)) == can_share
        return result

    check(3, train)


def mapping_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= address < stop:
            return line


def test_a_step_that_raises_leaves_the_optimizer_whole():
    def train(strategy):
        model, optimizer, batches = prepared(strategy)
        fit(model, optimizer, batches)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        return fit(model, optimizer, batches)

    check(2, train)


def test_different_optimizer_state_is_an_error():
    def train(strategy):
        model, optimizer, batches = prepared(strategy)
        fit(model, optimizer, batches)
        if strategy.is_chief:
            optimizer.state.clear()
        fit(model, optimizer, batches)

    assert_all_raised(attempt(2, train), shoal.MismatchError, "different optimizer state")


def test_copies_and_files_are_those_of_a_plain_model():
    def saved(thing):
        file = io.BytesIO()
        torch.save(thing, file)
        return file.getvalue()

    def train(strategy):
        model, calls = network(), []
        handle = model.register_forward_hook(lambda *_: calls.append(1))
        model, optimizer, batches = prepared(strategy, model=model)
        handle.remove()
        fit(model, optimizer, batches)
        assert not calls
        if strategy.is_chief:
            average = copy.deepcopy(model)
            fit(average, optim.AdamW(average.parameters()), loader())  # It needs no other replica.
            return [saved(thing) for thing in (model.state_dict(), optimizer.state_dict(), model)]

    for ours, plain in zip(run(2, train)[0], train(Plain()), strict=True):
        assert b"shoal" not in ours
        assert len(ours) == pytest.approx(len(plain), rel=0.005)
