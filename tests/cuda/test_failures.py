"""Faults in a steady loop on GPUs, where a replica does not wait to hear from the others."""

import atexit
import contextlib
import os
import signal
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.groups import nccl
from shoal.step import bucketed_reducer
from tests.support import cuda
from tests.support.harness import Died, assert_all_raised

pytestmark = pytest.mark.slow

FAULTY, LAST = 6, 10


class Loop:
    """Each step clips, and reads its loss, which waits for the GPU as a logging loop does."""

    def __init__(self, strategy, folder=None, whole=False):
        torch.manual_seed(0)
        self.strategy, self.step = strategy, 0
        self.model = model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double().cuda()
        self.rate = torch.tensor(0.1, device="cuda")
        self.optimizer = optim.SGD(model.parameters(), self.rate, fused=True)
        batches = DataLoader(TensorDataset(torch.randn(8 * LAST + 8, 4).double()), 8)
        if strategy and whole:
            strategy.distribute(model)
        elif strategy:
            strategy.prepare(model, self.optimizer)
            batches = strategy.distribute_dataset(batches)
        self.batches = iter(batches)
        self.checkpointer = folder and shoal.Checkpointer(strategy, folder, every=8, model=model)

    def run(self, fault, when="before", who=1):
        for self.step in range(1, LAST + 1):
            is_faulty = self.step == FAULTY and self.strategy and self.strategy.replica_id == who
            is_faulty and when == "before" and fault(self)
            x = next(self.batches)[0].cuda()
            self.optimizer.zero_grad()
            loss = F.mse_loss(self.model(x), x)
            loss.backward()
            is_faulty and when == "between" and fault(self)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
            loss.item()
            self.checkpointer and self.checkpointer.save(self.step)
        return self.model.state_dict()


FAULTS = {
    "not training on the same batches": (lambda loop: next(loop.batches), "before"),
    "`lr` of parameter group 0": (lambda loop: loop.rate.mul_(2), "before"),
    "changed their gradients differently": (lambda loop: loop.model[0].bias.grad.neg_(), "between"),
    "changed outside the optimizer": (lambda loop: loop.model[0].bias.detach().add_(1), "before"),
    "replica 1: mean()": (lambda loop: loop.strategy.mean(loop.rate).item(), "before"),
    "replica 1: barrier()": (lambda loop: loop.strategy.barrier(), "between"),
    "replica 1: Checkpointer": (lambda loop: loop.checkpointer.save(9), "before"),
}


def test_each_mismatch_is_named_within_a_step_and_nothing_is_saved(tmp_path):
    def job():
        for number, (words, (fault, when)) in enumerate(FAULTS.items()):
            with shoal.auto_strategy() as strategy:
                loop = Loop(strategy, tmp_path / str(number))
                with pytest.raises(shoal.MismatchError) as caught:
                    loop.run(fault, when)
            assert words in str(caught.value)
            assert loop.step <= FAULTY + 1

    assert cuda.outcomes(2, job) == [None, None]
    assert not list(tmp_path.glob("*/step-*"))


def test_what_one_replica_may_do_by_itself_still_gives_one_process_s_answer():
    def reload(loop):
        loop.model.load_state_dict({k: v.clone() for k, v in loop.model.state_dict().items()})

    def note(loop):
        with loop.strategy.alone(), torch.no_grad():
            loop.model.best = loop.model(torch.ones(1, 4).double().cuda()).sum().item()

    def job(strategy):
        expected = Loop(None).run(None)
        torch.testing.assert_close(Loop(strategy).run(reload), expected)
        torch.testing.assert_close(Loop(strategy, whole=True).run(note, who=0), expected)

    cuda.run(2, job)


def test_a_replica_may_leave_out_a_layer_that_the_others_use():
    def job(strategy):
        model = strategy.prepare(nn.ParameterList(torch.ones(1) for _ in range(2)))
        for step in range(7):
            model.zero_grad()
            used = model[: 1 if (step, strategy.replica_id) == (6, 1) else 2]
            (sum(used) * (1 + 2 * strategy.replica_id + step)).backward()
        return [parameter.grad.item() for parameter in model]

    assert cuda.run(2, job) == [[8, 3.5]] * 2


