"""In a steady step on GPUs, the host waits neither for its device nor for another host."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.groups import nccl
from shoal.step import bucketed_reducer
from tests.support import cuda

pytestmark = pytest.mark.slow

KINDS = (
    "plain",
    "clipping",
    "BatchNorm",
    "a tensor rate",
    "a checkpointer",
    "bfloat16",
    "class weights",
)
STEADY = range(9, 12)  # Replicas compare more at the steps that are powers of two.


def train(strategy, loop, kind, folder):
    """The weights, and what was counted in each steady step. With no strategy, plainly."""
    torch.manual_seed(0)
    dtype, device = torch.bfloat16 if kind == "bfloat16" else torch.float32, torch.device("cuda")
    norm = nn.BatchNorm1d(16) if kind == "BatchNorm" else nn.Identity()
    layers = nn.Linear(6, 16), norm, nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    model = nn.Sequential(*layers).to(device, dtype)
    rate = torch.tensor(0.1, device=device) if kind == "a tensor rate" else 0.1
    optimizer = optim.SGD(model.parameters(), rate, 0.9, fused=torch.is_tensor(rate) or None)
    data = TensorDataset(torch.randn(11 * 9, 6).to(dtype), torch.randint(3, (11 * 9,)))
    batches, checkpointer, counts = DataLoader(data, 9), None, []
    if strategy and loop == "whole":
        model = strategy.distribute(model)
    elif strategy:
        model, optimizer = strategy.prepare(model, optimizer)
        batches = strategy.distribute_dataset(batches)
    if strategy and kind == "a checkpointer":
        checkpointer = shoal.Checkpointer(strategy, folder / loop, every=100, model=model)

    weights = torch.tensor([1.0, 5.0, 20.0], device=device) if kind == "class weights" else None
    batches = iter(batches)
    for step in range(1, STEADY.stop):
        torch.cuda.set_sync_debug_mode("error" if strategy and step in STEADY else "default")
        with cuda.counted() as counted:
            x, y = (each.to(device, non_blocking=True) for each in next(batches))
            optimizer.zero_grad()
            F.cross_entropy(model(x), y, weights).backward()
            if kind == "clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            rate *= 0.9
            checkpointer and checkpointer.save(step)
        counts += [counted] * (step in STEADY)
    torch.cuda.set_sync_debug_mode("default")
    return model.state_dict(), counts, sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("hosts", ["aa", "aab"])
@pytest.mark.extra_for(hosts="aa")
def test_a_steady_step_never_waits_and_sends_each_gradient_once(hosts, tmp_path):
    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = 64
        gc.freeze()
        for kind in KINDS:
            expected = train(None, None, kind, None)[0]
            for loop in "per-replica", "whole":
                # While the last model lives, it might be one that only other replicas reach.
                strategy.barrier(), gc.collect()
                weights, steps, nbytes = train(strategy, loop, kind, tmp_path)
                tolerance = 0.05 if kind == "bfloat16" else 1e-4
                torch.testing.assert_close(weights, expected, rtol=tolerance, atol=tolerance)
                for counts in steps if not cuda.REAL_GPUS else ():
                    assert not counts.syncs + counts.host_rounds, (kind, loop, counts)
                    buckets = [call for call in counts.nccl if call.in_backward]
                    if kind != "BatchNorm":
                        assert {call.detail for call in buckets} == {"SUM"}
                        assert sum(call.nbytes for call in buckets) == nbytes, (kind, loop, counts)
                        has_more = loop == "whole" or kind == "class weights"
                        assert len(counts.nccl) - len(buckets) == has_more  # Outputs or counts.

    cuda.run(len(hosts), job, hosts=hosts)


@cuda.only_simulated
def test_buckets_leave_between_batch_norms_whose_calls_are_checked_together():
    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = bucketed_reducer.GPU_BUCKET_BYTES = 1024
        nccl._WATCH_SECONDS = 60  # On a busy machine it would split a step's calls.
        layers = [each for _ in range(8) for each in (nn.Linear(16, 16), nn.BatchNorm1d(16))]
        model, group = strategy.prepare(nn.Sequential(*layers)), strategy._replica.group
        for _ in range(6):
            before = group.rounds(is_exact=True)
            with cuda.counted() as counts:
                model.zero_grad()
                model(torch.randn(4, 16, device="cuda") + group.rank).square().sum().backward()
        assert group.rounds(is_exact=True) - before <= 3
        kinds = "".join("bn"[call.nbytes < 1024] for call in counts.nccl if call.in_backward)
        assert kinds.count("nbn") >= 3, kinds

    cuda.run(2, job)


@cuda.only_simulated
def test_the_first_bucket_leaves_early_and_kept_gradients_stay_as_they_were():
    def job(strategy):
        bucketed_reducer.BUCKET_BYTES = 64
        model = strategy.prepare(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))))
        sent_before_last, kept, addresses = [], [], []
        model[0].weight.register_hook(lambda _: sent_before_last.append(len(counts.nccl)))
        for step in range(8):
            with cuda.counted() as counts:
                model.zero_grad()
                model(torch.randn(4, 8, device="cuda") + strategy.replica_id).sum().backward()
            addresses.append(model[2].weight.grad.data_ptr())
            if step >= 5:
                kept.append((model[2].weight.grad[0], model[2].weight.grad[0].clone()))
        assert min(sent_before_last[2:]) > 0
        assert len(set(addresses[2:6])) == 1
        assert all(torch.equal(view, copy) for view, copy in kept)

    cuda.run(2, job)
