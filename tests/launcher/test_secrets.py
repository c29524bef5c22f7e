"""Where the launchers of several hosts listen, and whom they believe."""

import re

import psutil
import pytest

from tests.support.namespaces import two_hosts

pytestmark = pytest.mark.slow


def listening(launcher):
    connections = psutil.Process(launcher.process.pid).net_connections("tcp")
    return sorted(each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN)


def test_launchers_listen_on_their_own_address_with_a_secret_from_their_home(on, tmp_path):
    jobs = [on(rank, 2, "work()", SHOAL_SECRET="", HOME=str(tmp_path)) for rank in range(2)]
    for job in jobs:
        job.says("of 2")
    assert [*map(listening, jobs)] == [["127.0.0.1"] * 2, ["127.0.0.2"]]
    assert (tmp_path / ".shoal/secret").exists()
    (tmp_path / "done").touch()
    for job in jobs:
        job.ends(0)


@pytest.mark.slow
def test_the_store_is_on_the_named_interface_though_the_hosts_are_listed_by_another(start):
    with two_hosts() as hosts:
        hosts[0].ip("address", "add", "10.78.0.1/32", "dev", "lo")
        listed = ",".join(host.address for host in hosts)
        options = f"--hosts {listed} --host-rank 0 --max-hosts 1 --allow-split --interface lo"
        text = (  # Only a process on that host can see its sockets.
            "import psutil; sockets = psutil.Process().parent().net_connections('tcp'); print("
            "os.environ['MASTER_ADDR'], sorted(s.laddr.ip for s in sockets if not s.raddr))"
        )
        start(text, options, hosts[0]).ends(0, f"10.78.0.1 {[hosts[0].address, '10.78.0.1']}")


def test_launchers_with_different_secrets_both_name_the_repair(on):
    for job in [on(rank, 2, "", SHOAL_SECRET="ab"[rank]) for rank in range(2)]:
        job.ends(1, "has another secret", "SHOAL_SECRET", "~/.shoal/secret")


@pytest.mark.slow
def test_a_running_job_goes_on_without_a_launcher_that_has_another_secret(on, tmp_path):
    first = on(1, 2, "work()", "--max-hosts 1 --allow-split")
    first.says("replica 0 of 1")
    on(0, 2, "work()", "--max-hosts 1 --allow-split", SHOAL_SECRET="other").ends(
        1, "has another secret"
    )
    (tmp_path / "done").touch()
    first.ends(0, "ignoring the launcher on 127.0.0.1")


def test_each_job_on_one_host_gets_a_secret_of_its_own_and_makes_no_file(start, tmp_path):
    text = "print('given', os.environ['SHOAL_SECRET'])"
    jobs = [start(text, "-n 1", SHOAL_SECRET="", HOME=str(tmp_path)) for _ in range(2)]
    for job in jobs:
        job.ends(0)
    assert len({re.search("given ([0-9a-f]{64})", job.output)[1] for job in jobs}) == 2
    assert not (tmp_path / ".shoal").exists()
