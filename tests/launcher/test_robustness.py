"""Launchers that disagree, hear nonsense, or write to a reader that has stopped."""

import json
import os
import select
import signal
import socket
import threading
from contextlib import closing
from dataclasses import asdict

import pytest

from shoal.cluster.channel import NEXT_TURN, Listener
from shoal.cluster.hosts import parse_hosts
from shoal.cluster.secret import find_secret, sign
from shoal.launcher.hosts.status import HostStatus
from shoal.launcher.options import LaunchOptions
from tests.support.chaos import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--max-restarts 2", "--max-restarts is"),
        ("--hosts 127.0.0.1:2,127.0.0.2", "--hosts is"),
        ("--min-hosts 2", "--min-hosts is"),
        ("--max-lost 1", "--max-lost is"),
    ],
)
@pytest.mark.extra_for(option="--min-hosts 2")
@pytest.mark.extra_for(option="--max-lost 1")
def test_all_launchers_name_an_option_that_keeps_them_apart(on, option, phrase):
    first = on(0, 2, "work()")
    until(lambda: listens(on.port))
    for job in (first, on(1, 2, "work()", option)):
        job.ends(1, "options differ", phrase)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_other_differences_get_a_warning_on_every_host(on):
    for job in (on(0, 2, ""), on(1, 2, "", "--grace 5 --timeout 99")):
        job.ends(0, "ShoalWarning", "--grace is", "--timeout is")


def test_a_running_job_names_a_launcher_that_it_turns_away(on, tmp_path):
    first = on(0, 2, "work()", "--max-hosts 1 --allow-split")
    first.says("replica 0 of 1")
    on(1, 2, "work()", "--max-hosts 2").ends(1, "--max-hosts is 2 here but 1 on host 0")
    (tmp_path / "done").touch()
    first.ends(0, "--max-hosts is 1 here but 2 on host 1")


def malformed_messages():
    options = LaunchOptions([], 2, hosts=parse_hosts("127.0.0.1,127.0.0.2")).shared_options
    good = asdict(HostStatus(1, "id", options, hears=3, ticket="t", leader=0))
    roster = {"hosts": [1, 7], "tickets": ["t", "u"], "generation": 1, "restarts": 0}
    changes = [{name: wrong} for name in good for wrong in ([[]], 1.5)]
    changes += [{"host": 7}, {"signal": 999}, {"options": {}}, {"failures": [{}]}, {"more": 1}]
    changes += [{"roster": roster | {"run_id": "", "port": 1}}]
    texts = [json.dumps(good | change).encode() for change in changes]
    return [b"", b"\xff", b"null", b"[]", b"{}", b"[" * 100_000, *texts]


def test_a_launcher_goes_on_after_malformed_messages(on):
    first = on(0, 2, "")
    with socket.create_server(("127.0.0.2", on.port)) as stranger:
        stranger.settimeout(60)
        with stranger.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n" * 9)
    first.says("ignoring a message")
    is_sent = threading.Event()

    def talk(channel):
        for message in malformed_messages():
            yield from channel.send(message)
        yield NEXT_TURN
        is_sent.set()

    key = sign(find_secret(), "launchers", on.port)
    with closing(Listener("127.0.0.2", on.port, key, talk)) as broken:
        until(lambda: broken.turn(0) or is_sent.is_set())
    on(1, 2, "").ends(0)
    first.ends(0, "replica 0 of 2")
    assert first.output.count("ignoring") == 1


@pytest.fixture
def unread(tmp_path):
    """A pipe that nobody reads, and a way to wait until it is full."""
    os.mkfifo(path := tmp_path / "pipe")
    with open(path, "r+b", buffering=0) as pipe:
        yield path, lambda: until(lambda: not select.select([], [pipe], [], 0)[1])


CHATTER = """
    while not stop:
        for stream in (sys.stdout, sys.stderr):
            print("x" * 5000, file=stream)
        time.sleep(0.001)
    print("x" * 500_000)
    (here / "saved").touch()
    sys.exit(143)
"""


@pytest.mark.parametrize(("descriptors", "how"), [([1, 2], signal.SIGTERM), ([2], signal.SIGHUP)])
def test_a_stalled_reader_keeps_nobody_from_saving_or_leaving(
    start, unread, tmp_path, descriptors, how
):
    path, await_full = unread
    job = start(CHATTER, "--grace 1000", streams=dict.fromkeys(descriptors, path))
    await_full()
    job.send(how)
    job.ends(128 + how)
    assert (tmp_path / "saved").exists() == (how == signal.SIGTERM)


def test_a_failure_is_reported_past_a_stalled_standard_output(start, unread):
    job = start("print('x' * 100_000); assert False, 'boom'", "", streams={1: unread[0]})
    job.ends(1, "replica 0 failed", "boom")


def test_a_slow_reader_misses_nothing(start, unread):
    path, await_full = unread
    job = start("for n in range(30_000): print(n)", "", streams={1: path})
    await_full()
    lines = []
    with open(path) as pipe:
        reader = threading.Thread(target=lambda: lines.extend(next(pipe) for _ in range(30_001)))
        reader.start()
        job.ends(0)
        reader.join()
    assert lines[1:] == [f"[0] {n}\n" for n in range(30_000)]
