"""Several GPUs in one process. Each test is one job, which goes through several cases."""

import os
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.base.nests import map_tensors
from tests.support import cuda
from tests.support.harness import unless_failed
from tests.support.models import Plain, assert_same_as_one_process, loader, network

pytestmark = pytest.mark.slow


def in_one_process(work, gpus=2):
    alone = {"RANK": "", "WORLD_SIZE": ""}
    return unless_failed(cuda.outcomes(1, work, gpus=gpus, env=lambda rank: alone))[0]


def train(strategy, forward=lambda net, x: net(x), norm=True, each_step=None):
    net = network(norm, width=8)
    net, sgd = strategy.prepare(net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))
    schedule = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)

    def step(x, y):
        sgd.zero_grad()
        F.cross_entropy(forward(net, x), y).backward()
        sgd.step()

    for batch in strategy.distribute_dataset(loader()):
        if each_step:
            each_step(sgd)
        strategy.run(step, batch)
        schedule.step()
    copies = strategy.local_results(net)
    return [map_tensors(torch.Tensor.cpu, dict(each.named_parameters())) for each in copies]


def test_backward_is_the_replicas_own_code_and_takes_turns():
    def recomputing(reentrant):
        return lambda net, x: checkpoint(net, x.clone().requires_grad_(), use_reentrant=reentrant)

    def work():
        strategy, order = shoal.MirroredStrategy(), []

        def hooked(net, x):
            (y := net(x)).register_hook(
                lambda grad, thread=threading.current_thread(): order.append(  # noqa: B008
                    (strategy.replica_id, grad.device.index, threading.current_thread() is thread)
                )
            )
            return y

        for forward in (hooked, recomputing(True), recomputing(False)):
            assert_same_as_one_process(
                train(strategy, forward), train(Plain(), lambda n, x: n(x))[0]
            )
        assert order == [(0, 0, True), (1, 1, True)] * 3
        assert torch.autograd.is_multithreading_enabled()

    in_one_process(work)


def test_every_way_of_reducing_equals_one_process_on_any_stream():
    def halve(sgd):
        sgd.param_groups[0]["params"][0].data.mul_(0.5)  # It leaves no mark on the tensor.

    def work():
        expected = train(Plain(), each_step=halve)[0]
        for make in (
            shoal.MirroredStrategy,
            lambda: shoal.MirroredStrategy(concurrent=True),
            lambda: shoal.MirroredStrategy(cross_device_ops="one_device"),
            shoal.CentralStorageStrategy,
        ):
            with make() as strategy, torch.cuda.stream(torch.cuda.Stream(1)):
                assert_same_as_one_process(train(strategy, each_step=halve), expected)
                combine_on_streams_of_their_own(strategy)
        torch.distributed.is_nccl_available = lambda: False
        assert_same_as_one_process(train(shoal.MirroredStrategy()), train(Plain())[0])

    in_one_process(work)


def combine_on_streams_of_their_own(strategy):
    def combine(dtype, op):
        with torch.cuda.stream(torch.cuda.Stream()):
            mine = torch.tensor([1, 0, strategy.replica_id], device="cuda").to(dtype)
            if op == "max":
                mine[0] = [1, torch.nan][strategy.replica_id]
            return strategy.all_reduce(mine, op).double().cpu()

    for dtype, op, expected in [
        (torch.bfloat16, "mean", [1, 0, 0.5]),
        (torch.int16, "sum", [2, 0, 1]),
        (torch.bool, "sum", [1, 0, 1]),
        (torch.float32, "max", [torch.nan, 0, 1]),
    ]:
        for found in strategy.local_results(strategy.run(combine, (dtype, op))):
            torch.testing.assert_close(found, torch.tensor(expected).double(), equal_nan=True)


def test_processes_with_several_gpus_each_equal_one_process():
    def work():
        first = 2 * int(os.environ["RANK"])
        return train(shoal.MultiWorkerMirroredStrategy([f"cuda:{first}", f"cuda:{first + 1}"]))

    results = unless_failed(cuda.outcomes(2, work, gpus=4))
    assert_same_as_one_process([*results[0], *results[1]], train(Plain())[0])


@cuda.only_simulated
@pytest.mark.parametrize("has_nccl", [True, False])
def test_a_step_with_a_scheduler_waits_for_no_gpu_and_sends_one_bucket(has_nccl):
    def work():
        torch.distributed.is_nccl_available = lambda: has_nccl
        strategy, net = shoal.MirroredStrategy(), network(norm=False, width=8)
        net, sgd = strategy.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
        schedule = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)

        def step(x, y):
            sgd.zero_grad()
            F.cross_entropy(net(x), y).backward()
            sgd.step()

        for batch in strategy.distribute_dataset(loader(rows=33, batch_size=3)):
            with cuda.counted() as counts:
                strategy.run(step, batch)
                schedule.step()
        assert counts.syncs == []
        assert (len(counts.nccl), len(counts.peer_copies)) == (
            (1, 0) if has_nccl else (0, 2 * 3 * 2)
        )

        net.parameters()  # From now on, any run may follow a write through `.data`.
        strategy.run(step, batch)
        with cuda.counted() as counts:
            strategy.run(step, batch)
        assert len(counts.syncs) == 2

    in_one_process(work, gpus=3)


def test_cuda_means_the_current_gpu():
    def work():
        torch.cuda.set_device(1)
        assert shoal.auto_strategy().device == shoal.OneDeviceStrategy("cuda").device
        assert shoal.auto_strategy().device == torch.device("cuda", 1)
        strategy = shoal.MirroredStrategy()
        with torch.device("cuda"):
            made = strategy.run(lambda: torch.zeros(1))
        assert [each.device.index for each in strategy.local_results(made)] == [0, 1]
        assert torch.cuda.current_device() == 1

    in_one_process(work)
