"""Replicas on GPUs end where one process of plain PyTorch does on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader

from tests.support import cuda, harness
from tests.support.loops import LOOPS, OPTIMIZERS, prepared, scaled
from tests.support.models import Plain, assert_same_as_one_process, fit, network, step

pytestmark = pytest.mark.slow


def optimized(strategy, make):
    return fit(*prepared(strategy, make), epochs=1)


def autocast(strategy):
    model, optimizer, batches = prepared(strategy, OPTIMIZERS["sgd"], network().float())
    for x, y in batches:
        with torch.autocast(strategy.device.type, torch.bfloat16):
            output = model(x.float())
            loss = F.cross_entropy(output, y)
        assert output.dtype == torch.bfloat16
        step(optimizer, loss)
    return model.state_dict()


def sparse_embedding(strategy):
    torch.manual_seed(0)
    model = nn.Embedding(50, 4, sparse=True).double()
    model, optimizer = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
    for ids in strategy.distribute_dataset(DataLoader(torch.arange(18) * 7 % 11, 8)):
        step(optimizer, model(ids).square().mean())
        assert model.weight.grad.is_sparse
    return model.state_dict()


def on_a_side_stream(strategy):
    if strategy.device.type == "cpu":
        return fit(*prepared(strategy), epochs=1)
    training, side = prepared(strategy), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = fit(*training, epochs=1)
    torch.cuda.current_stream().wait_stream(side)
    return result


ALL = {
    "fused": partial(optimized, make=partial(optim.AdamW, fused=True)),
    "unknown optimizer": partial(optimized, make=OPTIMIZERS["unknown"]),
    "autocast": autocast,
    "GradScaler": scaled,
    "sparse embedding": sparse_embedding,
    "side stream": on_a_side_stream,
}
ALL |= LOOPS
# Long loops about the optimizer, whose step is torch's own on a GPU.
LONG = {"edited_by_hand", "reloaded", "loaded_by_the_chief_alone", "momentum_turned_on", "thawed"}
LONG |= {"with_a_later_step_hook", "head_resized_in_place", "after_another_model", "lbfgs"}
TOLERANCES = {"autocast": 5e-3, "GradScaler": 1e-4}


def selection(names):
    return ALL if cuda.THOROUGH else {name: loop for name, loop in ALL.items() if name in names}


def run_each(strategy, loops):
    results = {}
    for name, loop in loops.items():
        with cuda.case(name):
            results[name] = loop(strategy)
    return results


def run_plainly(loops):
    results = run_each(oracle := Plain(), loops)
    oracle.assert_weights_moved()
    return results


def check(n, loops, **layout):
    # In a process that sees no GPU, since even a backward on the CPU would start CUDA here.
    (expected,) = harness.unless_failed(harness.outcomes(1, partial(run_plainly, loops)))
    results = cuda.run(n, run_each, loops, **layout)
    for name in loops:
        with cuda.case(name):
            own = [result[name] for result in results]
            assert_same_as_one_process(own, expected[name], TOLERANCES.get(name, 1e-8))


@pytest.mark.slow
def test_a_gpu_for_each_process():
    check(2, selection(ALL.keys() - LONG))


@pytest.mark.slow
def test_two_hosts():
    check(3, selection({"fused", "class_weights"}), hosts="aab")


@pytest.mark.slow
def test_two_processes_on_one_gpu():
    check(2, selection({"GradScaler", "side stream", "sparse embedding"}), gpus=1)


def test_one_process():
    check(1, {"GradScaler": scaled})
