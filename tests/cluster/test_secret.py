"""Where the secret comes from, and what a job's store believes without it."""

import json
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.cluster import rendezvous
from shoal.cluster.secret import find_secret
from shoal.cluster.signed_store import SignedStore
from tests.support.harness import assert_all_raised, outcomes, unless_failed
from tests.support.namespaces import move_to, two_hosts
from tests.support.ports import free_port


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("SHOAL_SECRET")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / ".shoal/secret"


def test_many_that_start_at_once_make_one_private_file(file):
    barrier = threading.Barrier(16, timeout=30)
    with ThreadPoolExecutor(16) as pool:
        (secret,) = set(pool.map(lambda _: (barrier.wait(), find_secret())[1], range(16)))
    assert len(secret) == 64
    assert list(file.parent.iterdir()) == [file]
    assert (file.stat().st_mode & 0o777, file.read_bytes().strip()) == (0o600, secret)


def test_the_variable_comes_first_and_makes_no_file(file, monkeypatch):
    monkeypatch.setenv("SHOAL_SECRET", "mine\n")
    assert (find_secret(), file.parent.exists()) == (b"mine", False)


def test_a_user_without_a_home_has_a_secret_too(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file / "absent"))
    assert find_secret() == find_secret() != b""


@pytest.mark.parametrize(
    ("text", "mode", "phrase"),
    [("text", 0o644, "chmod 600"), ("\n", 0o600, "1 to 4096"), ("x" * 5000, 0o600, "1 to 4096")],
    ids=["open", "empty", "long"],
)
def test_a_file_that_keeps_no_secret_is_refused(file, text, mode, phrase):
    find_secret()
    file.write_text(text)
    file.chmod(mode)
    with pytest.raises(shoal.ShoalError, match=phrase):
        find_secret()


def total():
    return shoal.auto_strategy().reduce("sum", 1)


def test_processes_with_different_secrets_name_the_repair():
    def work():
        rendezvous._DOUBT_SECONDS = 0.1
        total()

    results = outcomes(3, work, env=lambda rank: {"SHOAL_SECRET": "aab"[rank]})
    assert_all_raised(results, shoal.MismatchError, "another secret", "SHOAL_SECRET")
    assert "than replica 2" in str(results[0])


def test_a_store_believes_no_entry_that_is_forged_moved_or_from_another_session():
    plain = dist.HashStore()
    ours = SignedStore(plain, b"key").within("now")
    SignedStore(plain, b"another key").within("now").set("a", "forged")
    (earlier := SignedStore(plain, b"key").within("earlier")).set("a", "old")
    assert not ours.check(["a"])
    ours.set("b", "other")
    assert ours.get("b") == b"other"
    for entry in b"", b"x" * 40, plain.get(ours._place("b")), plain.get(earlier._place("a")):
        plain.set(ours._place("a"), entry)
        for read in (lambda: ours.get("a"), lambda: ours.check(["a"])):
            with pytest.raises(shoal.ShoalError, match="without the job's secret"):
                read()


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="This torch cannot list keys.")
def test_all_that_a_job_reads_from_its_store_is_signed_even_for_gloo():
    def work():
        verify, signed = SignedStore._verified, set()
        SignedStore._verified = lambda self, name, entry: (
            signed.add(self._place(name)) or verify(self, name, entry)
        )
        strategy = shoal.auto_strategy()
        strategy.reduce("sum", torch.ones(2 << 20))
        return signed, dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])).list_keys()

    (signed, keys), _ = unless_failed(outcomes(2, work, transport="gloo"))
    places = [key.split("shoal/")[1] for key in keys if "shoal/" in key and "greetings" not in key]
    assert len(signed) > 8
    assert not [key for key in keys if "gloo" in key]
    assert all(len(place) == 32 for place in places)


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
@pytest.mark.parametrize("first", ["localhost", None])
def test_hosts_share_a_home_listen_on_one_address_and_form_their_own_group(tmp_path, first):
    with two_hosts() as hosts:

        def work():
            move_to(hosts[int(os.environ["RANK"])])
            strategy = shoal.auto_strategy()
            strategy.store.save("x", 1)
            addresses = listening()
            dist.init_process_group("gloo")
            dist.all_reduce(count := torch.ones(1))
            return addresses, count.item()

        def variables(rank):
            return {
                **dict.fromkeys(["TORCHELASTIC_USE_AGENT_STORE", "SHOAL_SECRET"], ""),
                "HOME": str(tmp_path),
                "MASTER_ADDR": first if first and not rank else hosts[0].address,
                "LOCAL_WORLD_SIZE": "1",
                "SHOAL_HOST": "ab"[rank],
                "GLOO_SOCKET_IFNAME": hosts[rank].interface,
            }

        results = unless_failed(outcomes(2, work, env=variables, timeout=30))
        assert results == [({host.address}, 2) for host in hosts]


@pytest.mark.parametrize("difference", ["cluster", "secret"])
def test_a_parameter_server_refuses_another_job_that_comes_first(tmp_path, difference):
    server = f"127.0.0.1:{free_port()}"

    def as_task(kind, is_other=False):
        worker = f"127.0.0.1:{2 if is_other and difference == 'cluster' else 1}"
        os.environ["SHOAL_SECRET"] = "other" if is_other and difference == "secret" else ""
        cluster = {"worker": [worker], "ps": [server]}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": [kind, 0]})
        shoal.ParameterServerStrategy().close()

    def work():
        is_server = os.environ.pop("RANK") == "0"
        os.environ.update(WORLD_SIZE="", HOME=str(tmp_path))
        if is_server:
            with pytest.raises(SystemExit, match="0"):
                as_task("ps")
        else:
            with pytest.raises(
                shoal.MismatchError, match="another cluster, or with another secret"
            ):
                as_task("worker", is_other=True)
            as_task("worker")

    unless_failed(outcomes(2, work))
