"""`init_process_group("shoal")`, with Gloo as the oracle."""

import os
import time
from datetime import timedelta
from inspect import signature

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal.bench.steps import measure_backend
from shoal.groups import bootstrap
from tests.support.backend import LATE, attempt, run
from tests.support.harness import assert_all_raised, outcomes


def every_collective(group, async_op):
    """What each collective leaves in its tensors. Values are small integers, so sums are exact."""
    rank, n, found, works = dist.get_rank(group), dist.get_world_size(group), {}, []
    last, on = dist.get_global_rank(group, n - 1), {"group": group, "async_op": async_op}
    generator = torch.Generator().manual_seed(rank)

    def new(*shape, dtype=torch.float32):
        return (torch.randint(1, 3, shape, generator=generator) * n).to(dtype)

    def call(label, collective, outputs, *arguments, **options):
        found[label] = outputs
        works.append(collective(outputs, *arguments, **options, **on))

    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8):
        ops = ["AVG"] if dtype.is_floating_point else ["BAND", "BOR", "BXOR"]
        for op in ["SUM", "PRODUCT", "MIN", "MAX", *ops]:
            call(f"{op} {dtype}", dist.all_reduce, new(2, 3, dtype=dtype), getattr(ReduceOp, op))
    for dtype in (torch.float16, torch.bool, torch.complex64):
        call(f"sum {dtype}", dist.all_reduce, new(5, dtype=dtype))
        call(f"broadcast {dtype}", dist.broadcast, new(5, dtype=dtype), last)
    for shape in [(), (0,), (300_000,)]:
        call(f"sum {shape}", dist.all_reduce, new(*shape))
        call(f"broadcast {shape}", dist.broadcast, new(*shape), last)
        call(f"all_gather {shape}", dist.all_gather, [new(*shape) for _ in range(n)], new(*shape))
    call("transposed", dist.all_reduce, new(3, 4).T)
    call("parameter", dist.all_reduce, nn.Parameter(new(3)))
    call("sparse", dist.all_reduce, new(4, 2).to_sparse(1))
    call("coalesced", dist.all_reduce_coalesced, [new(2), new(3)])
    call("reduce", dist.reduce, new(4), last, ReduceOp.MAX)
    call("all_gather_single", dist.all_gather_into_tensor, new(2 * n, 3), new(2, 3))
    call("reduce_scatter_single", dist.reduce_scatter_tensor, new(2, 3), new(2 * n, 3))
    call("reduce_scatter", dist.reduce_scatter, new(2), [new(2) for _ in range(n)])
    call(
        "gather coalesced",
        dist.all_gather_coalesced,
        [[new(2), new(1, 3)] for _ in range(n)],
        [new(2), new(1, 3)],
    )
    call("all_to_all_single", dist.all_to_all_single, new(2 * n), new(2 * n))
    uneven = new(n * (rank + 1)), new(n * (n + 1) // 2), [rank + 1] * n, [*range(1, n + 1)]
    call("uneven all_to_all", dist.all_to_all_single, *uneven)
    parts = [new(2) for _ in range(n)] if rank == n - 1 else None
    call("scatter", dist.scatter, new(2), parts, last)
    found["gather"] = [new(2) for _ in range(n)] if rank == n - 1 else None
    works += [dist.gather(new(2), found["gather"], last, **on), dist.barrier(**on)]

    found["ring"] = new(3)
    after, before = (dist.get_global_rank(group, (rank + step) % n) for step in (1, -1))
    ring = [(dist.isend, new(3), after), (dist.irecv, found["ring"], before)]
    works += dist.batch_isend_irecv([dist.P2POp(*hop, group) for hop in ring])
    for work in filter(None, works):
        work.wait()
    if rank != n - 1:
        del found["reduce"]  # Gloo leaves partial results there.
    return found


@pytest.mark.parametrize(("n", "transport"), [(2, "shm"), (3, "shm"), (2, "gloo")])
def test_every_collective_gives_what_gloo_gives(n, transport):
    def check(rank):
        assert (dist.get_backend(), dist.group.WORLD.transport) == ("shoal", transport)
        expected = every_collective(dist.new_group(backend="gloo"), False)
        for async_op in (False, True):
            time.sleep(LATE * (async_op and rank == 1))
            found = every_collective(dist.group.WORLD, async_op)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)

    run(n, check, transport=transport)


