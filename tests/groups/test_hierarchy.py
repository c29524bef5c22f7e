"""Jobs that span hosts, here declared apart by SHOAL_HOST."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import shoal
from shoal import compat
from shoal.groups.calls import named
from shoal.groups.distributed import DistributedGroup
from shoal.groups.group import Route
from shoal.step import bucketed_reducer
from tests.support import samples
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.loops import LOOPS, prepared
from tests.support.models import (
    Plain,
    assert_same_as_one_process,
    check_loops,
    everything,
    fit,
    own,
    step,
)


def hosts(layout):
    return {"env": lambda rank: {"SHOAL_HOST": layout[rank]}}


def small_buckets(train):
    def with_small_buckets(strategy):
        with mock.patch.object(bucketed_reducer, "BUCKET_BYTES", 4096):
            return train(strategy)

    return with_small_buckets


@pytest.mark.extra_for(layout="abab")
@pytest.mark.parametrize("layout", ["ab", "aab", "abab", "abcbb"])
def test_the_same_answer_on_any_layout(layout):
    def fit_with(**options):
        return small_buckets(lambda s: fit(*prepared(s, algorithm=shoal.SynchronousSGD(**options))))

    loops = {
        "default": fit_with(),
        "not fused": fit_with(fuse=False),
        "not hierarchical": fit_with(hierarchical=False),
    }
    check_loops(len(layout), loops, **hosts(layout))


@pytest.mark.slow
@pytest.mark.extra_for(layout="aba")
@pytest.mark.parametrize("layout", ["ab", "aba"])
def test_ordinary_loops_across_hosts(layout):
    loops = {name: small_buckets(loop) for name, loop in LOOPS.items()}
    check_loops(len(layout), loops, **hosts(layout))


def test_collectives_across_hosts():
    def work(strategy):
        group = strategy._replica.group
        assert (group.transport, group.host.size if group.host else 1) == (
            "shm+gloo",
            [2, 1, 2][group.rank],
        )
        for dtype, op in samples.VALID:
            tensor = strategy.all_reduce(samples.sample(group.rank, dtype, (300,)), op)
            torch.testing.assert_close(tensor, samples.combined(3, dtype, (300,), op))
        assert strategy.gather(torch.full((group.rank,), group.rank)).tolist() == [1, 2, 2]
        for odd in range(3):
            with pytest.raises(shoal.MismatchError, match=f"replica {odd}: all_reduce"):
                strategy.all_reduce(torch.ones(1)) if group.rank == odd else strategy.barrier()

    run(3, work, **hosts("aba"))


def test_lanes_form_their_flat_groups_in_any_order():
    def work(strategy):
        group, attach = strategy._replica.group, compat.distributed.attach_backends
        _, slow_lane = group._lanes[group.rank % 2]

        def attach_in_another_order(*args):
            time.sleep(0.5 * (threading.current_thread() is slow_lane.thread))
            attach(*args)

        compat.distributed.attach_backends = attach_in_another_order
        tensors, route = torch.ones(2, 1), Route(hierarchical=False)
        handles = [group.all_reduce_async(named("sum"), [t], "sum", route) for t in tensors]
        assert all(handle.ended.wait(30) for handle in handles)
        return tensors.tolist()

    assert run(3, work, **hosts("aab")) == [[[3], [3]]] * 3


@pytest.mark.slow
def test_a_host_that_leaves_is_named():
    results = attempt(4, lambda s: s.replica_id > 1 or s.barrier(), **hosts("aabb"))
    assert_all_raised(results[:1], shoal.ReplicaLostError, "Replicas 2-3")
    assert isinstance(results[1], shoal.ReplicaLostError)


def test_buckets_leave_before_the_backward_ends_and_a_wrong_bet_does_no_harm():
    def train(strategy):
        model, optimizer, batches = prepared(strategy)
        fit(model, optimizer, batches, epochs=1)
        if strategy.num_replicas > 1:
            group, sent, sent_by_first_layer = strategy._replica.group, [], []
            send = group.all_reduce_async
            group.all_reduce_async = lambda *args: sent.append(1) or send(*args)
            model.register_forward_hook(lambda *_: sent.clear())
            model[0].weight.register_hook(lambda _: sent_by_first_layer.append(len(sent)))
        fit(model, optimizer, batches, epochs=1)
        if strategy.num_replicas > 1:
            assert len(sent_by_first_layer) == 3
            assert min(sent_by_first_layer) > 0
        for x, y in batches:
            step(optimizer, F.cross_entropy(model[5](model[0](x)), y))
        return everything(model, optimizer)

    assert_same_as_one_process(run(3, small_buckets(train), **hosts("aab")), train(Plain()))


def record_traffic():
    """The tensors that this process sends to other hosts from now on."""
    sent = []

    def record(original):
        return lambda self, call, tensor, *rest: (
            sent.append(tensor) or original(self, call, tensor, *rest)
        )

    DistributedGroup._run = record(DistributedGroup._run)
    DistributedGroup._combine_directly = record(DistributedGroup._combine_directly)
    return sent


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, [1, 0]),
        ({"fuse": False}, [2, 0]),
        ({"hierarchical": False}, [1, 1]),
        ({"compression": "bf16"}, [1, 0]),
    ],
)
def test_options_change_the_traffic_and_not_the_numbers(options, calls):
    def train(strategy, make):
        model = nn.ParameterList(torch.ones(1) for _ in range(2))
        strategy.prepare(
            model,
            optimizer := make(model.parameters(), 0.01),
            algorithm=shoal.SynchronousSGD(**options),
        )
        sent = record_traffic()
        step(optimizer, sum(model) * own(strategy, 1, 3, 1, 3))
        kind = torch.bfloat16 if "compression" in options else torch.float32
        return model[0].item(), [tensor.dtype for tensor in sent].count(kind)

    results = run(4, lambda s: [train(s, optim.SGD), train(s, optim.Adam)], **hosts("aabb"))
    weights = pytest.approx(0.98), pytest.approx(0.99)
    assert results == [[(weight, count) for weight in weights] for count in calls] * 2


def test_sparse_gradients_stay_sparse_on_the_wire():
    def train(strategy):
        table = strategy.prepare(nn.Embedding(100_000, 8, sparse=True))
        sent = record_traffic()
        for _ in range(4):
            table(torch.tensor([strategy.replica_id])).sum().backward()
        return table.weight.grad.to_dense()[:4, 0].tolist(), sum(
            tensor.nbytes for tensor in sent
        ) < 100_000  # A dense gradient is 3.2 MB.

    assert run(3, train, **hosts("aab")) == [(pytest.approx([4 / 3] * 3 + [0]), True)] * 3
