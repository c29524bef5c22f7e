"""Collectives of CUDA tensors, against arithmetic."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from shoal import compat
from shoal.groups.calls import named
from tests.support import cuda
from tests.support.harness import unless_failed

pytestmark = pytest.mark.slow

DTYPES = torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.int16, torch.uint8


def collectives(strategy):
    n, rank, gpu = strategy.num_replicas, strategy.replica_id, strategy.device
    assert gpu.type == "cuda"
    for dtype in DTYPES:
        values = torch.full((3, 2), rank + 1, dtype=dtype, device=gpu).T
        assert strategy.broadcast(values, n - 1).eq(n).all(), dtype
        assert strategy.all_reduce(values).eq(n * (n + 1) // 2).all(), dtype
    for op, expected in {"mean": (n - 1) / 2, "min": 0, "max": n - 1}.items():
        values = torch.tensor([rank, torch.nan if rank == 1 else 0.0], device=gpu)
        number, nan = strategy.all_reduce(values, op)
        assert (number.item(), nan.isnan().item()) == (pytest.approx(expected), n > 1), op
    uneven = strategy.gather(torch.full([rank], rank, device=gpu))
    assert uneven.device == gpu
    assert uneven.tolist() == [each for each in range(n) for _ in range(each)]
    row = torch.eye(n, device=gpu)[rank].to_sparse()
    assert strategy.all_reduce(row).to_dense().tolist() == [1] * n
    own, parts = torch.empty(2, device=gpu), torch.arange(2.0 * n, device=gpu) + rank
    strategy._replica.group.reduce_scatter_into(named("a test"), own, parts, "mean")
    assert own.tolist() == pytest.approx([2 * rank + (n - 1) / 2, 2 * rank + 1 + (n - 1) / 2])
    assert strategy.all_reduce(torch.ones(())) == n  # A GPU job has tensors on the CPU too.


@pytest.mark.parametrize(
    ("n", "layout"),
    [(cuda.REAL_GPUS or 3, {}), (3, {"hosts": "aab"}), (2, {"gpus": 1})],
    ids=["every GPU", "two hosts", "one GPU"],
)
def test_collectives(n, layout):
    cuda.run(n, collectives, **layout)


@cuda.only_simulated
def test_a_gather_is_one_collective_and_an_unfinished_one_keeps_no_buffer(tmp_path):
    def job(strategy):
        rank, group = strategy.replica_id, strategy._replica.group
        with cuda.counted() as counts:
            gathered = strategy.gather(torch.full([20_000 + rank], rank, device="cuda"))
        assert gathered.bincount().tolist() == [20_000, 20_001, 20_002]
        assert [call.name for call in counts.nccl] == ["allgather"]

        def gather():
            rows = torch.empty(3, 4, device="cuda")
            group.all_gather_into(named("a test"), rows, torch.ones(4, device="cuda"))

        gather()
        while rank and not (tmp_path / "queued").exists():
            time.sleep(0.01)
        gather()
        assert not cuda.nccl.works
        (tmp_path / "queued").touch()
        group.settle()

    cuda.run(3, job)


@cuda.only_simulated
def test_a_model_on_the_cpu_is_copied_by_nccl():
    def job(strategy):
        torch.manual_seed(strategy.replica_id)
        model = torch.nn.Linear(8, 8)
        with cuda.counted() as counts:
            strategy.distribute(model)
        strategy.close()  # The counts must include what the chief has only queued.
        assert sum(call.nbytes for call in counts.nccl) >= 4 * 72
        torch.manual_seed(0)
        torch.testing.assert_close(model.weight.cpu(), torch.nn.Linear(8, 8).weight)

    cuda.run(2, job)


@cuda.only_simulated
def test_nccl_waits_for_a_debugger(tmp_path):
    def job(strategy):
        return [group.options._timeout > timedelta(days=1) for group in cuda.nccl.groups]

    paused = {"SHOAL_PAUSE_FILE": str(tmp_path / "paused")}
    assert cuda.run(2, job, env=lambda rank: paused) == [[True]] * 2


def test_nccl_has_the_calls_that_shoal_makes():
    """A job of one process makes no NCCL group, so on a single GPU only this test reaches it."""

    def job():
        store, rank, n = next(dist.rendezvous("env://"))
        torch.cuda.set_device(rank)
        group = dist.ProcessGroup(store, rank, n)
        compat.distributed.attach_backends(
            [group], store, "127.0.0.1", dist.default_pg_timeout, store
        )
        values = torch.full([2], rank + 1.0, device="cuda").bfloat16()
        group.broadcast(values, n - 1).wait()
        torch.cuda.set_sync_debug_mode("error")
        group.allreduce(values).wait()
        everyone, own = values.new_empty(n, 2), values.new_empty(2)
        compat.distributed.all_gather_flat(group, everyone, values).wait()
        work = compat.distributed.reduce_scatter_flat(group, own, everyone, dist.ReduceOp.AVG)
        work.wait()
        torch.cuda.set_sync_debug_mode("default")
        assert own.tolist() == [n * n] * 2
        assert work.is_completed()
        while not (result := work.get_future_result()).done():
            time.sleep(0.01)
        assert result.value() == 0
        group.barrier().wait()
        group.abort()

    unless_failed(cuda.outcomes(cuda.REAL_GPUS or 1, job))
