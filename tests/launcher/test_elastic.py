"""Jobs that restart, save on SIGTERM, and go on as hosts come and go.

Most workers here import no torch, and launchers are forked, so that a job starts in a moment.
"""

import json
import os
import re
import signal
import sys
import tempfile
import time

import psutil
import pytest
import torch

import shoal
from shoal.launcher.workers.variables import LocalCluster
from shoal.parameter_server.client import server_keys
from shoal.peers.wire import Client
from tests.support import chaos
from tests.support.chaos import until
from tests.support.harness import outcomes
from tests.support.namespaces import two_hosts

pytestmark = pytest.mark.slow

# Restarts


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the launcher needs that folder.")
def test_a_job_needs_no_temporary_folder(tmp_path):
    def work():
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError("The first try fails.")
        return 7

    def launcher():
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        tempfile.tempdir = str(tmp_path / "gone")  # As when it is full, nothing can be put there.
        return shoal.launch(work, 2, max_restarts=1)

    assert outcomes(1, launcher) == [[7, 7]]


@pytest.mark.parametrize("loop", chaos.LOOPS)
@pytest.mark.extra_for(loop="per-replica")
def test_killed_workers_leave_no_trace_in_the_result_and_cost_no_checkpoint(tmp_path, loop):
    kills = chaos.survive(tmp_path, kills=3, seed=0, loop=loop, is_warm=loop == "whole-batch")
    assert [kill.steps_lost <= 1 for kill in kills] == [True] * 3
    assert chaos.log(tmp_path).count("the last that was finished") == 3


def test_restarts_kill_survivors_that_have_nothing_to_save_and_run_out(start):
    text = """
    ready = here / f"ready-{restarts}"
    if rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"asked to stop in {restarts}"))
        ready.touch()
        time.sleep(1000)
    while not ready.exists():
        time.sleep(0.01)
    die()
    """
    job = start(text, "-n 2 --max-restarts 2")
    job.ends(137, "restart 1 of 2", "restart 2 of 2", "No restart is left of --max-restarts 2.")
    # Only the last generation gets SIGTERM, and time to clean up.
    assert re.findall(r"asked to stop in (\d)", job.output) == ["2"]
    assert job.output.count("replica 1 was killed by SIGKILL") == 3


def test_nothing_of_a_generation_reaches_the_next():
    def work():
        store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        visits = store.add("visits", 1)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        return visits

    assert shoal.launch(work, 1, max_restarts=1) == [1]


def test_ps_tasks_restart_too_and_losses_count_afresh(start):
    text = """
    if rank < 0:
        (here / "ps").write_text(str(os.getpid()))
        sys.exit(work())
    die() if rank == 1 else time.sleep(0.7)
    assert restarts, "boom"
    if restarts == 1:
        os.kill(int((here / "ps").read_text()), signal.SIGKILL)
        time.sleep(100)
    (here / "done").touch()
    """
    job = start(text, "-n 2 --ps 1 --max-lost 1 --max-restarts 2")
    job.ends(0, "boom", "ps 0 was killed", "restart 2 of 2", "finished without replica 1")
    assert job.output.count("[ps 0] replica") == job.output.count("1 of --max-lost 1") == 3


def test_all_hosts_restart_together_even_one_that_had_finished(on):
    text = "time.sleep(0.3 * rank); assert restarts or not rank, 'boom'"
    for job in [on(rank, 2, text, "--max-restarts 1") for rank in range(2)]:
        job.ends(0, "boom", "restart 1 of 1", "of 2 after 1 restarts")


def test_a_fixed_job_cannot_restart_without_one_of_its_hosts(on):
    first, second = (on(rank, 2, "work()", "--max-restarts 1") for rank in range(2))
    second.says("replica 1 of 2")
    first.send(signal.SIGKILL)
    second.ends(1, "The launcher on 127.0.0.1 is gone", "add --min-hosts")


# Preemption


def test_sigterm_gives_workers_the_grace_period_and_no_restart(start):
    job = start("time.sleep(100) if rank else work(0.2)", "-n 2 --grace 1 --max-restarts 1")
    job.says("of 2", 2)
    job.send(signal.SIGTERM)
    job.ends(143, "[0] saved", "killed replica 1, still running 1 s after", "stopped by SIGTERM")
    assert "after 1 restarts" not in job.output


def test_workers_that_stop_by_themselves_have_not_crashed(start):
    job = start("stop.append(True); work(0.5 * rank)", "-n 2 --max-restarts 1")
    job.ends(143, "[1] saved", "shoal: replicas 0-1 were stopped by SIGTERM.")
    assert "after 1 restarts" not in job.output


def test_the_store_outlasts_the_save_of_another_host(on):
    first, second = (on(rank, 2, "work(0.7 * rank)") for rank in range(2))
    first.says("replica 0")
    second.says("replica 1")
    first.send(signal.SIGTERM)
    first.ends(143, "saved")
    second.ends(143, "saved", "The launcher on 127.0.0.1 got SIGTERM.")


def test_a_ps_task_serves_through_the_grace_period():
    cluster = LocalCluster(1, 1)
    config, (host, port) = cluster.tf_config("ps", 0), cluster._reservations[1].getsockname()
    cluster.close()

    def work():
        if os.environ["RANK"] == "0":
            (key,) = server_keys(shoal.ClusterSpec(json.loads(config)["cluster"]))
            client = Client(host, port, key, 20, is_starting=True)
            client.ask({"op": "open"})
            (server,) = (p for p in psutil.Process().parent().children() if listens(p))
            server.terminate()
            time.sleep(0.3)
            return client.ask({"op": "lead", "worker": 0})
        os.environ.update(RANK="", WORLD_SIZE="", MASTER_PORT="", TF_CONFIG=config)
        with pytest.raises(SystemExit) as request:
            shoal.auto_strategy()
        return request.value.code

    def listens(process):
        return any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections())

    assert outcomes(2, work, env=lambda _: {"SHOAL_SECRET": "secret", "SHOAL_GRACE": "1"}) == [
        0,
        143,
    ]


