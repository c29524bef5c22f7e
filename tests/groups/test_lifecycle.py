"""Asynchronous calls, and closing a group."""

import atexit
import gc
import os
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from shoal import MismatchError, ReplicaLostError
from shoal.cluster.job import find_job
from shoal.groups.calls import named
from shoal.groups.connect import connect
from shoal.groups.group import Route
from tests.support.groups import attempt_on_group, run_on_group
from tests.support.harness import assert_all_raised, outcomes, unless_failed

CALL = named("a test")


def on_hosts(layout, member, transport="auto"):
    """What `member(group)` returned or raised in each process. A letter names each one's host."""
    return attempt_on_group(
        transport, len(layout), member, env=lambda rank: {"SHOAL_HOST": layout[rank]}
    )


@pytest.mark.parametrize("layout", ["aa", "ab", "aba"])
def test_asynchronous_calls_give_the_sums_and_overlap_only_between_hosts(layout):
    def member(group):
        tensors = [torch.full((n,), n + group.rank) for n in (1, 200_000, 3, 70_000, 5)]
        handles = [group.all_reduce_async(CALL, [tensor], "sum", Route()) for tensor in tensors]
        for handle in reversed(handles):
            handle.wait()
        return group.overlaps, [tensor.unique().tolist() for tensor in tensors]

    sums = [[sum(n + r for r in range(len(layout)))] for n in (1, 200_000, 3, 70_000, 5)]
    assert on_hosts(layout, member) == [("b" in layout, sums)] * len(layout)


@pytest.mark.parametrize("layout", ["ab", "aab"])
def test_blocking_calls_may_come_before_an_asynchronous_one_here_and_after_it_there(layout):
    def member(group):
        early, late = torch.ones(4), torch.full((2,), 2.0)
        if group.rank == 0:
            handle = group.all_reduce_async(CALL, [early], "sum")
            assert not handle.ended.is_set()
        group.all_reduce(late)
        if group.rank != 0:
            handle = group.all_reduce_async(CALL, [early], "sum")
        handle.wait()
        return early[0].item(), late[0].item()

    assert on_hosts(layout, member) == [(len(layout), 2 * len(layout))] * len(layout)


@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_wait_raises_what_the_collective_raised(layout):
    def member(group):
        handle = group.all_reduce_async(named(f"call {group.rank}"), [torch.ones(1)], "sum")
        with pytest.raises(MismatchError, match="replica 1: call 1"):
            handle.wait()

    unless_failed(on_hosts(layout, member))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ab", "aab"])
def test_closing_ends_an_asynchronous_call_that_nobody_joins(layout):
    def member(group):
        if group.rank == 0:
            handles = [group.all_reduce_async(CALL, [torch.ones(1)], "sum") for _ in range(3)]
            group.close()
            for handle in handles:
                with pytest.raises(ReplicaLostError, match="has left its group"):
                    handle.wait()
            return [thread.name for thread in threading.enumerate() if "lane" in thread.name]
        return group.barrier()

    chief, *others = on_hosts(layout, member)
    assert chief == []
    assert_all_raised(others, ReplicaLostError)


@pytest.mark.parametrize(
    ("transport", "size"), [("shm", 1), ("shm", 2), ("gloo", 2), ("threads", 2)]
)
def test_a_closed_group_refuses_every_call(transport, size):
    def member(group):
        group.close()
        group.close()
        for call in (
            group.barrier,
            lambda: group.all_reduce(torch.ones(2)),
            lambda: group.broadcast(torch.ones(2)),
            group.all_reduce_async(CALL, [torch.ones(2)], "sum").wait,
        ):
            with pytest.raises(ReplicaLostError, match=r"left its group, by `close\(\)`"):
                call()

    run_on_group(transport, size, member)


def resources():
    process = psutil.Process()
    mappings = Path("/proc/self/maps").read_text().count("memfd:shoal")
    return process.num_threads(), process.num_fds(), mappings


def assert_settles_to(most):
    """The system still counts a thread for a moment after Python has joined it."""
    deadline = time.monotonic() + 5
    while any(map(int.__gt__, now := resources(), most)):
        assert time.monotonic() < deadline, (now, most)
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("transport", "layout"), [("shm", "aa"), ("gloo", "aa"), ("auto", "ab"), ("auto", "aab")]
)
def test_processes_close_and_form_groups_again_and_nothing_leaks(transport, layout):
    def work():
        gc.disable()
        hooks, closed = set(), []
        atexit.register, atexit.unregister = hooks.add, hooks.discard
        for _ in range(4):
            before = resources(), set(hooks)
            group = connect(find_job(), transport, 60)
            assert resources() != before[0]
            tensor = torch.ones(1_000_000)
            for route in (Route(), Route(hierarchical=False)):
                group.all_reduce_async(CALL, [tensor], "mean", route).wait()
            group.all_reduce(tensor)
            group.close()  # At once: the others may still be in that last collective.
            closed.append(group)
            assert tensor.eq(len(layout)).all()
            if len(closed) > 1:  # The first time, libraries start threads and hooks of their own.
                assert_settles_to(before[0])
                assert hooks == before[1]
        assert not dist.is_initialized()

    hosts = {"env": lambda rank: {"SHOAL_HOST": layout[rank]}}
    unless_failed(outcomes(len(layout), work, **hosts))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_forked_child_that_closes_does_not_take_its_parent_out(transport):
    def member(group):
        if group.rank == 0:
            if (child := os.fork()) == 0:
                group.close()
                os._exit(0)
            os.waitpid(child, 0)
        group.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    assert run_on_group(transport, 2, member) == [2, 2]