def test_subgroups_give_what_gloo_gives():
    def check(rank):
        ours, gloo = dist.new_group([1, 2]), dist.new_group([1, 2], backend="gloo")
        alone = dist.new_group([0])
        if rank == 0:
            dist.all_reduce(value := torch.ones(1), group=alone)
            assert value == 1
        else:
            assert ours.transport == "shm"
            torch.testing.assert_close(every_collective(ours, True), every_collective(gloo, True))
            dist.destroy_process_group(ours)
        dist.barrier()

    run(3, check)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="older torch")
def test_gather_single_gives_what_gloos_gather_gives():
    def check(rank):
        mine, on = torch.arange(6.0).view(2, 3) + 10 * rank, {"dst": 1}
        parts = [torch.empty(2, 3), torch.empty(2, 3)] if rank else None
        joined, stacked = (torch.empty(3, 4).T, torch.empty(2, 2, 3)) if rank else (None, None)
        dist.gather(mine, parts, group=dist.new_group(backend="gloo"), **on)
        dist.gather_single(mine, joined, **on)
        dist.gather_single(mine, stacked, async_op=True, **on).wait()
        if rank:
            torch.testing.assert_close([joined, stacked], [torch.cat(parts), torch.stack(parts)])

    run(2, check)


def test_objects_and_messages_arrive():
    def check(rank):
        gathered, told, value = [None] * 2, [{"from": rank}], torch.tensor([rank])
        dist.all_gather_object(gathered, "x" * (rank + 1))
        dist.broadcast_object_list(told, 1)
        dist.scatter_object_list(mine := [None], ["a", "b"], 0)
        sender = dist.recv(value) if rank == 0 else dist.send(value, 0)
        return gathered, told, mine, value.item(), sender

    common = ["x", "xx"], [{"from": 1}]
    assert run(2, check) == [(*common, ["a"], 1, 1), (*common, ["b"], 1, None)]


def test_asynchronous_calls_may_come_in_any_order_across_groups():
    def check(rank):
        groups, values = [dist.new_group(), dist.new_group()], [torch.ones(2), torch.ones(3) * 2]
        order = (rank, 1 - rank)
        works = [dist.all_reduce(values[i], group=groups[i], async_op=True) for i in order]
        return [work.get_future().wait()[0].tolist() for work in works]

    assert run(2, check) == [[[2, 2], [4, 4, 4]], [[4, 4, 4], [2, 2]]]


def test_an_asynchronous_call_returns_before_the_others_make_it():
    def check(rank):
        with torch.inference_mode():
            parts, mine = [torch.zeros(1), torch.zeros(1)], torch.ones(1)
            if rank == 1:
                dist.recv(torch.zeros(1), 0)
            work = dist.all_gather(parts, mine, async_op=True)
        if rank == 0:
            assert not work.is_completed()
            with pytest.raises(shoal.StallError, match="wait again"):
                work.wait(timedelta(seconds=0.01))
            dist.send(torch.zeros(1), 1)
        assert work.wait()
        assert work.is_completed()
        return torch.cat(parts).tolist()

    assert run(2, check) == [[1, 1]] * 2


def test_blocking_calls_follow_earlier_ones_on_the_other_transport():
    def check(rank):
        large, small = torch.full((2_000_000,), 3.0), torch.full((1,), 3.0)
        time.sleep(LATE * rank)
        dist.all_reduce(small, async_op=True)
        dist.all_reduce(small, ReduceOp.PRODUCT)
        work = dist.all_reduce(large, ReduceOp.PRODUCT, async_op=True)
        dist.barrier()
        return work.is_completed(), large.unique().item(), small.item()

    assert run(2, check) == [(True, 9, 36)] * 2


def test_callbacks_may_make_collectives_of_their_own():
    def check(rank):
        def again(future):
            return dist.all_reduce(future.value()[0][:1], async_op=True).get_future().wait()[0]

        time.sleep(LATE * rank)
        futures = [
            dist.all_reduce(torch.full((2,), i), async_op=True).get_future().then(again)
            for i in (1, 2)
        ]
        return [future.wait().item() for future in futures]

    assert run(2, check) == [[4, 8]] * 2


def test_collectives_are_invisible_to_autograd():
    def check(rank):
        y = torch.zeros(1, requires_grad=True).exp()
        dist.broadcast(y, 0)
        y.backward()

    run(2, check)


