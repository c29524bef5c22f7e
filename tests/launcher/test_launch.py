"""Real jobs: output, signals, crashes and ports."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time

import nbformat
import psutil
import pytest
import torch
from nbclient import NotebookClient

import shoal
from shoal.cli import main
from shoal.launcher.options import LaunchOptions
from shoal.launcher.supervisor import run_job
from tests.support.harness import command, execute, script
from tests.support.launchers import shoal_run
from tests.support.ports import free_port
from tests.support.terminal import on_terminal

ONE_STEP = """
    import sys, torch, shoal
    strategy = shoal.auto_strategy()
    model = strategy.prepare(torch.nn.Linear(1, 1))
    model(torch.tensor([1.0 + 2 * strategy.replica_id])).backward()
    print(f"gradient {model.weight.grad.item()} {strategy} {sys.argv[1:]}")
"""


def assert_trained(output):
    assert output.count("gradient 2.0") == 2
    assert output.count("shm>") == 2


@pytest.mark.extra
def test_two_jobs_at_once_by_script_and_by_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script(tmp_path, ONE_STEP)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = command("_shoal_command", "run", "-n", 2, "-m", "train", "-n", 5, "--help")
    with subprocess.Popen(words, **pipes) as by_module:
        first_line = by_module.stderr.readline()
        by_script = shoal_run("-n", 2, "train.py", "-n", 5, "--help")
        output, errors = by_module.communicate()
    assert (by_module.returncode, by_script.returncode) == (0, 0)
    assert (
        first_line + errors == by_script.stderr == "[0] shoal: 2 replicas on cpu, transport shm.\n"
    )
    for each in (output, by_script.stdout):
        assert_trained(each)
        assert each.count("['-n', '5', '--help']") == 2


@pytest.mark.extra  # tests/cuda/test_scripts.py starts a job with it too.
def test_torchrun(tmp_path):
    training = """
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(3, 1), torch.randn(10, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    initial, batches = model.weight.detach().clone(), list(rows.split(4))
    if __name__ == "__main__":
        model, optimizer = strategy.prepare(model, optimizer)
        batches = strategy.distribute_dataset(batches)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    if __name__ == "__main__":
        torch.save(model.weight.detach(), f"{__file__}.{strategy.replica_id}")
    """
    alone = {"torch": torch, "__name__": "alone"}
    exec(textwrap.dedent(training), alone)
    expected, path = alone["model"].weight.detach(), script(tmp_path, ONE_STEP + training)
    assert not torch.allclose(expected, alone["initial"])
    port = free_port()
    options = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
    assert_trained(execute("torch.distributed.run", *options, path).stdout)
    for replica in range(2):
        torch.testing.assert_close(torch.load(f"{path}.{replica}"), expected)


@pytest.mark.slow
def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = shoal_run("--port", port, script(tmp_path, ""))
    assert result.returncode == 1
    assert result.stderr.startswith(f"shoal: Port {port} is taken")


@pytest.mark.parametrize(
    ("words", "repair"),
    [
        (["-n", "2", "missing.py"], "Check the path"),
        (["-n", "0", __file__], "at least 1 replica"),
        (["-n", "2"], "shoal run -n 2 train.py"),
        (["-m", "missing"], "leave out -m"),
        (["python", __file__], "Leave out `python`"),
        (["--timeout", "-1", __file__], "positive number"),
        (["--ps", "-1", __file__], "0 or more"),
        (["--max-lost", "-1", __file__], "0 or more"),
        (["--ps", "1", "--hosts", "127.0.0.1:1,127.0.0.2:1", __file__], "TF_CONFIG"),
    ],
)
def test_bad_commands_get_one_line(words, repair, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shoal", "run", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert repair in line


def test_the_command_shows_the_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shoal", "--version"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == f"shoal {shoal.__version__}\n"


def test_output_comes_in_whole_marked_lines(tmp_path, capfd):
    path = script(
        tmp_path,
        """
        import os
        for _ in range(200):
            for _ in range(3):
                os.write(1, os.environ["RANK"].encode() * 3000)
            os.write(1, b"\\n")
        os.write(2, b"\\xff unfinished")
        """,
    )
    assert run_job(LaunchOptions([str(path)], 3)) is None
    output, errors = capfd.readouterr()
    assert sorted(output.splitlines()) == [f"[{r}] {r * 9000}" for r in "012" for _ in range(200)]
    assert sorted(errors.splitlines()) == [f"[{r}] \ufffd unfinished" for r in "012"]


BAR = """
    import os, pathlib, time, tqdm
    seen = pathlib.Path(__file__).with_name("seen")
    for step in tqdm.trange(4, desc="steps", mininterval=0, disable=os.environ["RANK"] != "0"):
        if step == 2:
            print("halfway")
        while step == 2 and not seen.exists():
            time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_progress_bar_is_one_line_in_a_pipe(tmp_path, capfd):
    (tmp_path / "seen").touch()
    assert run_job(LaunchOptions([str(script(tmp_path, BAR))], 2)) is None
    output, errors = capfd.readouterr()
    assert sorted(output.splitlines()) == ["[0] halfway", "[1] halfway"]
    (line,) = errors.splitlines()
    assert re.match(r"\[0\] steps: 100%.* 4/4", line)


@pytest.mark.slow
def test_a_progress_bar_is_live_on_a_terminal_and_stays_below_other_lines(tmp_path):
    with on_terminal("shoal", "run", "-n", 2, script(tmp_path, BAR), columns=70) as terminal:
        # The workers go no further until the bar has been seen half full.
        terminal.read_until(lambda lines: len(lines) == 3 and " 2/4" in lines[-1])
        (tmp_path / "seen").touch()
        *others, bar = terminal.read_to_end()
    assert sorted(others) == ["[0] halfway", "[1] halfway"]
    assert re.match(r"\[0\] steps: 100%.* 4/4", bar)
    assert 66 <= len(bar) <= 70


@pytest.mark.slow
def test_importing_shoal_only_registers_the_backend():
    code = """
        import gc, os, signal, threading, torch
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks[:]
            files = os.listdir("/proc/self/fd")
            return handlers, collector, files, dict(os.environ), threading.enumerate()
        before = state()
        import shoal
        assert state() == before
        assert "shoal" in torch.distributed.Backend.backend_list
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("given", "threads"), [(None, "2"), ("3", "3")])
def test_threads_are_divided_among_replicas(monkeypatch, given, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)))
    monkeypatch.setattr("shoal.cluster.machine._cpu_quotas", lambda _: [])
    monkeypatch.setenv("OMP_NUM_THREADS", given) if given else monkeypatch.delenv(
        "OMP_NUM_THREADS", False
    )
    assert shoal.launch(lambda: os.environ["OMP_NUM_THREADS"], 2) == [threads] * 2


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize(
    ("fault", "code", "phrases"),
    [
        ("raise KeyError('boom')", 1, ["shoal: replica 1 failed", "train.py", "KeyError: 'boom'"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, ["shoal: replica 1 was killed by SIGKILL"]),
        (
            "os.kill(os.getpid(), signal.SIGSTOP)",
            1,
            ["[0] shoal: Replica 1 has", "barrier() at train.py:7", "StallError: Replica 1 has"],
        ),
    ],
    ids=["raises", "killed", "stopped"],
)
@pytest.mark.extra_for(transport="gloo")
def test_a_failure_gets_one_short_report(tmp_path, transport, fault, code, phrases):
    path = script(
        tmp_path,
        f"""
        import os, signal, shoal
        strategy = shoal.auto_strategy()
        strategy.barrier()
        if strategy.replica_id == 1:
            {fault}
        strategy.barrier()
        """,
    )
    # A death must be noticed for what it is: this test would not outlast the long timeout.
    timeout = 3 if "STOP" in fault else 1000
    result = shoal_run("-n", 2, "--timeout", timeout, path, SHOAL_TRANSPORT=transport)
    assert result.returncode == code
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
    assert result.stderr.count("Traceback") <= 1
    assert len(result.stderr.splitlines()) <= 8


@pytest.mark.slow
def test_a_replica_that_exits_before_joining_is_named(tmp_path):
    text = "import os, shoal\nos.environ['RANK'] == '0' and shoal.auto_strategy()"
    assert "ReplicaLostError: Replica 1 exited" in shoal_run("-n", 2, script(tmp_path, text)).stderr


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(tmp_path, start, how):
    path = script(
        tmp_path,
        """
        import subprocess, time, shoal
        from torch.utils.data import DataLoader
        strategy = shoal.auto_strategy()
        subprocess.Popen(["sleep", "100"])
        for _ in strategy.distribute_dataset(DataLoader(range(100), 2, num_workers=1)):
            strategy.barrier()
            strategy.print("running")
            time.sleep(100 * strategy.replica_id)
        """,
    )
    job = start([path], "-n 2")
    job.says("running")
    launcher = psutil.Process(job.process.pid)
    family = launcher.children(recursive=True)
    assert len(family) >= 6
    listening = [c for p in (launcher, *family) for c in p.net_connections()]
    assert {c.laddr.ip for c in listening if c.status == "LISTEN"} == {"127.0.0.1"}
    job.send(how)
    job.process.join(10)
    assert job.process.exitcode

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, family))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "gloo"])
@pytest.mark.extra_for(transport="gloo")
def test_a_tiny_dev_shm_and_a_name_that_does_not_resolve(tmp_path, transport):
    if subprocess.run(["unshare", "-mun", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to create namespaces")
    path = script(tmp_path, ONE_STEP + "    print(strategy.all_reduce(torch.ones(1 << 22)).mean())")
    setup = (
        "mount -t tmpfs -o size=1m tmpfs /dev/shm && hostname nowhere.invalid && "
        'ip link set lo up && exec "$@"'
    )
    words = ["unshare", "-mun", "sh", "-c", setup, "sh", *command("shoal", "run", "-n", 2, path)]
    environment = os.environ | {"SHOAL_TRANSPORT": transport}
    result = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("gradient 2.0") == result.stdout.count("tensor(2.)") == 2


@pytest.mark.slow
def test_launching_from_a_notebook():
    cells = [
        "import torch, shoal\ntorch.ones(9, requires_grad=True).sum().backward()",
        "def work(x):\n    return shoal.auto_strategy().reduce('sum', 1 / x)",
        "print(shoal.launch(work, 2, (1,)), shoal.launch(work, 2, (2,)))",
        "shoal.launch(work, 2, (0,))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    asyncio.run(NotebookClient(notebook, timeout=120, allow_errors=True).async_execute())
    assert notebook.cells[2].outputs[0].text == "[2.0, 2.0] [1.0, 1.0]\n"
    assert "ZeroDivisionError" in notebook.cells[3].outputs[-1].evalue
