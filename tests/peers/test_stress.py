"""Readers against a writer that changes sizes, with seeded pauses around each system call.

PEER_STRESS_SAVES and PEER_STRESS_SEED make it longer or different. `-s` shows the counts.
"""

import mmap
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shoal import StoreError
from tests.support import harness

SAVES = int(os.environ.get("PEER_STRESS_SAVES", "150"))
SEED = int(os.environ.get("PEER_STRESS_SEED", "0"))
NAMES = ("a", "b")
_WRAPPERS = ("mapped", "send_multipart", "recv_multipart")  # Of calls that a profiler cannot see.


def pause_around_system_calls(seed, counts):
    chance = random.Random(seed)

    def pause(frame, event, callee):
        if event.startswith("c_"):
            is_system_call = callee.__module__ in ("posix", "fcntl") or isinstance(
                getattr(callee, "__self__", None), mmap.mmap
            )
        else:
            is_system_call = frame.f_code.co_name in _WRAPPERS
        if is_system_call:
            counts["pauses"] += 1
            time.sleep(chance.choices([0, 0.0003, 0.02], [80, 19, 1])[0])

    sys.setprofile(pause)
    threading.setprofile(pause)


def value_of(name, number):
    """No two saves share an element's value. Sizes often repeat, so that slots are reused."""
    size = random.Random(f"{SEED} {name} {number // 8}").choice([0, 1, 900, 1100, 5000, 30_000])
    mark = 2 * number + NAMES.index(name) + 1
    return number, torch.full((size,), mark), torch.full((3,), -mark)


def write(store, counts):
    store.keep = 1
    for number in range(1, SAVES + 1):
        store.save("a", value_of("a", number))
        store.save("b", value_of("b", number), number)
        counts["saves"] += 2


def read(store, seed):
    chance, latest, counts = random.Random(seed), dict.fromkeys(NAMES, 0), Counter()
    while min(latest.values()) < SAVES:
        name = chance.choice(NAMES)
        version = latest["b"] + 1 if name == "b" and chance.random() < 0.3 else None
        try:
            with store.borrow(0, name, version) as (number, *tensors):
                time.sleep(chance.choice([0, 0, 0.005]))
                assert all(map(torch.equal, tensors, value_of(name, number)[1:]))
        except StoreError as error:
            if version is None or not ("evicted" in str(error) or "future" in str(error)):
                raise
            counts["reads of an evicted or future version"] += 1
            continue
        assert number >= latest[name]
        assert version in (None, number)
        counts["reads"] += 1
        counts["reads of a new save"] += number > latest[name]
        latest[name] = number
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_readers_get_whole_saves_from_a_writer_that_changes_sizes(transport, monkeypatch):
    monkeypatch.setattr(harness, "DEADLINE", max(harness.DEADLINE, SAVES))

    def work(strategy):
        store, counts, seed = strategy.store, Counter(), f"{SEED} {strategy.replica_id}"
        pause_around_system_calls(seed, counts)
        for name in NAMES if strategy.is_chief else ():
            store.save(name, value_of(name, 0), 0)
        strategy.barrier()
        with ThreadPoolExecutor() as pool:  # The writer's own process has a reader too.
            seeds = [f"{seed} {thread}" for thread in range(1 if strategy.is_chief else 2)]
            readers = [pool.submit(read, store, each) for each in seeds]
            if strategy.is_chief:
                write(store, counts)
            read_counts = sum((reader.result() for reader in readers), Counter())
        sys.setprofile(None)
        strategy.barrier()
        return counts + read_counts

    counts = harness.run(3, work, transport=transport)
    print(dict(sum(counts, Counter())))
    assert all(theirs["reads of a new save"] > 2 for theirs in counts)
