"""Lists of hosts, and real jobs that a scheduler starts or that span hosts."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.cli import main
from shoal.cluster import addresses
from shoal.cluster.hosts import (
    Host,
    fill,
    find_host_rank,
    parse_hosts,
    ranks_by_host,
    read_hostfile,
)
from shoal.launcher.options import LaunchOptions
from shoal.launcher.supervisor import run_job
from tests.support.harness import DEADLINE, outcomes, script
from tests.support.launchers import Launcher
from tests.support.namespaces import two_hosts
from tests.support.ports import free_port

HOSTFILE = "# Café cluster\n\na\tslots=2  # fast\n  b:1\nc\n"
TRAIN = """
    import json, sys, torch, shoal
    from torch.utils.data import DataLoader, TensorDataset
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(17, 3), torch.randn(17, 1))
    strategy = shoal.auto_strategy()
    model = strategy.prepare(torch.nn.Linear(3, 1, bias=False))
    start = model.weight.detach().clone()
    for x, y in strategy.distribute_dataset(DataLoader(data, 7)):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        model.weight.data -= 0.1 * model.weight.grad
    change = (model.weight - start).flatten().tolist()
    print(f"={json.dumps([strategy.replica_id, change])}\\n", end="", flush=True)
    while "forever" in sys.argv:
        strategy.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_host_files_as_people_save_them(tmp_path, encoding, newline):
    (path := tmp_path / "hosts").write_text(HOSTFILE, encoding, newline=newline)
    hosts = read_hostfile(path)
    assert hosts == [("a", 2), ("b", 1), ("c", 1)]
    assert list(map(list, ranks_by_host(fill(hosts, 3)))) == [[0, 1], [2], []]
    with pytest.raises(ValueError, match=r"5 replicas .* 4 slots"):
        fill(hosts, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a:4, b:4", [("a", 4), ("b", 4)]),
        ("a,b,A", [("a", 2), ("b", 1)]),
        ("a slots = 2 max_slots=8, b max-slots=3", [("a", 2), ("b", 3)]),
        ("n[08,10]:2", [("n08", 2), ("n10", 2)]),
        ("[fd00::1]:2,fd00::2", [("fd00::1", 2), ("fd00::2", 1)]),
    ],
)
def test_spellings(text, hosts):
    assert parse_hosts(text) == hosts


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("# nobody", "names no host"),
        ("a\nb slots=two", "line 2: A count of slots"),
        ("a:0", "0 slots"),
        ("a 4", "'4' is not a host"),
        ("a:2 slots=3", "out of place"),
        ("a cpus=3", "out of place"),
        ("a;b", "not a host's name"),
        ("localhost\nb", "b cannot reach"),
        ("127.0.0.1:2222", "line 1: .*2222 looks like a port"),
        ("a:2\n[fd00::1]:29500", "line 2: .*29500 looks like a port"),
        ("# ours\nhostname slots\na:2", "line 2: 'hostname slots' looks like a header"),
        ("Host,Slots\na,2", "looks like a header"),
        ("IP address\n10.0.0.1", "looks like a header"),
        ("[workers]\na", "looks like a header"),
        ("hosts:\na", "looks like a header"),
        ("node\na\nb", "looks like a header.*`node:1`"),
        ("10.0.0.1 node1\n10.0.0.2 node2", "line 1: .*2 hosts.*/etc/hosts"),
        ("node1\t10.0.0.1 slots=2", "/etc/hosts"),
        ("Our lab cluster\na\nb", "3 hosts. If it is a header"),
        ("10.0.0.1\n10.0.0.256", "line 2: .*mistyped address"),
        ("a:1000000000", "over 4096 slots"),
        ("n[1-1000000000]", "over 100,000 hosts"),
        pytest.param("a\n" * 500_001, "over 1 MB", id="huge"),
    ],
)
def test_bad_host_files_are_refused_before_any_range_is_spelled_out(tmp_path, text, phrase):
    (path := tmp_path / "hosts").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=phrase):
            read_hostfile(path)
        assert tracemalloc.get_traced_memory()[1] < 3_000_000  # 100,000 names would take 6 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "text",
    ["a\n" * 500_000, "a " * 500_000, f"n[{'1,' * 400_000}1]", "[1]" * 300_000, "1." * 400_000],
    ids=["lines", "words", "numbers", "brackets", "dots"],
)
def test_the_longest_host_files_are_refused_in_bounded_memory(tmp_path, text):
    (path := tmp_path / "hosts").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"over 100,000 hosts|too long"):
            read_hostfile(path)
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    ["a b c", "10.0.0.1, b\nc", "a slots=2222", "host:2\nb", "host", "node1\nnode2", "a:512"],
)
def test_plain_host_files_raise_no_doubt(tmp_path, text):
    (path := tmp_path / "hosts").write_text(text)
    assert read_hostfile(path)


