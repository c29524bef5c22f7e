"""Sharded models on GPUs, through FSDP2's streams, against one process of plain PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.fsdp  # Before the fork, as it is slow to import.
import torch.nn.functional as F
from torch import nn, optim

import shoal
from tests.support import cuda
from tests.support.harness import assert_all_raised

pytestmark = pytest.mark.slow

STEADY = range(9, 11)  # Replicas compare more at the steps that are powers of two.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Loop:
    """With no strategy, it is plain PyTorch."""

    def __init__(self, strategy, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(Block(), Block(), Block(), nn.Linear(6, 3)).double().cuda()
        if strategy:
            strategy.distribute(self.model, shard=Block)
        self.optimizer = optim.AdamW(self.model.parameters(), 0.01)

    def step(self, number):
        torch.manual_seed(number)
        device = self.model[-1].weight.device
        x, y = torch.randn(9, 6, device=device).double(), torch.randint(3, [9], device=device)
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(x), y).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        return norm

    def weights(self):
        return [getattr(p, "full_tensor", p.clone)().detach() for p in self.model.parameters()]


def test_clipped_steps_are_one_process_s_and_the_steady_ones_never_wait():
    def job(strategy):
        plain, sharded = Loop(None), Loop(strategy)
        start = plain.weights()
        for number in range(1, STEADY.stop):
            with cuda.counted() as counts:
                norm = sharded.step(number)
            assert number not in STEADY or not counts.syncs + counts.host_rounds, counts
            assert 0.1 < norm.item() == pytest.approx(plain.step(number).item())
        assert not any(map(torch.equal, start, plain.weights()))
        torch.testing.assert_close(sharded.weights(), plain.weights())
        whole = strategy.full_state_dict(sharded.model)
        expected = plain.model.cpu().state_dict() if strategy.is_chief else {}
        torch.testing.assert_close(whole, dict(expected))

    cuda.run(2, job, gpus=cuda.at_most(2))


@pytest.mark.parametrize("background", [False, True])
def test_a_checkpoint_is_restored_on_another_number_of_gpus(tmp_path, background):
    def checkpointer(strategy, loop):
        parts = {"model": loop.model, "optimizer": loop.optimizer}
        return shoal.Checkpointer(strategy, tmp_path, background=background, **parts)

    def save(strategy):
        loop = Loop(strategy)
        saver = checkpointer(strategy, loop)
        loop.step(1)
        with cuda.counted() as counts:
            saver.save(1)
        saver.wait()
        assert cuda.REAL_GPUS or counts.nccl  # The rows did not travel by TCP.

    def restore(strategy):
        plain, sharded = Loop(None), Loop(strategy, seed=1)
        plain.step(1)
        assert checkpointer(strategy, sharded).restore() == 1
        plain.step(2), sharded.step(2)
        torch.testing.assert_close(sharded.weights(), plain.weights())

    for n, job in (2, save), (2 if background else 3, restore):
        cuda.run(n, job, gpus=cuda.at_most(n))


def test_a_replica_that_skips_a_block_is_named():
    def job(strategy):
        loop = Loop(strategy)
        for number in range(1, 6):
            loop.step(number)
        with torch.no_grad():
            loop.model[strategy.replica_id](torch.ones(4, 6, device="cuda").double()).sum().item()
        strategy.barrier()

    assert_all_raised(cuda.attempt(2, job), shoal.MismatchError)


def test_a_thread_whose_current_gpu_is_anothers_may_train_and_save(tmp_path):
    def job(strategy):
        plain, sharded = Loop(None), Loop(strategy)
        saver = shoal.Checkpointer(strategy, tmp_path, model=sharded.model)
        with ThreadPoolExecutor(1) as pool:
            for number in (1, 2):
                plain.step(number)
                pool.submit(sharded.step, number).result()
            pool.submit(saver.save, 2).result()
        torch.testing.assert_close(sharded.weights(), plain.weights())
        return [index for index in range(2) if torch.cuda.max_memory_allocated(index)]

    assert cuda.run(2, job) == [[0], [1]]