# Hosts that come and go


def test_any_host_may_die_or_stand_in(on, tmp_path):
    def join(rank):
        return on(rank, 3, "work()", "--min-hosts 1 --max-hosts 2 --allow-split")

    first, third = join(0), join(2)
    third.says("replica 1 of 2")
    spare = join(1)
    spare.says("the job runs on 127.0.0.1, 127.0.0.3 without this host")
    first.send(signal.SIGKILL)
    spare.says("replica 0 of 2 after 0 restarts")
    third.says("replica 1 of 2 after 0 restarts", 2)
    third.send(signal.SIGINT)
    spare.says("replica 0 of 1")
    (tmp_path / "done").touch()
    spare.ends(0, "127.0.0.3 left the job")
    third.ends(130, "lost 127.0.0.1")


def test_too_few_hosts_fail_after_the_timeout(on):
    first, second = (on(rank, 2, "work()", "--min-hosts 2 --timeout 2") for rank in range(2))
    first.says("of 2 after")
    second.says("of 2 after")
    second.send(signal.SIGTERM)
    second.ends(143, "saved")
    first.ends(1, "saved", "1 of the 2 hosts that it needs, with no word from 127.0.0.2")


def test_a_spare_host_ends_with_the_job(on, tmp_path):
    first = on(0, 2, "work()", "--max-hosts 1 --allow-split")
    first.says("replica 0 of 1")
    spare = on(1, 2, "work()", "--max-hosts 1 --allow-split")
    spare.says("without this host")
    (tmp_path / "done").touch()
    first.ends(0)
    spare.ends(0, "the job finished on 127.0.0.1")


def elastic_pair(hosts):
    return f"--hosts {hosts[0].address},{hosts[1].address} --min-hosts 1 --allow-split --timeout 60"


def test_a_cut_link_is_noticed_before_the_timeout_and_the_sides_rejoin(start, tmp_path):
    with two_hosts() as hosts:
        jobs = [start("work()", f"{elastic_pair(hosts)} --timeout 1000", host) for host in hosts]
        for job in jobs:
            job.says("of 2 after")
        hosts[0].ip("link", "set", hosts[0].interface, "down")
        for job in jobs:
            job.says("replica 0 of 1 after 0 restarts")
        hosts[0].ip("link", "set", hosts[0].interface, "up")
        for job in jobs:
            job.says("of 2 after 0 restarts", 2)
        (tmp_path / "done").touch()
        for job in jobs:
            job.ends(0, "lost 10.77.0.", "saved")


@pytest.mark.extra
def test_the_first_host_leaves_and_returns_with_the_same_result(start, tmp_path):
    settings = chaos.Settings(epochs=12, dropout=0.0, pace=0.2)
    folders = [tmp_path / "a", tmp_path / "b"]  # No folder is shared.
    expected = chaos.unbroken(tmp_path / "unbroken", 1, settings)

    def join(rank):
        folders[rank].mkdir(exist_ok=True)
        words = chaos.worker_words(folders[rank], settings)
        return start(words, elastic_pair(hosts), hosts[rank])

    def step():
        return chaos.status(folders[1], 0)[1]

    with two_hosts() as hosts:
        first, second = join(0), join(1)
        until(lambda: step() >= 2)
        first.send(signal.SIGTERM)
        first.ends(143)
        second.says(" on 1\n")
        left_at = until(step)
        until(lambda: step() > left_at + 1)
        first = join(0)
        first.says(" on 2\n")
        for folder in folders:
            (folder / "calm").touch()
        first.ends(0)
        second.ends(0, "10.77.0.1 left the job", "to go on with 10.77.0.1")
    assert int(first.output.split("from step ")[1].split()[0]) > left_at
    for folder in folders:
        result = torch.load(folder / "result-0")
        torch.testing.assert_close(result["weights"], expected["weights"])
        assert (result["counts"] == settings.epochs).all()


def test_a_host_whose_link_goes_dead_costs_no_step(start, tmp_path):
    settings = chaos.Settings(epochs=12, dropout=0.0, pace=0.1)
    folders = [tmp_path / "a", tmp_path / "b"]
    expected = chaos.unbroken(tmp_path / "unbroken", 1, settings)
    with two_hosts() as hosts:
        jobs = []
        for folder, host in zip(folders, hosts, strict=True):
            folder.mkdir()
            jobs.append(start(chaos.worker_words(folder, settings), elastic_pair(hosts), host))
        until(lambda: chaos.status(folders[1], 0)[1] >= 4)
        hosts[0].ip("link", "set", hosts[0].interface, "down")  # The chief's host.
        finished = chaos.status(folders[1], 0)[1]
        jobs[0].process.kill()
        jobs[1].says(" on 1\n")
        (folders[1] / "calm").touch()
        jobs[1].ends(0, "lost 10.77.0.1", "the last that was finished")
    assert int(jobs[1].output.split("from step ")[-1].split()[0]) >= finished - 1
    torch.testing.assert_close(torch.load(folders[1] / "result-0"), expected)
