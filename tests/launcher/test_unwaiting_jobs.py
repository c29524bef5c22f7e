"""Real jobs that do not wait: parameter servers, early finishers and lost replicas."""

import json
import os
import signal
import time

import pytest
import torch

import shoal
from shoal.cluster.hosts import Host
from shoal.launcher.options import LaunchOptions
from shoal.launcher.supervisor import run_job
from shoal.launcher.workers.variables import LocalCluster
from tests.support.harness import Died, assert_all_raised, outcomes, script
from tests.support.launchers import shoal_run
from tests.support.ports import free_port

pytestmark = pytest.mark.slow

GOSSIP = """
    import os, pathlib, signal, time, torch, shoal
    strategy = shoal.auto_strategy()
    me, folder = strategy.replica_id, pathlib.Path(__file__).parent
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer = strategy.prepare(model, optimizer, algorithm=shoal.PairAveraging())

    def step(batch):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()

    def wait_for(name):
        while not (folder / name).exists():
            time.sleep(0.01)
"""

ONE_IS_KILLED = """
    for index, batch in enumerate(strategy.distribute_dataset([torch.ones(6, 1)] * 60)):
        if index == 3 and me == strategy.num_replicas - 1:
            (folder / "dying").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 3:
            wait_for("dying")
        step(batch)
        time.sleep(0.005)
    with torch.no_grad():
        model.weight.fill_(1 + 2 * me)
    strategy.synchronize(model)
    print("mean", model.weight.item())
    try:
        strategy.barrier()
    except shoal.ReplicaLostError as error:
        print("barrier:", error)
"""

# Scripts that start with this import no torch, so they test the launcher alone, and quickly.
BARE = """
    import json, os, signal, sys, time
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task")
    me = os.environ.get("RANK") or f"ps {task['index']}"
    def die():
        os.kill(os.getpid(), signal.SIGKILL)
    class ReplicaLostError(Exception):
        pass
"""


def complaints(result):
    """Standard error, less the line that says what the job is."""
    return [line for line in result.stderr.splitlines() if " on cpu, " not in line]


def run_bare(folder, text, replicas, **options):
    return run_job(LaunchOptions([str(script(folder, f"{BARE}    {text}\n"))], replicas, **options))


