"""How a job's processes find each other: after a restart, and by different names for one host."""

import os
import socket

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.support.harness import assert_all_raised, outcomes
from tests.support.namespaces import move_to, two_hosts
from tests.support.ports import free_port

BY_HAND = {"TORCHELASTIC_USE_AGENT_STORE": ""}


def sum_by_strategy():
    return shoal.auto_strategy().reduce("sum", 1)


def sum_by_backend():
    dist.init_process_group("shoal")
    dist.all_reduce(total := torch.ones(1))
    return total.item()


@pytest.mark.parametrize("work", [sum_by_strategy, sum_by_backend])
def test_a_job_restarts_on_a_used_store_whatever_each_agent_has_counted(work):
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    # torchrun's agent counts only its own workers' failures, and no change of membership.
    for counts in ("00", "01", "01"):

        def variables(rank, counts=counts):
            return {"MASTER_PORT": str(store.port), "TORCHELASTIC_RESTART_COUNT": counts[rank]}

        assert outcomes(2, work, env=variables, timeout=20) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sign",
    [{"LOCAL_WORLD_SIZE": "1"}, {"KUBERNETES_SERVICE_HOST": "set", "HOSTNAME": "job-master-0"}],
)
def test_the_first_host_may_call_itself_localhost(sign):
    with two_hosts() as hosts:

        def work():
            move_to(hosts[int(os.environ["RANK"])])
            return sum_by_strategy()

        def variables(rank):
            own = {"MASTER_ADDR": hosts[0].address if rank else "localhost"}
            return BY_HAND | sign | own | {"SHOAL_HOST": "ab"[rank], "GLOO_SOCKET_IFNAME": ""}

        assert outcomes(2, work, env=variables, timeout=20) == [2, 2]


@pytest.mark.parametrize("rank", "01")
def test_a_lonely_process_on_loopback_names_the_address_as_a_suspect(rank):
    port = free_port()
    variables = BY_HAND | {"RANK": rank, "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
    results = outcomes(1, shoal.auto_strategy, env=lambda _: variables, timeout=0.3)
    assert_all_raised(results, shoal.StallError, "MASTER_ADDR is 127.0.0.1, which is loopback")
