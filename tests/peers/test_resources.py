"""Descriptors, threads and memory stay flat however many names, models and strategies a job has.

PEER_RESOURCE_ROUNDS sets how many strategies.
"""

import gc
import os
import time
from contextlib import nullcontext

import psutil
import pytest
import torch

import shoal
from shoal.bench.soaking import LOOPS, train_in_turn
from tests.support import harness
from tests.support.harness import outcomes, run, unless_failed
from tests.support.models import scalar, step

ROUNDS = int(os.environ.get("PEER_RESOURCE_ROUNDS", "6"))


def held():
    process = psutil.Process()
    return process.num_fds(), process.num_threads()


def assert_settles_to(most):
    """A server closes its descriptors on a thread of its own."""
    deadline = time.monotonic() + 5
    while any(map(int.__gt__, now := held(), most)):
        assert time.monotonic() < deadline, (now, most)
        time.sleep(0.01)


def shared_bytes(store):
    return 512 * os.fstat(store.node.snapshots.arena._file.descriptor).st_blocks


def test_a_thousand_names_take_no_more_descriptors_than_one():
    def work(strategy):
        store, other = strategy.store, 1 - strategy.replica_id
        for number in range(1000):
            store.save(str(number), torch.full((number,), number))
            strategy.barrier()
            assert store.request(other, str(number)).sum() == number**2
            if number == 0:
                strategy.barrier()
                first = held()
        assert store.request(other, "1").tolist() == [1]
        strategy.barrier()
        assert_settles_to(first)

    run(2, work)


def test_the_memory_of_a_value_that_has_shrunk_is_given_back():
    def work(strategy):
        for size in (10**6, 10**6, 1, 1, 1):
            strategy.store.save("x", torch.ones(size))
        return shared_bytes(strategy.store)

    assert max(run(2, work)) < 10**6


def test_gossiped_weights_last_until_every_replica_has_dropped_the_model():
    def work(strategy):
        gc.freeze()
        kept, sizes = scalar(strategy, algorithm=shoal.PairAveraging()), []
        kept = kept if strategy.is_chief else None
        for _ in range(6):
            gc.collect()
            scalar(strategy, algorithm=shoal.PairAveraging())
            sizes.append(shared_bytes(strategy.store))
        if kept:
            step(kept[1], kept[0](1.0))
            assert kept[0].w == -1
        strategy.barrier()
        return sizes

    assert all(sizes[-1] == sizes[1] for sizes in run(2, work))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("is_closed", [False, True], ids=["dropped", "closed"])
def test_strategies_leave_nothing_behind(transport, is_closed, monkeypatch):
    monkeypatch.setattr(harness, "DEADLINE", max(harness.DEADLINE, ROUNDS))

    def use_one():
        strategy = shoal.auto_strategy()
        with strategy if is_closed else nullcontext():
            strategy.store.save("x", torch.ones(3))
            strategy.store.request(1 - strategy.replica_id, "x", wait=30)
            strategy.barrier()

    def work():
        gc.freeze()
        for turn in range(ROUNDS):
            use_one()
            if turn == 1:
                first = held()
        assert_settles_to(first)
        print(f"Descriptors and threads went from {first} to {held()}.", flush=True)
        shoal.auto_strategy().barrier()

    unless_failed(outcomes(2, work, transport=transport))


def test_a_dropped_strategy_serves_a_replica_that_still_has_it():
    def work():
        gc.freeze()
        first = shoal.auto_strategy()
        first.store.save("id", first.replica_id)
        store = first.store if first.is_chief else None
        del first
        second = shoal.auto_strategy()
        second.barrier()
        theirs = store and store.request(1, "id")
        second.barrier()
        return theirs

    assert outcomes(2, work) == [1, None]


@pytest.mark.slow
@pytest.mark.extra_for(loop="prepare")  # The loop with PairAveraging also prepares.
@pytest.mark.parametrize("loop", LOOPS)
def test_models_trained_in_turn_leave_nothing_behind(loop, tmp_path):
    for usage in run(2, train_in_turn, loop, 16, tmp_path):
        early, late = ([usage[done] for done in part] for part in (range(5, 9), range(13, 17)))
        # The samples between the two are 8 objects themselves.
        for count, slack in [("threads", 0), ("descriptors", 0), ("objects", 12)]:
            # The least of a few, since a thread that has been told to end may need a moment.
            before, after = (min(getattr(each, count) for each in part) for part in (early, late))
            assert after <= before + slack, count
