"""One conformance suite for every transport."""

import math
import os
import signal
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import MismatchError, ReplicaLostError, StallError
from shoal.groups.calls import named
from tests.support.groups import attempt_on_group, run_on_group
from tests.support.harness import assert_all_raised
from tests.support.samples import VALID, combined, sample

CALL = named("a test")

PROCESSES = ["shm", "gloo"]


@pytest.fixture(params=[*PROCESSES, "threads"])
def transport(request):
    return request.param


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_all_reduce_of_every_dtype_and_op(transport, size):
    def member(group):
        for dtype, op in VALID:
            for shape in [(), (0, 3), (7,), (3, 7001)]:
                tensor = sample(group.rank, dtype, shape)
                group.all_reduce(tensor, op)
                torch.testing.assert_close(tensor, combined(size, dtype, shape, op))

    run_on_group(transport, size, member)


@pytest.mark.parametrize("transport", [*PROCESSES, "threads"])
@settings(max_examples=8)
@given(
    size=st.integers(2, 4),
    cases=st.lists(
        st.tuples(st.sampled_from(VALID), st.lists(st.integers(0, 90_000), min_size=1, max_size=4)),
        min_size=1,
        max_size=5,
    ),
)
def test_fused_collectives_agree_with_arithmetic(transport, size, cases):
    def member(group):
        for (dtype, op), lengths in cases:
            tensors = [sample(group.rank, dtype, (n,)) for n in lengths]
            group.all_reduce_many(CALL, tensors, op)
            torch.testing.assert_close(tensors, [combined(size, dtype, (n,), op) for n in lengths])

            tensors = [sample(group.rank, dtype, (n,)) for n in lengths]
            group.broadcast_many(CALL, tensors, [n % size for n in lengths])
            torch.testing.assert_close(tensors, [sample(n % size, dtype, (n,)) for n in lengths])

            whole, own = (size, lengths[0]), torch.empty(lengths[0], dtype=dtype)
            group.reduce_scatter_into(CALL, own, sample(group.rank, dtype, whole), op)
            torch.testing.assert_close(own, combined(size, dtype, whole, op)[group.rank])

            shapes = [(lengths[rank % len(lengths)],) for rank in range(size)]
            parts = group.gather(CALL, sample(group.rank, dtype, shapes[group.rank]))
            torch.testing.assert_close(parts, [sample(r, dtype, shapes[r]) for r in range(size)])

    run_on_group(transport, size, member)


def test_results_are_bit_identical_on_all_members_and_between_runs(transport):
    def member(group):
        tensor = torch.randn(300_001, generator=torch.Generator().manual_seed(group.rank))
        group.all_reduce(tensor)
        return tensor

    first, *others = run_on_group(transport, 3, member) + run_on_group(transport, 3, member)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats_are_rounded_as_torch_rounds(transport, dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    parts = [every_value, every_value[torch.randperm(2**16)]]

    def member(group):
        for other in (parts[1], every_value.roll(1)):
            for op, divisor in (("sum", 1), ("mean", 2)):
                tensor = [every_value, other][group.rank].clone()
                group.all_reduce(tensor, op)
                expected = ((every_value.float() + other.float()) / divisor).to(dtype)
                torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)

    run_on_group(transport, 2, member)


def test_nan_wins_a_minimum_or_maximum(transport):
    def member(group):
        for op in ("min", "max"):
            tensor = torch.ones(1000)
            tensor[group.rank] = math.nan
            group.all_reduce(tensor, op)
            assert tensor[:3].isnan().all()
            assert tensor[3:].eq(1).all()

    run_on_group(transport, 3, member)


def test_views_change_in_place_and_their_neighbours_do_not(transport):
    def member(group):
        base = torch.full((4, 6), group.rank + 1.0)
        group.all_reduce(base[:, ::2])
        group.broadcast(base.t()[1], root=1)
        assert base[0].tolist() == [3, 2, 3, group.rank + 1, 3, group.rank + 1]

        conjugate = torch.tensor([1j * (group.rank + 1)])
        group.all_reduce(conjugate.conj() if group.rank else conjugate)
        assert conjugate.item() == (1j if group.rank else -1j)

        leaf = torch.ones(2, requires_grad=True)
        square = leaf.square().sum()
        group.all_reduce(leaf)
        assert leaf.tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            square.backward()

    run_on_group(transport, 2, member)