@pytest.mark.slow
@given(
    st.dictionaries(
        st.text("abn-1.", max_size=4).map("h{}0".format), st.integers(1, 9), min_size=1
    ),
    st.sampled_from(["{}:{}", "{} slots={}", "\t{} : {} "]),
)
def test_any_hosts_read_back(slots, form):
    hosts = [
        (name, count) for name, count in slots.items() if ".." not in name and ".-" not in name
    ]
    assert parse_hosts(",".join(form.format(*host) for host in [*hosts, ("z", 1)]))[:-1] == hosts


@pytest.mark.slow
@given(st.lists(st.sampled_from([*"a01:,[]-=. \t²é", "slots", "::1"])).map("".join))
def test_any_text_is_hosts_or_a_value_error(text):
    try:
        hosts = parse_hosts(text)
    except ValueError as error:
        assert str(error).endswith(".")  # noqa: PT017
    else:
        assert parse_hosts(",".join(map(str, hosts))) == hosts


@pytest.mark.slow
def test_a_host_finds_its_own_place(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "B.example")
    monkeypatch.setattr(addresses, "own_addresses", lambda _: {"10.0.0.2"})
    monkeypatch.setattr(addresses, "resolve", lambda name: {"10.0.0.2"} if name == "x" else set())
    for text in ("a,b", "a,b.example", "10.0.0.1,10.0.0.2", "a,x"):
        assert find_host_rank(parse_hosts(text), None, None) == 1
    for text, phrase in (("a,c", "none of"), ("b,10.0.0.2", "more than one")):
        with pytest.raises(ValueError, match=f"{phrase}.*--host-rank"):
            find_host_rank(parse_hosts(text), None, None)
        assert find_host_rank(parse_hosts(text), 0, None) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--hosts a --hostfile b", "Keep one"),
        ("--hostfile missing", "Cannot read missing"),
        ("--host-rank 1", "Add --hosts"),
        ("--hosts a,b --host-rank 2", "from 0 to 1"),
        ("--hosts a:2,b -n 4", "3 slots"),
        ("--interface nothing0", "no interface 'nothing0'"),
        ("--max-restarts -1", "0 or more"),
        ("--grace -1", "--grace must be a number of seconds"),
        ("--min-hosts 1", "Add --hosts"),
        ("--hosts a,b --min-hosts 0", "from 1 to the 2 listed"),
        ("--hosts a,b --max-hosts 3", "from 1 to the 2 listed"),
        ("--hosts a,b --min-hosts 2 --max-hosts 1", "Try --min-hosts 1 --max-hosts 2"),
        ("--hosts a,b --min-hosts 1 -n 2", "Leave out -n"),
        ("--hosts a,b,c,d --min-hosts 2", "--min-hosts 3 or more, or accept that with --allow-"),
        ("--hosts a,b,c --max-hosts 1", "would run on 1 of its 3 hosts"),
        ("--hosts a:2222,b:2222 -n 2", "looks like a port"),
    ],
)
def test_bad_options_get_one_line(words, phrase, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shoal", "run", *words.split(), __file__])
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert phrase in line


def launchers(path, *places, timeout=20):
    """The report of a launcher for each (hosts, host rank), all of them on loopback."""
    port = free_port()

    def launcher():
        text, rank = places[int(os.environ["RANK"])]
        del os.environ["GLOO_SOCKET_IFNAME"]
        hosts = parse_hosts(text)
        report = run_job(LaunchOptions([str(path)], 3, timeout, port, hosts, rank))
        return report and (report.exit_code, str(report))

    return outcomes(len(places), launcher)


PAIR = [("127.0.0.1:2,127.0.0.2:1", rank) for rank in range(2)]


@pytest.mark.slow
def test_workers_get_their_hosts_variables_and_the_store_outlasts_them(tmp_path):
    text = """
        import os, pathlib, time
        names = "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK", "SHOAL_HOST", "GLOO_SOCKET_IFNAME"
        time.sleep(int(os.environ["GROUP_RANK"]) * 0.5)
        seen = " ".join(os.environ.get(name, "-") for name in names)
        pathlib.Path(__file__).with_name(os.environ["RANK"]).write_text(seen)
    """
    assert launchers(script(tmp_path, text), *PAIR) == [None, None]
    seen = [(tmp_path / rank).read_text() for rank in "012"]
    assert seen == ["3 0 0 127.0.0.1 -", "3 1 0 127.0.0.1 -", "3 0 1 127.0.0.2 -"]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_failure_ends_the_job_on_every_host(tmp_path, rank):
    text = f"import os, time\nassert os.environ['RANK'] != '{rank}', 'boom'\ntime.sleep(100)"
    for code, report in launchers(script(tmp_path, text), *PAIR):
        assert code == 1
        assert report.startswith(f"replica {rank} failed")
        assert report.endswith("boom")


@pytest.mark.slow
def test_a_missing_launcher_is_named(tmp_path):
    (error,) = launchers(script(tmp_path, ""), PAIR[0], timeout=1)
    assert isinstance(error, shoal.StallError)
    assert "Replica 2 has been missing" in str(error)
    assert "--port" in str(error)


def changes(output):
    return dict(json.loads(line.partition("=")[2]) for line in output.splitlines() if "=[" in line)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return script(tmp_path_factory.mktemp("job"), TRAIN)


def change_by(train):
    exec(train.read_text(), names := {})
    return names["change"]


@pytest.fixture(scope="module")
def alone(train):
    """How one process changes the weights."""
    (change,) = outcomes(1, partial(change_by, train))
    assert max(map(abs, change)) > 0.01
    return pytest.approx(change, abs=1e-6)


@contextmanager
def started(*commands):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        jobs = []
        for words in commands:
            jobs.append(stack.enter_context(subprocess.Popen(list(map(str, words)), **pipes)))
            stack.callback(jobs[-1].terminate)
        yield jobs


def finish(*commands):
    with started(*commands) as jobs:
        outputs, errors = zip(*(job.communicate(timeout=DEADLINE) for job in jobs), strict=True)
    assert [job.returncode for job in jobs] == [0] * len(jobs), errors
    return changes("".join(outputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mpiexec", ["mpiexec.mpich", "mpiexec.openmpi --allow-run-as-root --oversubscribe"]
)
def test_mpiexec_gives_one_processes_weights(mpiexec, train, alone):
    if not shutil.which(mpiexec.split()[0]):
        pytest.skip(f"needs {mpiexec.split()[0]}")
    assert finish([*mpiexec.split(), "-n", 2, sys.executable, train]) == {0: alone, 1: alone}


@pytest.mark.slow
def test_tf_config_gives_one_processes_weights(train, alone):
    cluster = {"chief": [f"localhost:{free_port()}"], "worker": ["localhost:1"]}
    configs = [{"cluster": cluster, "task": {"type": job, "index": 0}} for job in cluster]
    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"], "")
    variables = [unset | {"TF_CONFIG": json.dumps(config)} for config in configs]
    assert outcomes(2, partial(change_by, train), env=variables.__getitem__) == [alone] * 2


@contextmanager
def on_both(hosts, folder, *words, second_options=()):
    listed = f"{Host(hosts[0].address, 2)},{Host(hosts[1].address, 1)}"
    with ExitStack() as stack:
        jobs = []
        for host, options in zip(hosts, [(), second_options], strict=True):
            job = Launcher(["--hosts", listed, *options, *words], folder / host.name, host)
            jobs.append(stack.enter_context(closing(job)))
        yield jobs


@pytest.mark.slow
def test_two_hosts_give_one_processes_weights(train, alone, tmp_path):
    with two_hosts() as hosts:
        interface = "--interface", hosts[1].interface
        with on_both(hosts, tmp_path, train, second_options=interface) as jobs:
            for job in jobs:
                job.ends(0)
    assert changes(jobs[0].output + jobs[1].output) == dict.fromkeys(range(3), alone)


@pytest.mark.slow
def test_cutting_the_link_ends_the_job_and_names_the_lost(train, tmp_path):
    with two_hosts() as hosts, on_both(hosts, tmp_path, "--timeout", 4, train, "forever") as jobs:
        for job in jobs:
            job.says("=[")
        workers = [child for job in jobs for child in psutil.Process(job.process.pid).children()]
        hosts[1].ip("link", "set", hosts[1].interface, "down")
        for job in jobs:
            job.ends(1)
    for job, lost in zip(jobs, ["replica 2", "replicas 0-1"], strict=True):
        # Workers or their launcher may notice first. Either must blame the other side, and only it.
        blamed = r"(replicas? [\d-]+) (?:ha(?:s|ve) been missing|failed:\nthe launcher on)"
        assert set(re.findall(blamed, job.output.lower())) == {lost}, job.output
    assert not any(worker.is_running() for worker in workers)
