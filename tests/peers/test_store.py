"""The peer store, through shared memory and over the wire."""

import json
import os
import signal
import socket
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal import StoreError
from shoal.cluster.channel import Channel, finish
from shoal.parameter_server.server import ParameterServer
from shoal.peers import wire
from tests.support.harness import attempt, run
from tests.support.strategies import cpus


@pytest.fixture(params=["shm", "gloo"])
def transport(request):
    return request.param


def test_versions_are_requested_from_any_replica(transport):
    def work(strategy):
        x, step, seen = torch.zeros(10, dtype=torch.int32), torch.tensor(0), []
        strategy.store.save("w", shoal.Variable(0.0) + strategy.replica_id)
        for _ in range(3):
            strategy.store.save("x", x.add_(1), step.add_(1))
            strategy.barrier()
            seen.append(
                strategy.store.request(0, "x", step, shape=(10,), dtype=torch.int32).tolist()
            )
            assert [strategy.store.request(replica, "w") for replica in range(3)] == [0, 1, 2]
            strategy.barrier()
        return seen, bool(strategy.store.node._files)

    expected = [[n] * 10 for n in (1, 2, 3)]
    assert run(3, work, transport=transport) == [(expected, transport == "shm")] * 3


def test_snapshots_and_what_cannot_be_given(transport):
    def work(strategy):
        store, x = strategy.store, torch.zeros(2, 3).t()
        if strategy.is_chief:
            with pytest.raises(StoreError, match="unknown; it has saved nothing"):
                store.request(1, "x")
        strategy.barrier()
        if not strategy.is_chief:
            for version in (1, 2, 5, 4):
                store.save("x", x.fill_(version), version)
            x.fill_(-1)
            store.save(
                "odd", {"empty": torch.empty(0, 2), "sparse": torch.eye(2).bfloat16().to_sparse()}
            )
        odd = store.request(1, "odd", wait=30)
        assert (odd["empty"].shape, odd["sparse"].to_dense().tolist()) == ((0, 2), [[1, 0], [0, 1]])
        assert [store.request(1, "x", version)[0, 0] for version in (None, 2, 5)] == [4, 2, 5]
        for arguments, options, phrase in [
            (["y"], {}, "unknown"),
            (["x", 1], {"wait": 30}, "evicted"),
            (["x", 6], {"wait": 0.1}, "future"),
            (["x"], {"shape": (2, 3)}, r"\(3, 2\), not float32 \(2, 3\)"),
            (["x"], {"dtype": torch.int32}, "not int32"),
        ]:
            with pytest.raises(StoreError, match=phrase):
                store.request(1, *arguments, **options)
        strategy.barrier()

    run(2, work, transport=transport)


def test_a_dead_owner_is_named(transport):
    def work(strategy):
        strategy.store.save("pid", os.getpid())
        if not strategy.is_chief:
            return signal.pause()
        os.kill(strategy.store.request(1, "pid", wait=30), signal.SIGKILL)
        while True:
            strategy.store.request(1, "pid")

    error, _ = attempt(2, work, transport=transport, wait_for=[0])
    assert isinstance(error, StoreError)
    assert "Replica 1" in str(error)
    assert "dead" in str(error)


def test_a_dead_owner_is_named_while_its_forked_child_holds_its_sockets():
    def work(strategy):
        strategy.store.save("x", 1)
        if not strategy.is_chief:
            child = os.fork() or (time.sleep(30), os._exit(0))
            strategy.store.save("pids", [os.getpid(), child])
            return signal.pause()
        owner, child = strategy.store.request(1, "pids", wait=30)
        os.kill(owner, signal.SIGKILL)
        try:
            while True:
                strategy.store.request(1, "x")
        finally:
            os.kill(child, signal.SIGKILL)

    assert "is gone" in str(attempt(2, work, wait_for=[0], timeout=10)[0])


