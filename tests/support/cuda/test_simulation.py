"""The simulation must object where a GPU would go wrong, and count what would stall one."""

import copy
import gc
import io
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shoal import compat
from tests.support import cuda
from tests.support.harness import unless_failed

pytestmark = [cuda.only_simulated, pytest.mark.slow]


def training_equals_the_cpus():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    images, before = torch.randn(5, 1, 3, 3).double(), model.double()[3].weight.clone()
    for options in ({"foreach": True}, {"fused": True}):
        twins = copy.deepcopy(model), copy.deepcopy(copy.deepcopy(model).to("cuda:1"))
        for twin in twins:
            optimizer = torch.optim.AdamW(twin.parameters(), **options)
            batch = images.to(twin[3].weight.device)
            with cuda.counted() as counts:
                twin(batch).log_softmax(1)[:, 0].mean().backward()
                nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
                optimizer.step()
            assert not counts.syncs
        assert not torch.equal(twins[0][3].weight, before)
        torch.save(twins[1].state_dict(), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        torch.testing.assert_close(loaded, twins[0].state_dict(), check_device=False)


def backward_has_a_thread_of_its_own():
    leaf, threads = torch.ones(1, device="cuda", requires_grad=True), []
    leaf.register_hook(lambda _: threads.append(threading.get_ident()))
    (leaf * 2).backward()
    assert threads[0] != threading.get_ident()


def mixed_precision_works():
    model, scaler = nn.Linear(2, 2).cuda(), torch.GradScaler(init_scale=2.0**30)
    with torch.autocast("cuda"):
        output = model(torch.ones(1, 2, device="cuda"))
        loss = output.log_softmax(1)[0, 0]
    assert (output.dtype, loss.dtype) == (torch.float16, torch.float32)
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert scaler.get_scale() == 2**29


def each_gpu_has_its_own_generator():
    ones, cpu_state = torch.ones(64, device="cuda"), torch.get_rng_state()
    state, other = torch.cuda.get_rng_state(), torch.cuda.get_rng_state(1)
    first, second = torch.dropout(ones, 0.5, True), torch.dropout(ones, 0.5, True)
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.dropout(ones, 0.5, True))
    assert not torch.equal(first, second)
    assert torch.equal(cpu_state, torch.get_rng_state())
    assert torch.equal(other, torch.cuda.get_rng_state(1))


def memory_is_counted_for_each_gpu():
    def now():
        kinds = torch.cuda.memory_allocated, torch.cuda.memory_reserved
        return torch.tensor([[count(index) for index in range(2)] for count in kinds])

    gc.collect()
    torch.cuda.empty_cache()
    before, block = now(), torch.empty(1000, device="cuda:1")
    assert (now() - before).tolist() == [[0, 4000], [0, 4000]]
    del block
    assert (now() - before).tolist() == [[0, 0], [0, 4000]]
    assert torch.cuda.max_memory_allocated(1) >= before[0, 1] + 4000
    torch.cuda.empty_cache()
    assert torch.equal(now(), before)


def syncs_are_counted_and_can_be_forbidden():
    values = torch.arange(3.0, device="cuda")
    syncs = [values[0].item, values.cpu, values.nonzero, lambda: values[values > 0]]
    syncs += [torch.ones(1).cuda, torch.cuda.current_stream().synchronize]
    with cuda.counted() as counts:
        for sync in [*syncs, torch.cuda.synchronize]:
            sync()
        (background := threading.Thread(target=values.cpu)).start()
        background.join()
        values.to("cuda:1")
    assert (len(counts.syncs), len(counts.peer_copies)) == (7, 1)
    torch.cuda.set_sync_debug_mode("error")
    for sync in syncs:
        with pytest.raises(RuntimeError, match="synchronizing"):
            sync()
    torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)


def missing_waits_are_caught():
    values, side = torch.ones(7, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="Missing wait"):
        values.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        on_host = values.to("cpu", non_blocking=True)
    del values
    with pytest.raises(RuntimeError, match="record_stream"):
        torch.ones(7, device="cuda")
    assert on_host.is_pinned()
    assert on_host.isnan().all()
    side.record_event().synchronize()
    assert on_host.tolist() == [1] * 7

    pinned = torch.ones(2).pin_memory()
    pinned.to("cuda", non_blocking=True)
    with pytest.raises(RuntimeError, match="changed pinned memory"):
        pinned.zero_().to("cuda", non_blocking=True)


def test_the_device():
    def check():
        training_equals_the_cpus()
        backward_has_a_thread_of_its_own()
        mixed_precision_works()
        each_gpu_has_its_own_generator()
        memory_is_counted_for_each_gpu()
        syncs_are_counted_and_can_be_forbidden()
        missing_waits_are_caught()
        parts = [torch.full([2], index + 1.0, device=index) for index in range(2)]
        torch.cuda.nccl.all_reduce(parts)
        assert [part.tolist() for part in parts] == [[3, 3]] * 2

    unless_failed(cuda.outcomes(1, check, gpus=2))


def test_nccl():
    def check():
        store, rank, _ = next(dist.rendezvous("env://"))

        def connect(name):
            group, keys = dist.ProcessGroup(store, rank, 2), dist.PrefixStore(name, store)
            compat.distributed.attach_backends(
                [group], keys, "127.0.0.1", dist.default_pg_timeout, keys
            )
            return group

        with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
            connect("shared").allreduce(torch.ones(1, device=0))

        group, values = connect("own"), torch.full([2], rank + 1.0, device=rank).bfloat16()
        with cuda.counted() as counts:
            group.allreduce(values, dist.ReduceOp.AVG).wait()
            if rank == 1:
                store.wait(["started"])
            work = group.allreduce(values)
            assert rank == 1 or not work.is_completed()
            store.set("started", "")
            with pytest.raises(RuntimeError, match="Missing wait"):
                values + 1
            work.wait()
            group._allgather_base(everyone := values.new_empty(2, 2), values + rank).wait()
            group.barrier().wait()
        assert (counts.syncs, len(counts.host_rounds)) == ([], 1)
        assert counts.nccl_bytes == {torch.bfloat16: 12}
        assert everyone.tolist() == [[3, 3], [4, 4]]

        work = group.allreduce(values, [dist.ReduceOp.MIN, dist.ReduceOp.MAX][rank])  # A mismatch.
        work.wait()
        threading.Timer(0.05, group.abort).start()
        assert values.isnan().all()

    unless_failed(cuda.outcomes(2, check))