def prepare_zero(strategy):
    """A weight of 0, and a function that pushes the gradient 1 at a rate of 1."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), lr=1))

    def push():
        optimizer.zero_grad()
        model(torch.ones(1)).backward()
        optimizer.step()

    return model, push


def test_every_push_counts_and_all_exit_by_themselves(tmp_path):
    path = script(
        tmp_path,
        """
        import torch, shoal
        try:
            strategy = shoal.auto_strategy()
        except SystemExit as request:
            print("exits with", request.code)
            raise
        model = torch.nn.Linear(1, 1)
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
        for _ in range([3, 5][strategy.replica_id]):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
        strategy.synchronize(model)
        print(model.weight.item(), model.bias.item())
        """,
    )
    result = shoal_run("-n", 2, "--ps", 2, path)
    assert (result.returncode, complaints(result)) == (0, [])
    assert sorted(result.stdout.splitlines()) == [
        "[0] -8.0 -8.0",
        "[1] -8.0 -8.0",
        "[ps 0] exits with 0",
        "[ps 1] exits with 0",
    ]


def test_workers_name_a_killed_server_promptly(tmp_path):
    def work():
        if json.loads(os.environ["TF_CONFIG"])["task"]["type"] == "ps":
            (tmp_path / "pid").write_text(str(os.getpid()))
        strategy = shoal.auto_strategy()
        _, push = prepare_zero(strategy)
        push()
        strategy.barrier()
        if strategy.is_chief:
            (tmp_path / "time").write_text(str(time.time()))
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        while True:
            push()

    cluster, tasks = LocalCluster(2, 1), [("worker", 0), ("worker", 1), ("ps", 0)]
    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"], "")
    cluster.close()
    *workers, server = outcomes(
        3, work, env=lambda i: unset | {"TF_CONFIG": cluster.tf_config(*tasks[i])}
    )
    assert time.time() - float((tmp_path / "time").read_text()) < 10
    assert isinstance(server, Died)
    (address,) = json.loads(cluster.tf_config("ps", 0))["cluster"]["ps"]
    assert_all_raised(workers, shoal.ReplicaLostError, "ps 0", address)


@pytest.mark.parametrize("secret", [None, "mine"])
def test_every_task_gets_the_cluster_and_the_secret(monkeypatch, secret):
    monkeypatch.setenv("SHOAL_SECRET", secret or "")
    first, second = shoal.launch(lambda: dict(os.environ), 2, ps=1)
    configs = [json.loads(each["TF_CONFIG"]) for each in (first, second)]
    assert [config["task"] for config in configs] == [
        {"type": "worker", "index": i} for i in (0, 1)
    ]
    assert configs[0]["cluster"] == configs[1]["cluster"]
    assert first["SHOAL_SECRET"] == second["SHOAL_SECRET"] != ""
    (later,) = shoal.launch(lambda: os.environ["SHOAL_SECRET"], 1)
    assert later == first["SHOAL_SECRET"] == secret if secret else later != first["SHOAL_SECRET"]


def test_a_server_has_no_rank_and_is_ended_if_it_stays(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("RANK", "7")
    assert run_bare(tmp_path, "print(me); time.sleep(100 * (me == 'ps 0'))", 1, ps=1) is None
    assert sorted(capfd.readouterr().out.splitlines()) == ["[0] 0", "[ps 0] ps 0"]


@pytest.mark.parametrize(
    ("fault", "phrase"), [("die()", "ps 1 was killed by SIGKILL"), ("1 / 0", "ps 1 failed")]
)
def test_a_failed_server_is_named(tmp_path, fault, phrase):
    report = run_bare(
        tmp_path, f"{fault} if me == 'ps 1' else time.sleep(100)", 2, ps=2, max_lost=1
    )
    assert str(report).startswith(phrase)


def test_a_replica_that_finishes_early_blocks_nobody_and_keeps_serving(tmp_path):
    ending = """
    if me == 1:
        import atexit
        step(torch.ones(1, 1))
        strategy.store.save("parting", torch.tensor(7))
        atexit.register((folder / "ended").touch)
    else:
        wait_for("ended")
        for _ in range(50):
            step(torch.ones(1, 1))
            time.sleep(0.02)
        print("read", strategy.store.request(1, "parting").item())
    """
    result = shoal_run("-n", 2, "--timeout", 60, script(tmp_path, GOSSIP + ending))
    assert (result.returncode, complaints(result), result.stdout) == (0, [], "[0] read 7\n")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_the_others_train_on_past_a_death(tmp_path, transport):
    words = "-n", 3, "--max-lost", 1, "--timeout", 60, script(tmp_path, GOSSIP + ONE_IS_KILLED)
    result = shoal_run(*words, SHOAL_TRANSPORT=transport)
    assert result.returncode == 0, result.stderr
    for replica in range(2):
        assert f"[{replica}] mean 2.0" in result.stdout
        assert f"[{replica}] barrier: " in result.stdout
    assert result.stderr.count("replica 2 was killed by SIGKILL") == 1
    assert result.stderr.count("part of the data") == 1
    assert "rows of epoch 0 were left out" in result.stderr
    assert result.stderr.endswith("shoal: the job finished without replica 2.\n")


def test_by_default_a_death_fails_the_job(tmp_path):
    result = shoal_run("-n", 2, "--timeout", 60, script(tmp_path, GOSSIP + ONE_IS_KILLED))
    assert result.returncode == 137
    assert complaints(result)[-1].startswith("shoal: replica 1 was killed by SIGKILL")
    assert "mean" not in result.stdout


def test_each_kind_of_loss_is_reported_once(tmp_path, capfd):
    text = (
        "{'0': lambda: time.sleep(0.5), '1': die, '2': lambda: 1 / 0, '3': lambda: exit(3)}[me]()"
    )
    assert run_bare(tmp_path, text, 4, max_lost=3) is None
    errors = capfd.readouterr().err
    for phrase in ("replica 1 was killed", "replica 2 failed", "replica 3 exited with code 3"):
        assert errors.count(phrase) == 1
    assert errors.endswith("without replicas 1-3.\n")


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("if me != '0': die()", "replicas 1-2: more than --max-lost 1"),
        ("if me == '0': die()", "neither replica 0"),
        ("if me == '1': raise ReplicaLostError", "asynchronous algorithm"),
    ],
    ids=["one more", "the chief", "a collective"],
)
def test_what_max_lost_does_not_cover(tmp_path, fault, phrase):
    assert phrase in str(run_bare(tmp_path, f"{fault}\n    time.sleep(100)", 3, max_lost=1))


@pytest.mark.parametrize(("max_lost", "succeeds"), [(2, True), (1, False)])
def test_losses_count_over_all_hosts(tmp_path, max_lost, succeeds):
    path = script(tmp_path, BARE + "    die() if me in '13' else time.sleep(1.5)")
    hosts = [Host("127.0.0.1", 2), Host("127.0.0.2", 2)]
    port = free_port()

    def launcher():
        rank = int(os.environ["RANK"])
        return (
            run_job(LaunchOptions([str(path)], 4, 30, port, hosts, rank, max_lost=max_lost)) is None
        )

    assert outcomes(2, launcher) == [succeeds] * 2