def test_a_borrowed_value_holds_still_through_other_reads_and_saves():
    def work(strategy):
        store = strategy.store
        store.save("x", torch.ones(5000))
        strategy.barrier()
        with store.borrow(0, "x") as borrowed:
            store.request(0, "x")
            strategy.barrier()
            for size in (5000, 5000, 5000, 7, 5000):
                store.save("x", torch.zeros(size))
            strategy.barrier()
            return borrowed.sum().item()

    assert run(2, work) == [5000] * 2


def test_values_go_over_the_wire_when_shared_memory_runs_out():
    def full(*_):
        raise OSError("no room")

    def work(strategy):
        strategy.store.save("early", torch.ones(3))
        os.posix_fallocate = full
        strategy.store.save("late", torch.ones(4))
        strategy.barrier()
        sums = [strategy.store.request(0, name).sum() for name in ("early", "late")]
        strategy.barrier()
        return sums

    assert run(2, work) == [[3, 4]] * 2


def test_replicas_in_one_process_have_their_own_shelves():
    strategy = shoal.MirroredStrategy(cpus(2))
    strategy.store.keep = 1
    for version in range(2):
        strategy.run(
            lambda v: strategy.store.save("id", torch.tensor(strategy.replica_id), v), (version,)
        )
    assert [strategy.store.request(replica, "id", 1) for replica in range(2)] == [0, 1]
    with pytest.raises(StoreError, match="evicted"):
        strategy.store.request(0, "id", 0)


KEY = b"a test"


@pytest.fixture(scope="module", params=["store", "parameter server"])
def server(request):
    """A server on loopback, a request that it can answer, and the answer."""
    if request.param == "store":
        store = shoal.auto_strategy().store
        store.save("x", 7)
        handle, exchange = store.node.answer, ([0, "x", None, False, None], ["value", 7])
    else:
        handle, exchange = ParameterServer(1)._handle, ({"op": "lead", "worker": 0}, 0)
    server = wire.Server(handle, "127.0.0.1", 0, KEY, 4096)
    stop = threading.Event()
    (thread := threading.Thread(target=server.serve, args=[stop.is_set])).start()
    yield server.port, *exchange
    stop.set()
    thread.join()


def reply_to(port, text, frames):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        channel = Channel(connection, is_caller=True)
        for steps in channel.greet(KEY), channel.send(b""), channel.send(text, frames):
            finish(steps, lambda: None)
        return finish(channel.receive(), lambda: None)[0]


anything = st.recursive(
    st.none()
    | st.integers(-5, 10**12)
    | st.sampled_from(["float32", "op", "serve", "_handle", "load", "x"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(
            st.sampled_from(["tensor", "dict", "list", "sparse", "bytes"]), inner, max_size=1
        )
    ),
    max_leaves=8,
)
texts = (
    st.binary(max_size=20)
    | anything.map(lambda value: json.dumps(value).encode())
    | st.just(b"[" * 3000)
)


@pytest.mark.slow
@settings(max_examples=150)
@given(text=texts, frames=st.lists(st.binary(max_size=16), max_size=2))
def test_malformed_messages_are_refused_and_the_server_goes_on(server, text, frames):
    port, request, answer = server
    reply = reply_to(port, text, frames)
    assert b'"error"' in reply
    assert wire.Client("127.0.0.1", port, KEY, 10).ask(request) == answer


def test_unauthorised_and_oversized_messages_are_refused(server):
    port, request, answer = server
    stranger = wire.Client("127.0.0.1", port, b"another job", 10)
    for attempt_it in (lambda: stranger.ask({"op": "open"}), lambda: stranger.ask(request)):
        with pytest.raises(wire.Refused, match="secret"):
            attempt_it()
    for text, frames in [(bytes(5000), []), (b"", [bytes(3000)] * 2), (b"", [b""] * 600)]:
        with pytest.raises(ConnectionError):
            reply_to(port, text, frames)
    assert wire.Client("127.0.0.1", port, KEY, 10).ask(request) == answer