def test_sparse_tensors_stay_sparse(transport):
    dense = [torch.tensor([[1.0, 2], [0, 0], [3, 4]]), torch.zeros(3, 2), torch.eye(3)[:, 1:]]

    def member(group):
        for op, expected in (("sum", sum(dense)), ("mean", sum(dense) / 3)):
            tensor = dense[group.rank].to_sparse(1)
            group.all_reduce(tensor, op)
            assert tensor.is_sparse
            torch.testing.assert_close(tensor.to_dense(), expected)
        tensor = dense[group.rank].to_sparse()
        group.broadcast(tensor, root=2)
        torch.testing.assert_close(tensor.to_dense(), dense[2])

    run_on_group(transport, 3, member)


def test_notes_of_any_length_arrive_whole(transport):
    def member(group):
        for lengths in [(0, 0), (96, 97), (496, 497), (4096, 1), (8192, 100_000)]:
            notes = [bytes(i % 251 for i in range(length)) for length in lengths]
            assert group.all_gather_bytes(CALL, notes[group.rank]) == notes

    run_on_group(transport, 2, member)


def test_nobody_passes_a_barrier_until_all_arrive(transport):
    def member(group):
        times = []
        for turn in range(3):
            time.sleep(0.05 * (turn == group.rank))
            arrived = time.monotonic()
            group.barrier()
            times.append((arrived, time.monotonic()))
        return times

    for turn in zip(*run_on_group(transport, 3, member), strict=True):
        assert max(arrived for arrived, _ in turn) <= min(passed for _, passed in turn)


@pytest.mark.parametrize(
    ("one", "other", "phrases"),
    [
        (torch.ones(4), torch.ones(6), ["(4,)", "(6,)"]),
        (torch.ones(4), torch.ones(4, dtype=torch.int32), ["float32", "int32"]),
        (torch.ones(2, 3), torch.ones(3, 2), ["(2, 3)", "(3, 2)"]),
        (torch.ones(4), torch.ones(400_000), ["(4,)", "(400000,)"]),
        (torch.ones(4), torch.ones(4).to_sparse(), ["sparse"]),
        (torch.ones(4), lambda group, t: group.broadcast(t), ["all_reduce", "broadcast"]),
        (torch.ones(4), lambda group, t: group.all_reduce(t, "max"), ["'sum'", "'max'"]),
        (torch.ones(4), lambda group, t: group.barrier(), ["all_reduce", "barrier"]),
    ],
)
def test_different_calls_raise_everywhere_and_change_nothing(transport, one, other, phrases):
    def member(group):
        odd = group.rank == 2
        tensor = (other if odd and not callable(other) else one).clone()
        call = other if odd and callable(other) else lambda group, t: group.all_reduce(t)
        with pytest.raises(MismatchError) as raised:
            call(group, tensor)
        assert tensor.to_dense().eq(1).all()
        group.barrier()  # The group still works.
        return str(raised.value)

    for message in run_on_group(transport, 3, member):
        assert all(phrase in message for phrase in [*phrases, "replicas 0-1", "replica 2"])


def test_a_member_that_leaves_is_named(transport):
    results = attempt_on_group(transport, 3, lambda group: group.rank == 1 or group.barrier())
    assert_all_raised(results[::2], ReplicaLostError, "Replica 1 left", "barrier()")


@pytest.mark.parametrize("transport", PROCESSES)
def test_a_member_that_dies_is_named(transport):
    def member(group):
        if group.rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        group.all_reduce(torch.ones(100_000))

    results = attempt_on_group(transport, 3, member)
    assert_all_raised(results[::2], ReplicaLostError, "Replica 1 died", "all_reduce")


@pytest.mark.slow
def test_a_member_that_stalls_is_named(transport, tmp_path):
    def member(group):
        while group.rank == 1 and len([*tmp_path.iterdir()]) < 2:
            time.sleep(0.01)
        try:
            return group.rank == 1 or group.barrier()
        finally:
            (tmp_path / str(group.rank)).touch()

    results = attempt_on_group(transport, 3, member, timeout=1.5)
    assert_all_raised(results[::2], StallError, "Replica 1 has", "replicas 0, 2", "barrier()")


@pytest.mark.parametrize("transport", PROCESSES)
def test_ctrl_c_interrupts_a_wait(transport):
    def member(group):
        if group.rank == 1:
            return time.sleep(60)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            group.barrier()
        return "interrupted"

    assert attempt_on_group(transport, 2, member, wait_for=[0])[0] == "interrupted"


@pytest.mark.slow
def test_sixteen_members_sleep_rather_than_spin():
    def member(group):
        tensor, start = torch.ones(50_000), time.process_time()
        for turn in range(16):
            time.sleep(0.1 * (turn == group.rank))
            group.all_reduce(tensor, "mean")
        assert tensor.eq(1).all()
        return time.process_time() - start

    # This counts processor time, not speed: spinning through the 1.6 s would take all of each core.
    if len(os.sched_getaffinity(0)) < 16:
        assert sum(run_on_group("shm", 16, member)) < 1.6
