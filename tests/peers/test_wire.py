"""What clients hold, and where servers listen."""

import os
import select
import socket
import threading
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch

import shoal
from shoal.cluster import addresses
from shoal.cluster.addresses import address_to_serve
from shoal.cluster.rendezvous import serve_store
from shoal.cluster.spec import ClusterSpec
from shoal.launcher.hosts import status_bus
from shoal.parameter_server.client import server_addresses
from shoal.peers import node, wire
from tests.support.harness import outcomes, run, unless_failed
from tests.support.namespaces import move_to, two_hosts
from tests.support.strategies import cpus

KEY = bytes(32)


def in_a_process(fn):
    return unless_failed(outcomes(1, fn))[0]


@contextmanager
def echo(host="127.0.0.1", handle=lambda request: request):
    server, stop = wire.Server(handle, host, 0, KEY, 4096), threading.Event()
    (thread := threading.Thread(target=server.serve, args=[stop.is_set])).start()
    try:
        yield server.port
    finally:
        stop.set()
        thread.join()


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


def test_a_server_serves_one_job_at_a_time():
    with echo() as port:
        first, second = (wire.Client("127.0.0.1", port, KEY, 10, job=job) for job in (b"a", b"b"))
        assert first.ask(1) == 1
        with pytest.raises(wire.Refused, match="another job"):
            second.ask(2)
        first.close()
        second.close()
        assert second.ask(3) == 3  # As when all of a job's workers start again.
        second.close()


def test_a_slow_reader_holds_nobody_up_and_gets_the_value_as_it_was():
    value = torch.zeros(4 << 20)
    with echo(handle=lambda step: value.add_(step)[: 1 if step else None]) as port:
        slow, other = (wire.Client("127.0.0.1", port, KEY, 10) for _ in range(2))
        slow.send(0)
        select.select([slow._channel.socket], [], [], 10)
        assert other.ask(1).item() == 1
        assert not slow.receive().any()
        slow.close()
        other.close()


@pytest.mark.parametrize("is_starting", [False, True], ids=["store", "parameter server"])
def test_hundreds_of_clients_work_and_hold_nothing_once_their_server_is_gone(is_starting):
    def work():
        with echo() as living:
            (witness := wire.Client("127.0.0.1", living, KEY, 10)).ask(0)
            before = psutil.Process().num_fds()
            with echo() as port:
                clients = [
                    wire.Client("127.0.0.1", port, KEY, 10, is_starting=is_starting)
                    for _ in range(400)
                ]
                assert all(client.ask(1) == 1 for client in clients)
            for client in clients:
                with pytest.raises(wire.Unreachable, match="is gone"):
                    client.ask(1)
            deadline = time.monotonic() + 10
            while psutil.Process().num_fds() > before:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert witness.ask(2) == 2

    def with_room():
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_NOFILE, [process.rlimit(psutil.RLIMIT_NOFILE)[1]] * 2)
        work()

    in_a_process(with_room)


def test_a_reader_keeps_only_so_many_connections():
    def work(strategy):
        node._MAX_CONNECTIONS = 1
        strategy.store.save("id", strategy.replica_id)
        ids = [strategy.store.request(r, "id", wait=30) for r in (0, 1, 2) * 2]
        strategy.barrier()
        return ids, sum(c._channel is not None for c in strategy.store.node._own.clients.values())

    assert run(3, work) == [([0, 1, 2] * 2, 1)] * 3


def test_a_port_that_is_taken_is_named():
    def work():
        with echo() as port, pytest.raises(shoal.ShoalError, match=f"listen at 127.0.0.1:{port}"):
            wire.Server(print, "127.0.0.1", port, KEY, 4096)

    in_a_process(work)


def test_parameter_servers_on_the_workers_host_stay_on_loopback():
    def places(worker):
        return server_addresses(ClusterSpec({"worker": [worker], "ps": ["a:2", "a:3"]}))

    assert places("a:1") == ["127.0.0.1:2", "127.0.0.1:3"]
    assert places("b:1") == ["a:2", "a:3"]


@pytest.fixture
def ipv6_hosts():
    """Hosts 0 and 1 have fd77::1 and fd77::2, a link-local address each, and no IPv4."""
    with two_hosts() as hosts:
        for number, host in enumerate(hosts, 1):
            host.ip("-4", "address", "flush", "dev", host.interface)
            host.ip("address", "add", f"fd77::{number}/64", "dev", host.interface, "nodad")
        yield hosts


def on_hosts(hosts, fn, **variables):
    """`fn()` in a process on each of `hosts`. The first serves the job's store, at fd77::1."""

    def work():
        move_to(hosts[int(os.environ["RANK"])])
        del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
        return fn()

    def env(rank):
        place = {"SHOAL_HOST": hosts[rank].name, "GLOO_SOCKET_IFNAME": hosts[rank].interface}
        return {"MASTER_ADDR": "fd77::1"} | place | variables

    return unless_failed(outcomes(len(hosts), work, env=env, timeout=20))


def swap_ids(**options):
    with shoal.MultiWorkerMirroredStrategy(cpus(1), **options) as strategy:
        strategy.store.save("id", strategy.replica_id)
        return strategy.store.request(1 - strategy.replica_id, "id", wait=20), listening()


@pytest.mark.parametrize("interface", ["link0", ""])
def test_the_store_works_between_hosts_that_have_only_ipv6(ipv6_hosts, interface):
    first, second = on_hosts(ipv6_hosts, swap_ids, GLOO_SOCKET_IFNAME=interface)
    assert (first[0], second) == (1, (0, {"fd77::2"}))


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_a_job_on_one_host_stays_on_loopback_though_an_interface_is_named(transport):
    with two_hosts() as (host, _):
        results = on_hosts(
            [host, host], lambda: swap_ids(transport=transport), MASTER_ADDR="127.0.0.1"
        )
    assert results == [(1, {"127.0.0.1"}), (0, {"127.0.0.1"})]


def test_servers_that_are_known_by_name_are_reached_over_ipv6(ipv6_hosts):
    def work():
        resolve = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *rest: resolve(host.replace("node", "fd77::1"), *rest)
        strategy = shoal.auto_strategy()
        with ExitStack() as stack:
            ports = None
            if strategy.is_chief:
                rendezvous = serve_store(address := address_to_serve("node", None), 0)
                ports = stack.enter_context(echo(address)), rendezvous.port
            port, rendezvous_port = strategy.broadcast(ports)
            socket.create_connection(("node", rendezvous_port), 5).close()
            answer = wire.Client("node", port, KEY, 10).ask(7)
            strategy.barrier()
        return answer

    assert on_hosts(ipv6_hosts, work) == [7, 7]


@pytest.mark.parametrize("prefix", ["fd77::", "10.77.0."])
def test_launchers_hear_one_another_by_names_of_either_family(ipv6_hosts, prefix):
    for host in ipv6_hosts if "." in prefix else ():
        host.ip("address", "add", f"{host.address}/24", "dev", host.interface)

    def work():
        strategy = shoal.auto_strategy()
        addresses._route_to = lambda name: None
        addresses.resolve = status_bus.resolve = lambda name: {name.replace("node", prefix)}
        mine = status_bus.HostStatus(strategy.replica_id, "a launcher", {})
        bus = status_bus.StatusBus(["node1", "node2"], mine, 2222, 10, KEY)
        deadline = time.time() + 10
        while not bus.has_heard(1 - mine.host, 0):
            assert time.time() < deadline
            time.sleep(0.01)
        strategy.barrier()
        bus.close()

    on_hosts(ipv6_hosts, work)