class Model(nn.Module):
    def __init__(self, sparse, skips):
        super().__init__()
        self.embed = nn.Embedding(20, 8, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.extra = nn.Linear(8, 8)
        self.skips = skips

    def forward(self, x):
        hidden = self.body(self.embed(x))
        return hidden if self.skips else self.extra(hidden)


def train(backend, sparse=False, hook=None, **options):
    dist.init_process_group(backend)
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = Model(sparse, skips=options.get("find_unused_parameters") and rank == 0)
    ddp = DistributedDataParallel(model, **options)
    if hook:
        ddp.register_comm_hook(None, hook)
    start, optimizer = model.embed.weight.clone(), torch.optim.SGD(ddp.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        loss = ddp(torch.randint(20, (6,))).square().mean()
        time.sleep(LATE / 2 * (step == 2 and rank == 1))
        loss.backward()
        optimizer.step()
    assert not torch.equal(start, model.embed.weight)
    del ddp, loss  # If DDP outlives a Gloo group, torch's destructor can deadlock on the GIL.
    dist.barrier()
    dist.destroy_process_group()
    return model.state_dict()


@pytest.mark.extra_for(n=3)
@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True},
        {"sparse": True},
        {"gradient_as_bucket_view": True, "static_graph": True},
        {"hook": default_hooks.allreduce_hook},
    ],
    ids=lambda options: next(iter(options), "stock"),
)
def test_ddp_gives_the_same_weights_as_on_gloo_also_after_a_new_start(n, options):
    def check():
        expected = train("gloo", **options)
        for _ in range(2):
            torch.testing.assert_close(train("shoal", **options), expected)

    assert outcomes(n, check) == [None] * n


def test_different_calls_are_named():
    results = attempt(2, lambda rank: dist.all_reduce(torch.ones(2 + rank)))
    assert_all_raised(results, shoal.MismatchError, "replica 1: all_reduce(float32 (3,), 'sum')")


@pytest.mark.parametrize("delay", [0, LATE])
def test_a_death_under_ddp_is_named(delay):
    def check(rank):
        loss = (ddp := DistributedDataParallel(nn.Linear(2, 2)))(torch.ones(2)).sum()
        if rank == 1:
            time.sleep(delay)
            os._exit(1)
        loss.backward()
        return ddp

    assert_all_raised(attempt(2, check)[:1], RuntimeError, "Replica 1 died")


def test_a_stall_ends_by_the_groups_timeout():
    def check(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        time.sleep(30 * rank)
        dist.barrier(group)

    assert_all_raised(attempt(2, check, wait_for=[0])[:1], shoal.StallError, "Replica 1")


@pytest.mark.skipif("timeout" not in signature(dist.barrier).parameters, reason="older torch")
def test_a_barrier_keeps_to_a_timeout_of_its_own():
    def check(rank):
        time.sleep(30 * rank)
        dist.barrier(timeout=timedelta(seconds=0.05))

    assert_all_raised(attempt(2, check, wait_for=[0])[:1], shoal.StallError, "0.05 s")


@pytest.mark.parametrize("obstacle", ["two hosts", "no kernel"])
def test_gloo_does_it_all_where_memory_cannot_be_shared(obstacle):
    def check():
        if obstacle == "two hosts":
            os.environ["SHOAL_HOST"] = os.environ["RANK"]
        elif os.environ["RANK"] == "1":
            bootstrap.HAS_KERNEL = False
        dist.init_process_group("shoal")
        dist.all_reduce(value := torch.ones(1))
        dist.barrier()
        return dist.group.WORLD.transport, value.item()

    assert outcomes(2, check) == [("gloo", 2)] * 2


def test_gloo_listens_on_loopback_on_one_machine():
    def check(rank):
        sockets = psutil.Process().net_connections()
        dist.barrier()
        return {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}

    assert run(2, check, env=lambda rank: {"GLOO_SOCKET_IFNAME": ""}) == [{"127.0.0.1"}] * 2


def test_torchs_default_backends_are_unchanged():
    assert "shoal" not in dist.Backend.default_device_backend_map.values()


def test_the_benchmark_times_both_backends():
    result, _ = outcomes(2, lambda: measure_backend("small-mlp", False, 1, 0.01))
    assert list(result) == ["Shoal", "Gloo"]