class Branches(nn.Module):
    """BatchNorm's collectives come between the buckets of the other layers' gradients."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, 4) for width in (4, 8, 16, 32))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4, affine=False) for _ in self.layers)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x, used):
        x = x * self.gain
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            x = norm(x).tanh()
            if used[index].any():
                x = x + used[index] * layer(x.repeat(1, layer.in_features // 4))
        return x


def test_a_missing_gradient_leaves_buckets_and_batch_norm_in_one_order():
    def train(strategy):
        torch.manual_seed(0)
        model, gradients = Branches().double().cuda(), []
        rows = slice(strategy.replica_id, None, 2) if strategy else slice(None)
        batches = torch.randn(12, 8, 4).double().cuda()
        if strategy:
            strategy.prepare(model)
        for step, x in enumerate(batches):
            used = torch.ones(4, 8, 1, device="cuda")
            if step in (2, 5, 6):  # Buckets first leave early in step 2.
                used[step % 4, 1::2] = 0
            model.zero_grad()
            loss = model(x[rows], used[:, rows]).square().mean()
            if step == 9:  # This backward has twice the collectives.
                loss = loss + model(-x[rows], used[:, rows]).square().mean()
            loss.backward()
            gradients.append([parameter.grad.clone() for parameter in model.parameters()])
        return gradients

    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = bucketed_reducer.GPU_BUCKET_BYTES = 64
        torch.testing.assert_close(train(strategy), train(None))

    cuda.run(2, job)


def test_a_gradient_that_misses_its_bucket_s_turn_on_one_replica_is_named():
    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = bucketed_reducer.GPU_BUCKET_BYTES = 64
        model = strategy.prepare(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)))
        for step in range(8):
            x = torch.randn(4, 8, device="cuda") + strategy.replica_id
            for index in (0, 2, 1) if (step, strategy.replica_id) == (5, 1) else (0, 1, 2):
                x = model[index](x)
            x.square().sum().backward()
        strategy.barrier()

    assert_all_raised(cuda.attempt(2, job), shoal.MismatchError, "not like the others")


def test_a_missing_gradient_does_not_wait_for_a_replica_that_is_connecting():
    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = bucketed_reducer.GPU_BUCKET_BYTES = 64
        model = strategy.prepare(nn.ParameterList(torch.ones(size) for size in (16, 4096)))
        for step in range(3):
            model.zero_grad()
            sum(
                map(torch.sum, model[: 1 if (step, strategy.replica_id) == (2, 1) else 2])
            ).backward()
        return [parameter.grad[0].item() for parameter in model]

    assert cuda.run(2, job) == [[1, 0.5]] * 2


def test_a_backward_that_one_replica_gives_up_half_way_is_named():
    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = bucketed_reducer.GPU_BUCKET_BYTES = 64
        model = strategy.prepare(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
        for step in range(6):
            hidden = model[0](torch.ones(2, 8, device="cuda") + strategy.replica_id)
            if step == 5:
                hidden.register_hook(lambda _: 1 / 0)
            if step < 5 or strategy.is_chief:
                with contextlib.suppress(ZeroDivisionError):
                    model[1](hidden).sum().backward()
        strategy.all_reduce(torch.ones(8, device="cuda")).tolist()
        strategy.barrier()

    assert_all_raised(cuda.attempt(2, job), shoal.MismatchError, "in different orders")


def test_a_large_gradient_that_one_replica_edits_otherwise_is_named():
    def job(strategy):
        model = strategy.prepare(nn.Linear(600, 600, bias=False))
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(1, 8):
            optimizer.zero_grad()
            model(torch.ones(2, 600, device="cuda") + strategy.replica_id).sum().backward()
            model.weight.grad.mul_(0.5 + strategy.replica_id * (step == 6))
            optimizer.step()

    assert_all_raised(cuda.attempt(2, job), shoal.MismatchError, "their gradients differently")


def test_a_cpu_tensor_beside_a_gpu_s_is_gathered_or_named():
    def job(strategy):
        strategy.all_reduce(torch.ones(1, device="cuda"))
        mine = torch.ones(2, device="cuda") if strategy.is_chief else torch.empty(0)
        assert strategy.gather(mine).tolist() == [1, 1]
        strategy.all_reduce(torch.ones(2, device="cuda" if strategy.is_chief else "cpu")).tolist()
        strategy.barrier()

    assert_all_raised(cuda.attempt(2, job), shoal.MismatchError, "on the GPU")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_death_is_named(hosts):
    def job(strategy):
        Loop(strategy).run(lambda _: os.kill(os.getpid(), signal.SIGKILL))

    survivor, _ = cuda.attempt(2, job, hosts=hosts)
    assert_all_raised([survivor], shoal.ReplicaLostError, "Replica 1")


def break_link(_):
    for group in cuda.nccl.groups:
        group.error = "ncclRemoteError"


@cuda.only_simulated
def test_an_error_of_nccl_is_named_and_nothing_is_saved(tmp_path):
    def job():
        nccl._LEAVE_SECONDS = 1
        with shoal.auto_strategy() as strategy:
            Loop(strategy, tmp_path).run(break_link)

    other, broken = cuda.outcomes(2, job)
    assert_all_raised([broken], shoal.ReplicaLostError, "NCCL failed in backward()")
    assert_all_raised([other], shoal.ReplicaLostError, "Replica 1")
    assert not list(tmp_path.glob("step-*"))


@cuda.only_simulated
def test_a_process_exits_with_its_error_if_nccl_cannot_be_aborted():
    def job(strategy):
        nccl._LEAVE_SECONDS = 0.2
        cuda.nccl.ProcessGroupNCCL.abort = lambda self: threading.Event().wait()
        Loop(strategy).run(lambda _: os.kill(os.getpid(), signal.SIGKILL))

    assert_all_raised(cuda.attempt(2, job), Died)


@cuda.only_simulated
def test_closing_does_not_wait_for_the_others_to_close(tmp_path):
    def job(strategy):
        nccl._LEAVE_SECONDS = 0.2
        strategy.all_reduce(torch.ones(1, device="cuda"))
        while strategy.is_chief and not (tmp_path / "closed").exists():
            time.sleep(0.01)
        strategy.close()
        (tmp_path / "closed").touch()

    cuda.run(2, job)


@cuda.only_simulated
def test_a_round_after_closing_does_not_wait_for_checks_that_nobody_will_make():
    def job(strategy):
        workers = strategy._local.workers
        for _ in range(2):  # The second is compared only later.
            workers.all_reduce(torch.ones(1, device="cuda"))
        workers.close()
        workers.raise_mismatch("anything", "A problem", "A repair.")

    assert_all_raised(cuda.attempt(2, job), shoal.ReplicaLostError)


def test_a_signal_to_one_replica_has_all_save_a_step_later(tmp_path):
    def job(strategy):
        loop = Loop(strategy, tmp_path)
        with pytest.raises(SystemExit):
            loop.run(lambda _: os.kill(os.getpid(), signal.SIGTERM))
        return loop.step

    assert cuda.run(2, job) == [FAULTY + 1] * 2
    assert len(list(tmp_path.glob("step-*"))) == 1


def test_a_job_whose_last_check_fails_does_not_exit_with_0():
    def job(strategy):
        strategy.all_reduce(torch.ones(1, device="cuda"))
        strategy.all_reduce(torch.ones(1 + strategy.replica_id, device="cuda"))
        atexit._run_exitfuncs()

    assert_all_raised(cuda.attempt(2, job), (Died, shoal.MismatchError))  # It may be read sooner.
